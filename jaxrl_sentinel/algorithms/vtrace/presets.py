"""V-trace's general settings, which suites adjust.

Each step is learned from once, so a run on the device is twice as long as PPO's.
"""

from jaxrl_sentinel.algorithms.config import WHOLE_RUN, Preset

ON_CPU: Preset = {"steps": 1_000_000, "decay_steps": WHOLE_RUN, "discounting": 0.97}

ON_ACCELERATOR: Preset = ON_CPU | {
    "steps": 100_000_000,
    "num_evals": 11,
    "num_eval_envs": 128,
    "num_envs": 2048,
    "batch_size": 2048,
}

ON_HOST: Preset = {
    "steps": 1_998_848,
    "decay_steps": WHOLE_RUN,
    "learning_rate": 2e-3,
    "reward_scaling": 0.1,
    "value_hidden_sizes": (64, 64),
}
