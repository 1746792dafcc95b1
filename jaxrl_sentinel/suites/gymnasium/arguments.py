"""What `env_config` means for each way of naming a Gymnasium environment."""

import importlib
from typing import Any

import gymnasium
from gymnasium.envs import registration

from jaxrl_sentinel.errors import UsageError, unknown
from jaxrl_sentinel.suites import construction
from jaxrl_sentinel.tables import Table


def for_constructor(source: Any, env_config: Table | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """The keywords for the constructor, and the whole config. A registered id brings keywords of its own."""
    if callable(source):
        return construction.arguments(source, env_config)
    if not isinstance(source, str):
        construction.construct(source, env_config)  # which refuses a config for an instance
        return {}, {}
    if "max_episode_steps" in (env_config or ()):
        raise UsageError("env_config cannot set max_episode_steps. Set episode_length.")
    spec = _registered(source)
    creator = (
        spec.entry_point if callable(spec.entry_point) else registration.load_env_creator(spec.entry_point)
    )
    return construction.arguments(creator, env_config, spec.kwargs)


def _registered(env_id: str) -> Any:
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
