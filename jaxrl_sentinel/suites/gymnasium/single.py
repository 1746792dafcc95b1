"""Makes one Gymnasium environment. Subprocesses import this module, so it does not import JAX."""

import copy
from typing import Any

import gymnasium

from jaxrl_sentinel import user_code
from jaxrl_sentinel.envs.host import children
from jaxrl_sentinel.errors import UsageError, unknown


class Restartable(gymnasium.Wrapper):
    """Lets a vector environment abandon one episode: with `restart_next` set, a step is a reset."""

    restart_next = False

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        self.restart_next = False
        return self.env.reset(**arguments)[0], {}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        if self.restart_next:
            return self.reset()[0], 0.0, False, False, {}
        obs, reward, terminated, truncated, _ = self.env.step(action)  # batching `info` is slow
        return obs, reward, terminated, truncated, {}


def find(env: Any) -> Any:
    """Loads `module:attr` or `file.py:attr`. Gymnasium itself reads `module:Name-v0`."""
    if not isinstance(env, str) or (":" in env and "-v" in env.rpartition(":")[2]):
        return env
    if user_code.is_reference(env):
        return user_code.load(env)
    if not any(env in (name, name.rpartition("-v")[0]) for name in gymnasium.registry):
        raise unknown("Gymnasium environment", env, gymnasium.registry)
    return env


def make(source: Any, episode_length: int | None, **options: Any) -> gymnasium.Env:
    children.ignore_signals()
    source = find(source)
    if isinstance(source, str):
        return Restartable(gymnasium.make(source, max_episode_steps=episode_length, **options))
    env = source(**options) if callable(source) else copy.deepcopy(source)
    if not isinstance(env, gymnasium.Env):
        raise UsageError(f"{user_code.label(source)} gives a {type(env).__name__}, not a gymnasium.Env.")
    return Restartable(env if episode_length is None else gymnasium.wrappers.TimeLimit(env, episode_length))
