"""What is compared with what. Each measure uses the preset for the hardware that is present."""

import importlib.util
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jaxrl_sentinel.training.settings.presets import resolve
from speed.figures import Figure
from speed.turns import Entry, Reading, interleave, launched

_HUMANOID, _RATE = "humanoidstandup", "steps/s"
_UPDATES = 1000
"""The longest run in which the trainer logs every update."""
_GOAL, _MOST_EVALUATIONS = 20_000, 40
_BRAX_ON_CPU = {
    "reward_scaling": 0.1,
    "clipping_epsilon": 0.3,
    "learning_rate": 6e-4,
    "entropy_cost": 0.01,
    "num_updates_per_batch": 8,
}
"""Where Brax's PPO reached the goal sooner with other settings than our preset's. See docs/speed.md."""
_NO_CACHE = {"JAX_ENABLE_COMPILATION_CACHE": "false"}


def ppo(env: str) -> Iterator[Figure]:
    given = {"settings": for_both(env), "updates": 4}
    readings = _race(Entry("our_trainer:throughput", given), Entry("brax_trainer:ppo", given), 45)
    name = "throughput_ratio" if env == _HUMANOID else f"ppo_{env}"
    yield Figure(name, f"PPO on {env}, against Brax's", _RATE, *_of("rate", readings), 1)


def apg(env: str) -> Iterator[Figure]:
    """Without a cache, because on a CPU compiling sets the peak of memory."""
    preset = settings_for(env, algo="apg")
    unit = preset["devices"] ** 2  # Brax wants each device's environments divisible by the devices
    given = {
        "settings": settings_for(env, algo="apg", num_envs=unit * -(-preset["num_envs"] // unit)),
        "updates": 2,
    }
    pair = (Entry(function, given, _NO_CACHE) for function in ("our_trainer:throughput", "brax_trainer:apg"))
    readings = _race(*pair, 30)
    yield Figure(f"apg_{env}", f"APG on {env}, against Brax's", _RATE, *_of("rate", readings), 1)
    peaks = (side[-1:] for side in _of("peak_mb", readings))
    yield Figure(f"apg_{env}_memory", f"APG's peak memory on {env}, against Brax's", "MB", *peaks, 1, True)


def sentinel(env: str, library: str, allowed: float, seconds: float) -> Iterator[Figure]:
    given = {"settings": settings_for(env, library=library), "updates": 2}
    pair = (Entry("our_trainer:throughput", given | {"sentinel": on}) for on in (True, False))
    times = ([1e6 / rate for rate in side] for side in _of("rate", _race(*pair, seconds)))
    label = f"Time for a step of {env}, against the sentinel off"
    yield Figure(f"sentinel_{library}", label, "µs", *times, 1 + allowed, True)


def rollout() -> Iterator[Figure]:
    pair = (
        Entry("pieces:collecting", {"settings": settings_for(_HUMANOID), "bare": bare})
        for bare in (False, True)
    )
    label = f"A rollout of {_HUMANOID}, against the bare simulator"
    yield Figure("rollout", label, _RATE, *_of("rate", _race(*pair, 20)), 0.85)


def launch() -> Iterator[Figure]:
    given, rounds = {"settings": for_both(_HUMANOID), "updates": 1}, []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as cache:
            ours = Entry("our_trainer:throughput", given, {"JAX_COMPILATION_CACHE_DIR": cache})
            order = ours, Entry("brax_trainer:ppo", given, _NO_CACHE), ours
            rounds.append([_first(entry)["since_launch"] for entry in order])
    cold, brax, warm = zip(*rounds, strict=True)
    for name, ours, faster in (("cold", cold, 1.3), ("warm", warm, 3)):
        label = f"Launch to the first update, {name}, against Brax's"
        yield Figure(f"launch_{name}", label, "s", ours, brax, 1 / faster, True)


def learning() -> Iterator[Figure]:
    """From a cold launch. Both evaluate as often, and as many episodes."""
    preset, runs = for_both(_HUMANOID), []
    interval = max(51_200, 4 * _steps_per_update(preset))
    for seed in range(3):
        ours = preset | {
            "seed": seed,
            "steps": interval * _MOST_EVALUATIONS,
            "num_evals": _MOST_EVALUATIONS + 1,
        }
        brax = ours | (_BRAX_ON_CPU if jax.default_backend() == "cpu" else {})
        given = {"settings": brax, "updates": interval // _steps_per_update(brax), "evaluate": True}
        pair = (
            Entry("our_trainer:returns", {"settings": ours}, _NO_CACHE),
            Entry("brax_trainer:ppo", given, _NO_CACHE),
        )
        runs.append([_until_goal(entry) for entry in pair])
        if (score := runs[-1][0]["score"]) < _GOAL:  # were it Brax, the ratio would only be too modest
            raise RuntimeError(f"On seed {seed} our return was {score:,.0f} in the end, not {_GOAL:,}.")
    readings, label = (
        tuple(zip(*runs, strict=True)),
        f"to a return of {_GOAL:,} on {_HUMANOID}, against Brax's",
    )
    yield Figure("time_to_goal", f"Launch {label}", "s", *_of("since_launch", readings), 1 / 1.5, True)
    yield Figure("training_to_goal", f"Training alone {label}", "s", *_of("training", readings), None, True)
    yield Figure("steps_to_goal", f"Experience {label}", "steps", *_of("steps", readings), None, True)


def cartpole() -> Iterator[Figure]:
    if importlib.util.find_spec("stable_baselines3") is None:
        print("CartPole is left out. It needs: pip install stable-baselines3", file=sys.stderr)
        return
    theirs = {"batch_size": 4, "unroll_length": 16, "num_minibatches": 32, "num_updates_per_batch": 10}
    for name, whose, changes, updates in (("cartpole", "our", {}, 8), ("cartpole_small", "its", theirs, 2)):
        given = {"settings": settings_for("CartPole-v1", library="envpool", **changes), "updates": updates}
        readings = _race(Entry("our_trainer:throughput", given), Entry("sb3_trainer:ppo", given), 30)
        label = f"PPO on CartPole-v1, against Stable-Baselines3's, at {whose} minibatch size and epochs"
        yield Figure(name, label, _RATE, *_of("rate", readings), 5)


def pong() -> Iterator[Figure]:
    settings = settings_for("Pong-v5", library="envpool", algo="vtrace")
    ours = Entry("our_trainer:throughput", {"settings": settings, "updates": 6, "lead_in": 2})
    readings = _race(ours, Entry("pieces:one_after_another", {"settings": settings, "updates": 3}), 60)
    yield Figure(
        "pong", "V-trace on Pong-v5, against its parts timed alone", _RATE, *_of("rate", readings), 0.8
    )


def two_devices() -> Iterator[Figure]:
    """With the CPU's preset, on the CPU, whatever else is present."""

    def rates(updates: int, confined: bool, **sizes: int) -> list[list[float]]:
        settings = {"env": _HUMANOID, "num_evals": 1, "steps": 8_000_000} | sizes
        pair = (
            Entry(
                "our_trainer:throughput",
                {"settings": settings | {"devices": count}, "updates": updates},
                {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(count)},
                cores=count if confined else None,
            )
            for count in (2, 1)
        )
        return _of("rate", _race(*pair, 30))

    label = f"PPO on {_HUMANOID} with two CPU devices, against one"
    yield Figure("two_devices", label, _RATE, *rates(4, confined=False), 1.7)
    if hasattr(os, "sched_setaffinity"):  # left alone, one device spreads its work over every core
        larger = rates(1, confined=True, num_envs=512, batch_size=64)
        yield Figure("two_cores", f"{label}, with a core for each and 512 environments", _RATE, *larger, None)


def audit() -> Iterator[Figure]:
    for millions in (10, 100):
        pair = (Entry("pieces:auditing", {"elements": size * 10**6}) for size in (millions, 1))
        times = ([1e3 * seconds for seconds in side] for side in _of("seconds", interleave(*pair, 5, 20)))
        label = f"`audit` of {millions}M elements, against 1M"
        yield Figure(f"audit_{millions}m", label, "ms", *times, millions, True)


def memory() -> Iterator[Figure]:
    preset = settings_for(_HUMANOID)
    larger = preset | {name: 10 * preset[name] for name in ("num_envs", "batch_size")}
    with launched(
        *(Entry("pieces:footprint", {"settings": each}, _NO_CACHE) for each in (larger, preset))
    ) as pair:
        readings = [[contestant.read()] for contestant in pair]
    for name, what in (("peak", "PPO's peak memory"), ("buffers", "The step's buffers")):
        label = f"{what} with ten times the environments, against the preset"
        yield Figure(f"memory_{name}", label, "MB", *_of(f"{name}_mb", readings), 10, True)


MEASURES: dict[str, Callable[[], Iterator[Figure]]] = {
    "ppo": lambda: ppo(_HUMANOID),
    "ppo-ant": lambda: ppo("ant"),
    "apg": lambda: apg(_HUMANOID),
    "apg-reacher": lambda: apg("reacher"),
    "sentinel": lambda: sentinel(_HUMANOID, "brax", allowed=0.02, seconds=150),
    "sentinel-cartpole": lambda: sentinel("CartPole-v1", "envpool", allowed=0.1, seconds=40),
    "rollout": rollout,
    "launch": launch,
    "learning": learning,
    "cartpole": cartpole,
    "pong": pong,
    "two-devices": two_devices,
    "audit": audit,
    "memory": memory,
}


def settings_for(env: str, **given: Any) -> dict[str, Any]:
    """Every setting, for a run with no evaluation before its end."""
    settings = resolve({"env": env, "num_evals": 1} | given)
    return settings.to_dict() | {"steps": _UPDATES * settings.algorithm.steps_per_update}


def for_both(env: str) -> dict[str, Any]:
    """PPO's preset. Brax cannot split a trajectory between devices, so the batch may have to grow."""
    preset = settings_for(env)
    return settings_for(env, batch_size=preset["batch_size"] + -preset["batch_size"] % preset["devices"])


def _steps_per_update(settings: dict[str, Any]) -> int:
    return settings["batch_size"] * settings["num_minibatches"] * settings["unroll_length"]


def _race(ours: Entry, theirs: Entry, seconds: float) -> tuple[list[Reading], list[Reading]]:
    per_turn = ours.arguments.get("updates", 1) + ours.arguments.get("lead_in", 0)
    return interleave(ours, theirs, seconds, most=int(0.95 * _UPDATES) // per_turn)


def _of(name: str, readings: Any) -> list[list[float]]:
    return [[reading[name] for reading in side] for side in readings]


def _first(entry: Entry) -> Reading:
    with launched(entry) as (contestant,):
        return contestant.read()


def _until_goal(entry: Entry) -> Reading:
    with launched(entry) as (contestant,):
        reading = contestant.read()
        for _ in range(_MOST_EVALUATIONS):
            if (reading := contestant.turn())["score"] >= _GOAL:
                break
    print(entry.function, reading, file=sys.stderr)
    return reading
