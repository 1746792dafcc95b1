"""Trains several seeds, one after another, with one compilation."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from jaxrl_sentinel.algorithms.base import Algorithm
from jaxrl_sentinel.aliases import UserObject
from jaxrl_sentinel.errors import TrainingStalled, UsageError
from jaxrl_sentinel.training import caller_state, runs
from jaxrl_sentinel.training.faults.incidents import TrainingFault
from jaxrl_sentinel.training.runs import Result
from jaxrl_sentinel.training.settings.config import RunConfig
from jaxrl_sentinel.training.sinks.base import Caller, ProgressFn
from jaxrl_sentinel.training.sinks.broadcast import Broadcast, Sinks
from jaxrl_sentinel.training.storage.run_folder import RunFolder

Outcome = Result | TrainingFault | TrainingStalled

_MOST = 10_000


def train_seeds(
    env: object,
    seeds: Iterable[int] | str,
    algo: str | type[Algorithm] | None = None,
    progress_fn: ProgressFn | None = None,
    *,
    sinks: Sinks | None = None,
    **settings: Any,
) -> dict[int, Result]:
    """Trains each seed into a folder of its own, `out/seed-N`, and compiles only once.

    Each run is the one that `js.train` makes with that seed. A fault in one gives a warning, and the rest go
    on.

    Args:
        env: as for `js.train`.
        seeds: numbers, or text such as "0-4" or "0,2,7".
        algo: as for `js.train`.
        progress_fn: as for `js.train`. It hears of every run.
        sinks: likewise. A `js.Sink` is started and closed for each.
        **settings: those of `js.train`, except `seed`.

    Returns:
        The result of each seed that finished, by seed.

    Raises:
        ValueError: the input is bad, or one of the folders is in use. Nothing was written.
        TrainingFault: no seed finished. This is the last one's fault, and may be a `TrainingStalled` too.

    Example:
        >>> import jaxrl_sentinel as js
        >>> def best_of_three(env):
        ...     results = js.train_seeds(env, range(3), out="runs/three")
        ...     return max(results.values(), key=lambda result: result.metrics["eval/episode_reward"])
    """
    caller, outcomes = Caller(progress_fn), dict[int, Outcome]()

    def note(seed: int, outcome: Outcome) -> None:
        outcomes[seed] = outcome
        if isinstance(outcome, Exception):
            caller.warning("seed", f"Seed {seed} did not finish. {outcome}")

    start(env, seeds, settings | {"algo": algo}, Broadcast(caller, sinks), note)
    results = {seed: outcome for seed, outcome in outcomes.items() if isinstance(outcome, Result)}
    _, last = outcomes.popitem()
    if not results and isinstance(last, Exception):
        raise last
    return results


@caller_state.borrowed()
def start(
    env: UserObject,
    seeds: Any,
    given: Mapping[str, Any],
    sinks: Broadcast,
    on_end: Callable[[int, Outcome], None],
) -> None:
    if given.get("seed") is not None:
        raise UsageError("Give either seed or seeds.")
    seeds = parse(seeds)

    def unused(out: Any, name: str) -> list[RunFolder]:
        return RunFolder.unused_for_seeds(out, name, seeds)

    with runs.new_job(env, {**given, "seed": seeds[0]}, sinks, unused) as (first, folders):
        for seed, folder in zip(seeds, folders, strict=True):
            try:
                outcome: Outcome = runs.train_new(
                    folder, first if seed == seeds[0] else first.with_seed(seed), sinks
                )
            except (TrainingFault, TrainingStalled) as fault:
                if getattr(fault, "abrupt", False):  # the devices may be stuck
                    raise
                outcome = fault
            on_end(seed, outcome)


def parse(given: object) -> list[int]:
    if not isinstance(given, Iterable):
        raise UsageError(
            f'seeds must be a list, or text such as "0-4", not {given!r}. For one run, set seed.'
        )
    seeds: list[int] = []
    for word in given.split(",") if isinstance(given, str) else given:
        match = re.fullmatch(r"\s*(\d+)\s*(?:[-–]\s*(\d+)\s*)?", str(word))
        named = match and range(int(match[1]), int(match[2] or match[1]) + 1)
        if not named:
            raise UsageError(f"seeds must be whole numbers or ranges, as in 0-4 or 0,2,7, not {word!r}.")
        seeds += named[: _MOST + 1]
        if len(seeds) > _MOST:
            raise UsageError(f"seeds names more than {_MOST:,} runs.")
    if not seeds or len(set(seeds)) < len(seeds):
        raise UsageError(f"seeds must name at least one seed, and each only once, not {given!r}.")
    RunConfig(seed=max(seeds))  # which refuses one that is too large
    return seeds
