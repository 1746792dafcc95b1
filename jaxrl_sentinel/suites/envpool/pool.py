"""EnvPool behind the `Pool` protocol."""

import importlib
import warnings
from types import ModuleType
from typing import Any

import numpy as np

from jaxrl_sentinel import tables
from jaxrl_sentinel.envs.host.pool import ActionCheck, Arrival, spec_of
from jaxrl_sentinel.errors import UsageError, missing_extra, unknown
from jaxrl_sentinel.tables import Table

_THE_TRAINERS = {"num_envs", "batch_size", "seed", "env_seed", "max_num_players"}


def library() -> ModuleType:
    try:
        envpool = importlib.import_module("envpool")
    except ImportError as error:
        raise missing_extra("envpool", error) from error
    # EnvPool trips this with every space that it makes. `catch_warnings` is not safe on the actor's thread.
    warnings.filterwarnings("ignore", ".*Box (low|high)'s precision lowered")
    return envpool


def _describe(name: str, **options: Any) -> Any:
    if name not in (names := library().list_all_envs()):
        raise unknown("EnvPool task", name, names)
    return library().make_spec(name, **options)


def is_atari(name: str) -> bool:
    return "episodic_life" in _describe(name).config._fields


class EnvPoolTask:
    def __init__(
        self, name: str, episode_length: int | None, batch_size: int | None, env_config: Table | None = None
    ) -> None:
        """With a `batch_size` below the pool's size, training takes whichever environments answer first."""
        if taken := sorted(_THE_TRAINERS & set(env_config or ())):
            raise UsageError(f"env_config cannot set {taken[0]}, because the trainer does.")
        defaults = {k: x for k, x in _describe(name).config._asdict().items() if k not in _THE_TRAINERS}
        self._options = tables.checked("env_config", env_config or {}, defaults, closed=True)
        self._options |= {} if episode_length is None else {"max_episode_steps": episode_length}
        self.config, described = defaults | self._options, _describe(name, **self._options)
        if described.config.max_num_players > 1:
            raise UsageError(f"{name} has several players, and only one is supported.")
        self.spec = spec_of(name, described.observation_space, described.action_space)
        self._name, self.batch_size = name, batch_size

    def open(self, size: int, seed: int, training: bool, **options: Any) -> "NativePool":
        options |= {"num_envs": size, "seed": seed, **self._options}
        if training:
            options["batch_size"] = self.batch_size or size
        if atari := is_atari(self._name):
            options |= {"episodic_life": training, "reward_clip": training}
            options |= self._options if training else {}
        return NativePool(
            library().make_gymnasium(self._name, **options), ActionCheck(self.spec, size), atari
        )

    def open_for_rendering(self, seed: int) -> "NativePool":
        return self.open(1, seed, training=False, render_mode="rgb_array")


class NativePool:
    def __init__(self, native: Any, check: ActionCheck, atari: bool) -> None:
        self._native, self._check, self._atari = native, check, atari
        self._asynchronous = native.is_async
        self._held: Arrival | None = None
        native.async_reset()

    def receive(self) -> Arrival:
        obs, reward, terminated, truncated, info = self._native.recv()
        score, over = (info["reward"], info["terminated"] != 0) if self._atari else (reward, terminated)
        arrival = Arrival(info["env_id"], obs, reward, terminated, truncated, score, over | truncated)
        held, self._held = self._held, None
        return arrival if held is None else Arrival(*map(np.concatenate, zip(held, arrival, strict=True)))

    def send(self, env_id: np.ndarray, actions: np.ndarray, restart: np.ndarray) -> None:
        self._check(env_id, actions)
        if not restart.any():
            self._native.send(actions, env_id)
            return
        if not restart.all():
            self._native.send(actions[~restart], env_id[~restart])
            if not self._asynchronous:  # a synchronous pool has room for one request at a time
                self._held = self.receive()
        self._native._reset(env_id[restart])  # `reset` would also receive, and discard the rewards

    def frame(self) -> np.ndarray:
        return self._native.render()[0]

    def close(self) -> None:
        self._native.close()
        del self._native  # which ends its threads

    def kill(self) -> None:
        """EnvPool has threads, and no processes."""
