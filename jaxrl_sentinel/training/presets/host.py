"""PPO and V-trace on EnvPool and Gymnasium."""

from typing import Any

from jaxrl_sentinel.envs.host import envpool

Preset = dict[str, Any]

_SMALL_NETWORKS: Preset = {"discounting": 0.99, "reward_scaling": 0.1, "value_hidden_sizes": (64, 64)}

_GENERAL: dict[str, Preset] = {
    "ppo": {
        "steps": 491_520,
        "num_envs": 32,
        "unroll_length": 64,
        "batch_size": 4,
        "clipping_epsilon": 0.2,
    },
    "vtrace": {"steps": 1_998_848, "learning_rate": 2e-3},
}

_TASKS: dict[str, Preset] = {
    "Pendulum-v1": {"discounting": 0.95, "learning_rate": 3e-3},
}

# A step of CartPole is all overhead, which EnvPool pays once for the whole pool.
_ENVPOOL_PPO: dict[str, Preset] = {"CartPole-v1": {"num_envs": 128, "unroll_length": 16, "batch_size": 16}}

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

_ATARI_ON_CPU: dict[str, Preset] = {"ppo": {}, "vtrace": {"num_envs": 32, "network": "nature"}}


def lookup(library: str, env: str, algo: str, accelerator: bool) -> Preset:
    if library == "envpool" and envpool.is_atari(env):
        preset = _ATARI[algo] | {"discounting": 0.99, "entropy_cost": 0.01, "num_eval_envs": 8}
        if not accelerator:
            preset |= _ATARI_ON_CPU[algo] | {"steps": 1_000_000, "num_evals": 3, "num_eval_envs": 4}
    else:
        preset = _SMALL_NETWORKS | _GENERAL[algo] | _TASKS.get(env, {})
        preset |= _ENVPOOL_PPO.get(env, {}) if (library, algo) == ("envpool", "ppo") else {}
    return preset | {"decay_steps": preset["steps"], "stall_timeout": 300}
