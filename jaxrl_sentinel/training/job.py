"""An algorithm bound to its environment and devices: the compiled programs that the loop calls."""

import abc
import copy
import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np

from jaxrl_sentinel.algorithms.base import Algorithm
from jaxrl_sentinel.algorithms.state import Proposal, State, Update
from jaxrl_sentinel.envs.batch import EnvBatch
from jaxrl_sentinel.sentinel.audit import audit
from jaxrl_sentinel.sentinel.audit_report import AuditReport
from jaxrl_sentinel.training import cluster, devices, evaluation, liveness
from jaxrl_sentinel.training.devices import BATCH, REPLICATED, SPLIT, STATE
from jaxrl_sentinel.training.settings import Settings


class Job(abc.ABC):
    looks_ahead = True
    """Whether the loop starts an update before it has read the result of the last."""

    def __init__(self, settings: Settings, algorithm: Algorithm) -> None:
        self.settings, self.algorithm = settings, algorithm
        self.mesh = devices.mesh_of(devices.choose(settings.run.devices))
        self._traced_step: Any = None
        self._compiled_step: Any = None

    def __str__(self) -> str:
        run, count = self.settings.run, self.mesh.size
        env = run.env.rpartition(":")[2] + (f" ({run.backend})" if run.backend else "")
        hardware = f"{count} {self.mesh.devices[0].platform.upper()} device{'s' * (count > 1)}"
        hardware += f" in {jax.process_count()} processes" * (jax.process_count() > 1)
        return f"{'V-trace' if run.algo == 'vtrace' else run.algo.upper()} on {env}, {hardware}"

    @functools.cached_property
    def template(self) -> State:
        """The state's shapes, types and shardings."""
        shapes = jax.eval_shape(self.algorithm.init, jax.random.key(0))
        return jax.tree.map(
            lambda leaf, sharding: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding),
            shapes,
            devices.shardings(shapes, self.mesh, STATE),
        )

    @property
    def batch_template(self) -> Any:
        """Likewise, of what `feed` returns."""
        return None

    def alone(self) -> Self:
        """A copy that is on this process's devices, for its templates and its `inspector`."""
        job = copy.copy(self)
        job.mesh = devices.mesh_of(self.mesh.local_devices)
        vars(job).pop("template", None)
        return job

    def init(self) -> State:
        placed = jax.tree.map(lambda leaf: leaf.sharding, self.template)
        return jax.jit(self.algorithm.init, out_shardings=placed)(_key(self.settings.run.seed, stream=0))

    def trace(self) -> Any:
        """Raises `UsageError` if the algorithm cannot work with this environment."""
        if self._traced_step is None:
            step = devices.mapped(self.algorithm.step, self.mesh, (STATE, BATCH), (STATE, REPLICATED))
            self._traced_step = step.trace(self.template, self.batch_template)
        return self._traced_step

    def compile(self) -> None:
        if self._compiled_step is None:
            self._compiled_step = self.trace().lower().compile()

    def prepare(self, state: State) -> None:
        """Does all that must come before training from `state`, and must not count as training time."""
        self.compile()

    def feed(self, state: State) -> Any:
        """The batch for the next update. Environments on the device need none."""
        return None

    def step(self, state: State, batch: Any) -> tuple[State, Update]:
        """May return before the devices are done. `state` is not donated: it is the last good one."""
        self.compile()
        return self.watch(lambda: self._compiled_step(state, batch), "computing an update")

    def watch(self, action: Callable[[], Any], activity: str, patient: bool = False) -> Any:
        """For whatever waits on the devices or on other processes. On a CPU, even a dispatch may."""
        return liveness.watched(action, self._timeout(patient), "the learner", self._describe(activity))

    def collectively(self, action: Callable[[], Any], activity: str) -> Any:
        """For work in which any other processes are waited for, and which takes each its own time."""
        return self.watch(action, activity, patient=True) if cluster.several() else action()

    def audit(self, state: State) -> AuditReport:
        return self.collectively(lambda: audit(state.replicated, stacked=False), "auditing the replicas")

    def wait_for(self, array: jax.Array, activity: str) -> None:
        def raise_any_error() -> None:
            """When a process dies, one device may fail while its neighbour waits for ever."""
            for shard in array.addressable_shards:
                if shard.data.is_ready():
                    shard.data.block_until_ready()

        waiting = self._timeout(patient=False), "the learner", self._describe(activity), raise_any_error
        liveness.watched(array.block_until_ready, *waiting)

    def _timeout(self, patient: bool) -> float | None:
        timeout = self.settings.run.stall_timeout or (cluster.STALL_TIMEOUT if cluster.several() else None)
        return timeout and max(timeout, liveness.PATIENCE * patient)

    def _describe(self, activity: str) -> str:
        return activity + " with the other processes" * cluster.several()

    def inspector(self, select: Callable[[Proposal], Any]) -> Callable[[State, Any], Any]:
        """A program that gives part of every device's proposal, stacked, for replaying a fault."""

        def inspect(state: State, batch: Any) -> Any:
            return jax.tree.map(lambda x: x[None], select(self.algorithm.propose(state, batch)))

        return devices.mapped(inspect, self.mesh, (STATE, BATCH), SPLIT)

    @abc.abstractmethod
    def evaluate(self, state: State, meanwhile: Callable[[], Any] | None = None) -> dict[str, float]:
        """Every evaluation of a run starts from the same states, so that returns can be compared.

        If the evaluation can be abandoned, it calls `meanwhile` now and then, which may raise.
        """

    def measurements(self) -> dict[str, float]:
        """The job's own entries for the next row of metrics."""
        return {}

    def bottleneck(self) -> str | None:
        return None

    def close(self) -> None:  # noqa: B027
        """Ends the job's threads and processes."""


class DeviceJob(Job):
    """The environments are part of the step."""

    def __init__(self, settings: Settings, algorithm: Algorithm, envs: EnvBatch) -> None:
        super().__init__(settings, algorithm)

        def play(learner: Any, keys: jax.Array) -> evaluation.Scores:
            return evaluation.play(envs, algorithm.policy(learner), jax.random.wrap_key_data(keys))

        self._play = devices.mapped(play, self.mesh, (REPLICATED, SPLIT), SPLIT)
        self._compiled_play: Any = None

    def evaluate(self, state: State, meanwhile: Callable[[], Any] | None = None) -> dict[str, float]:
        episodes = self.settings.run.num_eval_envs
        padded = np.arange(episodes + -episodes % self.mesh.size)
        keys = jax.random.split(_key(self.settings.run.seed, stream=1), episodes)[padded % episodes]
        keys = devices.place(np.asarray(jax.random.key_data(keys)), jax.NamedSharding(self.mesh, SPLIT))
        if self._compiled_play is None:
            self._compiled_play = self._play.lower(self.template.learner, keys).compile()

        def play() -> evaluation.Scores:
            return jax.device_get(devices.gathered(self._compiled_play(state.learner, keys)))

        scores = self.watch(play, "evaluating", patient=cluster.several())
        return evaluation.summarize(jax.tree.map(lambda x: x[:episodes], scores))


def _key(seed: int, stream: int) -> jax.Array:
    return jax.random.fold_in(jax.random.key(np.uint32(seed)), stream)
