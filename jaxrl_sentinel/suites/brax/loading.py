"""Makes a Brax environment, bundled or a user's own."""

import contextlib
import inspect
import re
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from jaxrl_sentinel import user_code
from jaxrl_sentinel.errors import UsageError, unknown
from jaxrl_sentinel.suites.base import Loaded, is_factory
from jaxrl_sentinel.suites.brax import setup
from jaxrl_sentinel.suites.brax.adapter import BraxEnv, Options
from jaxrl_sentinel.suites.construction import arguments, as_source, construct, parameters
from jaxrl_sentinel.tables import Table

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


def load(env: Any, backend: str | None = None, options: Options | None = None) -> BraxEnv:
    """Makes a Brax environment as a `js.Env`, for a training loop of your own.

    Args:
        env: a Brax name, `module:attr`, `file.py:attr`, or an instance, class or factory.
        backend: "generalized", "mjx", "positional" or "spring". By default the environment's own.
        options: changes to the physics, as the settings `solver_iterations` and `randomization_fn` make.

    Returns:
        A `js.Env`. Its `unwrapped` is Brax's environment.

    Example:
        >>> from jaxrl_sentinel.envs import brax
        >>> brax.load("fast").spec.observation_shape
        (2,)
    """
    return configured(env, backend, options or Options(), None).env


def configured(env: Any, backend: str | None, options: Options, env_config: Table | None) -> Loaded:
    if backend is not None and "backend" in (env_config or ()):
        raise UsageError(f"The backend is {backend}. To change it, set backend itself, and not env_config's.")
    named = isinstance(env, str) and not user_code.is_reference(env)
    if named and re.search(r"-v\d+$", env):
        raise UsageError(f"{env} is not one of Brax's environments. Set the library to envpool or gymnasium.")
    if named and env not in BUNDLED and "brax.envs" not in sys.modules:  # so nothing else is registered
        raise unknown("environment", env, BUNDLED)
    envs = setup.import_envs()
    label = user_code.label(env)
    if isinstance(env, str):
        env = _registered(envs, env, backend) if named else user_code.load(env)
    with setup.quiet(), _naming_mujoco_4(label), user_code.blamed(f"Making {label}"):
        if not is_factory(env) and backend not in (None, getattr(env, "backend", None)):
            raise UsageError(f"{label} is already made, so its backend cannot be changed to {backend}.")
        loaded = construct(
            env, env_config, **_backend_argument(env, backend, label) if is_factory(env) else {}
        )
        env = loaded.env
        if not isinstance(env, envs.Env):
            raise UsageError(
                f"{label} gives a {type(env).__name__}, not a brax.envs.Env. An environment of your own can "
                "also be a js.Env, a Playground MjxEnv or a gymnasium.Env."
            )
        _refuse_training_wrappers(envs, env)
        if options.solver_iterations is not None and env.backend != "mjx":
            raise UsageError("solver_iterations is a setting of the mjx backend.")
        if options.randomization_fn == "default":
            raise UsageError("Brax has no default randomization_fn. Give your own, as file.py:name.")
        is_instance = loaded.config is None
        if is_instance and "backend" in parameters(type(env))[0] and hasattr(env, "backend"):
            loaded = loaded._replace(source=as_source(env, {"backend": env.backend}))
        adapted = options.adapt(env, model="sys")
        return loaded._replace(env=adapted, notes=adapted.notes)


def check_config(env: str, env_config: Table) -> None:
    """Holds the keys and values against the constructor's parameters, without calling it."""
    envs = setup.import_envs()
    if is_factory(factory := user_code.load(env) if user_code.is_reference(env) else envs._envs.get(env)):
        arguments(factory, env_config)


@contextlib.contextmanager
def _naming_mujoco_4(label: str) -> Iterator[None]:
    """MuJoCo 4 dropped fields of its model that Brax's own physics reads. MJX, and all the rest, works."""
    try:
        yield
    except UsageError as error:
        cause, mujoco = error.__cause__, sys.modules["mujoco"]
        lacks_a_field = isinstance(cause, AttributeError) and isinstance(cause.obj, mujoco.MjModel)
        if lacks_a_field and not setup.has_own_physics():
            raise UsageError(
                f"{label} uses Brax's own physics, which does not work with MuJoCo 4 ({cause}). Use the mjx "
                "backend, or run: pip install 'mujoco<4' 'mujoco-mjx<4'"
            ) from cause
        raise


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
