"""MuJoCo Playground as a suite. Its environments follow Brax's protocol, so they share its adapter."""

import contextlib
import importlib
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxrl_sentinel import user_code
from jaxrl_sentinel.algorithms.config import Preset
from jaxrl_sentinel.algorithms.policy import Policy
from jaxrl_sentinel.errors import UsageError, missing_extra, unknown
from jaxrl_sentinel.suites.base import Request, Suite, inherits, instantiate, is_name
from jaxrl_sentinel.suites.brax import setup, viewer
from jaxrl_sentinel.suites.brax.adapter import BraxEnv
from jaxrl_sentinel.suites.brax.suite import PhysicsConfig
from jaxrl_sentinel.suites.playground import presets


class Playground(Suite):
    Config = PhysicsConfig
    render_suffix = ".html"

    @classmethod
    def recognizes(cls, kind: type) -> bool:
        return inherits(kind, "mujoco_playground", "MjxEnv")

    def names(self) -> Sequence[str]:
        return _library().registry.ALL_ENVS

    def preset(self, env: str, algo: str, accelerator: bool) -> Preset:
        own = _library().registry.get_default_config(env) if env in self.names() else {}
        return {"episode_length": own.get("episode_length", 1000)} | presets.lookup(algo, accelerator)

    def load(self, env: Any, request: Request) -> BraxEnv:
        library, label, options = _library(), user_code.label(env), self.config.options(request)
        if is_name(env) and env not in self.names():
            raise unknown("Playground environment", env, self.names())
        if options.randomization_fn == "default":
            options = options._replace(randomization_fn=_own_randomizer(library, label))
        with setup.quiet(), user_code.blamed(f"Making {label}"):
            # Warp, the default, sizes its contact buffers for a whole batch, and has no derivative.
            env = (
                library.registry.load(env, config_overrides={"impl": "jax"})
                if is_name(env)
                else instantiate(env)
            )
            if not isinstance(env, library.MjxEnv):
                raise UsageError(f"{label} gives a {type(env).__name__}, not a mujoco_playground.MjxEnv.")
            return options.adapt(env, model="_mjx_model")

    def render(self, env: BraxEnv, policy: Policy, path: Path, seed: int, steps: int) -> None:
        from brax.base import Transform
        from brax.io import mjcf

        def pose_of(state: Any) -> Transform:
            return Transform(state.data.xpos[1:], state.data.xquat[1:])

        with setup.quiet():
            system = mjcf.load_model(env.unwrapped.mj_model)
        viewer.save(system, env.unwrapped.dt, viewer.play(env, policy, seed, steps, pose_of), path)


def _library() -> Any:
    try:
        with contextlib.redirect_stdout(io.StringIO()), setup.quiet():
            return importlib.import_module("mujoco_playground")
    except ImportError as error:
        raise missing_extra("playground", error) from error


def _own_randomizer(library: Any, name: str) -> Any:
    with contextlib.redirect_stdout(io.StringIO()):
        found = library.registry.get_domain_randomizer(name)
    if found is None:
        raise UsageError(f"Playground has no randomiser for {name}. Give your own, as file.py:name.")
    return found
