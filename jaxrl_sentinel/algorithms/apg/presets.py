"""APG's general settings, which suites adjust."""

from jaxrl_sentinel.algorithms.config import WHOLE_RUN, Preset

# The critic is trained as in Xu et al., 2022.
ON_CPU: Preset = {"steps": 200_000, "decay_steps": WHOLE_RUN, "target_retention": 0.2, "critic_epochs": 16}

ON_ACCELERATOR: Preset = ON_CPU | {"steps": 10_000_000, "num_envs": 512, "num_eval_envs": 128}
