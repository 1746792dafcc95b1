"""APG's general settings, which suites adjust."""

from jaxrl_sentinel.algorithms.config import WHOLE_RUN, Preset

ON_CPU: Preset = {"steps": 200_000, "decay_steps": WHOLE_RUN}

ON_ACCELERATOR: Preset = ON_CPU | {"steps": 10_000_000, "num_envs": 512, "num_eval_envs": 128}
