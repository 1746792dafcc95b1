"""Stable-Baselines3's PPO as a contestant, on the same EnvPool task, with our network, batch and epochs."""

import time
from typing import Any

import envpool
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecEnvWrapper, VecMonitor, VecNormalize

from speed.turns import Report


class _Pool(VecEnvWrapper):
    """Stable-Baselines3 wants an ended episode reset at once, with its last observation in `infos`."""

    def __init__(self, name: str, size: int) -> None:
        pool = envpool.make_gymnasium(name, num_envs=size)
        super().__init__(pool)

    def seed(self, seed: int | None = None) -> None:
        """A pool is seeded when it is made."""

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return [getattr(self.venv, attr_name, None)] * self.num_envs

    def reset(self) -> np.ndarray:
        return self.venv.reset()[0]

    def step_async(self, actions: np.ndarray) -> None:
        self.venv.send(actions)

    def step_wait(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        obs, reward, terminated, truncated, _ = self.venv.recv()
        infos: list[dict[str, Any]] = [{} for _ in obs]
        if len(ended := np.flatnonzero(terminated | truncated)):
            for i in ended:
                infos[i] = {"terminal_observation": obs[i].copy(), "TimeLimit.truncated": not terminated[i]}
            obs[ended] = self.venv.reset(ended)[0]
        return obs, reward, terminated | truncated, infos


def ppo(report: Report, settings: dict[str, Any], updates: int) -> None:
    minibatch = settings["batch_size"] * settings["unroll_length"]
    steps = minibatch * settings["num_minibatches"]
    layers = {"pi": settings["policy_hidden_sizes"], "vf": settings["value_hidden_sizes"]}
    activation = torch.nn.Tanh if settings["activation"] == "tanh" else torch.nn.SiLU
    model = PPO(
        "MlpPolicy",
        VecNormalize(
            VecMonitor(_Pool(settings["env"], settings["num_envs"])),
            norm_reward=settings["normalize_rewards"],
        ),
        n_steps=steps // settings["num_envs"],
        batch_size=minibatch,
        n_epochs=settings["num_updates_per_batch"],
        learning_rate=settings["learning_rate"],
        policy_kwargs={"net_arch": layers, "activation_fn": activation},
        device="cpu",  # which its manual advises for a perceptron
    )
    while True:
        began = time.perf_counter()
        model.learn(updates * steps, reset_num_timesteps=False)
        report(rate=updates * steps / (time.perf_counter() - began))
