"""Brax as a suite: its settings, and the making of an environment, bundled or a user's own."""

import contextlib
import dataclasses
import inspect
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from jaxrl_sentinel import user_code
from jaxrl_sentinel.algorithms.config import Preset
from jaxrl_sentinel.algorithms.policy import Policy
from jaxrl_sentinel.aliases import UserObject
from jaxrl_sentinel.errors import UsageError, unknown
from jaxrl_sentinel.schema import part, setting
from jaxrl_sentinel.suites import frames
from jaxrl_sentinel.suites.base import Loaded, Request, Suite, inherits, is_factory
from jaxrl_sentinel.suites.brax import presets, setup
from jaxrl_sentinel.suites.brax.adapter import BraxEnv, Options, training_wrappers
from jaxrl_sentinel.suites.construction import Configurable, arguments, as_source, construct, parameters
from jaxrl_sentinel.tables import Table


@dataclasses.dataclass(frozen=True)
class PhysicsConfig(Configurable):
    solver_iterations: int | None = setting(None, "Iterations of MJX's constraint solver. APG needs 1.")
    randomization_fn: object = part(None, "Randomises the physics. Playground has a default.", "default")
    keep_info: tuple[str, ...] | None = setting(None, "Entries of `info` that outlive their episode.")
    bootstrap_on_timeout: bool | None = setting(
        None, "Take an end with info['time_out'] as a truncation. On, except for inverted_pendulum."
    )
    wrapper_info: bool = setting(
        False, "Give `info` the entries of the libraries' training wrappers. Cached starts always do."
    )

    def options(self, request: Request) -> Options:
        return Options(
            solver_iterations=self.solver_iterations,
            randomization_fn=self.randomization_fn,
            dtype=request.dtype,
            keep_info=self.keep_info or (),
            bootstrap_on_timeout=self.bootstrap_on_timeout,
            wrapped=self.wrapper_info or request.resets == "cached",
            num_envs=request.num_envs,
            unwraps=request.unwraps,
        )


@dataclasses.dataclass(frozen=True)
class BraxConfig(PhysicsConfig):
    backend: str | None = setting(None, "Brax's physics: generalized, mjx, positional or spring.")

    def variant(self) -> str | None:
        return self.backend


class Brax(Suite):
    Config = BraxConfig
    render_suffixes = frames.POSE_SUFFIXES

    @classmethod
    def recognizes(cls, kind: type) -> bool:
        return inherits(kind, "brax.envs", "Env")

    @classmethod
    def quietly(cls) -> contextlib.AbstractContextManager[None]:
        try:
            setup.import_envs()
        except UsageError:  # the code may be for another library
            return contextlib.nullcontext()
        return setup.quiet()

    def names(self) -> Sequence[str]:
        return list(BUNDLED)

    def details(self, name: str) -> dict[str, Any]:
        backends = BUNDLED[name]
        default = self.preset(name, "", False).get("backend") or next(iter(backends), None)
        return {"backend": default, "backends": backends}

    def preset(self, env: str, algo: str, accelerator: bool) -> Preset:
        if self.config.env_config:  # so that a dry run finds a mistake too
            check_config(env, self.config.env_config)
        return presets.lookup(env, algo, accelerator)

    def load(self, env: UserObject, request: Request) -> Loaded:
        loaded = configured(env, self.config.backend, self.config.options(request), self.config.env_config)
        return loaded._replace(notes=loaded.notes + presets.notes(env, request.action_repeat))

    def render(self, env: BraxEnv, policy: Policy, path: Path, seed: int, steps: int) -> None:
        if not hasattr(env.unwrapped, "sys"):
            raise UsageError("This environment has no physics, so there is nothing to draw.")
        poses = frames.poses(env, policy, seed, steps, lambda state: state.pipeline_state.x)
        frames.save_poses(env.unwrapped.sys, env.frame_seconds, poses, path)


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


def configured(env: UserObject, backend: str | None, options: Options, env_config: Table | None) -> Loaded:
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
    with setup.quiet(), setup.patched(), _naming_mujoco_4(label), user_code.blamed(f"Making {label}"):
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
        wrappers = training_wrappers(env)
        if wrappers and not options.unwraps:
            raise UsageError(
                f"The environment is inside Brax's {type(wrappers[0]).__name__}, but the "
                "trainer batches, limits and resets episodes itself. Use brax.envs.get_environment in place "
                "of brax.envs.create."
            )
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
    factory = user_code.load(env) if user_code.is_reference(env) else envs._envs.get(env)
    if is_factory(factory):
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


def _registered(envs: ModuleType, name: str, backend: str | None) -> UserObject:
    if name not in envs._envs:
        raise unknown("environment", name, envs._envs)
    if backend is not None and backend not in BACKENDS:
        raise unknown("backend", backend, BACKENDS)
    if backend is not None and backend not in (BUNDLED.get(name) or BACKENDS):
        raise UsageError(f"{name} runs only on the {' or '.join(BUNDLED[name])} backend.")
    return envs._envs[name]


def _backend_argument(factory: UserObject, backend: str | None, label: str) -> dict[str, str]:
    if backend is None:
        return {}
    try:
        inspect.signature(factory).bind_partial(backend=backend)
    except TypeError:
        raise UsageError(f"A backend was given, but {label} takes no `backend` argument.") from None
    return {"backend": backend}
