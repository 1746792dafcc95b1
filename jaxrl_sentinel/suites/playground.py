"""MuJoCo Playground as a suite. Its environments follow Brax's protocol, so they share its adapter.

Each task has the settings that Playground publishes, or those scaled down.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import importlib
import io
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_sentinel import tables, user_code
from jaxrl_sentinel.algorithms.config import WHOLE_RUN, Derived, Preset
from jaxrl_sentinel.algorithms.policy import Policy
from jaxrl_sentinel.aliases import PyTree, UserObject
from jaxrl_sentinel.errors import UsageError, unknown
from jaxrl_sentinel.suites import construction, frames
from jaxrl_sentinel.suites.base import Loaded, Request, Suite, inherits, is_factory, is_name
from jaxrl_sentinel.suites.brax import setup
from jaxrl_sentinel.suites.brax.adapter import BraxEnv
from jaxrl_sentinel.suites.brax.suite import PhysicsConfig
from jaxrl_sentinel.tables import Table

if TYPE_CHECKING:
    from ml_collections import ConfigDict
    from mujoco_playground import MjxEnv, State

_DIFFERENCES = (
    "Unlike Playground's own script, by default this uses impl=jax, evaluates the likeliest action, and "
    "compresses outlying observations. {} See docs/playground.md."
)
_OWN_WAYS = {
    "ppo": "It computes advantages once for each update, and pulls stray probability ratios back.",
    "sac": "It learns after every unroll_length steps. Its temperature starts at 0.2, and has the same "
    "learning rate as the networks.",
}
_SCALED_DOWN = (
    "These are Playground's settings scaled down for a CPU, with fewer environments, steps and epochs. "
    "--preset accelerator has the published ones, and --dry-run prints either."
)


class Playground(Suite):
    Config = PhysicsConfig
    render_suffixes = frames.POSE_SUFFIXES

    @classmethod
    def recognizes(cls, kind: type) -> bool:
        return inherits(kind, "mujoco_playground", "MjxEnv")

    def names(self) -> Sequence[str]:
        playground = library()  # its own ALL_ENVS leaves out the tasks that a user has registered
        return [
            *playground.dm_control_suite.ALL_ENVS,
            *playground.locomotion.ALL_ENVS,
            *playground.manipulation.ALL_ENVS,
        ]

    def preset(self, env: str, algo: str, accelerator: bool) -> Preset:
        if not is_name(env) or env.startswith("<"):  # its own config decides these, once it has been made
            own: Preset = {"episode_length": None, "action_repeat": None}
            return own | (_for_ppo(None, accelerator) if algo == "ppo" else {})
        if env not in self.names():
            raise unknown("Playground environment", env, self.names())
        config = library().registry.get_default_config(env)
        changes = _overrides(config, self.config.env_config or {})
        preset = {"resets": "cached"} | _run_settings(config)
        ppo = _for_ppo(_published_for(env), accelerator)
        preset |= {name: value for name, value in ppo.items() if algo == "ppo" or name == "reset_every"}
        if algo == "sac":
            preset |= _for_sac(_published_for(env, algo), accelerator)
        return preset | _run_settings(changes)

    def load(self, env: UserObject, request: Request) -> Loaded:
        options = self.config.options(request)
        if options.randomization_fn == "default":
            options = options._replace(randomization_fn=_own_randomizer(user_code.label(env)))
        loaded = load(env, self.config.env_config, request)
        if is_name(env) and request.algo in _OWN_WAYS and _published_for(env, request.algo):
            scaled = [_SCALED_DOWN] if request.preset == "cpu" else []
            differences = _DIFFERENCES.format(_OWN_WAYS[request.algo])
            loaded = loaded._replace(notes=(*loaded.notes, *scaled, differences))
        with setup.quiet():
            adapted = options.adapt(loaded.env, model="_mjx_model")
        return loaded._replace(env=adapted, notes=loaded.notes + adapted.notes)

    def render(self, env: BraxEnv, policy: Policy, path: Path, seed: int, steps: int) -> None:
        from brax.base import Transform
        from brax.io import mjcf

        def pose_of(state: State) -> Transform:
            return Transform(state.data.xpos[1:], state.data.xquat[1:])

        with setup.quiet(), setup.patched():
            system = mjcf.load_model(env.unwrapped.mj_model)
        frames.save_poses(system, env.frame_seconds, frames.poses(env, policy, seed, steps, pose_of), path)


def _own_randomizer(name: str) -> UserObject:
    with contextlib.redirect_stdout(io.StringIO()):
        found = library().registry.get_domain_randomizer(name)
    if found is None:
        raise UsageError(f"Playground has no randomiser for {name}. Give your own, as file.py:name.")
    return found


_FAMILIES = ("dm_control_suite", "locomotion", "manipulation")

# What Brax's trainer does where Playground says nothing.
_BRAX_DEFAULTS: Preset = {
    "bootstrap_on_timeout": False,
    "num_eval_envs": 128,
    "max_grad_norm": math.inf,
    "clipping_epsilon": 0.3,
    "gae_lambda": 0.95,
    "vf_coefficient": 0.5,
    "policy_hidden_sizes": (32,) * 4,
    "value_hidden_sizes": (256,) * 5,
}
_BRAX_SAC_DEFAULTS: Preset = {
    "bootstrap_on_timeout": False,
    "entropy_per_action": -0.5,
    "reset_every": None,
    "decay_steps": None,
    "pessimism": 1.0,
    "q_network_batch_norm": False,
    "tau": 0.005,
}
_OF_THE_TASK = ("episode_length", "action_repeat", "discounting", "reward_scaling")
_RENAMED = {
    "num_timesteps": "steps",
    "policy_hidden_layer_sizes": "policy_hidden_sizes",
    "value_hidden_layer_sizes": "value_hidden_sizes",
}

_CPU_STEPS, _CPU_EPOCHS = 3_000_000, 4
_CPU_BATCH: Preset = {"num_envs": 128, "batch_size": 16, "num_minibatches": 8, "num_eval_envs": 16}
# The control suite's reward scale needs a large value network and batch, or learning is erratic.
_CPU_CONTROL: Preset = {
    "policy_hidden_sizes": (64, 64),
    "value_hidden_sizes": (128, 128),
    "reward_scaling": 0.1,
    "clipping_epsilon": 0.2,
    "max_grad_norm": 1.0,
}

# For a task that Playground has no settings for.
_GENERAL_ON_ACCELERATOR: Preset = {
    "steps": 60_000_000,
    "unroll_length": 30,
    "num_updates_per_batch": 16,
    "discounting": 0.995,
    "learning_rate": 1e-3,
    "entropy_cost": 1e-2,
    "reward_scaling": 10,
}
_GENERAL_ON_CPU: Preset = {
    "steps": _CPU_STEPS,
    "decay_steps": WHOLE_RUN,
    "num_envs": 128,
    "unroll_length": 32,
    "discounting": 0.98,
    "entropy_cost": 1e-2,
    "clipping_epsilon": 0.2,
    "reward_scaling": 0.1,
}


def _for_ppo(published: dict[str, Any] | None, accelerator: bool) -> Preset:
    if published is None:
        return _GENERAL_ON_ACCELERATOR if accelerator else _GENERAL_ON_CPU
    given = dict(published)
    given |= given.pop("network_factory", {})
    resets = given.pop("num_resets_per_eval", 0)
    preset = _BRAX_DEFAULTS | {_RENAMED.get(name, name): value for name, value in given.items()}
    if not accelerator:
        preset = _scaled_down(preset, "network_factory" in published)
    every = Derived(lambda settings: _steps_between_resets(preset | settings, resets))
    return preset | ({"reset_every": every} if resets else {})


def _for_sac(published: dict[str, Any] | None, accelerator: bool) -> Preset:
    """A CPU keeps SAC's general preset, except for what describes the task."""
    given = dict(published or {})
    given |= given.pop("network_factory", {})
    given.pop("num_resets_per_eval", None)  # which Brax's SAC does not take
    if not (accelerator and given):
        return {name: given[name] for name in _OF_THE_TASK if name in given}
    return _BRAX_SAC_DEFAULTS | {_RENAMED.get(name, name): value for name, value in given.items()}


def _published_for(task: str, algo: str = "ppo") -> dict[str, Any] | None:
    """Playground's arguments for Brax's trainer, if it has any. Reading them loads no robot."""
    for family in _FAMILIES:
        if task in importlib.import_module(f"mujoco_playground._src.{family}").ALL_ENVS:
            module = importlib.import_module(f"mujoco_playground.config.{family}_params")
            try:
                return getattr(module, f"brax_{algo}_config")(task).to_dict()
            except (AttributeError, ValueError):  # as for a task that the user registered
                return None
    return None


def _scaled_down(preset: Preset, networks_are_the_tasks_own: bool) -> Preset:
    """Fewer environments, steps and epochs. What describes the task, such as its discount, stays."""
    smaller = preset | _CPU_BATCH | {"steps": min(preset["steps"], _CPU_STEPS), "decay_steps": WHOLE_RUN}
    smaller |= {"num_updates_per_batch": min(preset["num_updates_per_batch"], _CPU_EPOCHS), "num_evals": 6}
    return smaller if networks_are_the_tasks_own else smaller | _CPU_CONTROL


def _steps_between_resets(preset: Preset, resets_per_eval: int) -> int:
    """Of one environment. Brax resets all of them after a whole number of updates."""
    update = (
        preset["batch_size"] * preset["num_minibatches"] * preset["unroll_length"] * preset["action_repeat"]
    )
    updates = math.ceil(preset["steps"] / (max(preset["num_evals"] - 1, 1) * resets_per_eval * update))
    return max(updates * update // preset["num_envs"], 1)


_WARP_LIMITS = (
    "The physics runs in MuJoCo Warp. The audit and quarantine work as usual. A NaN from the physics is "
    "traced only to the call of Warp, and its replay need not repeat it. For the line, use impl=jax."
)


def library() -> ModuleType:
    return setup.import_quietly("playground", "mujoco_playground")


def load(env: UserObject, env_config: Table | None, request: Request) -> Loaded:
    """The `MjxEnv`, with its whole config and the run's settings that are in that."""
    label, changes = user_code.label(env), dict(env_config or {})
    obstacle = _obstacle_to_warp(request)
    if changes.get("impl") == "warp" and obstacle:
        raise UsageError(f"impl=warp cannot be used, because {obstacle}. Leave it out, or set impl=jax.")
    playground = library()
    with setup.quiet(), setup.patched(), user_code.blamed(f"Making {label}"):
        made = _registered(env, changes) if is_name(env) else _own(env, changes)
        if not isinstance(made, playground.MjxEnv):
            raise UsageError(f"{label} gives a {type(made).__name__}, not a mujoco_playground.MjxEnv.")
        notes = []
        if uses_warp(made) and obstacle:
            made = _on_jax(made)
            notes.append(f"{label} asks for impl=warp, but {obstacle}. It runs with impl=jax.")
        elif uses_warp(made) and changes.get("impl") == "jax":
            made = _on_jax(made)
        elif uses_warp(made):
            made = PerEnvironment(made)
            notes.append(_WARP_LIMITS)
    config = _config_of(made)
    own = _run_settings(config)
    return Loaded(made, config, own, tuple(notes), _as_source(env, dict(env_config or {}), config))


def _run_settings(config: Mapping[str, Any]) -> Preset:
    """The keys of a task's config that are settings of the trainer."""
    return {name: config[name] for name in ("episode_length", "action_repeat") if name in config}


def _as_source(env: UserObject, changes: dict[str, Any], config: dict[str, Any]) -> str | None:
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


def _config_of(env: MjxEnv) -> dict[str, Any]:
    return tables.nested(tables.flattened(getattr(env.unwrapped, "_config", {})))


def _overrides(config: ConfigDict, changes: dict[str, Any]) -> dict[str, Any]:
    """For an `MjxEnv`'s `config_overrides`. Unless it is asked for, Warp is not used, even on a GPU."""
    defaults = tables.flattened(config)
    preferred = {"impl": "jax"} if "impl" in defaults else {}
    return preferred | tables.checked("env_config", changes, defaults, closed=True)


def uses_warp(env: MjxEnv) -> bool:
    impl = getattr(getattr(env.unwrapped, "_mjx_model", None), "impl", None)
    return getattr(impl, "value", None) == "warp"


def _registered(name: str, changes: dict[str, Any]) -> MjxEnv:
    registry = library().registry
    try:
        config = registry.get_default_config(name)
    except ValueError:
        raise unknown("Playground environment", name, registry.ALL_ENVS) from None
    return registry.load(name, config, _overrides(config, changes))


def _own(env: UserObject, changes: dict[str, Any]) -> MjxEnv:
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
        return found(**keywords, config=copy.deepcopy(config), config_overrides=_overrides(config, changes))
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


def _on_jax(env: MjxEnv) -> MjxEnv:
    """A copy whose model is for MJX's own physics. Changes that were made to the old model's arrays stay."""
    from mujoco import mjx

    def with_arrays_of(old: PyTree, new: PyTree) -> PyTree:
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


class PerEnvironment:
    """Gives an environment on MuJoCo Warp a state that has a row for each environment.

    Warp keeps the contacts of a whole batch in shared buffers, which `jax.vmap` does not batch. The trainer
    selects, splits and saves states by row, so those buffers stay out of the state. Each physics step fills
    them again. An environment that reads contacts before it has stepped the physics finds none.
    """

    def __init__(self, env: MjxEnv) -> None:
        from mujoco import mjx

        self._env = env
        sizes = jax.eval_shape(env.reset, jax.ShapeDtypeStruct((2,), "uint32")).data._impl
        limits = {name: getattr(sizes, name) for name in ("naconmax", "naccdmax", "njmax")}
        self._blank = jax.device_get(mjx.make_data(env.mj_model, impl="warp", **limits)._impl)

    def __getattr__(self, name: str) -> UserObject:
        return getattr(self._env, name)

    def reset(self, key: jax.Array) -> State:
        return _without_shared(self._env.reset(key))

    def step(self, state: State, action: jax.Array) -> State:
        blank = jax.tree.map(lambda x: x if np.any(x) else jnp.zeros(x.shape, x.dtype), self._blank)
        whole = state.data._impl.replace(**_shared(blank))
        return _without_shared(self._env.step(state.replace(data=state.data.replace(_impl=whole)), action))


def _shared(warp_data: PyTree) -> dict[str, jax.Array]:
    from mujoco.mjx.warp.types import DATA_NON_VMAP

    arrays = {keys[0].name: x for keys, x in jax.tree.leaves_with_path(warp_data)}
    return {name: x for name, x in arrays.items() if name in DATA_NON_VMAP}


def _without_shared(state: State) -> State:
    """`_impl` keeps its class, by which MJX tells what physics a `Data` is for."""
    own = state.data._impl.replace(**dict.fromkeys(_shared(state.data._impl)))
    return state.replace(data=state.data.replace(_impl=own))
