"""An algorithm bound to its environment and devices: the compiled programs that the loop calls."""

import abc
import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Self

import jax
import numpy as np

from jaxrl_sentinel import user_code
from jaxrl_sentinel.algorithms import registry
from jaxrl_sentinel.algorithms.base import Algorithm
from jaxrl_sentinel.algorithms.config import Layout, Preset
from jaxrl_sentinel.algorithms.ordering import can_race, in_order
from jaxrl_sentinel.algorithms.policy import Policy
from jaxrl_sentinel.algorithms.state import Proposal, State, Update
from jaxrl_sentinel.aliases import PyTree, UserObject
from jaxrl_sentinel.background import Background
from jaxrl_sentinel.envs.base import Env, Spec
from jaxrl_sentinel.envs.host.trajectories import Trajectories
from jaxrl_sentinel.leaves import is_key
from jaxrl_sentinel.sentinel.audit import AuditReport, audit
from jaxrl_sentinel.sentinel.logic import Finding
from jaxrl_sentinel.suites.base import Loaded, Request
from jaxrl_sentinel.training import devices
from jaxrl_sentinel.training.devices import BATCH, REPLICATED, SPLIT, STATE
from jaxrl_sentinel.training.jobs import buffers
from jaxrl_sentinel.training.processes.group import Processes
from jaxrl_sentinel.training.settings.config import Settings
from jaxrl_sentinel.training.sinks.base import Sink
from jaxrl_sentinel.training.storage import code_digest
from jaxrl_sentinel.training.storage.witness import Witness
from jaxrl_sentinel.upstream import quick_options
from jaxrl_sentinel.user_files import Files


class Footprint(NamedTuple):
    """What each of a job's environments takes of memory, at least."""

    environment: float
    """Bytes of its state."""
    pending_steps: int
    """Observations that it holds for an unfinished trajectory."""
    needs_host: bool
    """Whether that is in the host's memory, even where there are accelerators."""


class Job(abc.ABC):
    """There is a subclass for each source of experience. Its class methods help to resolve the settings."""

    looks_ahead = True
    """Whether the loop starts an update before it has read the result of the last."""
    warm_starts: tuple[Callable[[PyTree], PyTree], ...] = ()
    """In turn, they make the learner that a new run begins with from a newly initialised one."""
    is_repeat = False
    """Whether it is a later seed of a sweep."""
    seeds_at_once, row = 1, 0
    """How many seeds its step updates, and which of them is its own."""

    def __init__(
        self, settings: Settings, loaded: Loaded, algorithm: Algorithm, processes: Processes
    ) -> None:
        self.settings, self.loaded, self.algorithm, self.processes = settings, loaded, algorithm, processes
        self.sources: Files = {}
        """The files of the user's own code, as they were loaded."""
        self.untraced: list[str] = []
        """Digests of the objects that the programs do not show."""
        self._digests: list[str] = []  # one at most, which the jobs of other seeds share
        self.shown = loaded.env
        """What the suite is given to render."""
        self.witness = Witness(algorithm)
        self.mesh = devices.mesh_of(devices.choose(settings.run.devices))
        self.watchdog = processes.watchdog(settings.run.stall_timeout, self.mesh)
        blamed = {name: blaming(type(algorithm))(trace) for name, trace in self._tracers().items()}
        self.programs = Programs(blamed, self._compiler_options)

    @classmethod
    @abc.abstractmethod
    def defaults(cls, algorithm: type[Algorithm], accelerator: bool) -> Preset:
        """What holds unless the algorithm's preset, the suite's or the user says otherwise."""

    @classmethod  # noqa: B027
    def require_support(cls, settings: Settings) -> None:
        """Raises `UsageError` if the algorithm or one of the settings needs the other source."""

    @classmethod
    def choose_devices(cls, count: int | None) -> list[jax.Device]:
        return devices.choose(count)

    @classmethod
    def layout(cls, count: int) -> Layout:
        return Layout(count)

    @classmethod
    @abc.abstractmethod
    def load(cls, settings: Settings, processes: Processes, sink: Sink) -> Self:
        """Has the suite load the environment, and makes the algorithm for it."""

    def describe(self, is_resumed: bool) -> str:
        kind, run, variant = type(self.algorithm), self.settings.run, self.settings.suite.config.variant()
        text = f"{vars(kind).get('title', kind.__name__)} on {run.env.rpartition(':')[2]}"
        if variant:
            text += f" ({variant})"
        text += f", {self._describe_devices(self.mesh.size)}"
        if self.processes.count > 1:
            text += f" in {self.processes.count} processes"
        if (run.action_repeat or 1) > 1:
            text += f", each action held for {run.action_repeat} steps"
        return text

    def _describe_devices(self, count: int) -> str:
        return f"{count} {self.mesh.devices[0].platform.upper()} {'device' if count == 1 else 'devices'}"

    @property
    def replica_devices(self) -> Sequence[jax.Device]:
        """Those on which this run's updates are computed."""
        return list(self.mesh.devices)

    @abc.abstractmethod
    def footprint(self) -> Footprint: ...

    @property
    def uses_lanes(self) -> bool:
        return False

    def doubts_lanes(self, *meanwhile: str) -> bool:
        """Whether lanes are only this model's default, and fail a short check against `jax.vmap`.

        The programs named compile while the check does.
        """
        return False

    @property
    def overwrites_buffer(self) -> bool:
        """`debug_nans` makes an update twice from one state, so it needs the buffer as it was."""
        return self.algorithm.rows_to_overwrite is not None and not self.settings.run.debug_nans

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
    def batch_template(self) -> Trajectories | None:
        """Likewise, of what `feed` returns."""
        return None

    def alone(self) -> Self:
        """A copy that is on this process's devices, for its templates and its `inspector`."""
        job = copy.copy(self)
        job.mesh = devices.mesh_of(self.mesh.local_devices)
        vars(job).pop("template", None)
        return job

    def with_seed(self, seed: int, row: int) -> Self:
        """The job of another run, which shares this one's environment and compiled programs."""
        job = copy.copy(self)
        job.settings, job.row = self.settings.with_run(seed=seed), row
        return job

    def policy(self, state: State) -> Policy:
        """With its weights on the host."""
        return self.algorithm.policy(jax.device_get(state.learner))

    def _compiler_options(self, program: str) -> Mapping[str, str | int | bool]:
        """What runs only once is optimised less, so that it compiles sooner."""
        return quick_options() if program == "init" else {}

    @property
    def _stepped(self) -> State:
        """The template of what the compiled step takes."""
        return self.template

    def _mapped(
        self, fn: Callable[..., PyTree], in_specs: PyTree, out_specs: PyTree, donate: tuple[int, ...] = ()
    ) -> jax.stages.Wrapped:
        return devices.mapped(fn, self.mesh, in_specs, out_specs, donate)

    def _tracers(self) -> dict[str, Callable[[], jax.stages.Traced]]:
        def trace_init() -> jax.stages.Traced:
            placed = [leaf.sharding for leaf in jax.tree.leaves(self.template)]

            def init(key: jax.Array) -> list[jax.Array]:
                return jax.tree.leaves(self.algorithm.init(key))

            # Shared among CPU devices, it would get collectives from XLA that `in_order` cannot reach.
            is_whole = can_race(self.mesh.size)
            return jax.jit(init, out_shardings=None if is_whole else placed).trace(jax.random.key(0))

        def trace_step() -> jax.stages.Traced:
            step = self._mapped(self.algorithm.step, (STATE, BATCH), (STATE, REPLICATED))
            return step.trace(self._stepped, self.batch_template)

        def trace_overwriting_step() -> jax.stages.Traced:
            def step(state: State, batch: Trajectories | None, buffer: PyTree) -> tuple[State, Update]:
                return self.algorithm.step(buffers.with_buffer(state, buffer), batch)

            mapped = self._mapped(step, (STATE, BATCH, SPLIT), (STATE, REPLICATED), donate=(2,))
            rest = buffers.with_buffer(self._stepped, ())
            return mapped.trace(rest, self.batch_template, buffers.of(self._stepped))

        # It is a program of its own, since XLA would copy a buffer that the step read before it wrote.
        def trace_undo() -> jax.stages.Traced:
            def undo(buffer: PyTree) -> buffers.Undo:
                assert self.algorithm.rows_to_overwrite is not None
                return buffers.Undo.of(buffer, self.algorithm.rows_to_overwrite(buffer))

            return self._mapped(undo, (SPLIT,), SPLIT).trace(buffers.of(self._stepped))

        if self.overwrites_buffer:
            return {"step": trace_overwriting_step, "init": trace_init, "undo": trace_undo}
        return {"step": trace_step, "init": trace_init}

    @property
    def code_digest(self) -> str:
        if not self._digests:
            self._digests.append(self._digest())
        return self._digests[0]

    def _digest(self) -> str:
        has_own_evaluation = self.settings.run.run_evals and self.settings.run.eval_env is not None
        names = ["step", "init", "play"] if has_own_evaluation else ["step", "init"]
        traced = [self.programs.traced(name).jaxpr for name in names]
        return code_digest.of(traced, [*(file.sha256 for file in self.sources.values()), *self.untraced])

    def compile_to_begin(self) -> None:
        """Whatever a new run needs before its first update, side by side."""
        self.programs.compile("step", "init")

    def begin(self) -> State:
        """The state of a new run."""
        self.compile_to_begin()
        init, key = self.programs["init"], seeded_key(self.settings.run.seed, stream=0)
        leaves = self.watchdog.watch(lambda: jax.block_until_ready(init(key)), "starting", uneven=True)
        leaves = list(map(_placed_as, leaves, jax.tree.leaves(self.template)))
        # A learner may hold functions, as Flax's TrainState does, and each trace of `init` makes new ones.
        state = jax.tree.unflatten(jax.tree.structure(self.template), leaves)
        for warm_start in self.warm_starts:
            learner = warm_start(jax.device_get(state.learner))
            state = state._replace(learner=jax.tree.map(_placed_as, learner, self.template.learner))
        return state

    def trace(self) -> jax.stages.Traced:
        """The traced step. Raises `UsageError` if the algorithm cannot work with this environment."""
        return self.programs.traced("step")

    def compile(self) -> None:
        self.programs.compile("step", *(["undo"] if self.overwrites_buffer else []))

    def prepare(self, state: State) -> None:
        """Does all that must come before training from `state`, and must not count as training time."""
        self.compile()
        with blaming(type(self.algorithm)):
            self.witness.testimony(state.learner)  # so that saving never has to compile

    def feed(self, state: State) -> Trajectories | None:
        """The batch for the next update. Environments on the device need none."""
        return None

    def step(self, state: State, batch: Trajectories | None) -> tuple[State, Update]:
        """May return before the devices are done. `state` stays the last good one: see `lend`."""
        step = self.programs["step"]
        if not self.overwrites_buffer:
            return self.watchdog.watch(lambda: step(state, batch), "computing an update")
        update = functools.partial(step, buffers.with_buffer(state, ()), batch)
        like, undo = buffers.of(self._stepped), self.programs["undo"]
        return self.watchdog.watch(lambda: buffers.step(state, like, undo, update), "computing an update")

    def lend(self, state: State) -> State:
        """Lets `step` overwrite the buffer of this state and of its results, if the algorithm allows it."""
        return buffers.lent(state) if self.overwrites_buffer else state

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

    def inspector(
        self, select: Callable[[Proposal], PyTree]
    ) -> Callable[[State, Trajectories | None], PyTree]:
        """A program that gives part of every device's proposal, stacked, for replaying a fault."""

        def inspect(state: State, batch: Trajectories | None) -> PyTree:
            return jax.tree.map(lambda x: x[None], select(self.algorithm.propose(state, batch)))

        return devices.mapped(in_order(inspect), self.mesh, (STATE, BATCH), SPLIT)

    @abc.abstractmethod
    def evaluate(self, state: State, meanwhile: Callable[[], object] | None = None) -> dict[str, float]:
        """Every evaluation of a run starts from the same states, so that returns can be compared.

        If the evaluation can be abandoned, it calls `meanwhile` now and then, which may raise.
        """

    def check_logic(self) -> Callable[[], Sequence[Finding]]:
        """Starts to look for mistakes in the environment's program. The result waits for what it finds."""
        return tuple

    def measurements(self) -> dict[str, float]:
        """The job's own entries for the next row of metrics."""
        return {}

    def bottleneck(self) -> str | None:
        return None

    def close(self) -> None:  # noqa: B027
        """Ends the job's threads and processes."""


def load_environment(
    settings: Settings, env: UserObject, processes: Processes, setting: str = "env", unwraps: bool = False
) -> Loaded:
    if isinstance(env, str) and env.startswith("<"):
        user_code.obtain(setting, env)  # which says why it cannot
    run, config, algorithm = settings.run, settings.algorithm, settings.algorithm_class
    request = Request(
        episode_length=run.episode_length,
        num_envs=config.num_envs,
        dtype=config.dtype,
        processes=processes.count,
        algo=algorithm.name,
        differentiable=algorithm.differentiates_env,
        preset=run.preset,
        resets=run.resets or "fresh",
        action_repeat=run.action_repeat or 1,
        unwraps=unwraps,
        action_masks=run.action_masks,
    )
    with user_code.blamed(f"Making {user_code.label(env)}"):
        loaded = settings.suite.load(env, request)
    return loaded if isinstance(loaded, Loaded) else Loaded(loaded)


def make_algorithm(settings: Settings, env: Env | Spec) -> Algorithm:
    with blaming(settings.algorithm_class):
        config = settings.algorithm.with_own_code()
        return settings.algorithm_class(env, config, settings.run.time_limit)


def size_of(tree: PyTree) -> int:
    """In bytes."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


@contextlib.contextmanager
def blaming(algorithm: type[Algorithm]) -> Iterator[None]:
    """An exception in a user's own algorithm is bad input. In one of ours it is a bug, and keeps its type."""
    ours = algorithm in registry.shipped().values()
    with contextlib.nullcontext() if ours else user_code.blamed(f"The algorithm {algorithm.__name__}"):
        yield


def _placed_as(values: PyTree, like: jax.ShapeDtypeStruct) -> jax.Array:
    sharding, fits = like.sharding, isinstance(values, jax.Array) and values.dtype == like.dtype
    if fits and (sharding.is_fully_addressable or values.sharding == sharding):
        return jax.device_put(values, sharding)
    if is_key(values):
        data = devices.place(np.asarray(jax.random.key_data(values)), sharding)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(values))
    return devices.place(np.asarray(values, like.dtype), sharding)


def seeded_key(seed: int, stream: int) -> jax.Array:
    return jax.random.fold_in(jax.random.key(np.uint32(seed)), stream)


class Programs:
    """Each is traced and compiled once, by name. `tracers` give what `jax.jit(f).trace` does."""

    def __init__(
        self,
        tracers: Mapping[str, Callable[[], jax.stages.Traced]],
        options: Callable[[str], Mapping[str, str | int | bool]],
    ) -> None:
        self._tracers, self._options = tracers, options
        self._traced: dict[str, jax.stages.Traced] = {}
        self._compiled: dict[str, jax.stages.Compiled] = {}
        self._under_way: dict[str, Background[jax.stages.Compiled]] = {}

    def __getitem__(self, name: str) -> jax.stages.Compiled:
        self.compile(name)
        return self._compiled[name]

    def traced(self, name: str) -> jax.stages.Traced:
        if name not in self._traced:
            self._traced[name] = self._tracers[name]()
        return self._traced[name]

    def compile(self, *names: str, meanwhile: Callable[[], object] | None = None) -> None:
        """Side by side, since one compilation leaves cores idle. Name the longest first.

        It calls `meanwhile` now and then, which may raise to give up waiting.
        """
        missing = [name for name in names if name not in self._compiled]
        if not missing:
            return
        try:
            self.start(*missing)
            started = {name: self._under_way.pop(name) for name in missing}
            for work in started.values():
                for _ in work.waiting():
                    if meanwhile is not None:
                        meanwhile()
        except KeyboardInterrupt as stop:
            stop.add_note("XLA cannot stop a compilation, so Python will wait for it before it exits.")
            raise
        self._compiled |= {name: work.result() for name, work in started.items()}

    def close(self) -> None:
        """Each program holds hundreds of memory mappings, and Linux allows a process 65,530.

        A sweep would reach that limit if it waited for the garbage collector to find its earlier jobs.
        """
        self._traced.clear()
        self._compiled.clear()
        self._under_way.clear()

    def start(self, *names: str) -> None:
        """Begins to compile these, and does not wait."""
        for name in names:
            if name not in self._compiled and name not in self._under_way:
                options = dict(self._options(name)) or None
                work = functools.partial(self.traced(name).lower().compile, options)
                self._under_way[name] = Background("the compiler", work)
