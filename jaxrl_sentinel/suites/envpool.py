"""EnvPool, whose environments run on the host, in native threads: the suite, its pools and its presets."""

import contextlib
import ctypes
import dataclasses
import os
import sys
import warnings
from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxrl_sentinel import tables, user_code
from jaxrl_sentinel.algorithms.config import Derived, Preset
from jaxrl_sentinel.aliases import UserObject
from jaxrl_sentinel.envs.base import Spec
from jaxrl_sentinel.envs.host.pool import ActionCheck, Arrival
from jaxrl_sentinel.envs.packing import MaskPacker, Packer
from jaxrl_sentinel.errors import UsageError, unknown
from jaxrl_sentinel.schema import setting
from jaxrl_sentinel.suites import import_extra
from jaxrl_sentinel.suites.base import Loaded, Request, Suite
from jaxrl_sentinel.suites.construction import Configurable
from jaxrl_sentinel.suites.gymnasium.suite import preset_for
from jaxrl_sentinel.tables import Table

if TYPE_CHECKING:
    from envpool.python.protocol import EnvPool as Native
    from envpool.python.protocol import EnvSpec


@dataclasses.dataclass(frozen=True)
class EnvPoolConfig(Configurable):
    env_batch_size: int | None = setting(None, "Makes EnvPool asynchronous: act on this many at a time.")

    def speed_advice(self) -> dict[str, str]:
        if self.env_batch_size:
            return {"inference": "Raise --env-batch-size, so that each policy call serves more environments."}
        return {
            "environments": "Double --num-envs and set --env-batch-size to half of it, so that the policy "
            "waits for none."
        }


class EnvPool(Suite):
    Config = EnvPoolConfig
    on_host = True

    def names(self) -> Sequence[str]:
        return library().list_all_envs()

    def preset(self, env: str, algo: str, accelerator: bool) -> Preset:
        return _for_atari(algo, accelerator) if _is_atari(env) else _lookup(env, algo, accelerator)

    def load(self, env: UserObject, request: Request) -> Loaded:
        size = self.config.env_batch_size or 0
        if size > request.num_envs:
            raise UsageError(f"env_batch_size ({size}) cannot be above num_envs ({request.num_envs}).")
        if size % request.processes:
            raise UsageError(
                f"env_batch_size ({size}) must be divisible by the {request.processes} processes."
            )
        task = EnvPoolTask(
            env,
            request.episode_length,
            size // request.processes or None,
            self.config.env_config,
            request.action_masks,
        )
        return Loaded(task, task.config, notes=task.notes)


_THE_TRAINERS = {"num_envs", "batch_size", "seed", "env_seed", "max_num_players", "gym_reset_return_info"}
# With `episodic_life`, EnvPool resets after each lost life, and a reset presses FIRE. Without it, Breakout
# waits for a policy that has never had to press it. So evaluation keeps it too, and plays on to `over`.
_FOR_ATARI = {"episodic_life": True}


def library() -> ModuleType:
    if "envpool" in sys.modules:
        return import_extra("envpool", "envpool")
    # Unless this comes first, 1.2.5's MuJoCo finds no OpenGL, and ends the process when it has to draw.
    with contextlib.suppress(OSError):
        ctypes.CDLL("libEGL.so.1", ctypes.RTLD_GLOBAL)
    # EnvPool sets these to import Matplotlib. They would reach every program that the caller starts.
    unset = {"MPLBACKEND", "MPLCONFIGDIR"} - os.environ.keys()
    try:
        return import_extra("envpool", "envpool")
    finally:
        for name in unset:
            os.environ.pop(name, None)


def _describe(name: str, **options: object) -> "EnvSpec":
    names = library().list_all_envs()
    if name not in names:
        raise unknown("EnvPool task", name, names)
    with user_code.blamed(f"Making {name}"):
        return library().make_spec(name, **options)


def _is_atari(name: str) -> bool:
    return "noop_max" in _describe(name).config._fields


def _options(name: str, env_config: Table, episode_length: int | None) -> dict[str, Any]:
    """What to change in the task's own config."""
    taken = sorted(_THE_TRAINERS & set(env_config))
    if taken:
        raise UsageError(f"env_config cannot set {taken[0]}, because the trainer does.")
    if "max_episode_steps" in env_config:
        raise UsageError("env_config cannot set max_episode_steps. Set episode_length.")
    defaults = _config(_describe(name))
    options = tables.checked("env_config", env_config, defaults, closed=True)
    for key, value in options.items():
        default = defaults[key]
        if type(value) is not type(default):  # EnvPool's own error lists every type it has
            raise UsageError(f"env_config.{key} must be of the same type as {default!r}, not {value!r}.")
    limit = {} if episode_length is None else {"max_episode_steps": episode_length}
    return (_FOR_ATARI if _is_atari(name) else {}) | options | limit


def _config(described: "EnvSpec") -> dict[str, Any]:
    return {key: value for key, value in described.config._asdict().items() if key not in _THE_TRAINERS}


def _read_spaces(name: str, described: "EnvSpec", reads_masks: bool) -> tuple[Spec, tuple[str, ...]]:
    import gymnasium

    from jaxrl_sentinel.envs.host import spaces

    observations = described.observation_space
    if hasattr(described, "decode_mission"):  # MiniGrid's text, which EnvPool declares as a Box of bytes
        observations["mission"] = gymnasium.spaces.Text(observations["mission"].shape[0])
    spec, notes = spaces.read(name, observations, described.action_space, reads_masks)
    # Jumanji's tasks have dead ends. In EnvPool's Maze-v0, some episodes start in one.
    is_of_jumanji = f"Jumanji/{name.removeprefix('Jumanji/')}" in library().list_all_envs()
    return spec._replace(empty_masks=is_of_jumanji), notes


class EnvPoolTask:
    def __init__(
        self,
        name: str,
        episode_length: int | None,
        batch_size: int | None,
        env_config: Table | None = None,
        reads_masks: bool = True,
    ) -> None:
        """With a `batch_size` below the pool's size, training takes whichever environments answer first."""
        self._options = _options(name, env_config or Table({}), episode_length)
        described = _describe(name, **self._options)
        if described.config.max_num_players > 1:
            raise UsageError(f"{name} has several players, and only one is supported.")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*Box (low|high)'s precision lowered")  # EnvPool's every space
            self.spec, self.notes = _read_spaces(name, described, reads_masks)
            self._observations = described.observation_space
        self.config, self.batch_size = _config(described), batch_size
        self._name, self._atari = name, _is_atari(name)

    def open(self, size: int, seed: int, training: bool, **options: object) -> "NativePool":
        options |= {"num_envs": size, "seed": seed, **self._options}
        if training:
            options["batch_size"] = self.batch_size or size
        native = library().make_gymnasium(self._name, **options)
        # Its first `recv` would make this, and warn. `catch_warnings` is not safe on the actor's thread.
        native._gym_observation_space = self._observations
        return NativePool(native, ActionCheck(self.spec, size), self.spec.packer(), self._atari)

    def open_for_rendering(self, seed: int) -> "NativePool":
        return self.open(1, seed, training=False, render_mode="rgb_array")


class NativePool:
    def __init__(
        self, native: "Native", check: ActionCheck, pack: Packer | MaskPacker | None, atari: bool
    ) -> None:
        self._native, self._check, self._pack, self._atari = native, check, pack, atari
        self._asynchronous = native.is_async
        self._held: Arrival | None = None
        native.async_reset()

    def receive(self) -> Arrival:
        obs, reward, terminated, truncated, info = self._native.recv()
        obs = obs if self._pack is None else self._pack(obs, strict=not (terminated | truncated).any())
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
        return np.asarray(self._native.render())[0]

    def close(self) -> None:
        self._native.close()
        del self._native  # which ends its threads

    def kill(self) -> None:
        """EnvPool has threads, and no processes."""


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


def _lookup(env: str, algo: str, accelerator: bool) -> Preset:
    return preset_for(env, algo, accelerator) | (_PPO.get(env, {}) if algo == "ppo" else {})


def _for_atari(algo: str, accelerator: bool) -> Preset:
    if algo not in _ATARI:
        return {}
    preset = _ALL_ATARI | _ATARI[algo]
    return preset if accelerator else preset | _ALL_ATARI_ON_CPU | _ATARI_ON_CPU.get(algo, {})
