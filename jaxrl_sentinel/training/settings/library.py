"""Works out the library of a user's own environment."""

import inspect
from collections.abc import Mapping
from typing import Any

import jax

from jaxrl_sentinel import user_code
from jaxrl_sentinel.algorithms import registry as algorithms
from jaxrl_sentinel.aliases import UserObject
from jaxrl_sentinel.suites import registry as suites
from jaxrl_sentinel.suites.base import is_factory, is_name
from jaxrl_sentinel.suites.construction import Configurable, construct, parameters
from jaxrl_sentinel.tables import Table, nested
from jaxrl_sentinel.training import devices
from jaxrl_sentinel.training.settings.config import RunConfig, libraries_with


def detect(env: UserObject, given: Mapping[str, Any]) -> tuple[object, UserObject]:
    """The library, and what its suite should load. A library other than the default is taken as given.

    A factory has to be called to see what it makes. On the device, and with no `env_config`, that is kept.
    """
    run = RunConfig.pick(given)
    if run.library != suites.DEFAULT or is_name(env):
        return run.library, env
    if not isinstance(env, str) and not _is_function(env):
        return _library_of(env) or run.library, env
    with (
        devices.reserved(run.devices),
        algorithms.find(run.algo).Config.pick(given).precision(),
        jax.debug_nans(False),
        suites.find(run.library).quietly(),
    ):
        found = user_code.obtain("env", env)
        if not _is_function(found):
            return _library_of(found) or run.library, env
        env_config, own = Configurable.pick(given).env_config or Table({}), parameters(found)[0]
        passed = Table({key: value for key, value in env_config.items() if key.partition(".")[0] in own})
        if _takes_other_arguments(found, passed, given):
            return run.library, env
        made = construct(env, passed).env
    library = _library_of(made)
    if library is None:
        return run.library, env
    if not suites.find(library).on_host:
        return library, env if env_config else made
    with user_code.blamed(f"Closing {user_code.label(env)}"):
        getattr(made, "close", lambda: None)()
    return library, env


def _is_function(env: UserObject) -> bool:
    return is_factory(env) and not isinstance(env, type)


def _library_of(env: UserObject) -> str | None:
    return suites.recognize(env if isinstance(env, type) else type(env))


def _takes_other_arguments(factory: UserObject, passed: Table, given: Mapping[str, Any]) -> bool:
    """Whether the factory needs more than is `passed`, or may be given a setting of the default library."""
    try:
        inspect.signature(factory).bind(**nested(passed))
    except (TypeError, ValueError):
        return True
    return any(libraries_with(name) == [suites.DEFAULT] for name in given)
