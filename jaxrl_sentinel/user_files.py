"""Finds the files of a user's code: those that define it, and those of theirs that these import."""

import ast
import collections
import contextlib
import hashlib
import importlib.util
import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from jaxrl_sentinel import user_code
from jaxrl_sentinel.aliases import UserObject


class File(NamedTuple):
    contents: bytes
    is_as_loaded: bool = True
    """False if the module that is in use was evidently made from other contents."""

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.contents).hexdigest()


Files = dict[Path, File]

_first_seen: dict[Path, tuple[object, File]] = {}
"""Python keeps no source, so this does, with the module's spec. Importing it again makes a new spec."""


def behind(things: Iterable[UserObject]) -> Files:
    """`things` are objects, or references that have been loaded. Anything else has no file."""
    pending, found = [module for thing in things for module in _modules(thing)], Files()
    while pending:
        module = pending.pop()
        name = getattr(module, "__file__", None)
        if module is None or not name:
            continue
        file = Path(name).resolve()
        if file.suffix == ".py" and file not in found and user_code.is_users(str(file)) and file.is_file():
            found[file] = _as_loaded(module, file)
            pending += map(sys.modules.get, _imports(found[file].contents, module.__package__))
    return dict(sorted(found.items()))


def _modules(thing: UserObject) -> list[ModuleType | None]:
    if not isinstance(thing, str):
        thing = getattr(thing, "func", thing)  # of a partial
        kinds = (thing if isinstance(thing, type) else type(thing)).__mro__
        return [sys.modules.get(getattr(each, "__module__", "")) for each in (thing, *kinds)]
    source = thing.rpartition(":")[0]
    if source.endswith(".py"):
        return [user_code.by_file.get(Path(source).expanduser().resolve())]
    return [sys.modules.get(source)]


def _as_loaded(module: ModuleType, file: Path) -> File:
    """The file may have been edited since, as between two runs of one script or notebook."""
    contents = getattr(module.__spec__, "loader_state", None)
    if isinstance(contents, bytes):
        return File(contents)
    spec = module.__spec__ or module.__loader__  # a script has no spec
    if spec is None or _first_seen.get(file, (None,))[0] is not spec:
        contents = file.read_bytes()
        is_rewritten = type(module.__loader__) is not SourceFileLoader  # as pytest does
        _first_seen[file] = spec, File(contents, is_rewritten or _could_make(module, contents))
    return _first_seen[file][1]


def _could_make(module: ModuleType, contents: bytes) -> bool:
    """Whether the contents have the module's functions, methods and named numbers. Nothing is run."""
    try:
        tree = ast.parse(contents)
        codes = [compile(tree, "", "exec", dont_inherit=True)]
    except (SyntaxError, ValueError):
        return False
    for code in codes:
        codes += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
    stored = (x.id for x in ast.walk(tree) if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store))
    assignments = collections.Counter(stored)

    def has(body: list[ast.stmt], names: Mapping[str, Any]) -> bool:
        for node in body:
            match node:
                case ast.ClassDef(name=name) if isinstance(names.get(name), type):
                    if not has(node.body, vars(names[name])):
                        return False
                case ast.Assign([ast.Name(name)], ast.Constant(int() | float() as number)):
                    is_fixed = assignments[name] == 1 and type(names.get(name)) in (int, float)
                    if is_fixed and names[name] != number:
                        return False
        functions = (inspect.unwrap(x) for x in list(names.values()) if type(x) is FunctionType)
        loaded = (x.__code__ for x in functions if type(x) is FunctionType)
        return all(code in codes for code in loaded if code.co_filename == module.__file__)

    return has(tree.body, vars(module))


def _imports(contents: bytes, package: str | None) -> Iterator[str]:
    with contextlib.suppress(SyntaxError, ImportError, ValueError):  # it has been edited since it was loaded
        for node in ast.walk(ast.parse(contents)):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                parent = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield parent
                yield from (f"{parent}.{alias.name}" for alias in node.names)
