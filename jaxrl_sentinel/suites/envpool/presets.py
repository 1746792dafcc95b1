"""What EnvPool's tasks change in the algorithms' general presets for the host."""

from jaxrl_sentinel.algorithms.config import Derived, Preset
from jaxrl_sentinel.suites.gymnasium import presets as same_tasks

# A step of CartPole is all overhead, which EnvPool pays once for the whole pool.
_PPO: dict[str, Preset] = {"CartPole-v1": {"num_envs": 128, "unroll_length": 16, "batch_size": 16}}

_ATARI: dict[str, Preset] = {
    # Schulman et al., 2017, in the form of OpenAI's Baselines that CleanRL reproduces.
    "ppo": {
        "steps": 10_000_000,
        "num_envs": 8,
        "unroll_length": 128,
        "batch_size": 2,
        "num_minibatches": 4,
        "learning_rate": 2.5e-4,
        "clipping_epsilon": 0.1,
        "max_grad_norm": 0.5,
        "network": "nature",
    },
    # Espeholt et al., 2018: 200 million frames, four to a step.
    "vtrace": {
        "steps": 50_000_000,
        "num_envs": 128,
        "unroll_length": 20,
        "batch_size": 32,
        "learning_rate": 6e-4,
        "optimizer": "rmsprop",
        "network": "impala",
    },
}

_ALL_ATARI: Preset = {
    "reward_scaling": 1.0,
    # The papers clip each reward to its sign, which makes another game of it. Unclipped ones need a scale.
    "normalize_rewards": Derived(lambda given: not given.get("env_config", {}).get("reward_clip")),
    "entropy_cost": 0.01,
    "value_hidden_sizes": (128, 128),
    "num_eval_envs": 8,
}
_ALL_ATARI_ON_CPU: Preset = {"steps": 1_000_000, "num_evals": 3, "num_eval_envs": 4}
_ATARI_ON_CPU: dict[str, Preset] = {"vtrace": {"num_envs": 32, "network": "nature"}}


def lookup(env: str, algo: str, accelerator: bool) -> Preset:
    return same_tasks.lookup(env, algo, accelerator) | (_PPO.get(env, {}) if algo == "ppo" else {})


def for_atari(algo: str, accelerator: bool) -> Preset:
    if algo not in _ATARI:
        return {}
    preset = _ALL_ATARI | _ATARI[algo]
    return preset if accelerator else preset | _ALL_ATARI_ON_CPU | _ATARI_ON_CPU.get(algo, {})
