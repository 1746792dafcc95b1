"""Brax environments, bundled or a user's own, behind the `Env` protocol."""

import contextlib
import importlib.metadata
import inspect
import io
import warnings
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from jaxrl_sentinel.envs import user_code
from jaxrl_sentinel.envs.base import Spec, TimeStep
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

_INSTALL = "In the project's folder, run: pip install '.[brax]'"


class BraxEnv:
    """Adapts a `brax.envs.Env`. If it has a `num_actions` attribute, its action is an integer below that."""

    def __init__(self, env: Any) -> None:
        self.unwrapped = env
        # Under jit the simulator is traced once, however many programs contain it.
        self._reset, self._step = jax.jit(env.reset), jax.jit(self._typed_step)
        with user_code.blamed(f"{type(env).__name__}.reset"):
            state = jax.eval_shape(self._reset, jax.ShapeDtypeStruct((2,), jnp.uint32))
            self.spec = _spec(env, state)
        shape, dtype = ((), jnp.int32) if self.spec.discrete else ((self.spec.action_size,), jnp.float32)
        with user_code.blamed(f"{type(env).__name__}.step"):
            jax.eval_shape(
                lambda key, a: self.step(self.reset(key)[0], a), jax.random.key(0), jnp.zeros(shape, dtype)
            )

    def reset(self, key: PRNGKeyArray) -> tuple[Any, TimeStep]:
        # Brax environments are written for raw keys, and many keep one in their state.
        state = self._reset(jax.random.key_data(key))
        state = state.replace(reward=jnp.asarray(state.reward, float), done=jnp.asarray(state.done, float))
        state = _cast(state, state)
        return state, _time_step(state)

    def step(self, state: Any, action: Array) -> tuple[Any, TimeStep]:
        state = self._step(state, action)
        return state, _time_step(state)

    def _typed_step(self, state: Any, action: Array) -> Any:
        """Brax's `step` changes its argument's dicts in place, and may return types that `reset` did not."""
        after = self.unwrapped.step(jax.tree.map(lambda leaf: leaf, state), action)
        if changed := sorted(_layout(state) ^ _layout(after)):
            raise UsageError(
                f"reset and step must return states of the same layout, but differ in {', '.join(changed)}."
            )
        return _cast(after, state)


def load(env: Any, backend: str | None = None) -> BraxEnv:
    """`env` is a Brax name, `module:attr`, `file.py:attr`, or an instance, class or factory."""
    envs = _import_brax()
    label = env if isinstance(env, str) else getattr(env, "__name__", type(env).__name__)
    if isinstance(env, str):
        env = user_code.load(env) if user_code.is_reference(env) else _registered(envs, env, backend)
    with _quiet(), user_code.blamed(f"Making {label}"):
        if callable(env) and not isinstance(env, envs.Env):
            env = env(**_backend_argument(env, backend, label))
        if not isinstance(env, envs.Env):
            raise UsageError(f"{label} gives a {type(env).__name__}, not a brax.envs.Env.")
        _refuse_training_wrappers(envs, env)
        return BraxEnv(env)


def _import_brax() -> ModuleType:
    try:
        if int(importlib.metadata.version("mujoco").split(".")[0]) >= 4:
            raise UsageError(f"Brax does not work with MuJoCo 4. {_INSTALL}")
        with _quiet(), contextlib.redirect_stdout(io.StringIO()):  # MJX prints that Warp is not installed
            return importlib.import_module("brax.envs")
    except ImportError as error:
        raise UsageError(f"The brax extra is not installed ({error}). {_INSTALL}") from error


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Brax and its dependencies warn about their own upkeep, which a user can do nothing about."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*(not actively being maintained|no longer maintained)")
        yield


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
    if not hasattr(state.obs, "shape"):
        raise UsageError(f"The observation must be one array, not a {type(state.obs).__name__}.")
    if state.reward.shape or state.done.shape:
        raise UsageError(f"reward and done must be scalars, not {state.reward.shape} and {state.done.shape}.")
    choices = getattr(env, "num_actions", None)
    return Spec(state.obs.shape, int(choices or env.action_size), discrete=bool(choices))


def _layout(state: Any) -> set[str]:
    return {
        f"state{jax.tree_util.keystr(keys)} {jnp.shape(x)}" for keys, x in jax.tree.leaves_with_path(state)
    }


def _cast(tree: Any, like: Any) -> Any:
    """Gives every leaf a fixed, strong type, so that states can be carried through a loop and stored."""
    return jax.tree.map(lambda x, y: jnp.asarray(x, y.dtype), tree, like)


def _time_step(state: Any) -> TimeStep:
    metrics = {name: jnp.float32(x) for name, x in state.metrics.items() if getattr(x, "shape", None) == ()}
    # A NaN `done` is neither true nor false. It spoils the reward, so that the episode is quarantined.
    reward = jnp.where(jnp.isfinite(state.done), state.reward, state.done)
    return TimeStep(jnp.float32(state.obs), jnp.float32(reward), state.done != 0, metrics)
