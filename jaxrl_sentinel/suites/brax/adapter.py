"""A Brax or Playground environment as a `js.Env`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PRNGKeyArray

from jaxrl_sentinel import user_code
from jaxrl_sentinel.envs import lanes
from jaxrl_sentinel.envs.base import Spec, TimeStep
from jaxrl_sentinel.envs.checked import CheckedEnv
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.suites.base import inherits
from jaxrl_sentinel.suites.brax import batching, renames, restarts
from jaxrl_sentinel.suites.brax.physics import Remodelled

_TIME_OUT = (
    "An episode that ends with info['time_out'] counts as truncated, as with Brax's bootstrap_on_timeout. "
    "--no-bootstrap-on-timeout turns that off."
)
_SOURCE = """

def reset(key):
    state = env.reset(jax.random.key_data(key)){counters}
    return state, None


def step(state, action):
    return env.step(state, action), None"""


class BraxEnv(CheckedEnv):
    """Adapts a `brax.envs.Env`. If it sets `num_discrete_actions`, its action is an integer below that."""

    def __init__(self, env: Any, options: "Options") -> None:
        super().__init__(_Translated(env, options.wrapped), options.dtype, type(env).__name__)
        self.unwrapped, self._options = env, options
        self.vmap = lanes.vmap if batching.gains_from_lanes(env) else jax.vmap
        self._reads_time_out = options.bootstrap_on_timeout
        if self._reads_time_out is None:  # Brax's own pendulum sets `time_out` when its pole falls
            self._reads_time_out = not inherits(
                type(env.unwrapped), "brax.envs.inverted_pendulum", "InvertedPendulum"
            )
        self._kept = restarts.keys_to_keep(options.keep_info, self.traced_step.out_info[0].info)

    @property
    def frame_seconds(self) -> float:
        return self.unwrapped.dt * self.rules.action_repeat

    @property
    def notes(self) -> tuple[str, ...]:
        unasked = self._reads_time_out and self._options.bootstrap_on_timeout is None
        return (_TIME_OUT,) if unasked and "time_out" in self.traced_step.out_info[0].info else ()

    def timed_out(self, state: Any) -> Bool[Array, ""]:
        return jnp.asarray(state.info.get("time_out", 0) if self._reads_time_out else 0) > 0

    def restart(self, previous: Any, start: Any, cached: Bool[Array, ""], broken: Bool[Array, ""]) -> Any:
        start = restarts.with_kept_info(previous, start, self._kept, broken)
        return restarts.as_wrapped(previous, start, cached) if self._options.wrapped else start

    def as_source(self) -> str:
        changes = self.unwrapped.as_source() if isinstance(self.unwrapped, Remodelled) else ""
        return changes + _SOURCE.format(counters=restarts.COUNTERS_SOURCE * self._options.wrapped)


class Options(NamedTuple):
    solver_iterations: int | None = None
    randomization_fn: Any = None
    dtype: str = "float32"
    keep_info: tuple[str, ...] = ()
    bootstrap_on_timeout: bool | None = None
    wrapped: bool = False
    """Whether `info` is treated as in the training wrappers of Brax and Playground."""
    num_envs: int = 1

    def adapt(self, env: Any, model: str) -> BraxEnv:
        """`model` is the attribute that holds the environment's physics."""
        if self.solver_iterations is not None or self.randomization_fn is not None:
            if not hasattr(env.unwrapped, model):
                raise UsageError(f"{type(env).__name__} has no `{model}`, so its physics cannot be changed.")
            randomize = user_code.obtain("randomization_fn", self.randomization_fn)
            env = Remodelled(env, model, self.solver_iterations, randomize, self.num_envs)
        return BraxEnv(env, self)


class _Translated:
    """Brax's one `State` as a state and a `TimeStep`."""

    def __init__(self, env: Any, counts: bool) -> None:
        self._env, self._reset, self._counts = env, jax.jit(renames.in_place()(env.reset)), counts
        with user_code.blamed(f"{type(env).__name__}.reset"):
            self.spec = _spec(env, jax.eval_shape(self._reset, jax.ShapeDtypeStruct((2,), "uint32")))

    def reset(self, key: PRNGKeyArray) -> tuple[Any, TimeStep]:
        # Brax environments are written for raw keys, and many keep one in their state.
        state = self._reset(jax.random.key_data(key))
        return _with_time_step(restarts.with_counters(state) if self._counts else state)

    def step(self, state: Any, action: Array) -> tuple[Any, TimeStep]:
        with renames.in_place():
            state = self._env.step(state, action)
        return _with_time_step(restarts.counted(state) if self._counts else state)


def _with_time_step(state: Any) -> tuple[Any, TimeStep]:
    metrics = {name: x for name, x in state.metrics.items() if _is_scalar(x)}
    return state, TimeStep(state.obs, state.reward, state.done, metrics)


def _is_scalar(x: Any) -> bool:
    return isinstance(x, int | float) or getattr(x, "shape", None) == ()


def _spec(env: Any, state: Any) -> Spec:
    entries = state.obs.values() if isinstance(state.obs, Mapping) else [state.obs]
    if not all(hasattr(entry, "shape") for entry in entries):
        raise UsageError("The observation must be an array, or a flat dictionary of arrays.")
    if state.reward.shape or state.done.shape:
        raise UsageError(f"reward and done must be scalars, not {state.reward.shape} and {state.done.shape}.")
    choices = getattr(env, "num_discrete_actions", None)
    return Spec(jax.tree.map(lambda x: x.shape, state.obs), int(choices or env.action_size), bool(choices))
