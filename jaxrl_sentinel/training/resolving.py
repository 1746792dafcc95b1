"""From what a user gives to a run's complete settings.

Each of these overrides those after it: the user's arguments, a config file, the run that `init_from` names,
the suite's preset, the algorithm's preset, and the defaults of the source of experience.
"""

import dataclasses
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from jaxrl_sentinel import tables, user_code
from jaxrl_sentinel.algorithms import registry as algorithms
from jaxrl_sentinel.algorithms.base import Algorithm
from jaxrl_sentinel.algorithms.config import Derived, Preset
from jaxrl_sentinel.aliases import UserObject
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.schema import settings_of
from jaxrl_sentinel.training import devices
from jaxrl_sentinel.training.jobs.base import Job
from jaxrl_sentinel.training.jobs.on_device import DeviceJob
from jaxrl_sentinel.training.jobs.on_host import HostJob
from jaxrl_sentinel.training.settings import config_file, library
from jaxrl_sentinel.training.settings.config import RunConfig, Settings, algorithms_with
from jaxrl_sentinel.training.settings.schedule import default_interval, is_default_interval
from jaxrl_sentinel.training.sinks.base import Sink
from jaxrl_sentinel.training.storage import format_1, sources
from jaxrl_sentinel.training.storage.run_folder import RunFolder

_JAX_PRECISIONS = {"bfloat16": "default", "tensorfloat32": "high", "float32": "highest"}


def resolve(given: Mapping[str, Any], sink: Sink | None = None) -> Settings:
    """Every setting of a new run. This starts JAX, because the preset depends on the hardware.

    Args:
        given: settings by name, of which those that are None are left open. `env` may be a Python object.
        sink: it is told if the environment is not from the library that was named.
    """
    if given.keys() & {"seeds", "seeds_at_once"}:
        raise UsageError("To train several seeds from Python, call js.train_seeds(env, seeds, ...).")
    env = given.get("env", RunConfig.env)
    name = env if isinstance(env, str) else user_code.stand_in(env)
    given = _with_inherited(_not_none({**given, "env": name}))
    found, env = library.detect(env, given)
    if sink is not None and found != given.get("library", found):
        named = given["library"]
        sink.warning("library", f"{name.strip('<>')} is not from {named}, so the library is {found}.")
    precision = jax.config.values["jax_default_matmul_precision"]
    if precision is not None:
        given = {"matmul_precision": _JAX_PRECISIONS.get(precision, precision)} | given

    given["library"] = found
    asked = Settings.parse(given, env)
    job = job_class(asked)
    job.require_support(asked)
    chosen = job.choose_devices(asked.run.devices)
    preset = asked.run.preset or ("cpu" if chosen[0].platform == "cpu" else "accelerator")
    settings = with_preset(asked, given, accelerator=preset == "accelerator")
    settings = settings.with_run(
        env=user_code.absolute(name),
        preset=preset,
        devices=len(chosen) // jax.process_count(),
        checkpoint_every=settings.run.checkpoint_every or default_interval(settings.run.steps),
    )
    job.require_support(settings)  # a user's own preset may have added to what was asked
    fitted = settings.algorithm.fit(job.layout(len(chosen)), given)
    return dataclasses.replace(
        settings, algorithm=fitted, env=settings.run.env if isinstance(env, str) else env
    )


def restore(stored: Mapping[str, Any], env: UserObject) -> Settings:
    """An earlier run's settings, with its devices chosen. An `env` that is not None replaces its own."""
    settings = Settings.parse(
        {**stored, "env": user_code.absolute(env)} if isinstance(env, str) else stored, env
    )
    job = job_class(settings)
    job.require_support(settings)
    job.choose_devices(settings.run.devices)  # before the environment's code starts JAX
    return settings


def job_class(settings: Settings) -> type[Job]:
    """The source of experience: environments within the compiled step, or on the host."""
    return HostJob if settings.suite.on_host else DeviceJob


def with_preset(asked: Settings, given: Mapping[str, Any], accelerator: bool) -> Settings:
    """`asked` is what the `given` values say alone. The preset for this kind of hardware adds the rest."""
    preset = _without(_lookup(asked, accelerator), set(given))
    if asked.run.resets not in (None, "cached"):
        preset.pop("reset_every", None)
    derived = {name: value for name, value in preset.items() if isinstance(value, Derived)}
    values = _without(preset, set(derived)) | dict(given)
    others = asked.with_values(values).to_dict()
    return asked.with_values(values | {name: value.from_others(others) for name, value in derived.items()})


def over_their_file(given: Mapping[str, Any]) -> dict[str, Any]:
    """The `given` settings that are not None, over those in the file that their `config` names."""
    values = _not_none(given)
    if "config" not in values:
        return values
    stored = in_file(Path(values.pop("config")).expanduser())
    if "steps" in values and is_default_interval(stored):
        del stored["checkpoint_every"]
    table = config_file.TABLE
    if table in stored and table in values:
        values[table] = tables.parse(table, stored[table]) | tables.parse(table, values[table])
    return stored | values


def in_file(path: Path) -> dict[str, Any]:
    """The file may be a run's `config.toml`, from any release and from anyone."""
    stored, folder = config_file.read(path), RunFolder(path.parent)
    if "config" in stored:
        raise UsageError(f"{path} sets config, and one config file cannot name another.")
    stored.pop(format_1.REMOVED, None)
    is_of_a_run = folder.summary.exists() or (folder.path / sources.FILE).exists()
    return folder.vetted(stored) if is_of_a_run else stored


def _with_inherited(values: Mapping[str, Any]) -> dict[str, Any]:
    """`values`, over the other run's algorithm and the settings that give its weights their meaning."""
    run = RunConfig.pick(values)
    if run.init_from is None:
        return dict(values)
    folder = RunFolder.existing(run.init_from)
    theirs = folder.read_settings({})
    algo = values.get("algo", theirs["algo"])
    with devices.reserved(run.devices):
        config = algorithms.find(algo).Config
    known, names = settings_of(config), config.network_settings
    inherited = _not_none({name: theirs.get(name, known[name].default) for name in names})
    for name, value in inherited.items():
        if name not in values and user_code.is_unasked(value):
            user_code.obtain(name, value)  # which says how to ask for it
        if name not in values and str(value).startswith("<"):
            raise UsageError(
                f"The {name} of {folder.path} was a Python object, {value}. Give it to this run too."
            )
    return inherited | {"algo": algo, **values, "init_from": str(folder.path.resolve())}


def _lookup(asked: Settings, accelerator: bool) -> Preset:
    algorithm, suite = asked.algorithm_class, asked.suite
    with user_code.blamed("Looking up the preset"):
        general = dict(algorithm.preset(accelerator, suite.on_host))
        adjusted = dict(suite.preset(asked.run.env, algorithm.name, accelerator))
    # A suite may set `discounting`, say, for every algorithm, though not every algorithm has it.
    foreign = {
        name for name in adjusted if name not in settings_of(algorithm.Config) and algorithms_with(name)
    }
    return (
        job_class(asked).defaults(algorithm, accelerator)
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


def _not_none(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
