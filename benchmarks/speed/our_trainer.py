"""The whole trainer as a contestant: its loop, audit and logs."""

import contextlib
import tempfile
import time
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jaxrl_sentinel as js
import robots
from jaxrl_sentinel.algorithms import audited, base
from jaxrl_sentinel.algorithms.state import State, Update
from jaxrl_sentinel.envs import batch
from jaxrl_sentinel.envs.host import trajectories
from jaxrl_sentinel.sentinel.audit import Check
from jaxrl_sentinel.training.faults import detection
from jaxrl_sentinel.training.health import monitor
from jaxrl_sentinel.training.settings.schedule import Schedule
from speed.turns import Report


def throughput(report: Report, settings: dict[str, Any], updates: int, sentinel: bool = True) -> None:
    """A turn is `updates` long."""
    began = time.perf_counter()

    def next_pause(schedule: Schedule, done: int) -> int:
        nonlocal began
        if done:
            report(rate=updates * schedule.steps_per_update / (time.perf_counter() - began))
        began = time.perf_counter()
        return done + updates

    models = robots.offline() if settings["library"] == "playground" else contextlib.nullcontext()
    with mock.patch.object(Schedule, "next_pause", next_pause), sentinel_switched(sentinel), models:
        js.train(**settings, out=tempfile.mkdtemp())


def sentinel_switched(on: bool) -> contextlib.ExitStack:
    """The trainer has no such switch. This takes out all that it does to find a fault, or to survive one."""
    stack = contextlib.ExitStack()
    without = [
        (base.Algorithm, "_mapped_step", _unchecked_step),
        (base.Algorithm, "quarantined", lambda _, experience, counters: experience.batch),
        (batch, "Keeper", lambda _: None),
        (monitor.Monitor, "after_update", lambda *_: None),
        (detection, "judge", lambda *_: []),
        (batch, "finite_rows", lambda x: jnp.ones(len(x), bool)),
        (trajectories, "sanitized", lambda _, arrival: (arrival, np.zeros(len(arrival.obs), np.float32))),
    ]
    for patch in [] if on else without:
        stack.enter_context(mock.patch.object(*patch))
    return stack


def _unchecked_step(algorithm: base.Algorithm, state: State, given: Any = None) -> tuple[State, Update]:
    proposal, empty = algorithm.propose(state, given), Check(jnp.zeros((1, 0, 2), jnp.uint32), (), 0)
    counters = audited.count(state.counters, algorithm.steps_per_update, jnp.bool(True), proposal.tally)
    metrics = proposal.diagnostics.metrics
    waited_for = jax.tree.leaves(metrics)[0]
    update = Update(empty, empty, empty, {}, None, metrics, proposal.tally, waited_for)
    return State(proposal.learner, counters, proposal.local), update
