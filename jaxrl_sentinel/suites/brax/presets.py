"""What each of Brax's environments changes in the algorithms' general presets."""

from jaxrl_sentinel.algorithms.config import WHOLE_RUN, Derived, Preset

# The others keep Brax's own default, which is `generalized`.
_POSITIONAL = ("ant", "halfcheetah", "hopper", "humanoid", "humanoidstandup", "walker2d")

_SHORT_UNROLLS: Preset = {"unroll_length": 5, "reward_scaling": 10, "entropy_cost": 1e-2}
_LONG_UNROLLS: Preset = {"unroll_length": 20, "batch_size": 512, "num_updates_per_batch": 8}

_PPO_ON_ACCELERATOR: dict[str, Preset] = {
    "ant": _SHORT_UNROLLS | {"num_envs": 4096, "batch_size": 2048},
    "fast": {"steps": 2_000_000, "episode_length": 128},
    "halfcheetah": _LONG_UNROLLS | {"discounting": 0.95},
    "hopper": _LONG_UNROLLS | {"discounting": 0.99},
    "humanoid": {"num_updates_per_batch": 8, "reward_scaling": 0.1},
    "humanoidstandup": {
        "steps": 100_000_000,
        "unroll_length": 15,
        "num_updates_per_batch": 8,
        "learning_rate": 6e-4,
        "entropy_cost": 1e-2,
        "reward_scaling": 0.1,
    },
    "inverted_double_pendulum": _SHORT_UNROLLS | {"steps": 20_000_000},
    "inverted_pendulum": _SHORT_UNROLLS | {"steps": 2_000_000},
    "pusher": _LONG_UNROLLS | {"discounting": 0.95, "reward_scaling": 5},
    "reacher": _LONG_UNROLLS | {"discounting": 0.95, "reward_scaling": 5},
    "walker2d": _LONG_UNROLLS | {"discounting": 0.99},
}

_PPO_ON_CPU: dict[str, Preset] = {
    "ant": {"steps": 1_000_000},
    "fast": {"steps": 50_000, "episode_length": 128, "reward_scaling": 0.1},
    "halfcheetah": {"steps": 1_000_000},
    "hopper": {"steps": 1_000_000, "discounting": 0.99, "reward_scaling": 0.1},
    "humanoid": {"steps": 1_000_000, "reward_scaling": 0.1},
    # With a new action every 15 ms, the noise averages out, and the humanoid learns only to sit.
    "humanoidstandup": {
        "steps": 8_000_000,
        "decay_steps": WHOLE_RUN,
        "num_evals": 9,
        "num_envs": 128,
        "unroll_length": 4,
        "batch_size": 32,
        "learning_rate": 6e-4,
        "gae_lambda": 0.8,
        "action_repeat": 8,
        "discounting": Derived(lambda given: 0.9 ** ((given["action_repeat"] or 1) / 8)),
        "clipping_epsilon": 0.2,
        "reward_scaling": Derived(lambda given: 0.016 / (given["action_repeat"] or 1)),
        "entropy_cost": 0.02,
    },
    "inverted_double_pendulum": {"reward_scaling": 0.1},
    # Once the pole stays up, the advantages are only noise, and a constant rate wanders off again.
    "inverted_pendulum": {"steps": 131_072, "decay_steps": WHOLE_RUN, "reward_scaling": 0.1},
    "walker2d": {"steps": 1_000_000, "discounting": 0.99, "reward_scaling": 0.1},
}


_APG: dict[str, Preset] = {
    "ant": {
        "horizon_length": 16,
        "terminal_value": True,
        "action_noise": 0.5,
        "reward_scaling": 0.1,
        "critic_epochs": 8,
        "critic_learning_rate": 2e-3,
    },
    "halfcheetah": {"horizon_length": 16, "terminal_value": True},
    "humanoidstandup": {"horizon_length": 16, "reward_scaling": 0.01},
    "reacher": {"horizon_length": 16},
}

_APG_ON_CPU: dict[str, Preset] = {
    "ant": {"num_envs": 16},
    "halfcheetah": {"steps": 100_000, "num_evals": 3},
    "humanoidstandup": {"steps": 50_000, "num_evals": 3},
    "reacher": {"steps": 100_000, "num_envs": 16},
}

_VTRACE_ON_CPU: dict[str, Preset] = {
    "humanoidstandup": {"steps": 800_000, "num_evals": 3, "reward_scaling": 0.01}
}
_SAME_IN_VTRACE = ("episode_length", "reward_scaling", "num_evals", "discounting")


def lookup(env: str, algo: str, accelerator: bool) -> Preset:
    ppo = (_PPO_ON_ACCELERATOR if accelerator else _PPO_ON_CPU).get(env, {})
    by_algorithm = {
        "ppo": ppo,
        "vtrace": ({} if accelerator else _VTRACE_ON_CPU).get(env) or _vtrace_from(ppo),
        "apg": _APG.get(env, {}) | ({} if accelerator else _APG_ON_CPU.get(env, {})),
    }
    return ({"backend": "positional"} if env in _POSITIONAL else {}) | by_algorithm.get(algo, {})


def notes(env: object, action_repeat: int) -> tuple[str, ...]:
    """A repeat that comes from a preset changes how the policy has to be used."""
    if not isinstance(env, str) or _PPO_ON_CPU.get(env, {}).get("action_repeat") != action_repeat:
        return ()
    return (
        f"This task's CPU preset holds each action for {action_repeat} steps, where Brax's default is 1. "
        "Hold the policy's actions as long wherever you use it.",
    )


def _vtrace_from(ppo: Preset) -> Preset:
    """V-trace learns from each step once, so its run is twice as long, with the same scale of rewards."""
    longer = {"steps": 2 * ppo["steps"]} if "steps" in ppo else {}
    return longer | {name: ppo[name] for name in _SAME_IN_VTRACE if name in ppo}
