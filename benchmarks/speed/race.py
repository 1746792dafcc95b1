"""The race from a cold launch to a humanoid that has got up."""

import sys
from collections.abc import Iterator

import jax

from jaxrl_sentinel.training.settings.resolving import resolve
from speed.figures import Figure
from speed.settings import for_both, steps_per_update
from speed.turns import NO_CACHE, Entry, Reading, launched

_HUMANOID, _GOAL, _EVALUATIONS = "humanoidstandup", 40_000, 16
_BRAX_ON_CPU = {
    "num_updates_per_batch": 8,
    "learning_rate": 5e-4,
    "clipping_epsilon": 0.3,
    "entropy_cost": 0.01,
    "gae_lambda": 0.95,
    "unroll_length": 16,
    "batch_size": 16,
}
"""The best of six runs of Brax's trainer on seed 0, which began from what tuning our preset had found."""


def to_the_goal() -> Iterator[Figure]:
    """Both evaluate as often, and as many episodes. Ours is the preset's own run, stopped at the goal."""
    steps, ours, theirs = resolve({"env": _HUMANOID}).run.steps, [], []
    for seed in range(2):
        preset = for_both(_HUMANOID, seed=seed) | {"steps": steps, "num_evals": _EVALUATIONS + 1}
        ours.append(_until_goal(Entry("our_trainer:returns", {"settings": preset}, NO_CACHE)))
        if (score := ours[-1]["score"]) < _GOAL:  # were it Brax, the ratio would only be too modest
            raise RuntimeError(f"On seed {seed} our return was {score:,.0f} in the end, not {_GOAL:,}.")
        tuned = preset | (_BRAX_ON_CPU if jax.default_backend() == "cpu" else {})
        given = {
            "settings": tuned,
            "updates": steps // _EVALUATIONS // steps_per_update(tuned),
            "evaluate": True,
        }
        theirs.append(_until_goal(Entry("brax_trainer:ppo", given, NO_CACHE)))
    seconds = ([reading["since_launch"] for reading in side] for side in (ours, theirs))
    label = f"Launch to a return of {_GOAL:,} on {_HUMANOID}, against Brax's"
    if gave_up := sum(reading["score"] < _GOAL for reading in theirs):
        label += f", which gave up on {gave_up} of the seeds"
    yield Figure("time_to_goal", label, "s", *seconds, 1 / 3, True)


def _until_goal(entry: Entry) -> Reading:
    with launched(entry) as (contestant,):
        reading = contestant.read()
        for _ in range(_EVALUATIONS):
            if (reading := contestant.turn())["score"] >= _GOAL:
                break
    print(entry.function, reading, file=sys.stderr)
    return reading
