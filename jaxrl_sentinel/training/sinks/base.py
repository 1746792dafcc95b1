"""The `Sink` protocol, and the sink of a Python caller. The command line has a display in its place."""

import itertools
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from traceback import walk_stack
from typing import Any, NamedTuple

from jaxrl_sentinel.algorithms.policy import Policy

Row = dict[str, Any]
"""Numbers by name. One that does not exist, or is not finite, has no entry."""


class RunInfo(NamedTuple):
    """What `Sink.start` is told."""

    description: str
    run_dir: Path
    settings: dict[str, Any]
    """As in the run's `config.toml`."""
    env_steps: int
    """Where training starts from. It is 0 unless the run is being resumed."""
    total_steps: int
    notes: tuple[str, ...] = ()
    """Where the run departs from what the library's own trainer would do."""
    render: Callable[[Policy, Path], object] | None = None
    """Draws an episode of a policy into a file, as `js.render` does."""


class Sink:
    """Receives what a run reports. Override the methods that you need, and pass `js.train(sinks=[...])`.

    A plain function `fn(env_steps, row)` is a sink too, and stands for `write`. If a sink raises an
    exception, the run warns once and goes on; after one in `start`, without the sink. With several processes,
    only process 0 calls its sinks.

    Example:
        >>> import jaxrl_sentinel as js
        >>> class Best(js.Sink):
        ...     best = float("-inf")
        ...
        ...     def write(self, env_steps, row):
        ...         self.best = max(self.best, row.get("eval/episode_reward", self.best))
        >>> sink = Best()  # js.train(env, sinks=[sink]) calls it like this:
        >>> sink.write(4096, {"env_steps": 4096, "eval/episode_reward": 12.5})
        >>> sink.best
        12.5
    """

    def start(self, run: RunInfo) -> None:
        """Called first, once the run folder exists.

        Args:
            run: has the run's `description`, `run_dir`, `settings` and `total_steps`, and the `env_steps`
                from which it starts, which is 0 unless it is being resumed. Its `render(policy, path)` draws
                an episode.
        """

    def write(self, env_steps: int, row: Row) -> None:
        """Called with every row of `metrics.jsonl`.

        Args:
            env_steps: the environment steps so far.
            row: Python numbers by name. One that is not finite has no entry.
        """

    def policy(self, env_steps: int, policy: Policy) -> None:
        """Called with the untrained policy, and then before each evaluation.

        Args:
            env_steps: the environment steps so far.
            policy: a `js.Policy` with the parameters of that moment.
        """

    def incident(self, path: Path, report: dict[str, Any]) -> None:
        """Called when a fault has been recorded, before any replay of it.

        Args:
            path: the incident's folder.
            report: its `report.json`, with `kind`, `update`, `message` and whether the run `halted`.
        """

    def warning(self, topic: str, message: str) -> None:
        """Called with each warning that the user is shown.

        Args:
            topic: one word for its subject, such as "checkpoint".
            message: the text.
        """

    def phase(self, name: str) -> None:
        """Called when the run turns to another activity.

        Args:
            name: such as "compiling", "training" or "evaluating".
        """

    def close(self) -> None:
        """Called last, however the run ended."""


ProgressFn = Callable[[int, Row], object]


class Console(Sink):
    """The sink that speaks to the user."""

    waits_its_turn = False
    """Whether it must get all of one seed's rows before the next one's."""

    def for_seed(self, seed: int) -> "Console":
        """For one of several seeds that train at once."""
        return self


class Caller(Console):
    """As in Brax, `progress_fn` hears only of evaluations, and an error in it ends the run."""

    waits_its_turn = True

    def __init__(self, progress_fn: ProgressFn | None = None) -> None:
        self._progress_fn = progress_fn
        self._noted: set[str] = set()

    def start(self, run: RunInfo) -> None:
        for note in run.notes:
            if note not in self._noted:
                print(f"jaxrl-sentinel: {note}", file=sys.stderr)
        self._noted.update(run.notes)

    def write(self, env_steps: int, row: Row) -> None:
        if self._progress_fn is not None and "eval/episodes" in row:
            self._progress_fn(env_steps, row)

    def warning(self, topic: str, message: str) -> None:
        """It points at the caller's own line, which is the first frame outside the package."""
        ours = (
            frame.f_globals.get("__name__", "").startswith(("jaxrl_sentinel.", "contextlib"))
            for frame, _ in walk_stack(sys._getframe())
        )
        warnings.warn(message, stacklevel=1 + sum(itertools.takewhile(bool, ours)))
