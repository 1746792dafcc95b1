"""Brax as a suite."""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxrl_sentinel.algorithms.config import Preset
from jaxrl_sentinel.algorithms.policy import Policy
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.schema import part, setting
from jaxrl_sentinel.suites.base import Loaded, Request, Suite, inherits
from jaxrl_sentinel.suites.brax import loading, presets, setup, viewer
from jaxrl_sentinel.suites.brax.adapter import BraxEnv, Options
from jaxrl_sentinel.suites.construction import Configurable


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
        )


@dataclasses.dataclass(frozen=True)
class BraxConfig(PhysicsConfig):
    backend: str | None = setting(None, "Brax's physics: generalized, mjx, positional or spring.")

    def variant(self) -> str | None:
        return self.backend


class Brax(Suite):
    Config = BraxConfig
    render_suffixes = viewer.SUFFIXES

    @classmethod
    def recognizes(cls, kind: type) -> bool:
        return inherits(kind, "brax.envs", "Env")

    @classmethod
    def quietly(cls) -> contextlib.AbstractContextManager[Any]:
        try:
            setup.import_envs()
        except UsageError:  # the code may be for another library
            return contextlib.nullcontext()
        return setup.quiet()

    def names(self) -> Sequence[str]:
        return list(loading.BUNDLED)

    def details(self, name: str) -> dict[str, Any]:
        backends = loading.BUNDLED[name]
        default = self.preset(name, "", False).get("backend") or next(iter(backends), None)
        return {"backend": default, "backends": backends}

    def preset(self, env: str, algo: str, accelerator: bool) -> Preset:
        if self.config.env_config:  # so that a dry run finds a mistake too
            loading.check_config(env, self.config.env_config)
        return presets.lookup(env, algo, accelerator)

    def load(self, env: Any, request: Request) -> Loaded:
        loaded = loading.configured(
            env, self.config.backend, self.config.options(request), self.config.env_config
        )
        return loaded._replace(notes=loaded.notes + presets.notes(env, request.action_repeat))

    def render(self, env: BraxEnv, policy: Policy, path: Path, seed: int, steps: int) -> None:
        if not hasattr(env.unwrapped, "sys"):
            raise UsageError("This environment has no physics, so there is nothing to draw.")
        poses = viewer.play(env, policy, seed, steps, lambda state: state.pipeline_state.x)
        viewer.save(env.unwrapped.sys, env.frame_seconds, poses, path)
