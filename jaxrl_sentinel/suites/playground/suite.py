"""MuJoCo Playground as a suite. Its environments follow Brax's protocol, so they share its adapter."""

import contextlib
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxrl_sentinel import user_code
from jaxrl_sentinel.algorithms.config import Preset
from jaxrl_sentinel.algorithms.policy import Policy
from jaxrl_sentinel.errors import UsageError, unknown
from jaxrl_sentinel.suites.base import Loaded, Request, Suite, inherits, is_name
from jaxrl_sentinel.suites.brax import setup, viewer
from jaxrl_sentinel.suites.brax.adapter import BraxEnv
from jaxrl_sentinel.suites.brax.suite import PhysicsConfig
from jaxrl_sentinel.suites.playground import loading, presets

_DIFFERENCES = (
    "Unlike Playground's own script, by default this uses impl=jax, evaluates the likeliest action, and "
    "compresses outlying observations. {} See docs/playground.md."
)
_OWN_WAYS = {
    "ppo": "It computes advantages once for each update, and pulls stray probability ratios back.",
    "sac": "It learns after every unroll_length steps. Its temperature starts at 0.2, and has the same "
    "learning rate as the networks.",
}
_SCALED_DOWN = (
    "These are Playground's settings scaled down for a CPU, with fewer environments, steps and epochs. "
    "--preset accelerator has the published ones, and --dry-run prints either."
)


class Playground(Suite):
    Config = PhysicsConfig
    render_suffixes = viewer.SUFFIXES

    @classmethod
    def recognizes(cls, kind: type) -> bool:
        return inherits(kind, "mujoco_playground", "MjxEnv")

    def names(self) -> Sequence[str]:
        library = loading.library()  # its own ALL_ENVS leaves out the tasks that a user has registered
        return [
            *library.dm_control_suite.ALL_ENVS,
            *library.locomotion.ALL_ENVS,
            *library.manipulation.ALL_ENVS,
        ]

    def preset(self, env: str, algo: str, accelerator: bool) -> Preset:
        if not is_name(env) or env.startswith("<"):  # its own config decides these, once it has been made
            own: Preset = {"episode_length": None, "action_repeat": None}
            return own | (presets.for_ppo(None, accelerator) if algo == "ppo" else {})
        if env not in self.names():
            raise unknown("Playground environment", env, self.names())
        config = loading.library().registry.get_default_config(env)
        changes = loading.overrides(config, self.config.env_config or {})
        names = ("episode_length", "action_repeat")
        preset = {"resets": "cached"} | {name: config[name] for name in names if name in config}
        ppo = presets.for_ppo(presets.published_for(env), accelerator)
        preset |= {name: value for name, value in ppo.items() if algo == "ppo" or name == "reset_every"}
        if algo == "sac":
            preset |= presets.for_sac(presets.published_for(env, algo), accelerator)
        return preset | {name: changes[name] for name in names if name in changes}

    def load(self, env: Any, request: Request) -> Loaded:
        options = self.config.options(request)
        if options.randomization_fn == "default":
            options = options._replace(randomization_fn=_own_randomizer(user_code.label(env)))
        loaded = loading.load(env, self.config.env_config, request)
        if is_name(env) and request.algo in _OWN_WAYS and presets.published_for(env, request.algo):
            scaled = [_SCALED_DOWN] * (request.preset == "cpu")
            differences = _DIFFERENCES.format(_OWN_WAYS[request.algo])
            loaded = loaded._replace(notes=(*loaded.notes, *scaled, differences))
        with setup.quiet():
            adapted = options.adapt(loaded.env, model="_mjx_model")
        return loaded._replace(env=adapted, notes=loaded.notes + adapted.notes)

    def render(self, env: BraxEnv, policy: Policy, path: Path, seed: int, steps: int) -> None:
        from brax.base import Transform
        from brax.io import mjcf

        def pose_of(state: Any) -> Transform:
            return Transform(state.data.xpos[1:], state.data.xquat[1:])

        with setup.quiet():
            system = mjcf.load_model(env.unwrapped.mj_model)
        viewer.save(system, env.frame_seconds, viewer.play(env, policy, seed, steps, pose_of), path)


def _own_randomizer(name: str) -> Any:
    with contextlib.redirect_stdout(io.StringIO()):
        found = loading.library().registry.get_domain_randomizer(name)
    if found is None:
        raise UsageError(f"Playground has no randomiser for {name}. Give your own, as file.py:name.")
    return found
