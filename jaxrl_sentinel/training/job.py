"""An algorithm bound to its environment and devices: the compiled programs that the loop calls."""

import abc
import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any, Self

import jax
import numpy as np

from jaxrl_sentinel import user_code
from jaxrl_sentinel.algorithms import registry
from jaxrl_sentinel.algorithms.base import Algorithm
from jaxrl_sentinel.algorithms.policy import Policy
from jaxrl_sentinel.algorithms.state import Proposal, State, Update
from jaxrl_sentinel.envs import lanes
from jaxrl_sentinel.envs.base import Env
from jaxrl_sentinel.envs.batch import EnvBatch
from jaxrl_sentinel.sentinel.audit import audit
from jaxrl_sentinel.sentinel.audit.copies import is_key
from jaxrl_sentinel.sentinel.audit.report import AuditReport
from jaxrl_sentinel.sentinel.replay import endless
from jaxrl_sentinel.suites.base import Loaded
from jaxrl_sentinel.training import devices, evaluation
from jaxrl_sentinel.training.devices import BATCH, REPLICATED, SPLIT, STATE
from jaxrl_sentinel.training.processes.single import Processes
from jaxrl_sentinel.training.programs import Programs
from jaxrl_sentinel.training.settings.run import Settings
from jaxrl_sentinel.training.storage import code_digest
from jaxrl_sentinel.training.storage.sources import Digests
from jaxrl_sentinel.training.storage.witness import Witness


class Job(abc.ABC):
    looks_ahead = True
    """Whether the loop starts an update before it has read the result of the last."""
    warm_starts: tuple[Callable[[Any], Any], ...] = ()
    """In turn, they make the learner that a new run begins with from a newly initialised one."""
    is_repeat = False
    """Whether another seed has run before it."""

    def __init__(
        self, settings: Settings, loaded: Loaded, algorithm: Algorithm, processes: Processes
    ) -> None:
        self.settings, self.loaded, self.algorithm, self.processes = settings, loaded, algorithm, processes
        self.sources: Digests = {}
        """Of the files of the user's own code, as they were loaded."""
        self.untraced: list[str] = []
        """Digests of the objects that the programs do not show."""
        self.shown = loaded.env
        """What the suite is given to render."""
        self.witness = Witness(algorithm)
        self.mesh = devices.mesh_of(devices.choose(settings.run.devices))
        self.watchdog = processes.watchdog(settings.run.stall_timeout, self.mesh)
        blamed = {name: blaming(type(algorithm))(trace) for name, trace in self._tracers().items()}
        self.programs = Programs(blamed, run_once=("init",))

    def __str__(self) -> str:
        kind, count, variant = type(self.algorithm), self.mesh.size, self.settings.suite.config.variant()
        env = self.settings.run.env.rpartition(":")[2] + (f" ({variant})" if variant else "")
        hardware = f"{count} {self.mesh.devices[0].platform.upper()} device{'s' * (count > 1)}"
        hardware += f" in {self.processes.count} processes" * (self.processes.count > 1)
        repeat = self.settings.run.action_repeat or 1
        held = f", each action held for {repeat} steps" * (repeat > 1)
        return f"{vars(kind).get('title', kind.__name__)} on {env}, {hardware}{held}"

    @property
    def uses_lanes(self) -> bool:
        return False

    @functools.cached_property
    def template(self) -> State:
        """The state's shapes, types and shardings."""
        with blaming(type(self.algorithm)):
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

    def with_seed(self, seed: int) -> Self:
        """The job of another run, which shares this one's environment and compiled programs."""
        job = copy.copy(self)
        job.settings, job.is_repeat = self.settings.with_run(seed=seed), True
        return job

    def policy(self, state: State) -> Policy:
        """With its weights on the host."""
        return self.algorithm.policy(jax.device_get(state.learner))

    def _tracers(self) -> dict[str, Callable[[], Any]]:
        def trace_init() -> Any:
            placed = [leaf.sharding for leaf in jax.tree.leaves(self.template)]

            def init(key: jax.Array) -> list[jax.Array]:
                return jax.tree.leaves(self.algorithm.init(key))

            return jax.jit(init, out_shardings=placed).trace(jax.random.key(0))

        def trace_step() -> Any:
            step = devices.mapped(self.algorithm.step, self.mesh, (STATE, BATCH), (STATE, REPLICATED))
            return step.trace(self.template, self.batch_template)

        return {"step": trace_step, "init": trace_init}

    @functools.cached_property
    def code_digest(self) -> str:
        has_own_evaluation = self.settings.run.run_evals and self.settings.run.eval_env is not None
        names = ["step", "init", "play"] if has_own_evaluation else ["step", "init"]
        traced = [self.programs.traced(name).jaxpr for name in names]
        return code_digest.of(traced, [*self.sources.values(), *self.untraced])

    def begin(self) -> State:
        """The state of a new run. Whatever it needs before its first update is compiled together."""
        self.programs.compile("step", "init")
        init, key = self.programs["init"], _key(self.settings.run.seed, stream=0)
        leaves = self.watchdog.watch(lambda: jax.block_until_ready(init(key)), "starting", uneven=True)
        # A learner may hold functions, as Flax's TrainState does, and each trace of `init` makes new ones.
        state = jax.tree.unflatten(jax.tree.structure(self.template), leaves)
        for warm_start in self.warm_starts:
            learner = warm_start(jax.device_get(state.learner))
            state = state._replace(learner=jax.tree.map(_placed_as, learner, self.template.learner))
        return state

    def trace(self) -> Any:
        """The traced step. Raises `UsageError` if the algorithm cannot work with this environment."""
        return self.programs.traced("step")

    def compile(self) -> None:
        self.programs.compile("step")

    def prepare(self, state: State) -> None:
        """Does all that must come before training from `state`, and must not count as training time."""
        self.compile()
        with blaming(type(self.algorithm)):
            self.witness.testimony(state.learner)  # so that saving never has to compile

    def feed(self, state: State) -> Any:
        """The batch for the next update. Environments on the device need none."""
        return None

    def step(self, state: State, batch: Any) -> tuple[State, Update]:
        """May return before the devices are done. `state` is not donated: it is the last good one."""
        step = self.programs["step"]
        return self.watchdog.watch(lambda: step(state, batch), "computing an update")

    def audit(self, state: State) -> AuditReport:
        return self.watchdog.with_others(
            lambda: audit(state.replicated, stacked=False), "auditing the replicas"
        )

    def wait_for(self, array: jax.Array, activity: str) -> None:
        def raise_any_error() -> None:
            """When a process dies, one device may fail while its neighbour waits for ever."""
            for shard in array.addressable_shards:
                if shard.data.is_ready():
                    shard.data.block_until_ready()

        self.watchdog.watch(array.block_until_ready, activity, meanwhile=raise_any_error)
        self.watchdog.has_timed_an_update = True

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

    def __init__(
        self, settings: Settings, loaded: Loaded, algorithm: Algorithm, processes: Processes, evaluated: Env
    ) -> None:
        super().__init__(settings, loaded, algorithm, processes)
        self.shown, self._evaluated = evaluated, EnvBatch(evaluated, algorithm.envs.episode_length)

    @property
    def uses_lanes(self) -> bool:
        return self.algorithm.envs.env.vmap is lanes.vmap

    def trace(self) -> Any:
        step = super().trace()
        if self.settings.run.run_evals:
            self.programs.traced("play")
        return step

    def compile(self) -> None:
        self._expect_endless_loops()
        super().compile()

    def begin(self) -> State:
        self._expect_endless_loops()
        if (
            self.settings.run.run_evals and self.settings.run.num_evals > 1
        ):  # the first is of the untrained policy
            self.programs.compile("step", "play", "init")
        return super().begin()

    def evaluate(self, state: State, meanwhile: Callable[[], Any] | None = None) -> dict[str, float]:
        self._expect_endless_loops()
        self.programs.compile("play", meanwhile=meanwhile)
        program, keys = self.programs["play"], self._evaluation_keys

        def play() -> evaluation.Scores:
            return jax.device_get(devices.gathered(program(state.learner, keys)))

        scores = self.watchdog.watch(play, "evaluating", uneven=True)
        return evaluation.summarize(jax.tree.map(lambda x: x[: self.settings.run.num_eval_envs], scores))

    def _expect_endless_loops(self) -> None:
        """An environment with a `while` loop can hang the devices, so it always has a timeout."""
        if self.watchdog.suspects is not None:
            return
        envs, run = (self.algorithm.envs.env, self._evaluated.env), self.settings.run
        programs = [traced.jaxpr for env in envs for traced in (env.traced_reset, env.traced_step)]
        self.watchdog.suspects = endless.describe_loops(*programs)
        if self.watchdog.suspects and self.watchdog.timeout is None:
            reset, step = (endless.allowance(program, run.num_eval_envs) for program in programs[2:])
            update = endless.allowance(self.programs.traced("step").jaxpr)
            uneven = update + reset + self._evaluated.episode_length * step
            self.watchdog.expect(endless.patience(), update, uneven)

    def _tracers(self) -> dict[str, Callable[[], Any]]:
        def play(learner: Any, keys: jax.Array) -> evaluation.Scores:
            policy, deterministic = self.algorithm.policy(learner), self.settings.run.deterministic_eval
            return evaluation.play(self._evaluated, policy, jax.random.wrap_key_data(keys), deterministic)

        def trace_play() -> Any:
            mapped = devices.mapped(play, self.mesh, (REPLICATED, SPLIT), SPLIT)
            return mapped.trace(self.template.learner, self._evaluation_keys)

        return super()._tracers() | {"play": trace_play}

    @property
    def _evaluation_keys(self) -> jax.Array:
        """Repeated, if need be, to fill the devices evenly."""
        episodes = self.settings.run.num_eval_envs
        keys = jax.random.key_data(jax.random.split(_key(self.settings.run.seed, stream=1), episodes))
        padded = np.arange(episodes + -episodes % self.mesh.size) % episodes
        return devices.place(np.asarray(keys)[padded], jax.NamedSharding(self.mesh, SPLIT))


@contextlib.contextmanager
def blaming(algorithm: type[Algorithm]) -> Iterator[None]:
    """An exception in a user's own algorithm is bad input. In one of ours it is a bug, and keeps its type."""
    ours = algorithm in registry.shipped().values()
    with contextlib.nullcontext() if ours else user_code.blamed(f"The algorithm {algorithm.__name__}"):
        yield


def _placed_as(values: Any, like: jax.ShapeDtypeStruct) -> jax.Array:
    if is_key(values):
        return jax.device_put(values, like.sharding)
    return devices.place(np.asarray(values, like.dtype), like.sharding)


def _key(seed: int, stream: int) -> jax.Array:
    return jax.random.fold_in(jax.random.key(np.uint32(seed)), stream)
