"""The settings that both sides of a comparison get: the preset for the hardware that is present."""

import contextlib
from typing import Any

from jaxrl_sentinel.training import launch
from jaxrl_sentinel.training.processes.group import Processes
from jaxrl_sentinel.training.resolving import resolve
from jaxrl_sentinel.training.sinks.base import Sink

UPDATES = 1000
"""The longest run in which the trainer logs every update."""


def settings_for(env: str, **given: Any) -> dict[str, Any]:
    """Every setting, for a run with no evaluation before its end."""
    settings = resolve({"env": env, "num_evals": 1} | given)
    repeat = settings.run.action_repeat or 1
    steps = UPDATES * settings.algorithm.steps_per_update * repeat
    return settings.to_dict() | {"steps": steps, "action_repeat": repeat}


def for_both(env: str, **given: Any) -> dict[str, Any]:
    """PPO's preset. Brax cannot split a trajectory between devices, so the batch may have to grow."""
    preset = settings_for(env, **given)
    size = preset["batch_size"] + -preset["batch_size"] % preset["devices"]
    return settings_for(env, **given | {"batch_size": size})


def steps_per_update(ppo: dict[str, Any]) -> int:
    return ppo["batch_size"] * ppo["num_minibatches"] * ppo["unroll_length"] * ppo["action_repeat"]


def job_of(settings: dict[str, Any]) -> contextlib.AbstractContextManager[Any]:
    return launch.create(resolve(settings), Processes(), Sink())
