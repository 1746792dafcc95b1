"""Writes what is made from the code: api.md, settings.md, and the keywords of `js.train` and `js.resume`.

Run `python docs/generate.py` after changing a public docstring or a setting. A test fails until you do.
"""

import ast
import inspect
import re
import textwrap
import typing
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import docstring_parser

import jaxrl_sentinel as js
from jaxrl_sentinel.algorithms import registry as algorithms
from jaxrl_sentinel.algorithms.state import State
from jaxrl_sentinel.compat.brax import apg, ppo
from jaxrl_sentinel.envs import brax
from jaxrl_sentinel.schema import Setting, settings_of
from jaxrl_sentinel.sentinel.locate import locate_progress
from jaxrl_sentinel.suites import registry as suites
from jaxrl_sentinel.tables import Table
from jaxrl_sentinel.testing.numerics import Numerics
from jaxrl_sentinel.training.processes.joining import Membership
from jaxrl_sentinel.training.settings import config
from jaxrl_sentinel.training.settings.config import RESUMABLE, RunConfig

ROOT = Path(__file__).parents[1]
API = ROOT / "jaxrl_sentinel" / "training" / "api.py"
NOTICE = "<!-- Written by docs/generate.py from the code. Edit the code, and run that. -->"

GROUPS = {
    "Training": "train train_seeds resume load_policy export render report TrainingFault TrainingStalled",
    "Environments": "Env Spec TimeStep Suite",
    "Algorithms": "PPO APG VTrace SAC Algorithm Policy Batch setting AXIS",
    "Logging": "Sink",
}
ELSEWHERE = {
    "jaxrl_sentinel.algorithms.state.State": State,
    "jaxrl_sentinel.envs.brax.load": brax.load,
    "jaxrl_sentinel.sentinel.locate.locate_progress": locate_progress,
    "jaxrl_sentinel.compat.brax.ppo.train": ppo.train,
    "jaxrl_sentinel.compat.brax.apg.train": apg.train,
    "numerics": Numerics,
}


def public_names() -> dict[str, dict[str, Any]]:
    """Objects by the name that a user writes, in groups. Any name that is not listed is a diagnosis tool."""
    groups = {title: names.split() for title, names in GROUPS.items()}
    groups["Diagnosis"] = sorted(
        set(js.__all__).difference(*groups.values()), key=lambda n: (n[0].isupper(), n)
    )
    found = {title: {f"js.{name}": getattr(js, name) for name in names} for title, names in groups.items()}
    return found | {"Outside `js`": ELSEWHERE}


def public_methods(kind: type) -> dict[str, Any]:
    """Those of the class's own methods that document an argument or a result, and a sink's `close`."""
    methods = {name: getattr(kind, name) for name in vars(kind) if name == "__call__" or name[0] != "_"}
    return {
        name: method
        for name, method in methods.items()
        if inspect.isroutine(method)
        and (re.search("Args:|Returns:", method.__doc__ or "") or (kind, name) == (js.Sink, "close"))
    }


def api_page() -> str:
    groups = public_names()
    lines = [NOTICE, "", "# API reference", "", "`js` stands for `import jaxrl_sentinel as js`.", ""]
    for title, members in groups.items():
        lines.append(
            f"- {title}: " + ", ".join(f"[`{name}`](#{name.replace('.', '').lower()})" for name in members)
        )
    for title, members in groups.items():
        lines += ["", f"## {title}"]
        for name, member in members.items():
            lines += ["", f"### `{name}`", *_entry(name, member)]
            for method_name, method in public_methods(member).items() if inspect.isclass(member) else ():
                lines += ["", f"#### `{name.rpartition('.')[2]}.{method_name}`", *_entry(method_name, method)]
    return "\n".join(lines) + "\n"


def _entry(name: str, member: Any) -> Iterator[str]:
    if isinstance(member, str):
        module = inspect.getsource(inspect.getmodule(js.Algorithm).axis)  # a constant has no `__doc__`
        yield from ["", re.search(rf'^{name[3:]} = .*\n"""(.*)"""', module, re.MULTILINE)[1]]
        return
    text, _, example = inspect.cleandoc(member.__doc__).partition("\nExample:\n")
    doc = docstring_parser.parse(text, docstring_parser.DocstringStyle.GOOGLE)
    settings = (
        config.every_setting().keys() - {"env", "algo", "library"} if member in (js.train, js.resume) else ()
    )
    if not inspect.isclass(member):
        yield from ["", "```text", _signature(name, member, hidden=settings), "```"]
    yield from ["", "\n\n".join(filter(None, [doc.short_description, doc.long_description]))]
    for kind, heading in (("param", "Arguments"), ("attribute", "Attributes")):
        if listed := [p for p in doc.params if p.args[0] == kind and p.arg_name not in settings]:
            yield from [
                "",
                f"{heading}:",
                "",
                *(f"- `{p.arg_name}`: {_one_line(p.description)}" for p in listed),
            ]
            if settings:
                yield f"- `SETTINGS`: any {'resumable ' * (member is js.resume)}[setting](settings.md)."
    if returns := re.search(r"\nReturns:\n((?:    .*\n?)+)", text):
        yield from ["", f"Returns: {_one_line(returns[1])}"]
    for raised in doc.raises:
        yield from ["", f"Raises `{raised.type_name}`: {_one_line(raised.description)}"]
    if example:
        yield from ["", "```pycon", textwrap.dedent(example).strip(), "```"]


def _signature(name: str, function: Any, hidden: Any) -> str:
    """From the source, so that it does not depend on how a version of Python or JAX prints a type."""
    arguments = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0].args
    for node in ast.walk(arguments):
        if isinstance(node, ast.arg):
            node.annotation = None
    parts = [part for part in ast.unparse(arguments).split(", ") if part not in ("self", "cls")]
    shown = dict.fromkeys("SETTINGS" if part.partition("=")[0] in hidden else part for part in parts)
    return textwrap.fill(f"{name}({', '.join(shown)})", 100, subsequent_indent="    ")


def _one_line(text: str) -> str:
    return " ".join(text.split())


def settings_page() -> str:
    resumable = ", ".join(f"`{name}`" for name in RESUMABLE)
    lines = [NOTICE, "", "# Settings reference", ""]
    introduction = (
        "Each setting is a keyword of `js.train`, a key in a config file, and a flag of `jaxrl-sentinel "
        "train`, where `num_envs` is written `--num-envs`. The defaults below hold unless a "
        "[preset](training.md#settings) has another value. A run's `config.toml` shows the values that it "
        f"used. These may change when a run is resumed: {resumable}, and those for several processes."
    )
    lines.append(textwrap.fill(introduction, 110, break_on_hyphens=False))
    lines += _table("The run", {"Default": RunConfig})
    lines += _table("Algorithms", {name: kind.Config for name, kind in algorithms.shipped().items()})
    lines += ["", "An empty cell means that the algorithm has no such setting."]
    libraries = {name: suites.find(name).Config for name in suites.SUITES}
    lines += _table("Libraries", {name: config for name, config in libraries.items() if settings_of(config)})
    lines += _table("Several processes", {"Default": Membership})
    return "\n".join(lines) + "\n"


def _table(title: str, configs: Mapping[str, Any]) -> list[str]:
    columns = [settings_of(config) for config in configs.values()]
    lines = ["", f"## {title}", "", f"| Setting | Type | {' | '.join(configs)} | Meaning |"]
    lines.append("|---" * (3 + len(columns)) + "|")
    for name, described in {name: x for column in columns for name, x in column.items()}.items():
        defaults = " | ".join(f"`{column[name].default}`" if name in column else "" for column in columns)
        lines.append(f"| `{name}` | {_kind_in_words(described)} | {defaults} | {described.doc} |")
    return lines


def _kind_in_words(described: Setting) -> str:
    if described.kind is object:
        return ", ".join([*(described.choices or ["a name"]), "or your own code"])
    if typing.get_origin(described.kind) is Literal:
        return " or ".join(typing.get_args(described.kind))
    if described.kind in (Table, tuple[str, ...]):
        return "table" if described.kind is Table else "names"
    return "integers" if typing.get_origin(described.kind) is tuple else described.kind.__name__


def api_module() -> str:
    """`api.py`, with a keyword and a line of the docstring for each setting."""
    settings = {
        name: x for name, x in config.every_setting().items() if name not in ("library", "env", "algo")
    }
    resumable = {name: settings[name] for name in [*RESUMABLE, *settings_of(Membership)]}
    train, marker, resume = API.read_text(encoding="utf-8").partition("\ndef resume(")
    return _with_keywords(train, "config", settings) + marker + _with_keywords(resume, "algo", resumable)


def _with_keywords(source: str, after: str, settings: Mapping[str, Setting]) -> str:
    """Replaces what stands between the argument `after` and `**own_settings`, in signature and docstring."""
    keywords = "".join(f"    {name}: {_annotation(x)} = None,\n" for name, x in settings.items())
    indents: dict[str, Any] = {"initial_indent": " " * 8, "subsequent_indent": " " * 12}
    described = "".join(
        textwrap.fill(f"{name}: {x.doc}", 110, **indents) + "\n" for name, x in settings.items()
    )
    for indent, text in ((" " * 4, keywords), (" " * 8, described)):
        start = re.search(rf"^{indent}{after}: .*\n", source, re.MULTILINE).end()
        source = source[:start] + text + source[source.index(f"{indent}**own_settings", start) :]
    return source


def _annotation(described: Setting) -> str:
    kind = described.kind
    if described.name == "init_from":
        return "PathLike | None"
    if kind is object:
        return "object"
    if typing.get_origin(kind) is Literal:
        return "Literal[" + ", ".join(f'"{choice}"' for choice in typing.get_args(kind)) + "] | None"
    if kind in (Table, tuple[str, ...]):
        return "Mapping[str, Any] | None" if kind is Table else "Sequence[str] | None"
    if typing.get_origin(kind) is tuple:
        return "Sequence[int] | int | str | None"
    return "int | float | str | None" if kind is int and described.high > 2**32 else f"{kind.__name__} | None"


def generated() -> dict[Path, str]:
    return {API: api_module(), ROOT / "docs/api.md": api_page(), ROOT / "docs/settings.md": settings_page()}


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text, encoding="utf-8")
