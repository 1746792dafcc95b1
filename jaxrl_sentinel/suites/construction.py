"""Calls an environment's constructor with the setting `env_config`."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

from jaxrl_sentinel import tables, user_code
from jaxrl_sentinel.aliases import UserObject
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.schema import setting
from jaxrl_sentinel.suites.base import Loaded, SuiteConfig, is_factory
from jaxrl_sentinel.tables import Table


@dataclasses.dataclass(frozen=True)
class Configurable(SuiteConfig):
    env_config: Table | None = setting(
        None, "Arguments for the environment's constructor. Join nested keys with dots."
    )


def construct(env: UserObject, env_config: Table | None, **fixed: Any) -> Loaded:
    """`env` is an instance, a class or a factory, or a reference to one. `fixed` are further keywords."""
    found, label = user_code.obtain("env", env), user_code.label(env)
    if not is_factory(found):
        if env_config:
            raise UsageError(f"{label} is already made, so env_config cannot reach it. Pass its class.")
        return Loaded(found, source=as_source(found, {}))
    keywords, whole = arguments(found, env_config)
    with user_code.blamed(f"Making {label}"):
        return Loaded(found(**fixed | keywords), whole | fixed, source=as_source(found, fixed | keywords))


def as_source(env: UserObject, keywords: dict[str, Any]) -> str | None:
    """Python that calls a class or a factory. For an instance it calls its class, and says so."""
    maker = env if is_factory(env) else type(env)
    imported = user_code.import_source(maker)
    if imported is None:
        return None
    call = (
        f"env = {maker.__name__}({', '.join(f'{key}={tables.as_source(x)}' for key, x in keywords.items())})"
    )
    remark = "" if maker is env else "  # The run was given an instance, so add any arguments that it had."
    return f"{imported}\n\n{call}{remark}"


def arguments(
    factory: Callable[..., Any], env_config: Table | None, registered: dict[str, Any] | None = None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The keywords to call `factory` with, and the whole config. `registered` replaces defaults."""
    defaults, closed = parameters(factory)
    defaults |= registered or {}
    flat = tables.flattened(defaults)
    # An argument with no default, or with None, may be given a table of any keys.
    free = {key: None for key in env_config or () if _is_open(defaults.get(key.partition(".")[0], 0))}
    changes = tables.checked("env_config", env_config or {}, free | flat, closed=closed)
    whole, keywords = flat | changes, tables.nested(changes)
    for name in keywords.keys() & defaults.keys():
        default = defaults[name]
        if tables.is_table(default):  # the keys that were not named keep their defaults
            own = {key: value for key, value in whole.items() if key.startswith(f"{name}.")}
            keywords[name] = type(default)(tables.nested(own)[name])
    # What a constructor passes on to its base class is not known, so the base's defaults are not recorded.
    return keywords, parameters(factory, inherited=False)[0] | (registered or {}) | keywords


def _is_open(default: Any) -> bool:
    return default is None or (tables.is_table(default) and not len(default))


def parameters(factory: UserObject, inherited: bool = True) -> tuple[dict[str, Any], bool]:
    """The default of each keyword, and whether there are no others. `**kwargs` go on to the base classes."""
    own_inits = [base for base in getattr(factory, "__mro__", ()) if "__init__" in vars(base)]
    defaults: dict[str, Any] = {}
    for function in own_inits[:-1] if len(own_inits) > 1 else [factory]:  # the last is `object`
        try:
            listed = inspect.signature(function).parameters.values()
        except (TypeError, ValueError):
            return defaults, False
        for one in listed:
            if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY):
                defaults.setdefault(one.name, None if one.default is one.empty else one.default)
        if not any(one.kind is one.VAR_KEYWORD for one in listed):
            return defaults, True
        if defaults and not inherited:
            break
    return defaults, False
