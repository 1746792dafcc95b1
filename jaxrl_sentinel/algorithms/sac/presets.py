"""SAC's general settings, which suites adjust."""

from jaxrl_sentinel.algorithms.config import Derived, Preset

# Every update and checkpoint copies the buffer, so a short run gets a smaller one.
_BUFFER: Preset = {
    "max_replay_size": Derived(lambda settings: sorted([100_000, settings["steps"], 1_000_000])[1])
}

ON_CPU: Preset = _BUFFER | {"steps": 100_000}

# Brax's network sizes, and Playground's batch shape.
ON_ACCELERATOR: Preset = _BUFFER | {
    "steps": 5_000_000,
    "num_evals": 11,
    "num_eval_envs": 128,
    "num_envs": 128,
    "batch_size": 512,
    "grad_updates_per_step": 8,
    "min_replay_size": 8192,
    "policy_hidden_sizes": (256, 256),
    "value_hidden_sizes": (256, 256),
}
