"""The rows of the table, and how a part's process sends them. Importing this does not start JAX."""

import importlib
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Literal, NamedTuple

from speed.turns import Report

Status = Literal["ok", "warning", "FAILED", "skipped"]
Outcome = tuple[Status, str]
Checks = Iterable[tuple[str, Callable[[], Outcome]]]

HEAD = "| Check | Result | Devices | Seconds | Detail |\n|---|---|---|---|---|"


class Skipped(Exception):
    """A check cannot run here. The message says why."""


class Row(NamedTuple):
    name: str
    status: Status
    detail: str
    devices: str = ""
    seconds: float = 0.0

    def __str__(self) -> str:
        detail = " ".join(self.detail.replace("|", "/").split())
        return f"| {self.name} | {self.status} | {self.devices} | {self.seconds:.0f} | {detail} |"


def attempted(checks: Checks) -> Iterator[tuple[str, Status, str]]:
    """A check that raises has failed, and the next one still runs."""
    for name, check in checks:
        try:
            yield name, *check()
        except Skipped as reason:
            yield name, "skipped", str(reason)
        except Exception as error:
            traceback.print_exc()
            yield name, "FAILED", f"{type(error).__name__}: {error}"[:300]


def require(module: str, extra: str) -> None:
    try:
        importlib.import_module(module)
    except ImportError as error:
        raise Skipped(f"{module} cannot be imported ({error}). Run: pip install '.[{extra}]'") from error


def devices_present() -> str:
    import jax

    return f"{jax.device_count()} {jax.default_backend().upper()}"


def send(report: Report, part: str, small: bool) -> None:
    """As a contestant: each turn gives one row of the part, and the last gives None."""
    began = time.perf_counter()
    for result in importlib.import_module(f"checkup.{part}").results(small):
        report(row=Row(*result, devices_present(), time.perf_counter() - began))
        began = time.perf_counter()
    report(row=None)
