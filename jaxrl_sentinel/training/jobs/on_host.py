"""The job whose environments run on the host, and where its time goes."""

import collections
import contextlib
import functools
import math
import time
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np

from jaxrl_sentinel import user_code
from jaxrl_sentinel.algorithms import registry
from jaxrl_sentinel.algorithms.base import Algorithm
from jaxrl_sentinel.algorithms.config import Layout, Preset, RolloutConfig
from jaxrl_sentinel.algorithms.state import State, Update
from jaxrl_sentinel.envs.host.pool import Task, pool_seed
from jaxrl_sentinel.envs.host.trajectories import Assembler, Trajectories
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.suites.base import Loaded, SuiteConfig
from jaxrl_sentinel.training import devices, evaluation
from jaxrl_sentinel.training.jobs import inference
from jaxrl_sentinel.training.jobs.actor import INFERRING, STEPPING, TRANSFERRING, Actor, Evaluator
from jaxrl_sentinel.training.jobs.base import Footprint, Job, blaming, load_environment, make_algorithm
from jaxrl_sentinel.training.jobs.inference import Inference
from jaxrl_sentinel.training.processes import watchdog
from jaxrl_sentinel.training.processes.group import Processes
from jaxrl_sentinel.training.settings.config import Settings
from jaxrl_sentinel.training.sinks.base import Sink
from jaxrl_sentinel.training.storage import code_digest

_SMALLEST_ENVIRONMENT = 2500
"""Bytes: the state of EnvPool's random generator alone."""

_ON_DEVICE_ONLY = {
    "lanes": False,
    "action_repeat": 1,
    "resets": "fresh",
    "reset_every": None,
    "eval_env": None,
    "deterministic_eval": True,
}
"""Settings that environments on the host do not have, with the value that holds for them."""


class HostJob(Job):
    """The environments run outside JAX. An actor steps them, and gives each step a batch."""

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

    @classmethod
    def defaults(cls, algorithm: type[Algorithm], accelerator: bool) -> Preset:
        return {"stall_timeout": 300, "matmul_precision": "default"}

    @classmethod
    def require_support(cls, settings: Settings) -> None:
        algorithm, run = settings.algorithm_class, settings.run
        if algorithm.differentiates_env:
            others = (f"--algo {name}" for name, x in registry.shipped().items() if not x.differentiates_env)
            raise UsageError(
                f"{algorithm.__name__} differentiates the simulator, and {user_code.label(run.library)} "
                f"environments are not differentiable: they run outside JAX. Use {' or '.join(others)}."
            )
        if not issubclass(algorithm.Config, RolloutConfig):
            raise UsageError(f"To run on the host, {algorithm.__name__} needs an unroll_length.")
        for name, holds in _ON_DEVICE_ONLY.items():
            if getattr(run, name) not in (None, holds):
                raise UsageError(
                    f"{name} is a setting of environments that run in JAX, and these run on the host."
                )

    @classmethod
    def choose_devices(cls, count: int | None) -> list[jax.Device]:
        return devices.choose(count, leave_one=True)

    @classmethod
    def layout(cls, count: int) -> Layout:
        return Layout(count, on_host=True)

    @classmethod
    def load(cls, settings: Settings, processes: Processes, sink: Sink) -> Self:
        num_envs = settings.algorithm.num_envs
        if num_envs % processes.count:
            raise UsageError(f"num_envs ({num_envs}) must be divisible by the {processes.count} processes.")
        load = functools.partial(load_environment, settings, settings.env, processes)
        loaded = watchdog.watched(load, settings.run.stall_timeout, "the actor", watchdog.STARTING)
        job = cls(settings, loaded, make_algorithm(settings, loaded.env.spec), processes)
        if not isinstance(settings.env, str):
            job.untraced = [code_digest.of_object(settings.env)]
        return job

    def describe(self, is_resumed: bool) -> str:
        text = super().describe(is_resumed)
        if self._acting_device.platform != "cpu" and self._acting_device not in self.mesh.devices:
            text += f", acting on {self._acting_device}"
        return f"{text}, with environments started afresh" if is_resumed else text

    def footprint(self) -> Footprint:
        return Footprint(_SMALLEST_ENVIRONMENT, self._config.unroll_length, needs_host=True)

    def with_seed(self, seed: int, row: int) -> Self:
        job = super().with_seed(seed, row)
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

    def step(self, state: State, batch: Trajectories | None) -> tuple[State, Update]:
        began = time.perf_counter()
        result, update = super().step(state, batch)
        self.wait_for(update.nonfinite_sum, "computing an update")
        self._timing.add("learning", time.perf_counter() - began)
        return result, update

    def evaluate(self, state: State, meanwhile: Callable[[], object] | None = None) -> dict[str, float]:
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
        kind = (count, key is None)
        if kind not in self._inferences:
            with blaming(type(self.algorithm)):
                self._inferences[kind] = Inference(
                    self.algorithm, self.template.learner, self._acting_device, count, key
                )
        return self._inferences[kind].with_key(key)


_ACTING = {"environments": STEPPING, "inference": INFERRING, "transfer": TRANSFERRING}
_ADVICE = {
    "environments": "Raise --num-envs while there are idle cores.",
    "inference": "Raise --num-envs, so that each call of the policy serves more environments.",
    "transfer": "Make each batch larger, so that there are fewer transfers.",
    "learning": "On accelerators, try more --devices.",
}


class Timing:
    """Shares are of the learner's time, which it spends learning or waiting. The actor works alongside."""

    def __init__(self) -> None:
        self._recent: dict[str, float] = collections.defaultdict(float)
        self._total: dict[str, float] = collections.defaultdict(float)

    def add(self, part: str, seconds: float) -> None:
        self._recent[part] += seconds
        self._total[part] += seconds

    def add_acting(self, seconds: dict[str, float]) -> None:
        for part, activity in _ACTING.items():
            self.add(part, seconds.get(activity, 0))

    def take(self) -> dict[str, float]:
        """The shares since the last call."""
        shares = _shares(self._recent)
        self._recent.clear()
        return {f"time/{part}": share for part, share in shares.items()}

    def bottleneck(self, algorithm: RolloutConfig, suite: SuiteConfig) -> str | None:
        shares = _shares(self._total)
        if not shares:
            return None
        acting = [shares[part] for part in _ACTING]
        # Where they overlap, the learner is held up by all of the actor's work, and not by one part of it.
        rival = sum(acting) if algorithm.batches_ahead else max(acting)
        part = "learning" if shares["learning"] > rival else max(_ACTING, key=shares.__getitem__)
        advice = _ADVICE | algorithm.speed_advice() | suite.speed_advice()
        return f"Bottleneck: {part}, {shares[part]:.0%} of the time. {advice[part]}"


def _shares(seconds: dict[str, float]) -> dict[str, float]:
    whole = seconds.get("learning", 0) + seconds.get("waiting", 0)
    return {part: min(spent / whole, 1) for part, spent in seconds.items()} if whole else {}
