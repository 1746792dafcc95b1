"""An algorithm bound to a task on the host."""

import contextlib
import functools
import math
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxrl_sentinel.algorithms import vtrace
from jaxrl_sentinel.algorithms.model_free import ModelFree
from jaxrl_sentinel.algorithms.state import State, Update
from jaxrl_sentinel.envs.host.pool import Task, pool_seed
from jaxrl_sentinel.envs.host.trajectories import Assembler, Trajectories
from jaxrl_sentinel.training import devices, evaluation
from jaxrl_sentinel.training.host.actor import Actor
from jaxrl_sentinel.training.host.evaluator import Evaluator
from jaxrl_sentinel.training.host.inference import Inference
from jaxrl_sentinel.training.host.timing import Timing
from jaxrl_sentinel.training.job import Job
from jaxrl_sentinel.training.settings import Settings


class HostJob(Job):
    looks_ahead = False  # the actor keeps the devices fed, and needs each update's result to go on with

    def __init__(self, settings: Settings, algorithm: ModelFree, task: Task) -> None:
        super().__init__(settings, algorithm)
        self.task, self._config, self._timing = task, algorithm.config, Timing()
        self._acting_device = devices.spare(self.mesh)
        self._actor: Actor | None = None

    @property
    def batch_template(self) -> Trajectories:
        config, sharding = self._config, jax.NamedSharding(self.mesh, devices.BATCH)

        def widened(x: np.ndarray) -> jax.ShapeDtypeStruct:
            shape = (len(x) + config.unroll_length, config.trajectories, *x.shape[2:])
            return jax.ShapeDtypeStruct(shape, x.dtype, sharding=sharding)

        return jax.tree.map(widened, Trajectories.blank(self.task.spec, length=0, count=1))

    def prepare(self, state: State) -> None:
        """Each process has its share of the environments, and makes its share of each batch."""
        super().prepare(state)
        run, config, sharding = self.settings.run, self._config, self.batch_template.obs.sharding
        sizes = config.num_envs, run.env_batch_size or config.num_envs, config.trajectories
        num_envs, at_a_time, trajectories = (size // jax.process_count() for size in sizes)
        ahead = config.queue_size if isinstance(config, vtrace.Config) else 0
        # A trajectory takes one round of the environments to make, and may wait through another.
        max_lag = ahead + 2 * math.ceil(num_envs / trajectories)
        seed = (
            pool_seed(run.seed, int(state.counters.updates), training=True) + jax.process_index() * num_envs
        )
        self._actor = Actor(
            functools.partial(self.task.open, num_envs, seed, training=True),
            Assembler(self.task.spec, num_envs, config.unroll_length, trajectories, max_lag),
            Inference(self.algorithm.agent, self._acting_device, at_a_time, jax.random.key(seed)),
            lambda batch: jax.block_until_ready(jax.make_array_from_process_local_data(sharding, batch)),
            ahead,
        )

    def feed(self, state: State) -> Trajectories:
        assert self._actor is not None
        began = time.perf_counter()
        batch, acting = self._actor.next_batch(state.learner, self.settings.run.stall_timeout)
        self._timing.add("waiting", time.perf_counter() - began)
        self._timing.add_acting(acting)
        return batch

    def step(self, state: State, batch: Any) -> tuple[State, Update]:
        began = time.perf_counter()
        result, update = super().step(state, batch)
        self.wait_for(update.residue, "computing an update")
        self._timing.add("learning", time.perf_counter() - began)
        return result, update

    def evaluate(self, state: State, meanwhile: Callable[[], Any] | None = None) -> dict[str, float]:
        run = self.settings.run
        seed = pool_seed(run.seed, 0, training=False)
        open_pool = functools.partial(self.task.open, run.num_eval_envs, seed, training=False)
        evaluator = Evaluator(open_pool, self.task.spec, self._greedy, state.learner, run.episode_length)
        with contextlib.closing(evaluator):
            return evaluation.summarize(evaluator.take(run.stall_timeout, meanwhile))

    def measurements(self) -> dict[str, float]:
        return self._timing.take()

    def bottleneck(self) -> str | None:
        return self._timing.bottleneck(self.settings)

    def close(self) -> None:
        if self._actor is not None:
            self._actor.close()

    @functools.cached_property
    def _greedy(self) -> Inference:
        return Inference(self.algorithm.agent, self._acting_device, self.settings.run.num_eval_envs, key=None)
