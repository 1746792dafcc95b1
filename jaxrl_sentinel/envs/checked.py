"""Holds a user's environment to the `Env` protocol, so that a mistake is named before training starts."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, PRNGKeyArray
from numpy.typing import ArrayLike

from jaxrl_sentinel import user_code
from jaxrl_sentinel.aliases import PyTree, UserObject
from jaxrl_sentinel.envs import lanes
from jaxrl_sentinel.envs.base import Env, Spec, TimeStep
from jaxrl_sentinel.envs.lanes import choice
from jaxrl_sentinel.envs.packing import MASK, is_mask, joined, require_unprivileged
from jaxrl_sentinel.envs.starts import Resets
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.sentinel import logic

Step = Callable[[PyTree, Array], tuple[PyTree, TimeStep]]


class Rules(NamedTuple):
    """How the trainer steps and restarts an environment, beyond what its `reset` and `step` say.

    All but the last are the run's settings of the same name.
    """

    action_repeat: int = 1
    resets: Resets = "fresh"
    reset_every: int | None = None
    keeps_steps: bool = False
    """Whether the steps that made a non-finite value are kept, for replaying them."""


def _repeated(
    step: Step, count: int, state: PyTree, action: Array, like: TimeStep
) -> tuple[PyTree, TimeStep]:
    """`count` steps with one action. As in Brax, the rewards are summed and the metrics are the last step's.

    Steps after the end of the episode change nothing. `like` has the shapes of a time step.
    """

    def once(before: tuple[PyTree, TimeStep], _: None) -> tuple[tuple[PyTree, TimeStep], None]:
        state, so_far = before
        state, now = step(state, action)
        after = state, now._replace(reward=so_far.reward + now.reward)
        return jax.tree.map(lambda old, new: jnp.where(so_far.terminated, old, new), before, after), None

    nothing = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), like)
    return lax.scan(once, (state, nothing), length=count)[0]


class CheckedEnv:
    """An `Env` whose state keeps its types from step to step, and whose time steps hold only arrays."""

    rules = Rules()
    stored_obs: str | None = None
    """The path of a copy of the observation in the state, if the library always keeps one."""
    left_unchecked: str | None = None
    """For the user: a part of the environment that `check_logic` cannot see."""
    _reads_masks = True

    def __init__(self, env: Env, dtype: str = "float32", name: str | None = None) -> None:
        self.unwrapped: UserObject = env
        self.dtype, self._name = dtype, name or type(env).__name__
        self.changed_by_tracing = logic.first_tracing(env, self._trace)

    def _as_env(self) -> Env:
        """What a subclass overrides, to adapt the environment of a library."""
        return self.unwrapped

    def _trace(self) -> tuple[jax.stages.Traced, jax.stages.Traced]:
        self._env = env = self._as_env()
        self.spec = normal_form(getattr(env, "spec", None), self._name, self._reads_masks)
        # Under jit, the programs on one mesh share a trace of the simulator.
        self._reset, self._step = jax.jit(self._checked_reset), jax.jit(self._checked_step)
        with user_code.blamed(f"{self._name}.reset"):
            self.traced_reset = self._reset.trace(jax.eval_shape(jax.random.key, 0))
            state, _ = self.traced_reset.out_info
        action = self.spec.actions.idle(dtype=self.dtype)
        with user_code.blamed(f"{self._name}.step"):
            # A 0 from `reset` may be a float after a step. Widen the types until steps stop changing them.
            state = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), state)
            while True:
                self._types = [leaf.dtype for leaf in jax.tree.leaves(state)]
                self.traced_step = self._step.trace(state, action)
                state, step = self.traced_step.out_info
                if [leaf.dtype for leaf in jax.tree.leaves(state)] == self._types:
                    break
        self.metric_names = tuple(step.metrics)
        self.has_untried_lanes = not hasattr(env, "vmap") and choice.suits(self.traced_step.jaxpr)
        self.vmap = getattr(env, "vmap", lanes.vmap if self.has_untried_lanes else jax.vmap)
        self.step_arguments = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (state, action))
        return self.traced_reset, self.traced_step

    @classmethod
    def of(cls, env: Env, dtype: str = "float32") -> "CheckedEnv":
        return env if isinstance(env, CheckedEnv) else CheckedEnv(env, dtype)

    @property
    def in_lanes(self) -> bool:
        return self.vmap is lanes.vmap

    def batched_by(self, vmap: Callable[..., Callable[..., PyTree]]) -> "CheckedEnv":
        env = copy.copy(self)
        env.vmap = vmap
        return env

    def without_masks(self) -> "CheckedEnv":
        if not self.spec.masked:
            return self
        env = copy.copy(self)
        env._reads_masks = False
        env._trace()
        return env

    def under(self, rules: Rules) -> "CheckedEnv":
        if self.spec.masked and rules.action_repeat > 1:
            raise UsageError(f"With an {MASK}, action_repeat must be 1: a repeated action may not be legal.")
        env = copy.copy(self)
        env.rules = rules
        return env

    def reset(self, key: PRNGKeyArray) -> tuple[PyTree, TimeStep]:
        state, first = self._reset(key)
        leaves, structure = jax.tree.flatten(state)
        metrics = {name: first.metrics.get(name, jnp.zeros((), self.dtype)) for name in self.metric_names}
        state = jax.tree.unflatten(structure, map(jnp.asarray, leaves, self._types))
        return state, first._replace(metrics=metrics)

    def step(self, state: PyTree, action: Array) -> tuple[PyTree, TimeStep]:
        if self.rules.action_repeat == 1:
            return self._step(state, action)
        return _repeated(self._step, self.rules.action_repeat, state, action, self.traced_step.out_info[1])

    def timed_out(self, state: PyTree) -> Bool[Array, ""]:
        """Whether an episode that terminated in `state` only met a time limit of the environment's own."""
        return jnp.array(False)

    def restart(
        self, previous: PyTree, start: PyTree, cached: Bool[Array, ""], broken: Bool[Array, ""]
    ) -> PyTree:
        """The first state of the episode after the one that ended in `previous`.

        `start` is from `reset`; it is `cached` if the last episode began there too. That episode is `broken`
        if it was quarantined.
        """
        return start

    def check_logic(self, plays: bool) -> logic.LogicReport:
        """Unless it `plays` the start of some episodes, it compiles nothing."""
        traces = logic.Traces(
            self.traced_reset,
            self.traced_step,
            (self._checked_reset, self._checked_step),
            self.unwrapped,
            logic.OwnCode(self._classes()),
            self.stored_obs,
            lambda action, obs: self.spec.made_legal(np.asarray(action)[None], np.asarray(obs)[None])[0],
        )
        return logic.check_traces(traces, self.changed_by_tracing, self.actions_from if plays else None)

    def actions_from(self, numbers: np.ndarray) -> np.ndarray:
        """From numbers between -1 and 1, whose last axes have the shape of an action."""
        _, action = self.step_arguments
        leading = numbers.shape[: numbers.ndim - len(action.shape)]
        flat = numbers.reshape(*leading, *([action.size] if action.shape else []))
        return self.spec.actions.spanning(flat).astype(action.dtype)

    def _classes(self) -> list[object]:
        """Those that the environment is written in."""
        return list(type(self.unwrapped).__mro__)

    def as_source(self) -> str:
        """Python that defines `reset(key)` and `step(state, action)` from an `env`, without this package.

        Each returns the state, and anything else that the environment gives.
        """
        return "reset, step = env.reset, env.step"

    def _checked_reset(self, key: PRNGKeyArray) -> tuple[PyTree, TimeStep]:
        return self._checked(self._env.reset(key), "reset")

    def _checked_step(self, state: PyTree, action: Array) -> tuple[PyTree, TimeStep]:
        # The copy is for a `step` that changes its argument's dictionaries in place, as Brax's do.
        after, step = self._checked(self._env.step(jax.tree.map(lambda leaf: leaf, state), action), "step")
        changed = sorted(_layout(state) ^ _layout(after))
        if changed:
            raise UsageError(
                f"reset and step must return states of the same layout, but differ in {', '.join(changed)}."
            )
        return jax.tree.map(lambda new, old: jnp.asarray(new, jnp.result_type(new, old)), after, state), step

    def _checked(self, result: object, method: str) -> tuple[PyTree, TimeStep]:
        source = f"{self._name}.{method}"
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], TimeStep)):
            raise UsageError(f"{source} must return a pair: the state, and a js.TimeStep.")
        state, (obs, reward, terminated, metrics, mask) = result
        if not self._reads_masks:
            mask = None
        elif mask is not None and not self.spec.masked:
            if not self.spec.discrete or method == "step":
                reason = "reset gives none" if self.spec.discrete else "the actions are not discrete"
                raise UsageError(f"{source} gives an {MASK}, but {reason}.")
            self.spec = self.spec._replace(masked=True)
        obs = self.spec.packed(obs, mask)
        if obs.shape != self.spec.packed_shape:
            raise UsageError(
                f"{source} gives an observation of shape {obs.shape}, but the spec says "
                f"{self.spec.observation_shape}."
            )
        for name, value in [("reward", reward), ("terminated", terminated), *metrics.items()]:
            if jnp.shape(value):
                raise UsageError(f"{source} must give a scalar for {name}, not the shape {jnp.shape(value)}.")
        # A NaN `terminated` is neither true nor false. It spoils the reward, so the episode is quarantined.
        if jnp.issubdtype(jnp.result_type(terminated), jnp.floating):
            reward = jnp.where(jnp.isfinite(terminated), reward, terminated)
        return state, TimeStep(
            obs.astype("uint8" if self.spec.observation_dtype == "uint8" else self.dtype),
            jnp.asarray(reward, self.dtype),
            jnp.asarray(terminated) != 0,
            {name: jnp.asarray(value, self.dtype) for name, value in metrics.items()},
        )


def normal_form(spec: object, name: str, reads_masks: bool = True) -> Spec:
    """The spec in plain Python values, as a run folder stores it, with a dictionary's shapes in `parts`."""
    if not isinstance(spec, Spec):
        raise UsageError(f"{name} needs a `spec` attribute that is a js.Spec, beside `reset` and `step`.")
    with user_code.blamed(f"Reading {name}.spec"):
        shape, parts = spec.observation_shape, spec.parts
        masked = reads_masks and spec.masked
        if isinstance(shape, Mapping):
            shapes = dict(_shapes(shape))
            masked = masked or (reads_masks and bool(spec.discrete) and any(map(is_mask, shapes)))
            parts = {key: shapes[key] for key in sorted(shapes) if not (masked and is_mask(key))}
            shape = sum(map(math.prod, parts.values()))
        if parts is not None:
            require_unprivileged(parts)
        has_parts = spec.discrete and isinstance(spec.action_size, tuple | list | np.ndarray)
        sizes = list(spec.action_size) if has_parts else [spec.action_size]
        if not sizes or not all(isinstance(size, int | np.integer) and size > 0 for size in sizes):
            raise UsageError(
                f"{name}.spec.action_size must be a positive integer, or with discrete=True a tuple of them, "
                f"not {spec.action_size!r}."
            )
        low, high = spec.actions.plain_bounds(name)
        dtype = np.dtype(spec.observation_dtype).name
        size = _shape(sizes) if has_parts else int(spec.action_size)
        flags = map(bool, (masked, has_parts and spec.joint, spec.empty_masks, spec.boards))
        return Spec(_shape(shape), size, bool(spec.discrete), dtype, low, high, parts, spec.choices, *flags)


def _shapes(given: PyTree, key: str = "") -> Iterator[tuple[str, tuple[int, ...]]]:
    """By key, from dictionaries and tuples of shapes."""
    if isinstance(given, Mapping):
        for name, shape in given.items():
            yield from _shapes(shape, joined(key, name))
    elif isinstance(given, tuple | list) and any(isinstance(x, tuple | list | Mapping) for x in given):
        yield from _shapes(dict(enumerate(given)), key)
    else:
        yield key, _shape(given)


def _shape(given: ArrayLike) -> tuple[int, ...]:
    return tuple(map(int, np.ravel(given)))


def _layout(state: PyTree) -> set[str]:
    return {
        f"state{jax.tree_util.keystr(keys)} {jnp.shape(x)}" for keys, x in jax.tree.leaves_with_path(state)
    }
