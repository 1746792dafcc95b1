"""An algorithm bound to a task on the host."""

import contextlib
import functools
import math
import time
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np

from jaxrl_sentinel.algorithms.base import Algorithm
from jaxrl_sentinel.algorithms.state import State, Update
from jaxrl_sentinel.envs.host.pool import Task, pool_seed
from jaxrl_sentinel.envs.host.trajectories import Assembler, Trajectories
from jaxrl_sentinel.suites.base import Loaded
from jaxrl_sentinel.training import devices, evaluation
from jaxrl_sentinel.training.host import inference
from jaxrl_sentinel.training.host.actor import Actor
from jaxrl_sentinel.training.host.evaluator import Evaluator
from jaxrl_sentinel.training.host.inference import Inference
from jaxrl_sentinel.training.host.timing import Timing
from jaxrl_sentinel.training.job import Job, blaming
from jaxrl_sentinel.training.processes.single import Processes
from jaxrl_sentinel.training.settings.run import Settings


class HostJob(Job):
    looks_ahead = False  # the actor keeps the devices fed, and needs each update's result to go on with

    def __init__(
        self, settings: Settings, loaded: Loaded, algorithm: Algorithm, processes: Processes
    ) -> None:
        super().__init__(settings, loaded, algorithm, processes)
        self._task: Task = loaded.env
        self._config, self._timing = algorithm.config, Timing()
        self._acting_device = devices.spare(self.mesh)
        self._actor: Actor | None = None
        self._inferences: dict[tuple[int, bool], Inference] = {}

    def __str__(self) -> str:
        apart = self._acting_device.platform != "cpu" and self._acting_device not in self.mesh.devices
        return super().__str__() + f", acting on {self._acting_device}" * apart

    def with_seed(self, seed: int) -> Self:
        job = super().with_seed(seed)
        job._timing, job._actor = Timing(), None
        return job

    @property
    def batch_template(self) -> Trajectories:
        config, sharding = self._config, jax.NamedSharding(self.mesh, devices.BATCH)

        def widened(x: np.ndarray) -> jax.ShapeDtypeStruct:
            shape = (len(x) + config.unroll_length, config.trajectories, *x.shape[2:])
            return jax.ShapeDtypeStruct(shape, x.dtype, sharding=sharding)

        return jax.tree.map(widened, Trajectories.blank(self._task.spec, length=0, count=1, **self._one_step))

    def prepare(self, state: State) -> None:
        """Each process has its share of the environments, and makes its share of each batch."""
        super().prepare(state)
        run, config, sharding = self.settings.run, self._config, self.batch_template.obs.sharding
        num_envs, trajectories = (
            size // self.processes.count for size in (config.num_envs, config.trajectories)
        )
        # A trajectory takes one round of the environments to make, and may wait through another.
        max_lag = config.batches_ahead + 2 * math.ceil(num_envs / trajectories)
        seed = (
            pool_seed(run.seed, int(state.counters.updates), training=True) + self.processes.index * num_envs
        )
        self._actor = Actor(
            functools.partial(self._task.open, num_envs, seed, training=True),
            Assembler(
                self._task.spec, num_envs, config.unroll_length, trajectories, max_lag, **self._one_step
            ),
            self._inference(getattr(self._task, "batch_size", None) or num_envs, jax.random.key(seed)),
            lambda batch: jax.block_until_ready(jax.make_array_from_process_local_data(sharding, batch)),
            config.batches_ahead,
        )

    def feed(self, state: State) -> Trajectories:
        assert self._actor is not None
        began = time.perf_counter()
        batch, acting = self._actor.next_batch(
            state.learner, self.settings.run.stall_timeout, self.watchdog.while_waiting
        )
        self._timing.add("waiting", time.perf_counter() - began)
        self._timing.add_acting(acting)
        return batch

    def step(self, state: State, batch: Any) -> tuple[State, Update]:
        began = time.perf_counter()
        result, update = super().step(state, batch)
        self.wait_for(update.nonfinite_sum, "computing an update")
        self._timing.add("learning", time.perf_counter() - began)
        return result, update

    def evaluate(self, state: State, meanwhile: Callable[[], Any] | None = None) -> dict[str, float]:
        run = self.settings.run
        seed = pool_seed(run.seed, 0, training=False)
        open_pool = functools.partial(self._task.open, run.num_eval_envs, seed, training=False)
        greedy = self._inference(run.num_eval_envs, key=None)
        evaluator = Evaluator(open_pool, self._task.spec, greedy, state.learner, run.episode_length)
        with contextlib.closing(evaluator):
            return evaluation.summarize(evaluator.take(run.stall_timeout, meanwhile))

    def measurements(self) -> dict[str, float]:
        return self._timing.take()

    def bottleneck(self) -> str | None:
        return self._timing.bottleneck(self._config, self.settings.suite.config)

    def close(self) -> None:
        if self._actor is not None:
            self._actor.close()

    @functools.cached_property
    def _one_step(self) -> dict[str, Any]:
        with blaming(type(self.algorithm)):
            return inference.one_step(self.algorithm, self.template.learner)

    def _inference(self, count: int, key: jax.Array | None) -> Inference:
        if (kind := (count, key is None)) not in self._inferences:
            with blaming(type(self.algorithm)):
                self._inferences[kind] = Inference(
                    self.algorithm, self.template.learner, self._acting_device, count, key
                )
        return self._inferences[kind].with_key(key)
