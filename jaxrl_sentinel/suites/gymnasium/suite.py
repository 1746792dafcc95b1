"""Gymnasium as a suite, with its presets. This imports without Gymnasium."""

import dataclasses
from collections.abc import Sequence

from jaxrl_sentinel.algorithms.config import Derived, Preset
from jaxrl_sentinel.aliases import UserObject
from jaxrl_sentinel.schema import setting
from jaxrl_sentinel.suites import import_extra
from jaxrl_sentinel.suites.base import Loaded, Request, Suite, inherits
from jaxrl_sentinel.suites.construction import Configurable
from jaxrl_sentinel.user_code import names_code


@dataclasses.dataclass(frozen=True)
class GymnasiumConfig(Configurable):
    subprocesses: bool | None = setting(None, "Give each Gymnasium environment a process of its own.")

    def speed_advice(self) -> dict[str, str]:
        advice = "If a step takes a millisecond or more, pass --subprocesses; or else use EnvPool."
        return {} if self.subprocesses else {"environments": advice}


class Gymnasium(Suite):
    Config = GymnasiumConfig
    on_host = True

    @classmethod
    def recognizes(cls, kind: type) -> bool:
        return inherits(kind, "gymnasium", "Env")

    def names(self) -> Sequence[str]:
        return list(import_extra("gymnasium", "gymnasium").registry)

    def preset(self, env: str, algo: str, accelerator: bool) -> Preset:
        return preset_for(env, algo, accelerator)

    def load(self, env: UserObject, request: Request) -> Loaded:
        pool = import_extra("gymnasium", "jaxrl_sentinel.suites.gymnasium.pool")
        task = pool.GymnasiumTask(
            env,
            request.episode_length,
            bool(self.config.subprocesses),
            self.config.env_config,
            request.action_masks,
        )
        return Loaded(task, task.config, notes=task.notes, code=(task.kind,))


_PENDULUM: Preset = {"discounting": 0.95, "learning_rate": 3e-3}

_MUJOCO = ("HalfCheetah", "Hopper", "Walker2d")
_ON_MUJOCO: dict[str, Preset] = {
    # CleanRL's, with 16 environments for its one, and minibatches of 128 steps for its 64.
    # A network or a reward scale of the user's own keeps its usual meaning.
    "ppo": {
        "steps": 1_000_000,
        "num_envs": 16,
        "unroll_length": 128,
        "batch_size": 1,
        "num_minibatches": 16,
        "num_updates_per_batch": 10,
        "learning_rate": 5e-4,
        "entropy_cost": 0,
        "max_grad_norm": 0.5,
        "distribution": Derived(lambda given: "tanh_normal" if names_code(given["network"]) else "normal"),
        "activation": "tanh",
        "reward_scaling": 1,
        "normalize_rewards": Derived(lambda given: given["reward_scaling"] == 1),
    },
}
_ON_MUJOCO_AND_CPU: dict[str, Preset] = {
    # As in the paper, each step of an environment has a step of the optimiser.
    "sac": {
        "steps": 200_000,
        "num_envs": 4,
        "grad_updates_per_step": 4,
        "unroll_length": 32,
        "min_replay_size": 5000,
        "policy_hidden_sizes": (128, 128),
    },
}


def preset_for(env: str, algo: str, accelerator: bool) -> Preset:
    """What an environment changes in the algorithm's general preset for the host."""
    if env.partition("-v")[0] in _MUJOCO:
        return _ON_MUJOCO.get(algo, {}) | ({} if accelerator else _ON_MUJOCO_AND_CPU.get(algo, {}))
    return _PENDULUM if env == "Pendulum-v1" and algo in ("ppo", "vtrace") else {}
