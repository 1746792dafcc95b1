"""Gymnasium's vector environments behind the `Pool` protocol."""

import contextlib
import functools
import importlib
import time
import warnings
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs import registration

from jaxrl_sentinel import user_code
from jaxrl_sentinel.aliases import UserObject
from jaxrl_sentinel.envs.host import children, spaces
from jaxrl_sentinel.envs.host.pool import ActionCheck, Arrival
from jaxrl_sentinel.envs.packing import MASK
from jaxrl_sentinel.errors import UsageError, unknown
from jaxrl_sentinel.suites import construction
from jaxrl_sentinel.suites.gymnasium import single
from jaxrl_sentinel.tables import Table

_Vector = gymnasium.vector.SyncVectorEnv | gymnasium.vector.AsyncVectorEnv


class GymnasiumTask:
    batch_size = None

    def __init__(
        self,
        env: UserObject,
        episode_length: int | None,
        subprocesses: bool,
        env_config: Table | None = None,
        reads_masks: bool = True,
    ) -> None:
        """`env` is a registered id, `module:attr`, `file.py:attr`, or an instance, class or factory."""
        source, label = single.find(env), user_code.label(env)
        keywords, self.config = _arguments(source, env_config)
        with user_code.blamed(f"Making {label}"), single.make(source, episode_length, keywords) as example:
            self.spec, self.notes = spaces.read(
                label, example.observation_space, example.action_space, reads_masks
            )
        self.kind = type(example.unwrapped)
        self._shares_memory = example.observation_space.dtype != np.float16  # which needs Gymnasium 1.4
        # A new process cannot unpickle a class from a file that it has not loaded, so it gets the name.
        self._bare = functools.partial(
            single.for_pool, env if subprocesses else source, episode_length, keywords
        )
        self._subprocesses = subprocesses
        with user_code.blamed(f"The first reset and step of {label}"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*ERROR: ")  # Gymnasium's copy of a subprocess's traceback
            self._try_a_step(reads_masks and self.spec.discrete)

    @property
    def _make(self) -> Callable[..., gymnasium.Env]:
        shape, dtype, pack = self.spec.packed_shape, self.spec.observation_dtype, self.spec.packer()
        wrap = functools.partial(single.Packed, pack=pack, shape=shape, dtype=dtype) if pack else None
        return functools.partial(self._bare, wrap)

    def _try_a_step(self, may_have_a_mask: bool) -> None:
        """In a process of its own if the others will be, since it may crash."""
        with contextlib.closing(self._pool([functools.partial(self._make, checked=True)], seed=0)) as pool:
            arrival = pool.receive()
            if self.spec.masked or not (may_have_a_mask and pool.has_a_mask_in_info):
                action = self.spec.made_legal(np.array(self.spec.actions.idle((1,))), arrival.obs)
                pool.send(arrival.env_id, action, np.zeros(1, bool))
                pool.receive()
                return
        self.spec = self.spec._replace(masked=True)
        self._try_a_step(True)

    def open(self, size: int, seed: int, training: bool) -> "GymnasiumPool":
        return self._pool([self._make] * size, seed)

    def _pool(self, makers: list[Callable[[], gymnasium.Env]], seed: int) -> "GymnasiumPool":
        if self._subprocesses:  # a fork would copy the locks of JAX's threads, and could hang on them
            try:
                with children.signals_blocked():
                    envs: _Vector = gymnasium.vector.AsyncVectorEnv(
                        makers, self._shares_memory, context="spawn"
                    )
            except (EOFError, ConnectionError) as error:
                raise RuntimeError(
                    "An environment's process died as it started. See its error above."
                ) from error
        else:
            envs = gymnasium.vector.SyncVectorEnv(makers)
        return GymnasiumPool(envs, ActionCheck(self.spec, len(makers)), seed)

    def open_for_rendering(self, seed: int) -> "GymnasiumPool":
        envs = gymnasium.vector.SyncVectorEnv([functools.partial(self._make, render_mode="rgb_array")])
        return GymnasiumPool(envs, ActionCheck(self.spec, 1), seed)


class GymnasiumPool:
    def __init__(self, envs: _Vector, check: ActionCheck, seed: int) -> None:
        self._envs, self._check, self._seed = envs, check, seed
        self._actions: np.ndarray | None = None
        self.has_a_mask_in_info = False

    def receive(self) -> Arrival:
        try:
            return self._advance()
        except (EOFError, ConnectionError) as error:
            processes = getattr(self._envs, "processes", ())
            time.sleep(0.2)  # a pipe closes just before its process ends
            dead = [f"{i} (status {p.exitcode})" for i, p in enumerate(processes) if p.exitcode]
            if dead:
                raise RuntimeError(f"The process of environment {', '.join(dead)} died.") from error
            raise

    def _advance(self) -> Arrival:
        count = self._envs.num_envs
        obs: np.ndarray
        if self._actions is None:
            obs, info = self._envs.reset(seed=self._seed)
            self.has_a_mask_in_info = MASK in info
            reward, (terminated, truncated) = np.zeros(count), np.zeros((2, count), bool)
        else:
            obs, reward, terminated, truncated, _ = self._envs.step(self._actions)
        return Arrival(np.arange(count), obs, reward, terminated, truncated, reward, terminated | truncated)

    def send(self, env_id: np.ndarray, actions: np.ndarray, restart: np.ndarray) -> None:
        self._check(env_id, actions)
        space = self._envs.single_action_space
        self._actions = actions.astype(space.dtype)
        if isinstance(space, gymnasium.spaces.Box):  # a float64 bound may have been rounded outwards
            self._actions = self._actions.clip(space.low, space.high)
        if restart.any():
            self._envs.set_attr("restart_next", restart.tolist())

    def frame(self) -> np.ndarray:
        (picture,) = self._envs.render() or [None]
        if picture is None:
            raise ValueError("The environment's render() returns no picture.")
        return np.asarray(picture, np.uint8)

    def close(self) -> None:
        with contextlib.suppress(Exception):  # as when a process has died
            self._envs.close()
        self.kill()

    def kill(self) -> None:
        for process in getattr(self._envs, "processes", ()):
            process.kill()
            process.join()
        if not self._envs.closed:
            self._envs.closed = True
            for env in getattr(self._envs, "envs", ()):  # which ends any simulator that it has started
                with contextlib.suppress(Exception):
                    env.close()


def _arguments(source: UserObject, env_config: Table | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """The keywords for the constructor, and the whole config. A registered id brings keywords of its own."""
    if callable(source):
        return construction.arguments(source, env_config)
    if not isinstance(source, str):
        construction.construct(source, env_config)  # which refuses a config for an instance
        return {}, {}
    if "max_episode_steps" in (env_config or ()):
        raise UsageError("env_config cannot set max_episode_steps. Set episode_length.")
    spec = _registered(source)
    entry = spec.entry_point
    creator = entry if callable(entry) else registration.load_env_creator(str(entry))
    return construction.arguments(creator, env_config, spec.kwargs)


def _registered(env_id: str) -> registration.EnvSpec:
    """As in `gymnasium.make`, the id may start with a module that registers it, and may lack its version."""
    module, _, env_id = env_id.rpartition(":")
    if module:
        importlib.import_module(module)
    namespace, name, version = registration.parse_env_id(env_id)
    if version is None:
        env_id = registration.get_env_id(namespace, name, registration.find_highest_version(namespace, name))
    if env_id not in gymnasium.registry:
        raise unknown("Gymnasium environment", env_id, gymnasium.registry)
    return gymnasium.registry[env_id]
