"""Brax environments, bundled or a user's own, behind the `Env` protocol."""

import inspect
import re
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from jaxrl_sentinel.envs import brax_setup, lanes, user_code
from jaxrl_sentinel.envs.base import Spec, TimeStep, is_privileged
from jaxrl_sentinel.envs.physics import Remodelled
from jaxrl_sentinel.errors import UsageError, unknown

BACKENDS = ("generalized", "mjx", "positional", "spring")

BUNDLED: dict[str, tuple[str, ...]] = {
    "ant": BACKENDS,
    "fast": (),
    "halfcheetah": BACKENDS,
    "hopper": BACKENDS,
    "humanoid": BACKENDS,
    "humanoidstandup": BACKENDS,
    "inverted_double_pendulum": BACKENDS,
    "inverted_pendulum": BACKENDS,
    "pusher": BACKENDS,
    "reacher": BACKENDS,
    "swimmer": ("generalized",),
    "walker2d": BACKENDS,
}
"""Brax's environments and the backends that each supports. `fast` has no physics."""

_MANY_ITERATIONS, _FEW_FREEDOMS = 50, 6


class BraxEnv:
    """Adapts a `brax.envs.Env`. If it sets `num_discrete_actions`, its action is an integer below that."""

    def __init__(self, env: Any, dtype: str = "float32") -> None:
        self.unwrapped, self._dtype = env, dtype
        self.vmap: Any = lanes.vmap if _gains_from_lanes(env) else jax.vmap
        # Under jit, the programs on one mesh share a trace of the simulator.
        self._reset, self._step = jax.jit(env.reset), jax.jit(self._typed_step)
        with user_code.blamed(f"{type(env).__name__}.reset"):
            state = jax.eval_shape(self._reset, jax.ShapeDtypeStruct((2,), jnp.uint32))
            self.spec = _spec(env, state)
        action = jnp.int32(0) if self.spec.discrete else jnp.zeros(self.spec.action_size, dtype)
        with user_code.blamed(f"{type(env).__name__}.step"):
            # A 0 from `reset` may be a float after a step. Widen the types until steps stop changing them.
            state = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), state)
            self._types: list[Any] = []
            while (types := [leaf.dtype for leaf in jax.tree.leaves(state)]) != self._types:
                state, self._types = jax.eval_shape(self._step, state, action), types

    def reset(self, key: PRNGKeyArray) -> tuple[Any, TimeStep]:
        # Brax environments are written for raw keys, and many keep one in their state.
        leaves, structure = jax.tree.flatten(self._reset(jax.random.key_data(key)))
        state = jax.tree.unflatten(structure, map(jnp.asarray, leaves, self._types))
        return state, _time_step(state, self.spec, self._dtype)

    def step(self, state: Any, action: Array) -> tuple[Any, TimeStep]:
        state = self._step(state, action)
        return state, _time_step(state, self.spec, self._dtype)

    def _typed_step(self, state: Any, action: Array) -> Any:
        """Brax's `step` changes its argument's dicts in place, and may return types that `reset` did not."""
        after = self.unwrapped.step(jax.tree.map(lambda leaf: leaf, state), action)
        if changed := sorted(_layout(state) ^ _layout(after)):
            raise UsageError(
                f"reset and step must return states of the same layout, but differ in {', '.join(changed)}."
            )
        return jax.tree.map(_widened, after, state)


class Options(NamedTuple):
    solver_iterations: int | None = None
    randomization_fn: Any = None
    dtype: str = "float32"

    def adapt(self, env: Any, model: str) -> BraxEnv:
        """`model` is the attribute that holds the environment's physics."""
        if self.solver_iterations is not None or self.randomization_fn is not None:
            if not hasattr(env.unwrapped, model):
                raise UsageError(f"{type(env).__name__} has no `{model}`, so its physics cannot be changed.")
            randomize = user_code.obtain("randomization_fn", self.randomization_fn)
            env = Remodelled(env, model, self.solver_iterations, randomize)
        return BraxEnv(env, self.dtype)


def load(env: Any, backend: str | None = None, options: Options | None = None) -> BraxEnv:
    """`env` is a Brax name, `module:attr`, `file.py:attr`, or an instance, class or factory."""
    named = isinstance(env, str) and not user_code.is_reference(env)
    if named and re.search(r"-v\d+$", env):
        raise UsageError(f"{env} is not one of Brax's environments. Set the library to envpool or gymnasium.")
    if named and env not in BUNDLED and "brax.envs" not in sys.modules:  # so nothing else is registered
        raise unknown("environment", env, BUNDLED)
    envs = brax_setup.import_envs()
    label = user_code.label(env)
    if isinstance(env, str):
        env = _registered(envs, env, backend) if named else user_code.load(env)
    with brax_setup.quiet(), user_code.blamed(f"Making {label}"):
        if callable(env) and not isinstance(env, envs.Env):
            env = env(**_backend_argument(env, backend, label))
        elif backend not in (None, getattr(env, "backend", None)):
            raise UsageError(f"{label} is already made, so its backend cannot be changed to {backend}.")
        if not isinstance(env, envs.Env):
            raise UsageError(f"{label} gives a {type(env).__name__}, not a brax.envs.Env.")
        _refuse_training_wrappers(envs, env)
        options = options or Options()
        if options.solver_iterations is not None and env.backend != "mjx":
            raise UsageError("solver_iterations is a setting of the mjx backend.")
        if options.randomization_fn == "default":
            raise UsageError("Brax has no default randomization_fn. Give your own, as file.py:name.")
        return options.adapt(env, model="sys")


def _gains_from_lanes(env: Any) -> bool:
    """Short vectors do, and so does a small solver with iterations to spare. Larger matrices lose."""
    if jax.default_backend() != "cpu" or not hasattr(env, "sys"):
        return False
    if env.backend == "generalized":
        return bool(env.sys.solver_iterations >= _MANY_ITERATIONS and env.sys.qd_size() <= _FEW_FREEDOMS)
    return env.backend in ("positional", "spring")


def _registered(envs: ModuleType, name: str, backend: str | None) -> Any:
    if name not in envs._envs:
        raise unknown("environment", name, envs._envs)
    if backend is not None and backend not in BACKENDS:
        raise unknown("backend", backend, BACKENDS)
    if backend is not None and backend not in (BUNDLED.get(name) or BACKENDS):
        raise UsageError(f"{name} runs only on the {' or '.join(BUNDLED[name])} backend.")
    return envs._envs[name]


def _backend_argument(factory: Any, backend: str | None, label: str) -> dict[str, str]:
    if backend is None:
        return {}
    try:
        inspect.signature(factory).bind_partial(backend=backend)
    except TypeError:
        raise UsageError(f"A backend was given, but {label} takes no `backend` argument.") from None
    return {"backend": backend}


def _refuse_training_wrappers(envs: ModuleType, env: Any) -> None:
    while isinstance(env, envs.Wrapper):
        if isinstance(
            env, envs.training.AutoResetWrapper | envs.training.VmapWrapper | envs.training.EpisodeWrapper
        ):
            raise UsageError(
                f"The environment is inside Brax's {type(env).__name__}, but the trainer batches, limits and "
                "resets episodes itself. Use brax.envs.get_environment in place of brax.envs.create."
            )
        env = env.env


def _spec(env: Any, state: Any) -> Spec:
    entries = state.obs if isinstance(state.obs, Mapping) else {"": state.obs}
    if not all(hasattr(entry, "shape") for entry in entries.values()):
        raise UsageError("The observation must be an array, or a flat dictionary of arrays.")
    if all(map(is_privileged, entries)):
        raise UsageError(f"The policy would see nothing: all of {list(entries)} are privileged.")
    if state.reward.shape or state.done.shape:
        raise UsageError(f"reward and done must be scalars, not {state.reward.shape} and {state.done.shape}.")
    choices = getattr(env, "num_discrete_actions", None)
    parts = None if "" in entries else {key: entries[key].shape for key in sorted(entries)}
    shape = state.obs.shape if parts is None else (sum(entry.size for entry in entries.values()),)
    return Spec(shape, int(choices or env.action_size), discrete=bool(choices), parts=parts)


def _layout(state: Any) -> set[str]:
    return {
        f"state{jax.tree_util.keystr(keys)} {jnp.shape(x)}" for keys, x in jax.tree.leaves_with_path(state)
    }


def _widened(new: Any, old: Array) -> Array:
    """`new` in a strong type that holds both, so that states can be carried through a loop and stored."""
    return jnp.asarray(new, jnp.result_type(new, old))


def _time_step(state: Any, spec: Spec, dtype: str) -> TimeStep:
    metrics = {
        name: jnp.asarray(x, dtype) for name, x in state.metrics.items() if getattr(x, "shape", None) == ()
    }
    # A NaN `done` is neither true nor false. It spoils the reward, so that the episode is quarantined.
    reward = jnp.where(jnp.isfinite(state.done), state.reward, state.done)
    return TimeStep(
        spec.packed(state.obs).astype(dtype), jnp.asarray(reward, dtype), state.done != 0, metrics
    )
