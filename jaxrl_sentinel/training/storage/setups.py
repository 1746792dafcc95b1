"""What a run trained with: settings, versions, hardware and code. Each may change when it is resumed.

The run's usual files hold the newest setup. `resumes.json` keeps those that came before it.
"""

import contextlib
import json
import os
import platform
import re
from pathlib import Path
from typing import Any, NamedTuple

from jax.sharding import Mesh

from jaxrl_sentinel import tables
from jaxrl_sentinel.training.storage import sources
from jaxrl_sentinel.training.storage.durable import write_atomically
from jaxrl_sentinel.training.storage.run_folder import RunFolder

FILE = "resumes.json"
_OF_THE_SUMMARY = ("versions", "hardware", "lanes", "env_config", "code_digests")


class Setup(NamedTuple):
    after: int
    """How many updates the run had made when it began to train with this."""
    settings: dict[str, Any]
    summary: dict[str, Any]
    sources: list[sources.Source] | None


def hardware(mesh: Mesh, seeds_at_once: int) -> dict[str, object]:
    """What can change a result's last bits, apart from the packages."""
    device = mesh.local_devices[0]
    return {
        "device_kind": device.device_kind,
        "devices": mesh.size,
        "seeds_at_once": seeds_at_once,
        "processes": len({each.process_index for each in mesh.devices.flat}),
        "runtime": device.client.platform_version,
        "processor": _processor(),
        "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        "system": f"{platform.system()} {platform.machine()}",
        "XLA_FLAGS": " ".join(os.getenv("XLA_FLAGS", "").split()),
    }


def _processor() -> str:
    with contextlib.suppress(OSError):
        named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text(errors="replace"))
        if named:
            return named[1]
    return platform.processor()


def read(folder: RunFolder) -> list[Setup]:
    """Oldest first. If `resumes.json` is damaged, only the newest is known."""
    setups, after = [], 0
    try:
        for entry in json.loads((folder.path / FILE).read_bytes()):
            files = sources.parse(entry["sources"])
            setups.append(Setup(after, dict(entry["settings"]), dict(entry["summary"]), files))
            after = int(entry["until"])
    except (KeyError, OSError, TypeError, ValueError):
        setups, after = [], 0
    summary = {name: value for name, value in folder.read_summary().items() if name in _OF_THE_SUMMARY}
    return [*setups, Setup(after, folder.stored_settings(), summary, sources.read(folder.path))]


def keep(folder: RunFolder, updates: int) -> None:
    """Call this before a run that continues from `updates` overwrites its setup."""
    kept = [setup for setup in read(folder) if setup.after < updates]
    ends = [*(setup.after for setup in kept[1:]), updates]
    entries = [
        {
            "until": until,
            "settings": tables.as_json(setup.settings),
            "summary": setup.summary,
            "sources": setup.sources and [source._asdict() for source in setup.sources],
        }
        for setup, until in zip(kept, ends, strict=False)
    ]
    write_atomically(folder.path / FILE, json.dumps(entries, indent=2) + "\n")
