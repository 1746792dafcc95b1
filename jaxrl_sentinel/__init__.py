"""A JAX reinforcement-learning trainer that tells you what broke.

Names are imported on first use, so the audit never pays for the trainer's dependencies.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxrl_sentinel.algorithms.apg import APG as APG
    from jaxrl_sentinel.algorithms.axis import AXIS as AXIS
    from jaxrl_sentinel.algorithms.base import Algorithm as Algorithm
    from jaxrl_sentinel.algorithms.policy import Policy as Policy
    from jaxrl_sentinel.algorithms.ppo import PPO as PPO
    from jaxrl_sentinel.algorithms.rollout import Batch as Batch
    from jaxrl_sentinel.algorithms.sac import SAC as SAC
    from jaxrl_sentinel.algorithms.vtrace import VTrace as VTrace
    from jaxrl_sentinel.checking import check_env as check_env
    from jaxrl_sentinel.envs.base import Env as Env
    from jaxrl_sentinel.envs.base import Spec as Spec
    from jaxrl_sentinel.envs.base import TimeStep as TimeStep
    from jaxrl_sentinel.errors import TrainingStalled as TrainingStalled
    from jaxrl_sentinel.exporting import export as export
    from jaxrl_sentinel.schema import setting as setting
    from jaxrl_sentinel.sentinel.audit import DivergedError as DivergedError
    from jaxrl_sentinel.sentinel.audit import NonFiniteError as NonFiniteError
    from jaxrl_sentinel.sentinel.audit import assert_is_replicated as assert_is_replicated
    from jaxrl_sentinel.sentinel.audit import audit as audit
    from jaxrl_sentinel.sentinel.audit import check as check
    from jaxrl_sentinel.sentinel.compare import compare as compare
    from jaxrl_sentinel.sentinel.debug_nans import debug_nans as debug_nans
    from jaxrl_sentinel.sentinel.divergence import locate_divergence as locate_divergence
    from jaxrl_sentinel.sentinel.gradient import check_gradient as check_gradient
    from jaxrl_sentinel.sentinel.locate import locate as locate
    from jaxrl_sentinel.sentinel.logic import check_keys as check_keys
    from jaxrl_sentinel.sentinel.probe import probe as probe
    from jaxrl_sentinel.sentinel.versions import record as record
    from jaxrl_sentinel.sentinel.watch import watch as watch
    from jaxrl_sentinel.suites.base import Suite as Suite
    from jaxrl_sentinel.training.api import resume as resume
    from jaxrl_sentinel.training.api import train as train
    from jaxrl_sentinel.training.faults.incidents import TrainingFault as TrainingFault
    from jaxrl_sentinel.training.seeds import train_seeds as train_seeds
    from jaxrl_sentinel.training.sinks.base import Sink as Sink
    from jaxrl_sentinel.training.storage.policy import load_policy as load_policy
    from jaxrl_sentinel.viewing.render import render as render
    from jaxrl_sentinel.viewing.report import report as report

_MODULES = {
    "APG": "algorithms.apg",
    "AXIS": "algorithms.axis",
    "Algorithm": "algorithms.base",
    "Batch": "algorithms.rollout",
    "DivergedError": "sentinel.audit",
    "Env": "envs.base",
    "NonFiniteError": "sentinel.audit",
    "PPO": "algorithms.ppo",
    "Policy": "algorithms.policy",
    "SAC": "algorithms.sac",
    "Sink": "training.sinks.base",
    "Spec": "envs.base",
    "Suite": "suites.base",
    "TimeStep": "envs.base",
    "TrainingFault": "training.faults.incidents",
    "TrainingStalled": "errors",
    "VTrace": "algorithms.vtrace",
    "assert_is_replicated": "sentinel.audit",
    "audit": "sentinel.audit",
    "check": "sentinel.audit",
    "check_env": "checking",
    "check_gradient": "sentinel.gradient",
    "check_keys": "sentinel.logic",
    "compare": "sentinel.compare",
    "debug_nans": "sentinel.debug_nans",
    "export": "exporting",
    "load_policy": "training.storage.policy",
    "locate": "sentinel.locate",
    "locate_divergence": "sentinel.divergence",
    "probe": "sentinel.probe",
    "record": "sentinel.versions",
    "render": "viewing.render",
    "report": "viewing.report",
    "resume": "training.api",
    "setting": "schema",
    "train": "training.api",
    "train_seeds": "training.seeds",
    "watch": "sentinel.watch",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
