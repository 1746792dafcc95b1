"""Fills in the settings that the user left open, from the algorithm's preset and the suite's adjustments."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

import jax

from jaxrl_sentinel import user_code
from jaxrl_sentinel.algorithms.base import Algorithm
from jaxrl_sentinel.algorithms.config import WHOLE_RUN, Derived, Preset
from jaxrl_sentinel.schema import settings_of
from jaxrl_sentinel.training import devices
from jaxrl_sentinel.training.settings.run import Settings, algorithms_with
from jaxrl_sentinel.training.settings.schedule import default_interval

_ON_HOST: Preset = {"stall_timeout": 300, "matmul_precision": "default"}
_ON_DEVICE: Preset = {
    "episode_length": 1000,
    "action_repeat": 1,
    "matmul_precision": "highest",
    # Short episodes are cheap, and the mean of a few says little if the reward comes from a rare event.
    "num_eval_envs": Derived(lambda run: min(max(16, 16_000 // run.get("episode_length", 1000)), 128)),
}
_JAX_PRECISIONS = {"bfloat16": "default", "tensorfloat32": "high", "float32": "highest"}


def resolve(given: Mapping[str, Any]) -> Settings:
    """Every setting of a new run. This starts JAX, because the preset depends on the hardware."""
    given = {name: value for name, value in given.items() if value is not None}
    asked = Settings.parse(given)
    chosen = devices.choose(asked.run.devices, asked.suite.on_host)
    preset = asked.run.preset or ("cpu" if chosen[0].platform == "cpu" else "accelerator")
    if (precision := jax.config.values["jax_default_matmul_precision"]) is not None:
        given = {"matmul_precision": _JAX_PRECISIONS.get(precision, precision)} | given
    settings = apply(given | {"preset": preset}, accelerator=preset == "accelerator")
    run = dataclasses.replace(
        settings.run,
        env=user_code.absolute(settings.run.env),
        devices=len(chosen) // jax.process_count(),
        checkpoint_every=settings.run.checkpoint_every or default_interval(settings.run.steps),
    )
    fitted = settings.algorithm.fit(len(chosen), given, settings.suite.on_host)
    return dataclasses.replace(settings, run=run, algorithm=fitted)


def apply(given: Mapping[str, Any], accelerator: bool) -> Settings:
    """The given settings on top of the preset for this kind of hardware."""
    asked = Settings.parse(given)
    preset = _lookup(asked, accelerator)
    if asked.run.resets not in (None, "cached"):
        preset.pop("reset_every", None)
    steps = given.get("steps", preset.get("steps", asked.run.steps))
    values = {name: steps if x is WHOLE_RUN else x for name, x in preset.items()} | dict(given)
    derived = {name: values.pop(name) for name, x in list(values.items()) if isinstance(x, Derived)}
    others = Settings.parse(values).to_dict() if derived else {}
    return Settings.parse(values | {name: x.from_others(others) for name, x in derived.items()})


def _lookup(asked: Settings, accelerator: bool) -> Preset:
    algorithm, suite = asked.algorithm_class, asked.suite
    with user_code.blamed("Looking up the preset"):
        general = dict(algorithm.preset(accelerator, suite.on_host))
        adjusted = dict(suite.preset(asked.run.env, algorithm.name, accelerator))
    # A suite may set `discounting`, say, for every algorithm, though not every algorithm has it.
    foreign = {
        name for name in adjusted if name not in settings_of(algorithm.Config) and algorithms_with(name)
    }
    # An algorithm that differentiates would store the spare starts again at every step.
    resets = "ahead" if accelerator and not algorithm.differentiates_env else "fresh"
    return (
        (_ON_HOST if suite.on_host else _ON_DEVICE | {"resets": resets})
        | _without(general, _declared_since(algorithm, "preset"))
        | _without(adjusted, _declared_since(algorithm, "name") | foreign)
    )


def _declared_since(algorithm: type[Algorithm], attribute: str) -> set[str]:
    """The fields that were added or repeated below the class which defines `attribute`.

    A subclass of PPO whose config repeats `learning_rate` wants that rate, and not the one in PPO's presets.
    """
    owner: Any = next(base for base in algorithm.__mro__ if attribute in vars(base))
    inherited = getattr(owner, "Config", algorithm.Config).__mro__
    own = (config for config in algorithm.Config.__mro__ if config not in inherited)
    return {name for config in own for name in inspect.get_annotations(config)}


def _without(preset: Preset, names: set[str]) -> Preset:
    return {name: value for name, value in preset.items() if name not in names}
