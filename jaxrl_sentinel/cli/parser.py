"""Builds the flags from the config classes. Values stay text, for the same parser that reads config files."""

import dataclasses
import typing
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import tyro

from jaxrl_sentinel.schema import kind_of
from jaxrl_sentinel.training.cluster import Membership
from jaxrl_sentinel.training.settings import (
    ALGORITHM_CONFIGS,
    OWN_PARTS,
    RESUMABLE,
    RunConfig,
    algorithms_with,
)

Argument = tuple[Any, ...]
"""A field for `dataclasses.make_dataclass`."""

_SETTINGS = {
    f.name: f
    for schema in (RunConfig, Membership, *ALGORITHM_CONFIGS.values())
    for f in dataclasses.fields(schema)
}
_METAVARS = {int: "N", float: "X", str: "NAME", tuple[int, ...]: "N,N"}


def parse(arguments: Sequence[str]) -> tuple[str, dict[str, Any]]:
    """The command's name, and its arguments. A flag that was not given is None."""
    folder = _positional("run_dir", "DIR", "A run folder.")
    env = _option("env", "ENV", "The environment, if it has moved or was a Python object.")
    parts = [_option(name, "FILE:NAME", "Likewise.") for name in OWN_PARTS]
    as_json = _switch("json", "Print JSON.")
    commands: dict[str, Any] = {
        "train": _command(
            "Train a policy. A setting that is not given comes from --config, or else from the preset.",
            _positional(
                "library", "{brax,envpool,gymnasium,playground}", _SETTINGS["library"].metadata["doc"]
            ),
            _positional("env", "ENV", _SETTINGS["env"].metadata["doc"]),
            _option("out", "DIR", "The run folder. By default a new one under runs/."),
            _option("config", "FILE", "A TOML file of settings, such as a run's config.toml."),
            *(_flag(name) for name in _SETTINGS if name not in ("library", "env")),
            as_json,
        ),
        "resume": _command(
            "Continue a run from its checkpoint.",
            folder,
            env,
            *parts,
            *map(_flag, (*RESUMABLE, *Membership.__dataclass_fields__)),
            as_json,
        ),
        "eval": _command(
            "Evaluate a run's newest checkpoint.",
            folder,
            env,
            *parts,
            *map(_flag, ("num_eval_envs", "episode_length", "seed", "devices")),
            _option("render", "FILE", "Draw an episode: to .html for Brax and Playground, and else to .gif."),
            as_json,
        ),
        "explain": _command(
            "Replay an incident and name its cause.",
            _positional("run_dir", "DIR", "An incident's folder, or a run folder for its newest incident."),
            env,
            *parts,
            as_json,
        ),
        "report": _command(
            "Write a run's curves and incidents to one HTML file.",
            folder,
            _option("out", "FILE", "By default report.html in the run folder."),
            as_json,
        ),
        "list": _command("List the bundled environments and their presets.", as_json),
        "doctor": _command("Test this machine's packages, arithmetic, devices and simulators.", as_json),
    }
    chosen = tyro.extras.subcommand_cli_from_dict(commands, prog="jaxrl-sentinel", args=arguments)
    return next(name for name, kind in commands.items() if isinstance(chosen, kind)), vars(chosen)


def _command(doc: str, *arguments: Argument) -> type:
    return dataclasses.make_dataclass("Command", arguments, namespace={"__doc__": doc})


def _flag(name: str) -> Argument:
    kind, doc = kind_of(_SETTINGS[name]), _SETTINGS[name].metadata["doc"]
    if 0 < len(algorithms := algorithms_with(name)) < len(ALGORITHM_CONFIGS):
        doc = f"({', '.join(algorithms)}) {doc}"
    if kind is bool:
        return _switch(name, doc)
    if kind is object:
        return _option(name, "{" + ",".join([*_SETTINGS[name].metadata["choices"], "FILE:NAME"]) + "}", doc)
    choices = typing.get_origin(kind) is Literal
    return _option(name, "{" + ",".join(typing.get_args(kind)) + "}" if choices else _METAVARS[kind], doc)


def _positional(name: str, metavar: str, doc: str) -> Argument:
    return name, Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar=metavar, help=doc)]


def _option(name: str, metavar: str, doc: str) -> Argument:
    described = tyro.conf.arg(metavar=metavar, help=doc, help_behavior_hint="")
    return name, Annotated[str | None, tyro.conf.DisallowNone, described], None


def _switch(name: str, doc: str) -> Argument:
    return (
        name,
        Annotated[bool | None, tyro.conf.DisallowNone, tyro.conf.arg(help=doc, help_behavior_hint="")],
        None,
    )
