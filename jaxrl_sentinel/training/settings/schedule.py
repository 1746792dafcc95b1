"""After which updates a run logs, evaluates and saves. It depends on the settings alone, so it resumes."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from jaxrl_sentinel.training.settings.config import Settings

_MOST_ROWS, _CHECKPOINTS_BY_DEFAULT = 1000, 10


def default_interval(steps: int) -> int:
    return -(-steps // _CHECKPOINTS_BY_DEFAULT)


def is_default_interval(stored: Mapping[str, Any]) -> bool:
    """Whether a run's `checkpoint_every` came from its length, and so should follow a new length."""
    steps = stored.get("steps")
    return isinstance(steps, int) and stored.get("checkpoint_every") == default_interval(steps)


@dataclasses.dataclass(frozen=True)
class Schedule:
    total: int
    steps_per_update: int
    checkpoint_every: int
    num_evals: int

    @classmethod
    def of(cls, settings: Settings) -> Self:
        run, steps_per_update = settings.run, settings.steps_per_update
        return cls(settings.total_updates, steps_per_update, run.checkpoint_every or run.steps, run.num_evals)

    def logs(self, done: int) -> bool:
        return self.evaluates(done) or (done > 0 and done % -(-self.total // _MOST_ROWS) == 0)

    def evaluates(self, done: int) -> bool:
        """At the end; with more than one evaluation, also at the start and evenly in between."""
        return done == self.total or _crosses(done, self.num_evals - 1, self.total)

    def saves(self, done: int) -> bool:
        return _crosses(done, self.steps_per_update, self.checkpoint_every)

    def next_pause(self, done: int) -> int:
        """The next update after which there is an evaluation or a checkpoint."""
        evaluation = _next_crossing(done, max(self.num_evals - 1, 1), self.total)
        return min(evaluation, _next_crossing(done, self.steps_per_update, self.checkpoint_every))


def _crosses(done: int, stride: int, period: int) -> bool:
    """Whether a count that grows by `stride` each update reached a multiple of `period` in this one."""
    return done * stride // period > (done - 1) * stride // period


def _next_crossing(done: int, stride: int, period: int) -> int:
    return -(-(done * stride // period + 1) * period // stride)
