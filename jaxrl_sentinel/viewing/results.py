"""How two runs' results differ: where their metrics part, and whether seeds explain the gap in return."""

import dataclasses
import itertools
import re
from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

import numpy as np
from scipy import stats

from jaxrl_sentinel.training.sinks.base import Row
from jaxrl_sentinel.viewing.changes import Pairs
from jaxrl_sentinel.viewing.comparison import Run

RETURN = "eval/episode_reward"
_TIMING = re.compile(r"training/(sps|walltime)|time/.*")
_MOST_SHOWN, _ROUNDING = 3, 1e-5
_ENOUGH_RUNS = 6
"""Seeds often either solve a task or fail at it. Fewer runs than this split that way too easily."""


@dataclasses.dataclass(frozen=True)
class Parting:
    update: int
    last_agreed: int | None
    """The update before it that both runs logged."""
    values: Pairs
    """Those that differ most come first."""

    def __str__(self) -> str:
        when = f"at update {self.update}" if self.update else "at update 0, before any training"
        earliest = 0 if self.last_agreed is None else self.last_agreed + 1
        if earliest < self.update and self.update > 1:
            when = f"between updates {max(earliest, 1)} and {self.update}"
        return when

    def details(self) -> list[str]:
        lines = []
        for name, pair in itertools.islice(self.values.items(), _MOST_SHOWN):
            digits = 5 if _relative(*pair) > 1e-3 else 9
            lines.append(
                f"  {name}: " + " -> ".join("(none)" if x is None else f"{x:.{digits}g}" for x in pair)
            )
        if len(self.values) > _MOST_SHOWN:
            lines.append(f"  and {len(self.values) - _MOST_SHOWN} more")
        if np.median([_relative(*pair) for pair in self.values.values()]) < _ROUNDING:
            lines.append("  Most differ only in their last digits, as after a change in rounding.")
        return lines


def _relative(a: float | None, b: float | None) -> float:
    return 2.0 if a is None or b is None else abs(a - b) / max(abs(a), abs(b))


def shared_rows(a: Sequence[Row], b: Sequence[Row], resumes: Collection[int]) -> dict[int, Pairs]:
    """For each update that both runs logged, the metrics that are comparable there and differ."""
    a, b = ([row for row in rows if "updates" in row] for rows in (a, b))
    logged = [{name for row in rows for name in row} for rows in (a, b)]
    names = sorted(name for name in logged[0] & logged[1] if not _TIMING.fullmatch(name))
    first, second = (
        {
            row["updates"]: (before["updates"], row)
            for before, row in itertools.pairwise([{"updates": 0}, *rows])
        }
        for rows in (a, b)
    )
    shared = {}
    for update in sorted(first.keys() & second.keys()):
        (since, one), (other_since, other) = first[update], second[update]
        skipped = []
        if not (one.get("eval/episodes") and other.get("eval/episodes")):
            skipped.append("eval/")
        if since != other_since or any(since < resume < update for resume in resumes):
            skipped.append("episode/")  # means since the last row, or since the resume
        pairs = {
            name: (one.get(name), other.get(name)) for name in names if not name.startswith(tuple(skipped))
        }
        shared[update] = {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}
    return shared


def parting(shared: dict[int, Pairs], ignored: tuple[str, ...] = ()) -> Parting | None:
    agreed = None
    for update, pairs in shared.items():
        differing = [(name, pair) for name, pair in pairs.items() if not name.startswith(ignored)]
        if differing:
            differing.sort(key=lambda item: (item[0] not in (RETURN, "env_steps"), -_relative(*item[1])))
            return Parting(update, agreed, dict(differing))
        agreed = update
    return None


class _Score(NamedTuple):
    env_steps: int
    value: float


@dataclasses.dataclass(frozen=True)
class Gap:
    verdict: Literal["beyond_seeds", "within_seeds", "too_few_seeds", "same_experiment"]
    a: tuple[float, ...]
    b: tuple[float, ...]
    env_steps: tuple[int, int]
    difference: float
    """B's mean minus A's."""
    interval: tuple[float, float] | None

    @property
    def summary(self) -> str:
        return {
            "beyond_seeds": "the gap in return is beyond what seeds give",
            "within_seeds": "the gap in return is within what seeds give",
            "too_few_seeds": "there are too few seeds to judge the gap in return",
            "same_experiment": "these are seeds of one experiment",
        }[self.verdict]

    def __str__(self) -> str:
        lines = []
        for side, values, steps in zip("AB", (self.a, self.b), self.env_steps, strict=True):
            line = f"{side}: {np.mean(values):.5g} after {steps:,} steps"
            if len(values) > 1:
                line += f", the mean of {len(values)} seeds from {min(values):.5g} to {max(values):.5g}"
            lines.append(line)
        lines.append(f"B - A: {self.difference:+.4g}")
        if self.interval:
            lines[-1] += ", with a 95% interval of {:+.4g} to {:+.4g}".format(*self.interval)
        count = len(self.a) + len(self.b)
        advice = {
            "within_seeds": " A real gap anywhere in that interval is still possible.",
            "too_few_seeds": f" That takes {_ENOUGH_RUNS} runs in all, and there are {count}.",
        }
        return "\n".join([*lines, f"{self.summary.capitalize()}.{advice.get(self.verdict, '')}"])


def gap(a: Sequence[Run], b: Sequence[Run], is_one_experiment: bool) -> Gap | None:
    """Of the runs that finished. If a side has none, at the last evaluation that both sides made."""
    sides = [[_evaluations(run) for run in runs] for runs in (a, b)]
    scores = [[each[-1] for each in map(_evaluations, runs) if each] for runs in map(_finished, (a, b))]
    if not all(scores):
        first, second = ({score.env_steps for each in side for score in each} for side in sides)
        steps = max(first & second, default=0)
        if not steps:
            return None
        scores = [[score for each in side for score in each if score.env_steps == steps] for side in sides]
    x, y = (tuple(score.value for score in side) for side in scores)
    interval = None if is_one_experiment else _interval(x, y)
    difference = float(np.mean(y) - np.mean(x))
    found = Gap("too_few_seeds", x, y, (scores[0][0].env_steps, scores[1][0].env_steps), difference, interval)
    if is_one_experiment:
        return dataclasses.replace(found, verdict="same_experiment")
    if interval is None or len(x) + len(y) < _ENOUGH_RUNS:
        return found
    return dataclasses.replace(
        found, verdict="within_seeds" if interval[0] <= 0 <= interval[1] else "beyond_seeds"
    )


def _finished(runs: Sequence[Run]) -> list[Run]:
    return [run for run in runs if run.is_finished]


def _evaluations(run: Run) -> list[_Score]:
    return [_Score(row["env_steps"], row[RETURN]) for row in run.rows if RETURN in row]


def _interval(a: Sequence[float], b: Sequence[float]) -> tuple[float, float] | None:
    """For the difference of the means: the wider of Student's interval and Welch's.

    Student's trusts both sides to vary alike, and Welch's trusts two seeds that agree by chance. The report's
    bootstrap is narrower than either with the few seeds that people have.
    """
    sizes, squares = np.array([len(a), len(b)]), np.array([np.var(x) * len(x) for x in (a, b)])
    freedom = sizes.sum() - 2
    if not freedom:
        return None
    half = stats.t.ppf(0.975, freedom) * np.sqrt(squares.sum() / freedom * (1 / sizes).sum())
    if sizes.min() > 1 and squares.any():
        errors = squares / (sizes - 1) / sizes
        freedom = errors.sum() ** 2 / (errors**2 / (sizes - 1)).sum()
        half = max(half, stats.t.ppf(0.975, freedom) * np.sqrt(errors.sum()))
    middle = np.mean(b) - np.mean(a)
    return float(middle - half), float(middle + half)
