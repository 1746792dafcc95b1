"""MuJoCo Playground. Its environments follow Brax's protocol, so they share its adapter."""

import contextlib
import importlib
import io
from typing import Any

from jaxrl_sentinel.envs import brax_setup, user_code
from jaxrl_sentinel.envs.brax import BraxEnv, Options
from jaxrl_sentinel.errors import UsageError, missing_extra, unknown


def _library() -> Any:
    try:
        with contextlib.redirect_stdout(io.StringIO()), brax_setup.quiet():
            return importlib.import_module("mujoco_playground")
    except ImportError as error:
        raise missing_extra("playground", error) from error


def time_limit(name: str) -> int:
    """The environment's own, if it is registered."""
    registry = _library().registry
    return (
        registry.get_default_config(name).get("episode_length", 1000) if name in registry.ALL_ENVS else 1000
    )


def load(env: Any, options: Options) -> BraxEnv:
    """`env` is a registered name, `module:attr`, `file.py:attr`, or an `MjxEnv`, its class or a factory."""
    library, label = _library(), user_code.label(env)
    if options.randomization_fn == "default":
        options = options._replace(randomization_fn=_own_randomizer(library, label))
    with brax_setup.quiet(), user_code.blamed(f"Making {label}"):
        if isinstance(env, str) and not user_code.is_reference(env):
            if env not in library.registry.ALL_ENVS:
                raise unknown("Playground environment", env, library.registry.ALL_ENVS)
            # Warp, the default, sizes its contact buffers for a whole batch, and has no derivative.
            env = library.registry.load(env, config_overrides={"impl": "jax"})
        elif callable(env := user_code.load(env) if isinstance(env, str) else env):
            env = env()
        if not isinstance(env, library.MjxEnv):
            raise UsageError(f"{label} gives a {type(env).__name__}, not a mujoco_playground.MjxEnv.")
        return options.adapt(env, model="_mjx_model")


def _own_randomizer(library: Any, name: str) -> Any:
    with contextlib.redirect_stdout(io.StringIO()):
        found = library.registry.get_domain_randomizer(name)
    if found is None:
        raise UsageError(f"Playground has no randomiser for {name}. Give your own, as file.py:name.")
    return found
