"""What `check_env` and `check_keys` return, and whose lines they blame."""

import dataclasses
import itertools
import os
import sys
import textwrap
import typing
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType
from typing import Literal

from jaxrl_sentinel.sentinel.replay import text
from jaxrl_sentinel.sentinel.replay.program import Op
from jaxrl_sentinel.sentinel.replay.source import Frame
from jaxrl_sentinel.sentinel.report import Report, Row, plural

Kind = Literal[
    "key_reused",
    "dropped_update",
    "dead_randomization",
    "dead_action",
    "stale_observation",
    "ends_at_once",
    "out_of_bounds",
    "impure",
]

_PACKAGE = f"{Path(__file__).parents[2]}{os.sep}"
_STANDARD_LIBRARY = f"{Path(os.__file__).parent}{os.sep}"


def all_but(*kinds: Kind) -> list[Kind]:
    return [kind for kind in typing.get_args(Kind) if kind not in kinds]


@dataclasses.dataclass(frozen=True)
class Origin:
    frames: tuple[Frame, ...]  # innermost first, without JAX's own files

    @classmethod
    def of(cls, op: Op) -> "Origin":
        """Where this package called the code, the stack ends."""
        frames = op.site.frames()
        called = itertools.takewhile(lambda frame: not frame.file.startswith(_PACKAGE), frames)
        return cls(tuple(called) or frames)

    @classmethod
    def at_end_of(cls, function: object) -> "Origin":
        """The last line of a function, for a mistake that no operation stands for."""
        code = getattr(function, "__code__", None)
        if code is None:
            return cls(())
        return cls((Frame.at(code, max(line or 0 for _, _, line in code.co_lines())),))

    @property
    def position(self) -> str:
        return self.frames[0].position if self.frames else "an unknown line"


@dataclasses.dataclass(frozen=True, repr=False)
class Finding(Report):
    """One mistake. The `message` says what is wrong, and what that does to training."""

    kind: Kind
    message: str
    origin: Origin
    remedy: str

    @property
    def headline(self) -> str:
        return f"{self.kind} at {self.origin.position}" if self.origin.frames else self.kind

    def rows(self) -> Iterator[Row]:
        # The mistake may be in what a helper was given, so its callers are shown too.
        callers = [frame for frame in self.origin.frames[1:] if not frame.library_path]
        yield from (("line", text.frame(frame)) for frame in self.origin.frames[:1])
        yield from (("called by", text.frame(frame)) for frame in callers[:2])
        yield "problem", self.message
        yield "remedy", self.remedy


@dataclasses.dataclass(frozen=True, repr=False)
class LogicReport(Report):
    """What `check_env` and `check_keys` return."""

    verdict: Literal["clean", "found"]
    findings: tuple[Finding, ...]
    unchecked: tuple[Kind, ...] = ()
    """The kinds that could not be looked for. The `note` says why."""
    note: str | None = None

    @classmethod
    def of(
        cls, findings: Iterable[Finding], unchecked: Iterable[Kind] = (), note: str | None = None
    ) -> "LogicReport":
        """A line that has the same mistake in several calls is reported once."""
        first = dict[tuple[Kind, tuple[Frame, ...], str], Finding]()
        for finding in findings:
            first.setdefault((finding.kind, finding.origin.frames[:1], finding.message), finding)
        return cls("found" if first else "clean", tuple(first.values()), tuple(unchecked), note)

    @property
    def headline(self) -> str:
        count = len(self.findings)
        return f"found: {count} {plural('mistake', count)}" if count else "clean: no mistake was found"

    def rows(self) -> Iterator[Row]:
        yield "unchecked", ", ".join(self.unchecked) or None
        yield "note", self.note

    def __str__(self) -> str:
        return "\n\n".join([super().__str__(), *(textwrap.indent(str(x), "  ") for x in self.findings)])


class OwnCode:
    """The code whose mistakes are reported: the user's files, and the folders of the environment's classes.

    A simulator or another library may well compute what it does not use, or index past an end on purpose.
    """

    def __init__(self, definitions: Iterable[object]) -> None:
        modules = (sys.modules.get(getattr(x, "__module__", "")) for x in definitions)
        self._folders = {Path(file).parent for x in modules if (file := getattr(x, "__file__", None))}
        self._known: dict[str, bool] = {}

    def holds(self, code: CodeType) -> bool:
        file = code.co_filename
        if file not in self._known:
            if Frame.at(code, 0).library_path:
                self._known[file] = Path(file).parent in self._folders and not file.startswith(_PACKAGE)
            else:
                self._known[file] = not file.startswith((_PACKAGE, _STANDARD_LIBRARY, "<frozen"))
        return self._known[file]

    def wrote(self, op: Op) -> bool:
        expression = op.site.expression()
        return expression is not None and self.holds(expression[0])
