"""A JAX reinforcement-learning trainer that tells you what broke.

Names are imported on first use, so the audit never pays for the trainer's dependencies.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxrl_sentinel.errors import TrainingStalled as TrainingStalled
    from jaxrl_sentinel.sentinel.audit import DivergedError as DivergedError
    from jaxrl_sentinel.sentinel.audit import NonFiniteError as NonFiniteError
    from jaxrl_sentinel.sentinel.audit import assert_is_replicated as assert_is_replicated
    from jaxrl_sentinel.sentinel.audit import audit as audit
    from jaxrl_sentinel.sentinel.audit.check import check as check
    from jaxrl_sentinel.sentinel.debug_nans import debug_nans as debug_nans
    from jaxrl_sentinel.sentinel.locate import locate as locate
    from jaxrl_sentinel.sentinel.probe import probe as probe
    from jaxrl_sentinel.training.api import resume as resume
    from jaxrl_sentinel.training.api import train as train
    from jaxrl_sentinel.training.incidents import TrainingFault as TrainingFault
    from jaxrl_sentinel.training.policy import load_policy as load_policy
    from jaxrl_sentinel.viewing.render import render as render
    from jaxrl_sentinel.viewing.report import report as report

_MODULES = {
    "DivergedError": "sentinel.audit",
    "NonFiniteError": "sentinel.audit",
    "TrainingFault": "training.incidents",
    "TrainingStalled": "errors",
    "assert_is_replicated": "sentinel.audit",
    "audit": "sentinel.audit",
    "check": "sentinel.audit.check",
    "debug_nans": "sentinel.debug_nans",
    "load_policy": "training.policy",
    "locate": "sentinel.locate",
    "probe": "sentinel.probe",
    "render": "viewing.render",
    "report": "viewing.report",
    "resume": "training.api",
    "train": "training.api",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
