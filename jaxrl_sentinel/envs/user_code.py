"""Loads `module:attr` and `file.py:attr`, and reports a failure in users' code as bad input."""

import contextlib
import importlib
import importlib.util
import sys
import sysconfig
import traceback
import zlib
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from jaxrl_sentinel.errors import UsageError, unknown


def is_reference(name: str) -> bool:
    return ":" in name or name.endswith(".py")


def label(env: Any) -> str:
    """What to call an environment in a message."""
    return env if isinstance(env, str) else getattr(env, "__name__", type(env).__name__)


def absolute(name: str) -> str:
    """`name` with its file, if it has one, made independent of the working directory."""
    source, _, attribute = name.rpartition(":")
    return f"{Path(source).expanduser().resolve()}:{attribute}" if source.endswith(".py") else name


def load(reference: str) -> Any:
    source, _, attribute = reference.rpartition(":")
    if not source or not attribute or attribute.endswith(".py"):
        raise UsageError(f"Name the class or factory too, as in {reference.rstrip(':')}:MyEnv.")
    with blamed(f"Importing {source}"):
        module = _import_file(Path(source)) if source.endswith(".py") else _import_module(source)
    if not hasattr(module, attribute):
        raise unknown(f"name in {source}:", attribute, (name for name in vars(module) if name[0] != "_"))
    return getattr(module, attribute)


def stand_in(thing: Any) -> str:
    """What a config file says in place of a Python object."""
    return f"<{label(thing)}>"


def obtain(setting: str, given: Any) -> Any:
    """The object that a setting holds or names."""
    if not isinstance(given, str):
        return given
    if given.startswith("<"):
        raise UsageError(
            f"This run's {setting}, {given}, was a Python object, so it cannot be rebuilt by name. "
            f"Name it with --{setting.replace('_', '-')} file.py:Name, or with {setting}= in Python."
        )
    return load(given)


@contextlib.contextmanager
def blamed(action: str) -> Iterator[None]:
    """Turns an exception into a `UsageError` that names the user's last line."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        message = f"{action} failed: {type(error).__name__}: {error}"
        own = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_users(frame.filename)]
        if own:
            message += f"\n  {own[-1].filename}:{own[-1].lineno}: {own[-1].line}"
        raise UsageError(message) from error


def _is_users(filename: str) -> bool:
    libraries = [str(Path(__file__).parents[1]), sysconfig.get_path("stdlib"), sysconfig.get_path("purelib")]
    return not filename.startswith("<") and not any(map(Path(filename).is_relative_to, libraries))


def _import_module(name: str) -> ModuleType:
    _make_importable(Path.cwd())  # as `python -m` would; an installed command does not
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise UsageError(f"There is no file {path}.")
    _make_importable(path.parent)  # so that the file can import its neighbours
    # The suffix keeps a file called, say, random.py from replacing the module of that name.
    spec = importlib.util.spec_from_file_location(f"{path.stem}_{zlib.crc32(bytes(path)):x}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _make_importable(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
