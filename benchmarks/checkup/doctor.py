"""The machine, and what `jaxrl-sentinel doctor` finds."""

from collections.abc import Iterator

from checkup.rows import Status
from jaxrl_sentinel.doctor import examine
from jaxrl_sentinel.training import devices
from speed import figures

_STATUS: dict[str, Status] = {"ok": "ok", "warn": "warning", "fail": "FAILED", "skip": "skipped"}


def results(small: bool) -> Iterator[tuple[str, Status, str]]:
    devices.choose(None)
    yield "machine", "ok", figures.machine()
    for finding in examine():
        detail = f"{finding.detail}. {finding.remedy}" if finding.remedy else finding.detail
        yield f"doctor: {finding.name}", _STATUS[finding.status], detail
