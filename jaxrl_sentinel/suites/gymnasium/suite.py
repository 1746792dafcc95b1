"""Gymnasium as a suite."""

import dataclasses
import importlib
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from jaxrl_sentinel.algorithms.config import Preset
from jaxrl_sentinel.errors import missing_extra
from jaxrl_sentinel.schema import setting
from jaxrl_sentinel.suites.base import Loaded, Request, Suite, inherits
from jaxrl_sentinel.suites.construction import Configurable
from jaxrl_sentinel.suites.gymnasium import presets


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
        return list(_import("gymnasium").registry)

    def preset(self, env: str, algo: str, accelerator: bool) -> Preset:
        return presets.lookup(env, algo, accelerator)

    def load(self, env: Any, request: Request) -> Loaded:
        pool = _import("jaxrl_sentinel.suites.gymnasium.pool")
        task = pool.GymnasiumTask(
            env, request.episode_length, bool(self.config.subprocesses), self.config.env_config
        )
        return Loaded(task, task.config, notes=task.notes, code=(task.kind,))


def _import(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise missing_extra("gymnasium", error) from error
