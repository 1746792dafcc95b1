"""Jumanji as a suite. An episode that ends with a discount of zero has terminated; any other timed out."""

import builtins
import contextlib
import functools
import pkgutil
from collections.abc import Iterator, Sequence
from types import ModuleType
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxrl_sentinel import user_code
from jaxrl_sentinel.aliases import PyTree, UserObject
from jaxrl_sentinel.envs.base import Spec, TimeStep
from jaxrl_sentinel.envs.packing import MASK, WHOLE, is_mask, joined, members
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.suites import construction, frames, import_extra
from jaxrl_sentinel.suites.adapter import (
    AdaptedSuite,
    Adapter,
    layers,
    require_no_bound_step,
    rewrapped,
    spec_for,
)
from jaxrl_sentinel.suites.base import Loaded, Request, inherits, is_name

_MOST_VALUES = 40
"""An integer with more values than this is read as a quantity, and is not one-hot."""

_WITH_A_REWARD_EACH = {"Connector-v3", "LevelBasedForaging-v0", "SearchAndRescue-v0"}


class Jumanji(AdaptedSuite):
    title = "Jumanji"

    @classmethod
    def recognizes(cls, kind: type) -> bool:
        return inherits(kind, "jumanji.env", "Environment")

    def names(self) -> Sequence[str]:
        return sorted(library().registered_environments() - _WITH_A_REWARD_EACH)

    def require_known(self, env: UserObject) -> None:
        if is_name(env) and env in _WITH_A_REWARD_EACH:
            raise self._refusal(env)
        super().require_known(env)

    def make(self, env: UserObject, request: Request) -> Loaded:
        label, jumanji = user_code.label(env), library()
        with _contained():
            if is_name(env):
                registered = jumanji.registration._REGISTRY[env]
                kind = pkgutil.resolve_name(registered.entry_point)
                keywords, config = construction.arguments(kind, self.config.env_config, registered.kwargs)
                loaded = Loaded(jumanji.make(env, **keywords), config)
            else:
                loaded = construction.construct(env, self.config.env_config)
        made = loaded.env
        if not self.recognizes(type(made)):
            raise UsageError(f"{label} gives a {type(made).__name__}, not a jumanji.Environment.")
        if made.reward_spec.shape:
            raise self._refusal(label)
        return loaded._replace(env=JumanjiEnv(made, request.dtype), code=tuple(layers(made)))

    def _refusal(self, label: str) -> UsageError:
        return UsageError(
            f"{label} gives a reward to each of several agents, and training needs one reward. To train one "
            "policy on their sum, pass it inside jumanji.wrappers.MultiToSingleWrapper. These train as they "
            f"are: {', '.join(self.names())}."
        )


def library() -> ModuleType:
    with _contained():
        return import_extra("jumanji", "jumanji")


@contextlib.contextmanager
def _contained() -> Iterator[None]:
    """In a notebook, importing Jumanji switches Matplotlib's backend. Each viewer changes its settings."""
    import matplotlib

    with mock.patch.object(builtins, "__IPYTHON__", False, create=True), matplotlib.rc_context():
        yield


def _is(env: UserObject, name: str) -> bool:
    module = "jumanji.wrappers" if name.endswith("Wrapper") else "jumanji.environments"
    return inherits(type(env), module, name)


class JumanjiEnv(Adapter):
    def __init__(self, env: UserObject, dtype: str) -> None:
        *wrappers, self.innermost = layers(env)
        for index, wrapper in enumerate(wrappers):
            if _is(wrapper, "VmapWrapper") or _is(wrapper, "VmapAutoResetWrapper"):
                raise UsageError(
                    f"{type(wrapper).__name__} steps a batch, and the trainer batches environments itself. "
                    "Pass the environment without it."
                )
            if _is(wrapper, "AutoResetWrapper") and type(wrapper).__module__ != "jumanji.wrappers":
                raise UsageError(
                    f"{type(wrapper).__name__} resets by itself, which hides an episode's last observation. "
                    "Pass the environment without it, or derive it from jumanji.wrappers.Wrapper."
                )
            if _is(wrapper, "AutoResetWrapper"):
                require_no_bound_step(wrappers[: index + 1])
        env = rewrapped([x for x in wrappers if not _is(x, "AutoResetWrapper")], self.innermost)
        self._is_built_in = any(
            kind.__module__.startswith("jumanji.environments.") for kind in type(self.innermost).__mro__
        )
        # `time_limit` is no part of the interface, so in another class it need not count steps.
        self.time_limit = getattr(env, "time_limit", None) if self._is_built_in else None
        self._actions, self._ranges = env.action_spec, dict(_ranges(env.observation_spec, WHOLE))
        if _is(self.innermost, "TSP") and "position" in self._ranges:  # which starts outside its own spec
            self._ranges["position"] = jnp.array(-1), self._ranges["position"][1]
        super().__init__(env, dtype, type(self.innermost).__name__)

    def describe(self, obs: PyTree) -> Spec:
        actions, mask = self._actions, (members(obs) or {}).get(MASK)
        if not isinstance(actions, library().specs.BoundedArray):
            raise UsageError(f"{self._name}.action_spec must be one array with bounds, not {actions}.")
        low, high = (np.broadcast_to(x, actions.shape) for x in (actions.minimum, actions.maximum))
        if jnp.issubdtype(actions.dtype, jnp.floating):
            low, high = np.atleast_1d(low, high)
            return spec_for(obs, self._ranges, action_size=low.size, low=low, high=high)
        sizes = tuple((high.astype(int) - low + 1).ravel().tolist())
        # Jumanji's own tasks go on from a dead end, as when the snake is trapped or no block fits.
        empty_masks = getattr(self.unwrapped, "empty_masks", self._is_built_in)
        discrete = functools.partial(spec_for, obs, self._ranges, discrete=True, empty_masks=empty_masks)
        if not actions.shape:
            return discrete(action_size=sizes[0], low=int(low) or None)
        if _is(self.innermost, "MultiCVRP"):  # whose spec counts one node too many
            sizes = tuple(size - 1 for size in sizes)
        joint = len(sizes) > 1 and getattr(mask, "shape", None) == sizes
        if joint and sizes == (2, 2):
            if getattr(self.unwrapped, "num_agents", None) != 2:
                raise UsageError(
                    f"{self._name} has two choices of two, so its {MASK} could have a row for each choice, "
                    "or an entry for each combination. For the first, set num_agents = 2. For the second, "
                    "make the action one choice of four."
                )
            joint = False
        first = low if low.any() or low.ndim > 1 else None
        return discrete(action_size=sizes, low=first, joint=joint)

    def start(self, key: PRNGKeyArray) -> tuple[PyTree, TimeStep]:
        state, first = self.unwrapped.reset(jax.random.key_data(key))  # it is written for raw keys
        return state, TimeStep(first.observation)

    def advance(self, key: PRNGKeyArray, state: PyTree, action: Array) -> tuple[PyTree, TimeStep, Array]:
        action = action.reshape(self._actions.shape).astype(self._actions.dtype)
        state, step = self.unwrapped.step(state, action)
        terminated = step.last() & (step.discount == 0)
        if _is(self.innermost, "PacMan") and hasattr(state, "pellets"):
            # Unlike the other tasks with a limit, it does not show the agent the time.
            terminated &= (state.dead == 1) | (state.pellets == 0) | (state.step_count < self.time_limit)
        return state, TimeStep(step.observation, step.reward, terminated), step.last()

    def frame(self, state: PyTree) -> np.ndarray:
        if _is(self.innermost, "MMST"):
            raise UsageError(
                "MMST cannot be drawn: Jumanji 1.1's viewer leaves its graph outside the picture."
            )
        return frames.plotted(lambda: self.unwrapped.render(state))


def _ranges(spec: UserObject, key: str) -> Iterator[tuple[str, tuple[Array, Array]]]:
    """Of the integers within `spec` that stand for kinds or places."""
    if hasattr(spec, "minimum") and jnp.issubdtype(spec.dtype, jnp.integer):
        is_few = int(np.max(spec.maximum)) - int(np.min(spec.minimum)) < _MOST_VALUES
        if is_few and not is_mask(key) and key not in ("step", "step_count"):
            yield key, (spec.minimum, spec.maximum)
    for name, part in getattr(spec, "_specs", {}).items():
        yield from _ranges(part, joined(key, name))
