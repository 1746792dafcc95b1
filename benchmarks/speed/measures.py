"""What is compared with what. Each measure uses the preset for the hardware that is present."""

import importlib.util
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

from jaxrl_sentinel.training.devices import usable_cores
from speed.figures import Figure
from speed.settings import UPDATES, for_both, settings_for
from speed.turns import NO_CACHE, Entry, Reading, interleave, launched

_HUMANOID, _RATE = "humanoidstandup", "steps/s"
_GO1 = "Go1JoystickFlatTerrain"
_MJX_TASKS = {"CartpoleBalance": 16, "CheetahRun": 8, "WalkerWalk": 4, "HumanoidWalk": 2, _GO1: 4}
"""With the updates in a turn, which then takes about a second."""
_PLAYGROUND = {"library": "playground", "reset_every": None}
"""Brax replaces cached starts only between its timed epochs, so here neither side does."""
_EVERY_STEP = {"action_repeat": 1, "num_envs": 128, "unroll_length": 16, "batch_size": 16}
"""The sizes for which the targets of 3.3 and 2% were set. Learning and the checks have a larger share."""


def ppo(name: str, updates: int, **changes: Any) -> Iterator[Figure]:
    rates = _ppo_rates(settings := for_both(_HUMANOID, **changes), updates, seconds=30)
    yield Figure(name, f"PPO on {_task(settings)}, against Brax's", _RATE, *rates, 3.3)


def ppo_on_mjx() -> Iterator[Figure]:
    ratios = []
    for task, updates in _MJX_TASKS.items():
        given = {"settings": for_both(task, **_PLAYGROUND), "updates": updates}
        functions = "our_trainer:throughput", "brax_trainer:ppo", "c_mujoco:steps"
        entries = (Entry(each, given, _spare_threads(task) if "brax" in each else {}) for each in functions)
        ours, brax, in_c = _of("rate", _take_turns(*entries, seconds=25))
        target = 1.6 if task == _GO1 else None
        yield (figure := Figure(f"ppo_{task}", f"PPO on {task}, against Brax's", _RATE, ours, brax, target))
        yield Figure(f"c_{task}", f"PPO on {task}, against C MuJoCo's physics alone", _RATE, ours, in_c, None)
        ratios.append(figure.ratio)
    mean = statistics.geometric_mean(ratios)
    label = "PPO on MJX, against Brax's: the geometric mean of the five"
    yield Figure("mjx_throughput_ratio", label, "", [mean], [1], 2)


def sentinel_on_mjx() -> Iterator[Figure]:
    for task, updates in _MJX_TASKS.items():
        yield from sentinel(f"sentinel_{task}", for_both(task, **_PLAYGROUND), updates // 2, seconds=40)


def apg(env: str, target: float, **changes: Any) -> Iterator[Figure]:
    """Without a cache, because on a CPU compiling sets the peak of memory."""
    changes["check_gradient"] = False  # which runs once, beside the first updates, and would slow both sides
    preset = settings_for(env, algo="apg", **changes)
    unit = preset["devices"] ** 2  # Brax wants each device's environments divisible by the devices
    changes["num_envs"] = unit * -(-preset["num_envs"] // unit)
    given = {"settings": settings_for(env, algo="apg", **changes), "updates": 2}
    pair = (Entry(function, given, NO_CACHE) for function in ("our_trainer:throughput", "brax_trainer:apg"))
    readings = _take_turns(*pair, seconds=30)
    yield Figure(f"apg_{env}", f"APG on {env}, against Brax's", _RATE, *_of("rate", readings), target)
    peaks = (side[-1:] for side in _of("peak_mb", readings))
    yield Figure(f"apg_{env}_memory", f"APG's peak memory on {env}, against Brax's", "MB", *peaks, 1, True)


def hopper() -> Iterator[Figure]:
    if importlib.util.find_spec("stable_baselines3") is None:
        print("Hopper is left out. It needs: pip install stable-baselines3", file=sys.stderr)
        return
    given = {"settings": settings_for("Hopper-v4", library="envpool"), "updates": 4}
    pair = Entry("our_trainer:throughput", given), Entry("sb3_trainer:ppo", given)
    readings = _take_turns(*pair, seconds=40)
    label = "PPO on EnvPool's Hopper-v4, against Stable-Baselines3's"
    yield Figure("hopper", label, _RATE, *_of("rate", readings), 5)


def sentinel(name: str, settings: dict[str, Any], updates: int, seconds: float = 90) -> Iterator[Figure]:
    given = {"settings": settings, "updates": updates}
    pair = (Entry("our_trainer:throughput", given | {"sentinel": on}) for on in (True, False))
    times = ([1e6 / rate for rate in side] for side in _of("rate", _take_turns(*pair, seconds=seconds)))
    label = f"Time for a step of {_task(settings)}, against the sentinel off"
    yield Figure(name, label, "µs", *times, 1.02, True)


def fault() -> Iterator[Figure]:
    for where in ("simulator", "loss"):
        entry = Entry("faults:in_training", {"settings": settings_for(_HUMANOID), "where": where}, NO_CACHE)
        with launched(entry) as (contestant,):
            cold, found = contestant.read()["since_launch"], contestant.turn()["seconds"]
        label = f"From a NaN in {_HUMANOID}'s {where} to its line, against a cold launch"
        yield Figure(f"fault_in_{where}", label, "s", [found], [cold], 1, True)


def locate() -> Iterator[Figure]:
    times = ([_first(Entry(f"faults:{name}", {}, NO_CACHE))["seconds"]] for name in ("locating", "gradient"))
    label = f"`locate` on a gradient through {_HUMANOID}, against one cold run of it"
    yield Figure("locate", label, "s", *times, 1.5, True)


def launch() -> Iterator[Figure]:
    given = {"settings": for_both(_HUMANOID), "updates": 1}
    with tempfile.TemporaryDirectory() as cache:
        pair = [
            Entry(function, given, {"JAX_COMPILATION_CACHE_DIR": f"{cache}/{side}"})
            for side, function in enumerate(("our_trainer:throughput", "brax_trainer:ppo"))
        ]
        for name, faster in (("cold", 1.3), ("warm", 3)):
            ours, brax = ([_first(entry)["since_launch"]] for entry in pair)
            label = f"Launch to the first update, {name}, against Brax's"
            yield Figure(f"launch_{name}", label, "s", ours, brax, 1 / faster, True)


MEASURES: dict[str, Callable[[], Iterator[Figure]]] = {
    "ppo-mjx": ppo_on_mjx,
    "apg-mjx": lambda: apg("CheetahRun", 1.5, solver_iterations=1, **_PLAYGROUND),
    "ppo": lambda: ppo("throughput_ratio", 2),
    "ppo-every-step": lambda: ppo("ppo_every_step", 4, **_EVERY_STEP),
    "apg": lambda: apg(_HUMANOID, 1),
    "hopper": hopper,
    "sentinel": lambda: sentinel("sentinel_brax", settings_for(_HUMANOID), 2),
    "sentinel-every-step": lambda: sentinel("sentinel_every_step", settings_for(_HUMANOID, **_EVERY_STEP), 4),
    "sentinel-mjx": sentinel_on_mjx,
    "fault": fault,
    "locate": locate,
    "launch": launch,
}
QUICK = ("ppo", "sentinel", "ppo-mjx")


def _spare_threads(task: str) -> dict[str, str]:
    """Without them Brax hangs: all of XLA's threads wait in batches of large Cholesky factorisations."""
    return {"PJRT_NPROC": str(usable_cores() + 1)} if task == "HumanoidWalk" else {}


def _task(settings: dict[str, Any]) -> str:
    repeat = settings["action_repeat"]
    return settings["env"] + f" with action repeat {repeat}" * (settings["env"] == _HUMANOID)


def _ppo_rates(settings: dict[str, Any], updates: int, seconds: float) -> list[list[float]]:
    given = {"settings": settings, "updates": updates}
    pair = (Entry(function, given) for function in ("our_trainer:throughput", "brax_trainer:ppo"))
    return _of("rate", _take_turns(*pair, seconds=seconds))


def _take_turns(*entries: Entry, seconds: float) -> list[list[Reading]]:
    return interleave(entries, seconds, most=int(0.95 * UPDATES) // entries[0].arguments["updates"])


def _of(name: str, readings: Any) -> list[list[float]]:
    return [[reading[name] for reading in side] for side in readings]


def _first(entry: Entry) -> Reading:
    with launched(entry) as (contestant,):
        return contestant.read()
