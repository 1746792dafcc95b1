"""Makes a Playground environment, registered or a user's own, with physics that can run here."""

import contextlib
import copy
import dataclasses
import importlib
import io
from typing import Any

import jax

from jaxrl_sentinel import tables, user_code
from jaxrl_sentinel.errors import UsageError, missing_extra, unknown
from jaxrl_sentinel.suites import construction
from jaxrl_sentinel.suites.base import Loaded, Request, is_factory, is_name
from jaxrl_sentinel.suites.brax import renames, setup
from jaxrl_sentinel.tables import Table

_WARP_LIMITS = (
    "The physics runs in MuJoCo Warp. The audit and quarantine work as usual. A NaN from the physics is "
    "traced only to the call of Warp, and its replay need not repeat it. For the line, use impl=jax."
)


def library() -> Any:
    try:
        with contextlib.redirect_stdout(io.StringIO()), setup.quiet():
            return importlib.import_module("mujoco_playground")
    except ImportError as error:
        raise missing_extra("playground", error) from error


def load(env: Any, env_config: Table | None, request: Request) -> Loaded:
    """The `MjxEnv`, with its whole config and the run's settings that are in that."""
    label, changes = user_code.label(env), dict(env_config or {})
    obstacle = _obstacle_to_warp(request)
    if changes.get("impl") == "warp" and obstacle:
        raise UsageError(f"impl=warp cannot be used, because {obstacle}. Leave it out, or set impl=jax.")
    playground = library()
    with setup.quiet(), renames.in_place(), user_code.blamed(f"Making {label}"):
        made = _registered(env, changes) if is_name(env) else _own(env, changes)
        if not isinstance(made, playground.MjxEnv):
            raise UsageError(f"{label} gives a {type(made).__name__}, not a mujoco_playground.MjxEnv.")
        notes = [_WARP_LIMITS] * uses_warp(made)
        if notes and (obstacle or changes.get("impl") == "jax"):
            made = _on_jax(made)
            notes = [f"{label} asks for impl=warp, but {obstacle}. It runs with impl=jax."] * bool(obstacle)
        if uses_warp(made):
            made = importlib.import_module("jaxrl_sentinel.suites.playground.warp").PerEnvironment(made)
    config = config_of(made)
    own: dict[str, Any] = {
        name: config[name] for name in ("episode_length", "action_repeat") if name in config
    }
    return Loaded(made, config, own, tuple(notes), _as_source(env, dict(env_config or {}), config))


def _as_source(env: Any, changes: dict[str, Any], config: dict[str, Any]) -> str | None:
    overridden = changes | {name: config[name] for name in ["impl"] if name in config}
    if is_name(env):
        call = f"env = registry.load({env!r}, config_overrides={tables.as_source(overridden)})"
        return f"from mujoco_playground import registry\n\n{call}"
    found = user_code.obtain("env", env)
    defaults = construction.parameters(found if is_factory(found) else type(found))[0]
    keywords = {key: overridden.pop(key) for key in changes if key in defaults}
    return construction.as_source(
        found, keywords | {"config_overrides": overridden} if "config_overrides" in defaults else keywords
    )


def config_of(env: Any) -> dict[str, Any]:
    return tables.nested(tables.flattened(getattr(env.unwrapped, "_config", {})))


def overrides(config: Any, changes: dict[str, Any]) -> dict[str, Any]:
    """For an `MjxEnv`'s `config_overrides`. Unless it is asked for, Warp is not used, even on a GPU."""
    defaults = tables.flattened(config)
    preferred = {"impl": "jax"} if "impl" in defaults else {}
    return preferred | tables.checked("env_config", changes, defaults, closed=True)


def uses_warp(env: Any) -> bool:
    impl = getattr(getattr(env.unwrapped, "_mjx_model", None), "impl", None)
    return getattr(impl, "value", None) == "warp"


def _registered(name: str, changes: dict[str, Any]) -> Any:
    registry = library().registry
    try:
        config = registry.get_default_config(name)
    except ValueError:
        raise unknown("Playground environment", name, registry.ALL_ENVS) from None
    return registry.load(name, config, overrides(config, changes))


def _own(env: Any, changes: dict[str, Any]) -> Any:
    """A constructor in Playground's form gets `config_overrides`. Any other gets keywords."""
    found = user_code.obtain("env", env)
    defaults = construction.parameters(found)[0] if is_factory(found) else {}
    if "config_overrides" in defaults:
        config = defaults.get("config")
        # Other parameters, such as Go1's `task`, are keywords, unless the config has a key of that name.
        taken = {"config", "config_overrides", *tables.flattened(config or {})}
        keywords = {key: changes.pop(key) for key in list(changes) if key in defaults.keys() - taken}
        if not tables.is_table(config):
            return found(**keywords, config_overrides=changes or None)
        # The constructor changes its config in place, and the default one is shared by every instance.
        return found(**keywords, config=copy.deepcopy(config), config_overrides=overrides(config, changes))
    if changes.get("impl") == "jax" and "impl" not in defaults:  # which is applied afterwards
        changes = {key: value for key, value in changes.items() if key != "impl"}
    return construction.construct(found, Table(changes)).env


def _obstacle_to_warp(request: Request) -> str | None:
    if request.differentiable:
        return "MuJoCo Warp has no derivative"
    if not _has_nvidia_gpu():
        return "MuJoCo Warp needs an NVIDIA GPU"
    return None


def _has_nvidia_gpu() -> bool:
    return "cuda" in jax.devices()[0].client.platform_version.lower()


def _on_jax(env: Any) -> Any:
    """A copy whose model is for MJX's own physics. Changes that were made to the old model's arrays stay."""
    from mujoco import mjx

    def with_arrays_of(old: Any, new: Any) -> Any:
        pairs = {f.name: (getattr(old, f.name), getattr(new, f.name)) for f in dataclasses.fields(new)}
        return new.replace(
            **{
                name: was
                for name, (was, now) in pairs.items()
                if isinstance(was, jax.Array) and isinstance(now, jax.Array) and was.shape == now.shape
            }
        )

    made = copy.copy(env)
    if env.unwrapped is not env:
        made.env = _on_jax(env.env)
        return made
    model = with_arrays_of(env.mjx_model, mjx.put_model(env.mj_model, impl="jax"))
    made._mjx_model = model.replace(opt=with_arrays_of(env.mjx_model.opt, model.opt))
    if "impl" in getattr(env, "_config", ()):
        made._config = copy.deepcopy(env._config)
        made._config.impl = "jax"
    # A bound method that the constructor stored, as the control suite's rewards are, must follow the copy.
    for name, value in vars(env).items():
        if getattr(value, "__self__", None) is env:
            setattr(made, name, value.__func__.__get__(made))
    return made
