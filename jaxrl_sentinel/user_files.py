"""Finds the files of a user's code: those that define it, and those of theirs that these import."""

import ast
import contextlib
import importlib.util
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from jaxrl_sentinel import user_code
from jaxrl_sentinel.aliases import UserObject


def behind(things: Iterable[UserObject]) -> list[Path]:
    """`things` are objects, or references that have been loaded. Anything else has no file."""
    pending, found = [source for thing in things for source in _sources(thing)], []
    while pending:
        file, package = pending.pop()
        if file.suffix == ".py" and file not in found and user_code.is_users(str(file)) and file.is_file():
            found.append(file)
            pending += [source for name in _imports(file, package) for source in _of_module(name)]
    return sorted(found)


def _sources(thing: UserObject) -> Iterator[tuple[Path, str | None]]:
    """Each is a file, and the package in which its relative imports start."""
    if not isinstance(thing, str):
        thing = getattr(thing, "func", thing)  # of a partial
        kinds = (thing if isinstance(thing, type) else type(thing)).__mro__
        for each in (thing, *kinds):
            yield from _of_module(getattr(each, "__module__", None))
        return
    source = thing.rpartition(":")[0]
    if source.endswith(".py"):
        yield Path(source).expanduser().resolve(), None
    else:
        yield from _of_module(source)


def _of_module(name: Any) -> Iterator[tuple[Path, str | None]]:
    module = sys.modules.get(name)
    file = getattr(module, "__file__", None)
    if file:
        yield Path(file).resolve(), getattr(module, "__package__", None)


def _imports(file: Path, package: str | None) -> Iterator[str]:
    with contextlib.suppress(SyntaxError, ImportError, ValueError):  # it has been edited since it was loaded
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                parent = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield parent
                yield from (f"{parent}.{alias.name}" for alias in node.names)
