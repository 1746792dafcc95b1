"""Libraries of environments: each with its loader, presets and rendering. See `base.Suite`."""

import importlib
from types import ModuleType

from jaxrl_sentinel.errors import missing_extra


def import_extra(extra: str, module: str) -> ModuleType:
    """A library is imported only when it is used. If it cannot be, the error names the extra that has it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise missing_extra(extra, error) from error
