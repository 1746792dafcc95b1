"""Builds the flags from the config classes. Values stay text, for the same parser that reads config files."""

import contextlib
import dataclasses
import sys
import typing
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro

from jaxrl_sentinel import user_code
from jaxrl_sentinel.algorithms import registry as algorithms
from jaxrl_sentinel.schema import Setting, settings_of
from jaxrl_sentinel.suites import registry as suites
from jaxrl_sentinel.tables import Table
from jaxrl_sentinel.training import devices, resolving, seeds
from jaxrl_sentinel.training.processes.joining import Membership
from jaxrl_sentinel.training.settings.config import FOR_EVALUATION, RESUMABLE, RunConfig, every_setting

Argument = tuple[Any, ...]
"""A field for `dataclasses.make_dataclass`."""

_METAVARS = {int: "N", float: "X", str: "NAME", tuple[int, ...]: "N,N", tuple[float, ...]: "X,X"}
_OF_AN_ENVIRONMENT = ("backend", "env_config", "solver_iterations", "action_repeat", "float64", "seed")
_TO_CHECK = ("backend", "env_config", "randomization_fn", "wrapper_info", "float64")


def parse(arguments: Sequence[str]) -> tuple[str, dict[str, Any]]:
    """The command's name, and its arguments. A flag that was not given is None."""
    own_classes = _own_classes(arguments)
    settings = every_setting(own_classes)
    own_flags = [name for kind in own_classes for name in settings_of(kind.Config)]

    def flags(names: Iterable[str]) -> list[Argument]:
        return [_flag(settings[name]) for name in names]

    folder = _positional("run_dir", "DIR", "A run folder.")
    folders = tyro.conf.arg(metavar="DIR [DIR ...]", help="Run folders, or folders of seeds.")
    code = [name for name, described in settings.items() if described.kind is object]
    own_code = [
        _option("env", "ENV", "The environment, if its file has moved or it was a Python object."),
        *(_option(name, "FILE:NAME", f"The run's own {name}, likewise.") for name in code),
    ]
    libraries, as_json = _choices(*suites.references(), "FILE:NAME"), _switch("json", "Print JSON.")
    at_once = _flag(settings_of(seeds.Options)["seeds_at_once"])
    commands: dict[str, Any] = {
        "train": _command(
            "Train a policy. A setting that is not given comes from --config, or else from the preset.",
            _positional("library", libraries, settings["library"].doc),
            _positional("env", "ENV", settings["env"].doc),
            _option("out", "DIR", "The run folder. By default a new one under runs/."),
            _option("config", "FILE", "A TOML file of settings, such as a run's config.toml."),
            _option("seeds", "0-4", "Train each of these seeds, as in 0-4 or 0,2,7, into DIR/seed-N."),
            at_once,
            _switch("dry_run", "Print the settings as TOML, and train nothing."),
            _option(
                "algo",
                _choices(*algorithms.ALGORITHMS, "FILE:NAME"),
                "The algorithm. Your own adds its flags.",
            ),
            *flags(name for name in settings if name not in ("library", "env", "algo")),
            as_json,
        ),
        "check": _command(
            "Find mistakes in an environment's logic, such as a reused key. Exits with 3 if it finds any.",
            _positional("library", libraries, settings["library"].doc),
            _positional("env", "ENV", settings["env"].doc),
            *flags(name for name in settings if name in _TO_CHECK or name in own_flags),
            as_json,
        ),
        "resume": _command(
            "Continue a run from its checkpoint, or finish a sweep of seeds.",
            _positional("run_dir", "DIR", "A run folder, or a folder of seeds."),
            at_once,
            *own_code,
            *flags([*RESUMABLE, *settings_of(Membership)]),
            as_json,
        ),
        "eval": _command(
            "Evaluate a run's newest checkpoint.",
            folder,
            *own_code,
            *flags(FOR_EVALUATION),
            _option("render", "FILE", "Draw an episode: to .mp4 or .gif, or .html for Brax and Playground."),
            as_json,
        ),
        "explain": _command(
            "Replay an incident and name its cause.",
            _positional("run_dir", "DIR", "An incident's folder, or a run folder for its newest incident."),
            *own_code,
            as_json,
        ),
        "report": _command(
            "Write a run's curves and incidents to one HTML file, or compare several runs.",
            ("run_dirs", Annotated[tuple[str, ...], tyro.conf.Positional, folders]),
            _option(
                "out",
                "FILE",
                "By default report.html in the folder, or comparison.html in the first of several.",
            ),
            as_json,
        ),
        "diff": _command(
            "Show what differs between two runs, when their metrics parted, and whether seeds explain it.",
            _positional("run_a", "RUN_A", "A run folder, or a folder of seeds."),
            _positional("run_b", "RUN_B", "Another, such as the later one."),
            _option("plot", "FILE", "Draw both returns to .png, .svg or .pdf, or every metric to .html."),
            as_json,
        ),
        "export": _command(
            "Write a run's policy as an ONNX model, and check it in onnxruntime.",
            folder,
            _option("out", "FILE", "By default policy.onnx in the run folder."),
            *own_code[1:],
            as_json,
        ),
        "list": _command(
            "List a library's environments, and the length of their presets.",
            (*_positional("library", libraries, "The library."), suites.DEFAULT),
            as_json,
        ),
        "doctor": _command(
            "Test this machine's packages, arithmetic, devices and simulators, or else one environment's "
            "gradient.",
            (*_positional("library", libraries, settings["library"].doc), ""),
            (*_positional("env", "ENV", "The environment whose gradient to check, as APG does."), ""),
            *flags(name for name in _OF_AN_ENVIRONMENT if name in settings),
            as_json,
        ),
    }
    chosen = tyro.extras.subcommand_cli_from_dict(commands, prog="jaxrl-sentinel", args=arguments)
    options = {name: _joined(x) if isinstance(x, list) else x for name, x in vars(chosen).items()}
    return next(name for name, kind in commands.items() if isinstance(chosen, kind)), options


def _joined(groups: list[list[str]]) -> list[str] | None:
    """The words after each use of a flag that may be repeated."""
    return [word for group in groups for word in group] or None


def _own_classes(arguments: Sequence[str]) -> list[Any]:
    """The user's own algorithm and suite, if the arguments name any. Their settings become flags too."""
    early: Any = _command("", *(_option(name, "", "") for name in ("algo", "config", "devices")))
    found, words = tyro.cli(
        early, prog="jaxrl-sentinel", args=arguments, return_unknown_args=True, add_help=False
    )
    config = Path(found.config or ".").expanduser()
    values = resolving.in_file(config) if config.is_file() else {}  # a pipe can be read only once
    values |= {name: value for name, value in vars(found).items() if value}
    run = RunConfig.pick({name: values[name] for name in ("algo", "devices") if name in values})
    has_library = words[:1] in (["train"], ["check"]) and words[1:] and not words[1].startswith("-")
    library = words[1] if has_library else None
    with devices.reserved(run.devices), contextlib.redirect_stdout(sys.stderr):
        named = [(algorithms.find, run.algo), (suites.find, library)]
        return [find(name) for find, name in named if user_code.names_code(name)]


def _command(doc: str, *arguments: Argument) -> type:
    return dataclasses.make_dataclass("Command", arguments, namespace={"__doc__": doc})


def _flag(described: Setting) -> Argument:
    name, kind, doc = described.name, described.kind, described.doc
    if kind is bool:
        return _switch(name, doc)
    if kind is object:
        return _option(name, _choices(*described.choices or (), "FILE:NAME"), doc)
    if kind in (Table, tuple[str, ...]):
        return _repeatable(name, "KEY=VALUE" if kind is Table else "KEY", doc)
    literal = typing.get_origin(kind) is Literal
    return _option(name, _choices(*typing.get_args(kind)) if literal else _METAVARS[kind], doc)


def _choices(*names: object) -> str:
    return "{" + ",".join(map(str, names)) + "}"


def _positional(name: str, metavar: str, doc: str) -> Argument:
    return name, Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar=metavar, help=doc)]


def _option(name: str, metavar: str, doc: str) -> Argument:
    described = tyro.conf.arg(metavar=metavar, help=doc, help_behavior_hint="")
    return name, Annotated[str | None, tyro.conf.DisallowNone, described], None


def _repeatable(name: str, metavar: str, doc: str) -> Argument:
    described = tyro.conf.arg(metavar=f"{metavar} [...]", help=doc, help_behavior_hint="")
    kind = Annotated[list[list[str]], tyro.conf.UseAppendAction, described]
    return name, kind, dataclasses.field(default_factory=list)


def _switch(name: str, doc: str) -> Argument:
    described = tyro.conf.arg(help=doc, help_behavior_hint="")
    return name, Annotated[bool | None, tyro.conf.DisallowNone, described], None
