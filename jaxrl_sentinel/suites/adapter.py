"""What gymnax, Jumanji and Pgx share: an environment of theirs as a `js.Env`, and the settings to train it.

Each library ends its own episodes, so the adapter keeps apart a real end and a time limit.
"""

import abc
import inspect
import math
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, PRNGKeyArray

from jaxrl_sentinel import user_code
from jaxrl_sentinel.algorithms.config import WHOLE_RUN, Preset
from jaxrl_sentinel.algorithms.policy import Policy
from jaxrl_sentinel.aliases import PyTree, UserObject
from jaxrl_sentinel.envs.base import Env, Spec, TimeStep
from jaxrl_sentinel.envs.checked import CheckedEnv
from jaxrl_sentinel.envs.packing import WHOLE, entries, is_mask
from jaxrl_sentinel.errors import UsageError, unknown
from jaxrl_sentinel.networks import is_board
from jaxrl_sentinel.suites import frames, video
from jaxrl_sentinel.suites.base import Loaded, Request, Suite, is_name
from jaxrl_sentinel.suites.construction import Configurable

NO_LIMIT = 100_000
"""The `episode_length` of a task that has no time limit, so that an evaluation is sure to end."""

Ranges = Mapping[str, tuple[ArrayLike, ArrayLike]]
"""The lowest and highest values of the entries of an observation that are to be one-hot, by key."""


class State(NamedTuple):
    own: PyTree
    """The library's."""
    key: PRNGKeyArray
    timed_out: Bool[Array, ""]


class Adapter(CheckedEnv, abc.ABC):
    """`unwrapped` is the library's environment."""

    time_limit: int | None = None
    """The number of steps after which the environment ends an episode by itself."""

    @abc.abstractmethod
    def describe(self, obs: PyTree) -> Spec:
        """From the shapes of an observation."""

    @abc.abstractmethod
    def start(self, key: PRNGKeyArray) -> tuple[PyTree, TimeStep]: ...

    @abc.abstractmethod
    def advance(self, key: PRNGKeyArray, state: PyTree, action: Array) -> tuple[PyTree, TimeStep, ArrayLike]:
        """The step's `terminated` is a real end. The last result says whether time is up."""

    @abc.abstractmethod
    def frame(self, state: PyTree) -> np.ndarray:
        """A `[height, width, 3]` uint8 picture of the library's state."""

    def timed_out(self, state: State) -> Bool[Array, ""]:
        return state.timed_out

    def _classes(self) -> list[object]:
        return [kind for env in layers(self.unwrapped) for kind in type(env).__mro__]

    def _as_env(self) -> Env:
        start = jax.jit(self.start)

        def reset(key: PRNGKeyArray) -> tuple[State, TimeStep]:
            key, own_key = jax.random.split(key)
            own, first = start(own_key)
            return State(own, key, jnp.array(False)), first

        def step(state: State, action: Array) -> tuple[State, TimeStep]:
            key, own_key = jax.random.split(state.key)
            own, step, is_up = self.advance(own_key, state.own, action)
            timed_out = jnp.logical_and(is_up, jnp.logical_not(step.terminated))
            return State(own, key, timed_out), step._replace(terminated=step.terminated + timed_out)

        with user_code.blamed(f"{self._name}.reset"):
            spec = self.describe(jax.eval_shape(start, jax.eval_shape(jax.random.key, 0))[1].obs)
        return types.SimpleNamespace(spec=spec, reset=reset, step=step)


def spec_for(obs: PyTree, ranges: Ranges, **actions: Any) -> Spec:
    """For observations with the shapes of `obs`. An integer with a range is one-hot, along its channels."""
    shapes, choices = {key: jnp.shape(x) for key, x in entries(obs)}, {}
    # A wrapper may have scaled an entry, and still hand on the range that it had.
    integers = {key for key, x in entries(obs) if jnp.issubdtype(x.dtype, jnp.integer)}
    for key in sorted(integers & ranges.keys()):
        low, high, shape = int(np.min(ranges[key][0])), int(np.max(ranges[key][1])), shapes[key]
        choices[key] = {"low": np.full(shape, low).tolist(), "high": np.full(shape, high).tolist()}
        kept = () if key == WHOLE else shape[:2]
        shapes[key] = (*kept, math.prod(shape[len(kept) :]) * (high - low + 1))
    boards = any(is_board(shape) for key, shape in shapes.items() if not is_mask(key))
    return Spec(shapes.get(WHOLE, shapes), choices=choices or None, boards=boards, **actions)


def layers(env: UserObject) -> list[UserObject]:
    """The wrappers, outermost first, and then what they wrap."""
    return [env, *layers(env._env)] if "_env" in getattr(env, "__dict__", ()) else [env]


def rewrapped(wrappers: list[UserObject], inner: UserObject) -> UserObject:
    """Copies of these wrappers, outermost first, around another environment."""
    for wrapper in reversed(wrappers):
        inner = copied(wrapper, type(wrapper), _env=inner)
    return inner


def require_no_bound_step(resetting: list[UserObject]) -> None:
    """A `step` that was bound earlier, as by `jax.jit(env.step)`, is the original's, and still resets."""
    for holder in resetting:
        for name, value in vars(holder).items():
            method = (
                inspect.unwrap(value, stop=inspect.ismethod) if name != "_env" and callable(value) else None
            )
            if (
                inspect.ismethod(method)
                and method.__name__ == "step"
                and any(method.__self__ is x for x in resetting)
            ):
                raise UsageError(
                    f"{type(holder).__name__}.{name} holds a step that resets by itself, which hides an "
                    "episode's last observation. Call self._env.step itself, which the trainer compiles."
                )


def copied(env: UserObject, kind: type, **attributes: object) -> UserObject:
    """`copy.copy` cannot be used on a wrapper that hands every unknown attribute on."""
    made: UserObject = object.__new__(kind)
    made.__dict__.update(vars(env), **attributes)
    return made


_PPO: Preset = {
    "steps": 500_000,
    "decay_steps": WHOLE_RUN,
    "num_envs": 64,
    "unroll_length": 32,
    "batch_size": 8,
    "num_minibatches": 8,
    "discounting": 0.99,
    "learning_rate": 2e-3,
    "entropy_cost": 1e-2,
    "clipping_epsilon": 0.2,
    "normalize_rewards": True,
    "policy_hidden_sizes": (64, 64),
    "value_hidden_sizes": (64, 64),
}
_FOR_A_GAME: Preset = {"steps": 1_000_000, "num_updates_per_batch": 2}
_FOR_A_GAME_ON_ACCELERATOR: Preset = {"steps": 20_000_000, "num_envs": 1024, "batch_size": 128}


class AdaptedSuite(Suite):
    Config = Configurable
    title: str
    """The library's name, as it spells it."""

    @abc.abstractmethod
    def make(self, env: UserObject, request: Request) -> Loaded:
        """With an `Adapter` as its `env`."""

    def is_game(self, env: str) -> bool:
        """Whether the task needs more steps than one of classic control."""
        return True

    def preset(self, env: str, algo: str, accelerator: bool) -> Preset:
        self.require_known(env)
        preset: Preset = {"episode_length": None, "num_eval_envs": 64}
        if algo == "ppo":
            preset |= _PPO
        if algo == "ppo" and self.is_game(env):
            preset |= _FOR_A_GAME | (_FOR_A_GAME_ON_ACCELERATOR if accelerator else {})
        return preset

    def load(self, env: UserObject, request: Request) -> Loaded:
        self.require_known(env)
        loaded = self.make(env, request)
        limit, asked = loaded.env.time_limit, request.episode_length
        if limit and asked and asked > limit:
            note = (
                f"episode_length is {asked}, but {user_code.label(env)} still ends each episode after "
                f"{limit} steps. For longer ones, raise its own limit with env_config."
            )
            loaded = loaded._replace(notes=(*loaded.notes, note))
        return loaded._replace(settings={"episode_length": limit or NO_LIMIT}, source=None)

    def render(self, env: Adapter, policy: Policy, path: Path, seed: int, steps: int) -> None:
        video.save(frames.on_device(env, policy, seed, steps, lambda state: env.frame(state.own)), path)

    def require_known(self, env: UserObject) -> None:
        if is_name(env) and env not in self.names():
            raise unknown(f"{self.title} environment", env, self.names())
