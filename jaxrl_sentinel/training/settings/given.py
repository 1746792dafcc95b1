"""The settings that a user gives for a new run: arguments, over a config file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxrl_sentinel import tables
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.training.settings import config_file, schedule
from jaxrl_sentinel.training.settings.config_file import TABLE
from jaxrl_sentinel.training.storage import format_1, sources
from jaxrl_sentinel.training.storage.run_folder import RunFolder


def over_their_file(given: Mapping[str, Any]) -> dict[str, Any]:
    """The `given` settings that are not None, over those in the file that their `config` names."""
    values = {name: value for name, value in given.items() if value is not None}
    if "config" not in values:
        return values
    stored = in_file(Path(values.pop("config")).expanduser())
    if "steps" in values and schedule.is_default_interval(stored):
        del stored["checkpoint_every"]
    if TABLE in stored and TABLE in values:
        values[TABLE] = tables.parse(TABLE, stored[TABLE]) | tables.parse(TABLE, values[TABLE])
    return stored | values


def in_file(path: Path) -> dict[str, Any]:
    """The file may be a run's `config.toml`, from any release and from anyone."""
    stored, folder = config_file.read(path), RunFolder(path.parent)
    if "config" in stored:
        raise UsageError(f"{path} sets config, and one config file cannot name another.")
    stored.pop(format_1.REMOVED, None)
    is_of_a_run = folder.summary.exists() or (folder.path / sources.FILE).exists()
    return folder.vetted(stored) if is_of_a_run else stored
