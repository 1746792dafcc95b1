"""An algorithm bound to a task on the host."""

import contextlib
import functools
import math
import time
from typing import Any

import jax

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
        self._task, self._config, self._timing = task, algorithm.config, Timing()
        self._sharding = jax.NamedSharding(self.mesh, devices.BATCH)
        self._acting_device = devices.spare(self.mesh)
        self._actor: Actor | None = None
        blank = Trajectories.blank(task.spec, self._config.unroll_length, self._config.trajectories)
        self.batch_template = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self._sharding), blank
        )

    def prepare(self, state: State) -> None:
        super().prepare(state)
        run, config, updates = self.settings.run, self._config, int(state.counters.updates)
        ahead = config.queue_size if isinstance(config, vtrace.Config) else 0
        # A trajectory takes one round of the environments to make, and may wait through another.
        max_lag = ahead + 2 * math.ceil(config.num_envs / config.trajectories)
        seed = pool_seed(run.seed, updates, training=True)
        count = run.env_batch_size or config.num_envs
        self._actor = Actor(
            functools.partial(self._task.open, config.num_envs, seed, training=True),
            Assembler(self._task.spec, config.num_envs, config.unroll_length, config.trajectories, max_lag),
            Inference(self.algorithm.agent, self._acting_device, count, jax.random.key(seed)),
            lambda batch: jax.block_until_ready(jax.device_put(batch, self._sharding)),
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
        self.compile()
        began = time.perf_counter()
        result, update = super().step(state, batch)
        self.wait_for(update.residue, "computing an update")
        self._timing.add("learning", time.perf_counter() - began)
        return result, update

    def evaluate(self, state: State) -> dict[str, float]:
        run = self.settings.run
        seed = pool_seed(run.seed, 0, training=False)
        open_pool = functools.partial(self._task.open, run.num_eval_envs, seed, training=False)
        evaluator = Evaluator(open_pool, self._task.spec, self._greedy, state.learner, run.episode_length)
        with contextlib.closing(evaluator):
            return evaluation.summarize(evaluator.worker.take(run.stall_timeout, "the learner"))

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
