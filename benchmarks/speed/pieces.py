"""Contestants that are one piece of the trainer, or the limit that a piece is held to."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxrl_sentinel as js
from jaxrl_sentinel.algorithms import rollout
from jaxrl_sentinel.algorithms.state import Local
from jaxrl_sentinel.training import devices, launch
from jaxrl_sentinel.training.devices import REPLICATED, SPLIT
from jaxrl_sentinel.training.host.inference import Inference
from jaxrl_sentinel.training.processes.single import Processes
from jaxrl_sentinel.training.settings.presets import resolve
from jaxrl_sentinel.training.sinks.base import Sink
from speed.turns import Report


def collecting(report: Report, settings: dict[str, Any], bare: bool) -> None:
    """One update's steps: with the policy, resets and quarantine, or the `bare` simulator at random."""
    with job_of(settings) as job:
        algorithm, state = job.algorithm, job.begin()
        length, simulator = algorithm.steps_per_update // settings["num_envs"], algorithm.envs.env

        def collect(learner: Any, local: Local) -> tuple[Local, Any]:
            keys, now = rollout.split_each(local.keys, 2)
            policy, local = algorithm.policy(learner), local._replace(keys=now)
            local, experience = rollout.collect(algorithm.envs, policy, local, length)
            return local._replace(keys=keys), experience.batch

        def simulate(_: Any, local: Local) -> tuple[Local, Any]:
            shape = (length, len(local.keys), simulator.spec.action_size)
            actions = jax.random.uniform(local.keys[0], shape, minval=-1)
            step = jax.vmap(lambda state, action: (simulator.step(state, action)[0], None))
            end, _ = jax.lax.scan(step, local.episodes.state, actions)
            return local._replace(episodes=local.episodes._replace(state=end)), None

        program = devices.mapped(
            simulate if bare else collect, job.mesh, (REPLICATED, SPLIT), (SPLIT, devices.BATCH)
        )
        local = state.local
        while True:
            began = time.perf_counter()
            local, _ = jax.block_until_ready(program(state.learner, local))
            report(rate=algorithm.steps_per_update / (time.perf_counter() - began))


def one_after_another(report: Report, settings: dict[str, Any], updates: int) -> None:
    """The rate implied by timing a host job's environments, inference and learner, each alone."""
    with job_of(settings) as job:
        state, count = job.begin(), settings["num_envs"]
        job.prepare(state)
        batch = job.feed(state)
        job.close()
        pool = job.loaded.env.open(count, 0, training=True)
        infer = Inference(job.algorithm, state.learner, devices.spare(job.mesh), count, jax.random.key(0))
        weights, arrival, random = infer.weights(state.learner), pool.receive(), np.random.default_rng(0)
        calls = job.algorithm.steps_per_update // count

        def step() -> None:
            pool.send(
                arrival.env_id,
                random.integers(job.loaded.env.spec.action_size, size=count),
                np.zeros(count, bool),
            )
            pool.receive()

        while True:
            seconds = {
                "environments": _seconds(step, updates * calls),
                "inference": _seconds(
                    lambda: infer(
                        weights, (), np.zeros(count, bool), arrival.obs, np.zeros(count, np.uint32)
                    ),
                    updates * calls,
                ),
                "learning": _seconds(lambda: job.step(state, batch), updates),
            }
            busy = sum(seconds.values())
            if jax.default_backend() != "cpu":  # the environments have the cores to themselves
                busy = max(seconds["environments"], seconds["inference"] + seconds["learning"])
            report(rate=updates * job.algorithm.steps_per_update / busy, **seconds)


def footprint(report: Report, settings: dict[str, Any]) -> None:
    """One update. The buffers are XLA's own count for the step: arguments, results and scratch."""
    with job_of(settings) as job:
        step = job.trace().lower().compile()
        jax.block_until_ready(step(job.begin(), None))
        sizes = step.memory_analysis()
        each = sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes
        report(buffers_mb=each * job.mesh.size / 1e6)


def auditing(report: Report, elements: int) -> None:
    """A healthy state of ten leaves, replicated on two devices if there are two."""
    replicated = jax.NamedSharding(devices.mesh_of(devices.choose(None)[:2]), REPLICATED)
    state = [jax.device_put(jnp.arange(elements // 10, dtype=jnp.float32) + i, replicated) for i in range(10)]
    assert js.audit(state).verdict == "healthy"
    while True:
        report(seconds=_seconds(lambda: js.audit(state), 1))


def job_of(settings: dict[str, Any]) -> contextlib.AbstractContextManager[Any]:
    return launch.create(resolve(settings), None, Processes(), Sink())


def _seconds(action: Callable[[], Any], repeats: int) -> float:
    began = time.perf_counter()
    for _ in range(repeats):
        action()
    return time.perf_counter() - began
