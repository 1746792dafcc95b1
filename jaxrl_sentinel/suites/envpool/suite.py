"""EnvPool as a suite."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jaxrl_sentinel.algorithms.config import Preset
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.schema import setting
from jaxrl_sentinel.suites.base import Loaded, Request, Suite
from jaxrl_sentinel.suites.construction import Configurable
from jaxrl_sentinel.suites.envpool import pool, presets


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
        return pool.library().list_all_envs()

    def preset(self, env: str, algo: str, accelerator: bool) -> Preset:
        return (
            presets.for_atari(algo, accelerator)
            if pool.is_atari(env)
            else presets.lookup(env, algo, accelerator)
        )

    def load(self, env: Any, request: Request) -> Loaded:
        size = self.config.env_batch_size or 0
        if size > request.num_envs:
            raise UsageError(f"env_batch_size ({size}) cannot be above num_envs ({request.num_envs}).")
        if size % request.processes:
            raise UsageError(
                f"env_batch_size ({size}) must be divisible by the {request.processes} processes."
            )
        task = pool.EnvPoolTask(
            env, request.episode_length, size // request.processes or None, self.config.env_config
        )
        return Loaded(task, task.config, notes=task.notes)
