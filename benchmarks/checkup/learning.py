"""A short run of each algorithm, with the preset for the hardware."""

import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jaxrl_sentinel as js
from checkup.rows import Checks, Outcome, Status, attempted, require
from jaxrl_sentinel.algorithms import registry
from jaxrl_sentinel.training.metrics import SET_ASIDE
from jaxrl_sentinel.training.resolving import resolve

PENDULUM = f"{Path(__file__).parents[2] / 'examples' / 'pendulum.py'}:Pendulum"
_SHARE_OF_THE_PRESET = {"cpu": 0.5, "accelerator": 0.1}
_UPDATES_WHEN_SMALL = 10


def results(small: bool) -> Iterator[tuple[str, Status, str]]:
    return attempted(_checks(small))


def _checks(small: bool) -> Checks:
    pendulum = {"env": PENDULUM, "library": "jax", "episode_length": 200, "reward_scaling": 0.1}
    for algo in registry.shipped():
        yield f"train: {algo} on a pendulum", functools.partial(_trained, pendulum | {"algo": algo}, small)
    yield "train: vtrace on EnvPool's CartPole", functools.partial(_on_the_host, small)


def _on_the_host(small: bool) -> Outcome:
    require("envpool", "envpool")
    return _trained({"env": "CartPole-v1", "library": "envpool", "algo": "vtrace"}, small)


def _trained(given: dict[str, Any], small: bool) -> Outcome:
    preset, rows = resolve(given), []
    steps = int(preset.run.steps * _SHARE_OF_THE_PRESET[preset.run.preset])
    js.train(
        **given,
        steps=_UPDATES_WHEN_SMALL * preset.steps_per_update if small else steps,
        num_evals=2,
        out=tempfile.mkdtemp(),
        progress_fn=lambda _, row: rows.append(row),
    )
    last, (before, after) = rows[-1], (row["eval/episode_reward"] for row in rows)
    rate = last["env_steps"] / last["training/walltime"]
    detail = f"return from {before:,.1f} to {after:,.1f} in {last['env_steps']:,} steps, {rate:,.0f} a second"
    if lost := [f"{last[name]} {name}" for name in SET_ASIDE if last.get(name)]:
        return "FAILED", f"{detail}; {', '.join(lost)}"
    return ("ok", detail) if small or after > before else ("warning", f"{detail}; it should have risen")
