"""The result of an audit, and the vote that decides which replicas are at fault."""

import dataclasses
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, Literal

from jaxrl_sentinel.sentinel.report import MOST_SHOWN, Report, Row, plural

Verdict = Literal["healthy", "nonfinite", "diverged"]


def majority(votes: Sequence[Hashable]) -> int | None:
    """The position of a vote that more than half agree with, if there is one."""
    winner, count = Counter(votes).most_common(1)[0]
    return votes.index(winner) if 2 * count > len(votes) else None


def dissenters(votes: Sequence[Hashable]) -> list[int]:
    """The positions that differ from the majority, or all of them when there is no majority."""
    winner = majority(votes)
    return [i for i, vote in enumerate(votes) if winner is None or vote != votes[winner]]


def name_replicas(replicas: Sequence[int]) -> str:
    return f"{plural('replica', len(replicas))} {', '.join(map(str, replicas))}"


@dataclasses.dataclass(frozen=True)
class LeafFinding:
    """One unhealthy leaf. A check inside a step sees no elements, so it leaves the last four fields None."""

    path: str
    verdict: Verdict
    replicas: tuple[int, ...]
    """Positions along the device axis: those outvoted, or those that hold non-finite values."""
    nonfinite_replicas: tuple[int, ...] = ()
    """Those that hold non-finite values, whatever the verdict."""
    majority: bool = True
    """False when replicas differ and none can be taken as the reference."""
    devices: tuple[str, ...] = ()
    processes: tuple[int, ...] = ()
    count: int | None = None
    """The number of elements that differ, or that are not finite."""
    first_index: tuple[int, ...] | None = None
    first_values: tuple[str, ...] | None = None
    """The element at `first_index`: the offending value, then the reference's if replicas differ."""
    max_difference: float | None = None
    """Over the elements that are finite on both sides."""

    def __str__(self) -> str:
        where = name_replicas(self.replicas) + (f" ({', '.join(self.devices)})" if self.devices else "")
        if self.verdict == "nonfinite":
            parts = [f"not finite on {where}"]
        else:
            parts = [f"differs on {where}" if self.majority else f"no majority among {where}"]
        if self.count is not None and self.first_index is not None and self.first_values:
            at = f", first at {list(self.first_index)}" if self.first_index else ""
            values = " against ".join(self.first_values)
            parts.append(f"{self.count:,} {plural('element', self.count)}{at}: {values}")
        if self.max_difference is not None:
            parts.append(f"largest difference {self.max_difference:.3g}")
        if self.verdict == "diverged" and self.nonfinite_replicas:
            parts.append(f"not finite on {name_replicas(self.nonfinite_replicas)}")
        return f"{self.path or 'the array'}: {'; '.join(parts)}"


@dataclasses.dataclass(frozen=True, repr=False)
class AuditReport(Report):
    """Which leaves are unhealthy, and how much was looked at to find out."""

    leaves: tuple[LeafFinding, ...]
    leaves_checked: int
    leaves_compared: int
    """The leaves that had more than one copy. The others were checked for finiteness alone."""
    copies: int
    """The most copies that any leaf had."""
    leaves_skipped: int = 0
    """Leaves that are not numbers, such as a class that was never registered as a pytree."""

    @property
    def verdict(self) -> Verdict:
        if any(leaf.verdict == "diverged" for leaf in self.leaves):
            return "diverged"
        return "nonfinite" if self.leaves else "healthy"

    def to_dict(self) -> dict[str, Any]:
        return {"verdict": self.verdict, **super().to_dict()}

    @property
    def headline(self) -> str:
        skipped = f" Skipped {self.leaves_skipped} that held no array." if self.leaves_skipped else ""
        return f"{self._finding()} {self._coverage()}{skipped}"

    def rows(self) -> Iterator[Row]:
        worst_first = sorted(self.leaves, key=lambda leaf: leaf.verdict != "diverged")
        for leaf in worst_first[:MOST_SHOWN]:
            yield None, str(leaf)
        if len(self.leaves) > MOST_SHOWN:
            yield None, f"and {len(self.leaves) - MOST_SHOWN} more"

    def _finding(self) -> str:
        count = sum(leaf.verdict == self.verdict for leaf in self.leaves)
        share = f"{count} of {self.leaves_checked} leaves"
        if self.verdict == "diverged":
            return f"Diverged: replicas differ in {share}."
        if self.verdict == "nonfinite":
            verdict = "Non-finite, not diverged" if self.leaves_compared else "Non-finite"
            return f"{verdict}: NaN or infinity in {share}."
        return "Healthy: finite and identical." if self.leaves_compared else "Finite."

    def _coverage(self) -> str:
        if not self.leaves_compared:
            return "Nothing was compared: no leaf has more than one copy."
        return f"Compared {self.copies} copies of {self.leaves_compared} of {self.leaves_checked} leaves."
