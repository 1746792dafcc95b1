"""PPO's general settings, which suites adjust. On CPU cores, the defaults of its `Config` serve."""

from jaxrl_sentinel.algorithms.config import WHOLE_RUN, Preset

# Brax's network sizes and batch shape.
ON_ACCELERATOR: Preset = {
    "steps": 50_000_000,
    "num_evals": 11,
    "num_eval_envs": 128,
    "num_envs": 2048,
    "unroll_length": 10,
    "batch_size": 1024,
    "num_minibatches": 32,
    "learning_rate": 3e-4,
    "policy_hidden_sizes": (32,) * 4,
    "value_hidden_sizes": (256,) * 5,
}

ON_HOST: Preset = {
    "steps": 491_520,
    "decay_steps": WHOLE_RUN,
    "num_envs": 32,
    "unroll_length": 64,
    "batch_size": 4,
    "clipping_epsilon": 0.2,
    "discounting": 0.99,
    "reward_scaling": 0.1,
    "value_hidden_sizes": (64, 64),
}
