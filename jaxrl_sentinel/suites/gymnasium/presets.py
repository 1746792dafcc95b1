"""What Gymnasium's environments change in the algorithms' general presets for the host."""

from jaxrl_sentinel.algorithms.config import Preset

_TASKS: dict[str, Preset] = {"Pendulum-v1": {"discounting": 0.95, "learning_rate": 3e-3}}


def lookup(env: str, algo: str) -> Preset:
    return _TASKS.get(env, {}) if algo in ("ppo", "vtrace") else {}
