"""The settings for each of Playground's tasks: the ones that Playground publishes, or those scaled down."""

import importlib
import math
from typing import Any

from jaxrl_sentinel.algorithms.config import WHOLE_RUN, Derived, Preset

_FAMILIES = ("dm_control_suite", "locomotion", "manipulation")

# What Brax's trainer does where Playground says nothing.
_BRAX_DEFAULTS: Preset = {
    "bootstrap_on_timeout": False,
    "num_eval_envs": 128,
    "max_grad_norm": math.inf,
    "clipping_epsilon": 0.3,
    "gae_lambda": 0.95,
    "vf_coefficient": 0.5,
    "policy_hidden_sizes": (32,) * 4,
    "value_hidden_sizes": (256,) * 5,
}
_BRAX_SAC_DEFAULTS: Preset = {"bootstrap_on_timeout": False, "entropy_per_action": -0.5, "reset_every": None}
_OF_THE_TASK = ("episode_length", "action_repeat", "discounting", "reward_scaling")
_RENAMED = {
    "num_timesteps": "steps",
    "policy_hidden_layer_sizes": "policy_hidden_sizes",
    "value_hidden_layer_sizes": "value_hidden_sizes",
}

_CPU_STEPS, _CPU_EPOCHS = 3_000_000, 4
_CPU_BATCH: Preset = {"num_envs": 128, "batch_size": 16, "num_minibatches": 8, "num_eval_envs": 16}
# The control suite's reward scale needs a large value network and batch, or learning is erratic.
_CPU_CONTROL: Preset = {
    "policy_hidden_sizes": (64, 64),
    "value_hidden_sizes": (128, 128),
    "reward_scaling": 0.1,
    "clipping_epsilon": 0.2,
    "max_grad_norm": 1.0,
}

# For a task that Playground has no settings for.
_GENERAL_ON_ACCELERATOR: Preset = {
    "steps": 60_000_000,
    "unroll_length": 30,
    "num_updates_per_batch": 16,
    "discounting": 0.995,
    "learning_rate": 1e-3,
    "entropy_cost": 1e-2,
    "reward_scaling": 10,
}
_GENERAL_ON_CPU: Preset = {
    "steps": _CPU_STEPS,
    "decay_steps": WHOLE_RUN,
    "num_envs": 128,
    "unroll_length": 32,
    "discounting": 0.98,
    "entropy_cost": 1e-2,
    "clipping_epsilon": 0.2,
    "reward_scaling": 0.1,
}


def for_ppo(published: dict[str, Any] | None, accelerator: bool) -> Preset:
    if published is None:
        return _GENERAL_ON_ACCELERATOR if accelerator else _GENERAL_ON_CPU
    given = dict(published)
    given |= given.pop("network_factory", {})
    resets = given.pop("num_resets_per_eval", 0)
    preset = _BRAX_DEFAULTS | {_RENAMED.get(name, name): value for name, value in given.items()}
    if not accelerator:
        preset = _scaled_down(preset, "network_factory" in published)
    every = Derived(lambda settings: _steps_between_resets(preset | settings, resets))
    return preset | ({"reset_every": every} if resets else {})


def for_sac(published: dict[str, Any] | None, accelerator: bool) -> Preset:
    """A CPU keeps SAC's general preset, except for what describes the task."""
    given = dict(published or {})
    given |= given.pop("network_factory", {})
    given.pop("num_resets_per_eval", None)  # which Brax's SAC does not take
    if not (accelerator and given):
        return {name: given[name] for name in _OF_THE_TASK if name in given}
    return _BRAX_SAC_DEFAULTS | {_RENAMED.get(name, name): value for name, value in given.items()}


def published_for(task: str, algo: str = "ppo") -> dict[str, Any] | None:
    """Playground's arguments for Brax's trainer, if it has any. Reading them loads no robot."""
    for family in _FAMILIES:
        if task in importlib.import_module(f"mujoco_playground._src.{family}").ALL_ENVS:
            module = importlib.import_module(f"mujoco_playground.config.{family}_params")
            try:
                return getattr(module, f"brax_{algo}_config")(task).to_dict()
            except (AttributeError, ValueError):  # as for a task that the user registered
                return None
    return None


def _scaled_down(preset: Preset, networks_are_the_tasks_own: bool) -> Preset:
    """Fewer environments, steps and epochs. What describes the task, such as its discount, stays."""
    smaller = preset | _CPU_BATCH | {"steps": min(preset["steps"], _CPU_STEPS), "decay_steps": WHOLE_RUN}
    smaller |= {"num_updates_per_batch": min(preset["num_updates_per_batch"], _CPU_EPOCHS), "num_evals": 6}
    return smaller if networks_are_the_tasks_own else smaller | _CPU_CONTROL


def _steps_between_resets(preset: Preset, resets_per_eval: int) -> int:
    """Of one environment. Brax resets all of them after a whole number of updates."""
    update = (
        preset["batch_size"] * preset["num_minibatches"] * preset["unroll_length"] * preset["action_repeat"]
    )
    updates = math.ceil(preset["steps"] / (max(preset["num_evals"] - 1, 1) * resets_per_eval * update))
    return max(updates * update // preset["num_envs"], 1)
