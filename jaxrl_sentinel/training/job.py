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
from jaxrl_sentinel.sentinel.audit.report import AuditReport
from jaxrl_sentinel.training import cluster, devices, evaluation, liveness
from jaxrl_sentinel.training.devices import BATCH, REPLICATED, SPLIT, STATE
from jaxrl_sentinel.training.programs import Programs
from jaxrl_sentinel.training.settings import Settings


class Job(abc.ABC):
    looks_ahead = True
    """Whether the loop starts an update before it has read the result of the last."""

    def __init__(self, settings: Settings, algorithm: Algorithm) -> None:
        self.settings, self.algorithm = settings, algorithm
        self.mesh = devices.mesh_of(devices.choose(settings.run.devices))
        self._programs = Programs(self._tracers(), run_once=("init",))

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

    def _tracers(self) -> dict[str, Callable[[], Any]]:
        def init() -> Any:
            placed = jax.tree.map(lambda leaf: leaf.sharding, self.template)
            return jax.jit(self.algorithm.init, out_shardings=placed).trace(jax.random.key(0))

        def step() -> Any:
            step = devices.mapped(self.algorithm.step, self.mesh, (STATE, BATCH), (STATE, REPLICATED))
            return step.trace(self.template, self.batch_template)

        return {"step": step, "init": init}

    def begin(self) -> State:
        """The state of a new run. Whatever it needs before its first update is compiled together."""
        self._programs.compile("step", "init")
        return self.init()

    def init(self) -> State:
        return self._programs["init"](_key(self.settings.run.seed, stream=0))

    def trace(self) -> Any:
        """Raises `UsageError` if the algorithm cannot work with this environment."""
        return self._programs.traced("step")

    def compile(self) -> None:
        self._programs.compile("step")

    def prepare(self, state: State) -> None:
        """Does all that must come before training from `state`, and must not count as training time."""
        self.compile()

    def feed(self, state: State) -> Any:
        """The batch for the next update. Environments on the device need none."""
        return None

    def step(self, state: State, batch: Any) -> tuple[State, Update]:
        """May return before the devices are done. `state` is not donated: it is the last good one."""
        step = self._programs["step"]
        return self.watch(lambda: step(state, batch), "computing an update")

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
        self._envs = envs
        super().__init__(settings, algorithm)

    def begin(self) -> State:
        if self.settings.run.num_evals > 1:  # the first is of the untrained policy
            self._programs.compile("step", "play", "init")
        return super().begin()

    def evaluate(self, state: State, meanwhile: Callable[[], Any] | None = None) -> dict[str, float]:
        program, keys = self._programs["play"], self._evaluation_keys

        def play() -> evaluation.Scores:
            return jax.device_get(devices.gathered(program(state.learner, keys)))

        scores = self.watch(play, "evaluating", patient=cluster.several())
        return evaluation.summarize(jax.tree.map(lambda x: x[: self.settings.run.num_eval_envs], scores))

    def _tracers(self) -> dict[str, Callable[[], Any]]:
        def play(learner: Any, keys: jax.Array) -> evaluation.Scores:
            return evaluation.play(self._envs, self.algorithm.policy(learner), jax.random.wrap_key_data(keys))

        mapped = devices.mapped(play, self.mesh, (REPLICATED, SPLIT), SPLIT)
        return super()._tracers() | {
            "play": lambda: mapped.trace(self.template.learner, self._evaluation_keys)
        }

    @functools.cached_property
    def _evaluation_keys(self) -> jax.Array:
        """Repeated, if need be, to fill the devices evenly."""
        episodes = self.settings.run.num_eval_envs
        keys = jax.random.key_data(jax.random.split(_key(self.settings.run.seed, stream=1), episodes))
        padded = np.arange(episodes + -episodes % self.mesh.size) % episodes
        return devices.place(np.asarray(keys)[padded], jax.NamedSharding(self.mesh, SPLIT))


def _key(seed: int, stream: int) -> jax.Array:
    return jax.random.fold_in(jax.random.key(np.uint32(seed)), stream)
