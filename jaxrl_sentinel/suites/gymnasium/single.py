"""Makes one Gymnasium environment. Subprocesses import this module, so it does not import JAX."""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from gymnasium import spaces

from jaxrl_sentinel import user_code
from jaxrl_sentinel.aliases import PyTree, UserObject
from jaxrl_sentinel.envs.host import children
from jaxrl_sentinel.envs.packing import MASK, MaskPacker, Packer, is_privileged
from jaxrl_sentinel.errors import UsageError, unknown

_Reset = tuple[PyTree, dict[str, Any]]
_Step = tuple[PyTree, SupportsFloat, bool, bool, dict[str, Any]]


class Restartable(gymnasium.Wrapper):
    """Lets a vector environment abandon one episode: with `restart_next` set, a step is a reset."""

    restart_next = False

    def reset(self, **arguments: Any) -> _Reset:
        self.restart_next = False
        obs, info = self.env.reset(**arguments)
        return obs, {MASK: True} if MASK in (info or ()) else {}

    def step(self, action: np.ndarray) -> _Step:
        if self.restart_next:
            return self.reset()[0], 0.0, False, False, {}
        obs, reward, terminated, truncated, _ = self.env.step(action)  # batching `info` is slow
        return obs, reward, terminated, truncated, {}


class Packed(gymnasium.Wrapper):
    """Packs before the batching, which is slow for dictionaries and fails for text in a subprocess."""

    def __init__(
        self, env: gymnasium.Env, pack: Packer | MaskPacker, shape: tuple[int, ...], dtype: str
    ) -> None:
        super().__init__(env)
        low, high = (0, 255) if dtype == "uint8" else (-np.inf, np.inf)
        self.observation_space = gymnasium.spaces.Box(low, high, shape, np.dtype(dtype).type)
        self._pack = pack

    def reset(self, **arguments: Any) -> _Reset:
        obs, info = self.env.reset(**arguments)
        return self._packed(obs, info, False), info

    def step(self, action: np.ndarray) -> _Step:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return self._packed(obs, info, terminated or truncated), reward, terminated, truncated, info

    def _packed(self, obs: PyTree, info: dict[str, Any] | None, is_last: bool) -> np.ndarray:
        pack = functools.partial(self._pack, strict=not is_last)
        if isinstance(self._pack, MaskPacker) and not (isinstance(obs, Mapping) and MASK in obs):
            # Nothing acts on an episode's last observation, so its mask may be left out.
            mask = (info or {}).get(MASK, self._pack.all_legal if is_last else None)
            pack = functools.partial(pack, mask=mask)
        with np.errstate(over="ignore"):  # the infinity is quarantined
            return pack(obs).astype(self.observation_space.dtype, copy=False)


def find(env: UserObject) -> UserObject:
    """Loads `module:attr` or `file.py:attr`. Gymnasium itself reads `module:Name-v0`."""
    if not isinstance(env, str) or (":" in env and "-v" in env.rpartition(":")[2]):
        return env
    if user_code.is_reference(env):
        return user_code.load(env)
    if not any(env in (name, name.rpartition("-v")[0]) for name in gymnasium.registry):
        raise unknown("Gymnasium environment", env, gymnasium.registry)
    return env


def make(
    source: UserObject, episode_length: int | None, keywords: dict[str, Any], checked: bool = False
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
    source: UserObject,
    episode_length: int | None,
    keywords: dict[str, Any],
    wrap: Callable[[gymnasium.Env], gymnasium.Env] | None,
    checked: bool = False,
    **more: object,
) -> gymnasium.Env:
    children.ignore_signals()
    env = make(source, episode_length, keywords | more, checked)
    return Restartable(env if wrap is None else wrap(env))


_RESET, _STEP = ("observation", "info"), ("observation", "reward", "terminated", "truncated", "info")


class Checked(gymnasium.Wrapper):
    """Holds an environment's first `reset` and `step` to Gymnasium's rules, and names the one that is broken.

    Gymnasium's own checker only warns of most mistakes, and its message names no environment.
    """

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self._name = type(env.unwrapped).__name__

    def reset(self, **arguments: Any) -> _Reset:
        result = self.env.reset(**arguments)
        self._require_form("reset", result, _RESET)
        return result

    def step(self, action: np.ndarray) -> _Step:
        result: UserObject = self.env.step(action)
        self._require_form("step", result, _STEP)
        for name, value in zip(_STEP[1:4], result[1:4], strict=True):
            if not (_is_numeric(value) and np.size(value) == 1) and (name == "reward" or value is not None):
                wanted = "one number" if name == "reward" else "True or False"
                raise UsageError(
                    f"{self._name}.step must give {wanted} for `{name}`, not {_describe(value)}."
                )
        return result

    def _require_form(self, method: str, result: object, names: tuple[str, ...]) -> None:
        source = f"{self._name}.{method}"
        if not (isinstance(result, tuple | list) and len(result) == len(names)):
            hint = " Gym's `done` has become `terminated` and `truncated`." if method == "step" else ""
            raise UsageError(f"{source} must return ({', '.join(names)}), not {_describe(result)}.{hint}")
        if not isinstance(result[-1], Mapping | None):
            raise UsageError(f"{source} must give a dictionary for `info`, not {_describe(result[-1])}.")
        _require_fit(source, "obs", result[0], self.observation_space)


def _require_fit(source: str, name: str, value: UserObject, space: spaces.Space) -> None:
    """Bounds are not checked, since many environments that train well exceed theirs."""
    if isinstance(space, spaces.Dict):
        read = [key for key in space if not is_privileged(key) and not isinstance(space[key], spaces.Text)]
        if not isinstance(value, Mapping) or read - value.keys():
            raise UsageError(
                f"{source} must give a dictionary with {read} for {name}, not {_describe(value)}."
            )
        for key in (key for key in space if key in value):
            _require_fit(source, f"{name}[{key!r}]", value[key], space[key])
    elif isinstance(space, spaces.Tuple):
        if not isinstance(value, tuple | list | np.ndarray) or len(value) != len(space):
            raise UsageError(f"{source} must give {len(space)} values for {name}, not {_describe(value)}.")
        for i, inner in enumerate(space):
            _require_fit(source, f"{name}[{i}]", value[i], inner)
    elif space.shape is not None and not (_is_numeric(value) and np.shape(value) == space.shape):
        raise UsageError(
            f"{source} gives {_describe(value)} for {name}, but its space has the shape {space.shape}."
        )


def _is_numeric(value: UserObject) -> bool:
    try:
        return np.can_cast(np.asarray(value).dtype, float, "same_kind")
    except ValueError:  # a ragged list
        return False


def _describe(value: UserObject) -> str:
    if isinstance(value, Mapping):
        return f"one with {list(value)}"
    if isinstance(value, tuple | list):
        return "1 value" if len(value) == 1 else f"{len(value)} values"
    return f"an array of shape {value.shape}" if hasattr(value, "shape") else repr(value)[:60]
