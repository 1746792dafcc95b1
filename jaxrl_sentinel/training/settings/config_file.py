"""Reads TOML config files as people save them."""

import codecs
import tomllib
from pathlib import Path
from typing import Any

from jaxrl_sentinel.errors import UsageError

_LARGEST = 2**16
TABLE = "env_config"


def read(path: Path) -> dict[str, Any]:
    """The file's settings. Names may be spelled as their flags are, with hyphens."""
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST + 1)
        if len(data) > _LARGEST:
            raise UsageError(f"{path} is too large for a config file: the limit is {_LARGEST:,} bytes.")
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # what PowerShell's `>` writes
        # Stray bytes from a legacy encoding are harmless in comments, and fail as a bad value anywhere else.
        text = data.decode("utf-16" if wide else "utf-8-sig", errors="replace")
        table = tomllib.loads(
            text.replace("\r\n", "\n").replace("\r", "\n").replace("\N{NO-BREAK SPACE}", " ")
        )
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    except UsageError:
        raise
    except ValueError as error:
        raise UsageError(
            f'{path} is not valid TOML: {error}. Text, and numbers with a suffix, need quotes: steps = "10M".'
        ) from error
    except RecursionError as error:
        raise UsageError(f"{path} nests its values too deeply to be a config file.") from error
    settings: dict[str, Any] = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if isinstance(value, dict) and name != TABLE:
            raise UsageError(f"{path} has a section [{key}]. Put every setting at the top level.")
        if name in settings:
            raise UsageError(f"{path} sets {name} twice.")
        settings[name] = value
    return settings
