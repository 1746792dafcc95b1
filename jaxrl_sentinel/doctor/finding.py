"""The result of one check."""

import textwrap
from typing import Literal, NamedTuple

Status = Literal["ok", "warn", "fail", "skip"]

Verdict = tuple[Status, str, str | None]
"""A `Finding` without its name."""


class Finding(NamedTuple):
    name: str
    status: Status
    detail: str
    remedy: str | None = None
    """What to do. Every failure and warning has one."""

    def __str__(self) -> str:
        line = f"{self.status.upper() if self.status == 'fail' else self.status:5}{self.name:15}{self.detail}"
        return line if self.remedy is None else f"{line}\n{textwrap.indent(self.remedy, ' ' * 20)}"
