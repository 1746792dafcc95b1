"""Makes one Gymnasium environment. Subprocesses import this module, so it does not import JAX."""

import copy
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

from jaxrl_sentinel import user_code
from jaxrl_sentinel.envs.host import children
from jaxrl_sentinel.envs.packing import Packer
from jaxrl_sentinel.errors import UsageError, unknown
from jaxrl_sentinel.suites.gymnasium.contract import Checked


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


class Packed(gymnasium.ObservationWrapper):
    """Packs before the batching, which is slow for dictionaries and fails for text in a subprocess."""

    def __init__(self, env: gymnasium.Env, pack: Packer, shape: tuple[int, ...], dtype: Any) -> None:
        super().__init__(env)
        low, high = (0, 255) if dtype == "uint8" else (-np.inf, np.inf)
        self.observation_space, self._pack = gymnasium.spaces.Box(low, high, shape, dtype), pack

    def observation(self, observation: Any) -> np.ndarray:
        with np.errstate(over="ignore"):  # the infinity is quarantined
            return self._pack(observation).astype(self.observation_space.dtype, copy=False)


def find(env: Any) -> Any:
    """Loads `module:attr` or `file.py:attr`. Gymnasium itself reads `module:Name-v0`."""
    if not isinstance(env, str) or (":" in env and "-v" in env.rpartition(":")[2]):
        return env
    if user_code.is_reference(env):
        return user_code.load(env)
    if not any(env in (name, name.rpartition("-v")[0]) for name in gymnasium.registry):
        raise unknown("Gymnasium environment", env, gymnasium.registry)
    return env


def make(
    source: Any, episode_length: int | None, keywords: dict[str, Any], checked: bool = False
) -> gymnasium.Env:
    """A `checked` environment has no time limit, whose wrapper would trip over a mistake before the check."""
    source = find(source)
    if isinstance(source, str) and checked:
        return Checked(gymnasium.make(source, max_episode_steps=-1, disable_env_checker=True, **keywords))
    if isinstance(source, str):
        return gymnasium.make(source, max_episode_steps=episode_length, **keywords)
    env = source(**keywords) if callable(source) else copy.deepcopy(source)
    if not isinstance(env, gymnasium.Env):
        raise UsageError(f"{user_code.label(source)} gives a {type(env).__name__}, not a gymnasium.Env.")
    if checked:
        return Checked(env)
    return env if episode_length is None else gymnasium.wrappers.TimeLimit(env, episode_length)


def for_pool(
    source: Any,
    episode_length: int | None,
    keywords: dict[str, Any],
    wrap: Callable[[gymnasium.Env], gymnasium.Env] | None,
    checked: bool = False,
    **more: Any,
) -> gymnasium.Env:
    children.ignore_signals()
    env = make(source, episode_length, keywords | more, checked)
    return Restartable(env if wrap is None else wrap(env))
