"""Loads `module:attr` and `file.py:attr`, and reports a failure in users' code as bad input."""

import contextlib
import functools
import importlib
import importlib.util
import shlex
import sys
import sysconfig
import time
import traceback
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from jaxrl_sentinel.aliases import UserObject
from jaxrl_sentinel.errors import UsageError, unknown

_UNASKED = "<unasked "
_scopes: list[list[str]] = []
"""For each `importing` block that is open, the folders that it will take off `sys.path`."""
_neighbours: dict[str, tuple[Path, float]] = {}
"""The modules that were imported from such a folder: each one's file, and a time before it was read."""
by_file: dict[Path, ModuleType] = {}
"""The module that each `file.py:attr` was last loaded from."""


def is_reference(name: str) -> bool:
    return ":" in name or name.endswith(".py")


def names_code(value: object) -> bool:
    """Whether a setting's value is a reference, or the stand-in for a Python object."""
    return isinstance(value, str) and (is_reference(value) or value.startswith("<"))


def label(thing: object) -> str:
    """What to call an environment, a class or a function in a message."""
    if type(thing) is tuple and thing:  # an environment and its parameters
        return label(thing[0])
    return thing if isinstance(thing, str) else getattr(thing, "__name__", type(thing).__name__)


def absolute(name: str) -> str:
    """`name` with its file, if it has one, made independent of the working directory."""
    source, _, attribute = name.rpartition(":")
    if name.startswith("<") or not source.endswith(".py"):
        return name
    return f"{Path(source).expanduser().resolve()}:{attribute}"


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """A file that is loaded within the block can import its neighbours until the outermost block ends."""
    _scopes.append([])
    known, began = dict(sys.modules), time.time()
    try:
        yield
    finally:
        for folder in _scopes.pop():
            if folder in sys.path:
                sys.path.remove(folder)
            for name, module in list(sys.modules.items()):
                file = None if module is known.get(name) else getattr(module, "__file__", None)
                if (
                    file
                    and _provides(Path(folder), name)
                    and Path(file).is_relative_to(folder)
                    and is_users(file)
                ):
                    _neighbours[name] = Path(file), began


@importing()
def load(reference: str) -> UserObject:
    source, _, attribute = reference.rpartition(":")
    if not source or not attribute or attribute.endswith(".py"):
        raise UsageError(f"Name the class or factory too, as in {reference.rstrip(':')}:Name.")
    with blamed(f"Importing {source}"):
        module = _import_file(Path(source)) if source.endswith(".py") else _import_module(source)
    if not hasattr(module, attribute):
        raise unknown(f"name in {source}:", attribute, (name for name in vars(module) if name[0] != "_"))
    return getattr(module, attribute)


def stand_in(thing: object) -> str:
    """What a config file says in place of a Python object."""
    return f"<{label(thing)}>"


def unasked(reference: str) -> str:
    """What stands for code that may run only if the user names it."""
    return f"{_UNASKED}{reference}>"


def is_unasked(value: object) -> bool:
    return isinstance(value, str) and value.startswith(_UNASKED)


def name_of(given: UserObject, registry: Mapping[str, str]) -> str:
    """What a config file says for a class, or for a name of one. `registry` has `module:Name` by name."""
    if isinstance(given, str):
        return absolute(given)
    for name, reference in registry.items():
        module, _, attribute = reference.partition(":")
        if getattr(sys.modules.get(module), attribute, None) is given:
            return name
    return _reference_to(given)


def _reference_to(kind: type) -> str:
    """The name by which a later program can load this class, or else its stand-in.

    A class in the running script is `__main__:Name`, so that loading it never runs the script again.
    """
    module, name = sys.modules.get(kind.__module__), kind.__qualname__
    if module is None or getattr(module, name, None) is not kind:
        return stand_in(kind)
    file = getattr(module, "__file__", None) or ""
    by_file = kind.__module__ != "__main__" and not module.__package__ and file.endswith(".py")
    return absolute(f"{file}:{name}") if by_file and is_users(file) else f"{kind.__module__}:{name}"


def import_source(thing: UserObject) -> str | None:
    """Python that imports a class or a function under its own name. None if it is in a script or notebook."""
    reference = _reference_to(thing) if hasattr(thing, "__qualname__") else "<>"
    source, _, name = reference.rpartition(":")
    if reference.startswith(("<", "__main__:")):
        return None
    if not source.endswith(".py"):
        return f"from {source} import {name}"
    # A path would not hold on another machine, so the script has a function that finds the file.
    return f"import runpy\n\n{name} = runpy.run_path(find({Path(source).name!r}))[{name!r}]"


def obtain(setting: str, given: UserObject) -> UserObject:
    """The object that a setting holds or names."""
    if not isinstance(given, str):
        return given
    flag = f"--{setting.replace('_', '-')}"
    if is_unasked(given):
        reference = given.removeprefix(_UNASKED).removesuffix(">")
        raise UsageError(
            f"This run's {setting} is {reference}. That code may have come with the run folder, so it was "
            f"not run. If you have read it and trust it, pass {flag} {shlex.quote(reference)}, or {setting}= "
            "in Python."
        )
    elsewhere = given.startswith("__main__:") and not hasattr(
        sys.modules["__main__"], given.partition(":")[2]
    )
    if given.startswith("<") or elsewhere:
        raise UsageError(
            f"This run's {setting}, {given}, was a Python object, so it cannot be rebuilt by name. "
            f"Name it with {flag} file.py:Name, or with {setting}= in Python."
        )
    return load(given)


def subclass(setting: str, found: UserObject, base: Any) -> UserObject:
    """`found`, if it is a class that can serve as a `base`."""
    if isinstance(found, base):
        raise UsageError(f"{setting} must be a class. Pass {label(found)} itself, and not an instance.")
    if not (isinstance(found, type) and issubclass(found, base)):
        raise UsageError(f"{setting} must be a subclass of js.{base.__name__}, and {label(found)} is not.")
    missing = sorted(getattr(found, "__abstractmethods__", ()))
    if missing:
        raise UsageError(
            f"{found.__name__} must define {' and '.join(missing)}, as every js.{base.__name__} does."
        )
    return found


@contextlib.contextmanager
def blamed(action: str) -> Iterator[None]:
    """Turns an exception into a `UsageError` that names the user's last line."""
    try:
        yield
    except UsageError:
        raise
    except (Exception, SystemExit) as error:  # or a `sys.exit(0)` would look like success
        raise UsageError(describe_failure(action, error)) from error


def describe_failure(action: str, error: BaseException) -> str:
    own = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users(frame.filename)]
    line = f"\n  {own[-1].filename}:{own[-1].lineno}: {own[-1].line}" if own else ""
    return f"{action} failed: {type(error).__name__}: {error}{line}"


def is_users(filename: str) -> bool:
    libraries = [str(Path(__file__).parent), sysconfig.get_path("stdlib"), sysconfig.get_path("purelib")]
    libraries += [folder for folder in sys.path if folder.endswith(("site-packages", "dist-packages"))]
    return not filename.startswith("<") and not any(map(Path(filename).is_relative_to, libraries))


def _import_module(name: str) -> ModuleType:
    if _provides(Path.cwd(), name):
        _make_importable(Path.cwd())  # as `python -m` would; an installed command does not
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise UsageError(f"There is no file {path}.")
    path = path.absolute()
    _make_importable(path.parent)  # so that the file can import its neighbours
    module = by_file[path.resolve()] = _run_file(path, path.read_bytes())
    sys.modules[module.__name__] = module  # an edit that was undone brings an earlier module back
    return module


@functools.cache
def _run_file(path: Path, contents: bytes) -> ModuleType:
    """As with `import`, a file that is named twice runs once. It runs again if its contents have changed."""
    # The suffix keeps a file called, say, random.py from replacing the module of that name.
    spec = importlib.util.spec_from_file_location(f"{path.stem}_{zlib.crc32(bytes(path)):x}", path)
    assert spec is not None
    spec.loader_state = contents  # for the run's copy of its code
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # The loader would take a cached bytecode file, which an edit within the same second does not outdate.
    exec(compile(contents, path, "exec", dont_inherit=True), vars(module))
    return module


def _provides(folder: Path, module: str) -> bool:
    top = module.partition(".")[0]
    return (folder / top).is_dir() or (folder / f"{top}.py").is_file()


def _forget_stale_neighbours(folder: Path) -> None:
    """Python would keep a `helper` that has been edited since, or take another project's for this one's."""
    for name, (file, imported) in _neighbours.items():
        is_shadowed = _provides(folder, name) and not file.is_relative_to(folder)
        if is_shadowed or not file.exists() or file.stat().st_mtime > imported:
            break
    else:
        return
    while _neighbours:  # any of the others may hold a part of it
        sys.modules.pop(_neighbours.popitem()[0], None)
    _run_file.cache_clear()
    importlib.invalidate_caches()


def _make_importable(folder: Path) -> None:
    if str(folder) not in sys.path:
        _forget_stale_neighbours(folder)
        sys.path.append(str(folder))
        _scopes[0].append(str(folder))
