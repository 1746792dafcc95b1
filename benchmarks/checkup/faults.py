"""Plants faults for `locate`, for `audit` and in the trainer, and holds each answer to what was planted."""

import functools
import json
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import fault_campaign
import jaxrl_sentinel as js
from checkup import programs
from checkup.learning import PENDULUM
from checkup.rows import Checks, Outcome, Skipped, Status, attempted
from jaxrl_sentinel.training import devices

_FOR_A_VOTE = 4
"""The devices of `fault_campaign.py`, among which a damaged replica is outvoted."""


def results(small: bool) -> Iterator[tuple[str, Status, str]]:
    count = devices.up_to(_FOR_A_VOTE)
    # The campaign's own environment is Brax's, and it takes four devices for granted. With the
    # learning rate of its healthy run, all its runs share one compiled step.
    changes = {"library": "jax", "preset": "cpu", "devices": count, "learning_rate": 1e-4}
    adapted = {name: getattr(fault_campaign, name) | changes for name in ("SETTINGS", "SHORT_RUN")}
    with mock.patch.multiple(fault_campaign, ENV=PENDULUM, **adapted):
        yield from attempted(_checks(10 if small else 100))


def _checks(repeats: int) -> Checks:
    for case in programs.CASES:
        yield f"locate: {case.build.__name__.replace('_', ' ')}", functools.partial(located, case)
    yield "audit: healthy replicas", lambda: _audited(_replicated(1.0), "healthy")
    yield "audit: the same NaN everywhere", lambda: _audited(_replicated(np.nan), "nonfinite")
    yield "audit: one bit on one device", _one_bit
    yield "trainer: flipped bits", lambda: _flipped_bits(repeats)
    yield "trainer: no false alarm", lambda: _no_false_alarm(5 * repeats)
    yield "trainer: resume", _resumed
    yield "trainer: a NaN reward", _quarantined
    yield "trainer: a NaN gradient", _halted


def located(case: programs.Case) -> Outcome:
    _require_devices(case.devices)
    fn, arguments = case.build()
    diagnosis = js.locate(fn, *arguments)
    found, expected = {"verdict": diagnosis.verdict}, {"verdict": case.verdict} | case.origin
    if (origin := diagnosis.origin) is not None:
        found |= {name: getattr(origin, name) for name in case.origin}
        if not _is_marked(line := origin.frames[0].code):
            return "FAILED", f"blames the wrong line: {line}"
    return _compared(found, expected)


def _replicated(last: float) -> jax.Array:
    """The last element is beyond the 4,096 from which some reductions drop a NaN."""
    values = np.append(np.arange(10_000), last).astype(np.float32)
    return jax.device_put(values, jax.NamedSharding(devices.mesh_of(jax.local_devices()), jax.P()))


def _audited(weights: jax.Array, verdict: str) -> Outcome:
    report = js.audit({"weights": weights})
    return "ok" if report.verdict == verdict else "FAILED", str(report).splitlines()[0]


def _one_bit() -> Outcome:
    """The lowest bit of a zero makes a subnormal, which arithmetic would flush."""
    _require_devices(2)
    return _audited(fault_campaign.flipped(_replicated(1.0), replica=1, bit=0), "diverged")


def _flipped_bits(count: int) -> Outcome:
    _require_devices(_FOR_A_VOTE)
    missed = fault_campaign.bit_flips(count, np.random.default_rng(0))["FAILED"]
    return "FAILED" if missed else "ok", f"{count - missed} of {count} caught, with the right leaf and device"


def _no_false_alarm(updates: int) -> Outcome:
    counts = fault_campaign.healthy_updates(updates, _folder())
    alarms = counts.get("FAILED", 0)
    return "FAILED" if alarms else "ok", f"{alarms} alarms in {counts['updates']} healthy updates"


def _resumed() -> Outcome:
    settings = fault_campaign.SHORT_RUN
    unbroken = js.train(PENDULUM, out=_folder(), **settings).run_dir
    halfway = js.train(PENDULUM, out=_folder(), **settings | {"steps": settings["steps"] // 2}).run_dir
    js.resume(halfway, steps=settings["steps"])
    if fault_campaign.digest(halfway) == fault_campaign.digest(unbroken):
        return "ok", "ends in the same state as an unbroken run"
    if jax.default_backend() == "gpu":
        return "warning", "ends in another state than an unbroken run. A GPU's kernels need not repeat."
    return "FAILED", "ends in another state than an unbroken run"


class _Puck(js.Env):
    spec = js.Spec(observation_shape=(2,), action_size=2)

    def reset(self, key: jax.Array) -> tuple[jax.Array, js.TimeStep]:
        position = jax.random.uniform(key, (2,), minval=-1)
        return position, js.TimeStep(position)

    def step(self, position: jax.Array, action: jax.Array) -> tuple[jax.Array, js.TimeStep]:
        position = position + 0.1 * action
        return position, js.TimeStep(position, self.reward(position))

    def reward(self, position: jax.Array) -> jax.Array:
        """It is NaN on the far left."""
        return jnp.log(position[0] + 0.7)  # origin


class _PuckWithAGoal(_Puck):
    def reward(self, position: jax.Array) -> jax.Array:
        """It is finite, but inside the goal its gradient is not."""
        outside = jnp.maximum(jnp.abs(position) - 0.9, 0.0)
        return -jnp.linalg.norm(outside)  # origin


def _quarantined() -> Outcome:
    settings = fault_campaign.SHORT_RUN | {"max_quarantine_rate": 1, "checkpoint_every": None}
    last = js.train(_Puck(), out=_folder(), **settings).metrics
    sound = last["quarantined"] > 0 and last["skipped"] == 0
    detail = f"{last['quarantined']} episodes quarantined, and {last['skipped']} updates skipped"
    return "ok" if sound else "FAILED", detail


def _halted() -> Outcome:
    shared = {name: fault_campaign.SHORT_RUN[name] for name in ("preset", "devices", "num_evals", "steps")}
    try:
        js.train(_PuckWithAGoal(), "apg", out=_folder(), horizon_length=4, policy_hidden_sizes=8, **shared)
    except js.TrainingFault as fault:
        origin = (json.loads((fault.incident / "report.json").read_text())["locate"] or {}).get("origin")
        right = origin and origin["phase"] == "backward" and _is_marked(origin["frames"][0]["code"])
        return "ok" if right else "FAILED", fault.diagnosis.splitlines()[0]
    return "FAILED", "training did not stop"


def _is_marked(line: str) -> bool:
    return line.endswith("# origin")


def _compared(found: Mapping[str, Any], expected: Mapping[str, Any]) -> Outcome:
    def listed(fields: Mapping[str, Any]) -> str:
        return ", ".join(f"{name} {value}" for name, value in fields.items())

    if found == expected:
        return "ok", listed(found)
    return "FAILED", f"{listed(found)}; expected {listed(expected)}"


def _require_devices(count: int) -> None:
    if jax.local_device_count() < count:
        raise Skipped(f"needs {count} devices")


def _folder() -> Path:
    return Path(tempfile.mkdtemp())
