"""Holds an environment's first `reset` and `step` to Gymnasium's rules, and names the one that is broken."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from jaxrl_sentinel.envs.packing import is_privileged
from jaxrl_sentinel.errors import UsageError

_RESET, _STEP = ("observation", "info"), ("observation", "reward", "terminated", "truncated", "info")


class Checked(gymnasium.Wrapper):
    """Gymnasium's own checker only warns of most mistakes, and its message names no environment."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self._name = type(env.unwrapped).__name__

    def reset(self, **arguments: Any) -> Any:
        self._require_form("reset", result := self.env.reset(**arguments), _RESET)
        return result

    def step(self, action: Any) -> Any:
        result: Any = self.env.step(action)
        self._require_form("step", result, _STEP)
        for name, value in zip(_STEP[1:4], result[1:4], strict=True):
            if not (_is_numeric(value) and np.size(value) == 1) and (name == "reward" or value is not None):
                wanted = "one number" if name == "reward" else "True or False"
                raise UsageError(
                    f"{self._name}.step must give {wanted} for `{name}`, not {_describe(value)}."
                )
        return result

    def _require_form(self, method: str, result: Any, names: tuple[str, ...]) -> None:
        source = f"{self._name}.{method}"
        if not (isinstance(result, tuple | list) and len(result) == len(names)):
            hint = " Gym's `done` has become `terminated` and `truncated`." * (method == "step")
            raise UsageError(f"{source} must return ({', '.join(names)}), not {_describe(result)}.{hint}")
        if not isinstance(result[-1], Mapping | None):
            raise UsageError(f"{source} must give a dictionary for `info`, not {_describe(result[-1])}.")
        _require_fit(source, "obs", result[0], self.observation_space)


def _require_fit(source: str, name: str, value: Any, space: Any) -> None:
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


def _is_numeric(value: Any) -> bool:
    try:
        return np.can_cast(np.asarray(value).dtype, float, "same_kind")
    except ValueError:  # a ragged list
        return False


def _describe(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"one with {list(value)}"
    if isinstance(value, tuple | list):
        return f"{len(value)} value{'s' * (len(value) != 1)}"
    return f"an array of shape {value.shape}" if hasattr(value, "shape") else repr(value)[:60]
