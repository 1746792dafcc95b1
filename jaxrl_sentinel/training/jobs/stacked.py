"""Several seeds in one program: their states are stacked along a first axis, and the step is under `vmap`.

If the seeds divide evenly among the devices, each device takes whole seeds, and none waits for another.
Otherwise every seed is shared among all the devices, as a run on its own is.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import jax
import numpy as np

from jaxrl_sentinel import jaxprs
from jaxrl_sentinel.algorithms.state import AXIS, State, Update
from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.envs.host.trajectories import Trajectories
from jaxrl_sentinel.envs.rarely import SEEDS
from jaxrl_sentinel.leaves import is_key
from jaxrl_sentinel.training import devices
from jaxrl_sentinel.training.jobs import buffers, memory
from jaxrl_sentinel.training.jobs.base import Job
from jaxrl_sentinel.training.jobs.on_device import DeviceJob
from jaxrl_sentinel.upstream import quick_options

MOST_SEEDS = 64
"""Each holds files open, and perhaps a run in W&B."""

_SMALL_STEP = 1000
"""Equations of an environment beside which the networks take most of the time."""
_OWNERS = "owners"
"""The mesh's axis along which devices hold different seeds."""


class StackedJob(DeviceJob):
    """The job of the seed in one `row`. Its `mesh` and its states are those of that seed alone."""

    def __init__(self, alone: DeviceJob, count: int) -> None:
        super().__init__(alone.settings, alone.loaded, alone.algorithm, alone.processes, alone.shown)
        self.sources, self.warm_starts, self.seeds_at_once = alone.sources, alone.warm_starts, count
        self._alone, self._checks = alone, alone._checks
        owners = self.mesh.size if count % self.mesh.size == 0 else 1
        self._whole_mesh = jax.sharding.Mesh(self.mesh.devices.reshape(owners, -1), (_OWNERS, AXIS))
        self.mesh = devices.mesh_of(self._whole_mesh.devices[0])

    @property
    def replica_devices(self) -> Sequence[jax.Device]:
        return list(
            self._whole_mesh.devices[self.row * self._whole_mesh.shape[_OWNERS] // self.seeds_at_once]
        )

    def _digest(self) -> str:
        return self._alone.code_digest

    def _describe_devices(self, count: int) -> str:
        return f"{self.seeds_at_once} seeds at once on {super()._describe_devices(self._whole_mesh.size)}"

    def share_that_fits(self) -> float:
        """Of its seeds, in memory. This compiles the step."""
        self.programs.start("step")
        self.check_logic()  # these two go on meanwhile
        self._alone.trace()
        self.compile_to_begin()
        use = self.programs["step"].memory_analysis()
        if use is None:  # the backend does not say
            return 1
        # The loop holds the stacks of four updates, and the first devices two states of each seed besides.
        stacks = 4 + 2 * self._whole_mesh.shape[_OWNERS]
        each = stacks * use.argument_size_in_bytes + use.temp_size_in_bytes
        return memory.room_for_seeds(self._whole_mesh) / (self._whole_mesh.size * each)

    def step(self, state: State, batch: Trajectories | None) -> tuple[State, Update]:
        """One seed's update, for a replay. It takes the very program, and row, that made it in training."""
        result, update = self.step_all(self.stacked({self.row: state}), batch)
        self.wait_for(update.nonfinite_sum, "computing an update")
        record = jax.tree.map(
            lambda x: jax.device_put(np.asarray(x)[self.row]), update._replace(learner=None)
        )
        return self.own(result), record._replace(learner=self.own_learner(update.learner))

    def lend(self, state: State) -> State:
        """A seed's own buffer is a copy. The stack's is lent."""
        return state

    def step_all(self, stack: State, batch: Trajectories | None) -> tuple[State, Update]:
        return super().step(stack, batch)

    def stacked(self, states: Mapping[int, State]) -> State:
        """From states by row. A row with none repeats another, whose update is thrown away."""
        filler, owners = next(iter(states.values())), self._whole_mesh.shape[_OWNERS]
        rows = [states.get(row, filler) for row in range(self.seeds_at_once)]

        def pieces(*leaves: jax.Array) -> list[np.ndarray]:
            shards = np.array([_shards(leaf, self.mesh.devices) for leaf in leaves]).swapaxes(0, 1)
            return [each for owned in np.split(shards, owners, axis=1) for each in owned]

        return super().lend(_assembled(self._stepped, list(map(pieces, *map(jax.tree.leaves, rows))), filler))

    def own(self, stack: State) -> State:
        """This seed's state. Replicas that have diverged stay so."""
        if buffers.is_in_use(stack):  # by the next update, which may hang
            self.watchdog.watch(lambda: buffers.wait_for(stack), "computing an update")
        return self._own_part(buffers.whole(stack), self.template)

    def own_but_buffer(self, stack: State) -> State:
        if buffers.of(stack) is None:
            return self.own(stack)
        return self._own_part(buffers.with_buffer(stack, ()), buffers.with_buffer(self.template, ()))

    def own_learner(self, stack: PyTree) -> PyTree:
        return self._own_part(stack, self.template.learner)

    def _own_part(self, stack: PyTree, template: PyTree) -> PyTree:
        places, row = self.replica_devices, self.row % (self.seeds_at_once // self._whole_mesh.shape[_OWNERS])

        def pieces(leaf: jax.Array | np.ndarray) -> list[np.ndarray]:
            if isinstance(leaf, np.ndarray):  # of a buffer
                return np.split(leaf[self.row].copy(), len(places))
            return [shard[row, ...].copy() for shard in _shards(leaf, places)]

        return _assembled(template, list(map(pieces, jax.tree.leaves(stack))), stack)

    @functools.cached_property
    def _stepped(self) -> State:
        def stacked(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            sharding = jax.NamedSharding(self._whole_mesh, _by_owner(x.sharding.spec))
            return jax.ShapeDtypeStruct((self.seeds_at_once, *x.shape), x.dtype, sharding=sharding)

        return jax.tree.map(stacked, self.template)

    def _mapped(
        self, fn: Callable[..., PyTree], in_specs: PyTree, out_specs: PyTree, donate: tuple[int, ...] = ()
    ) -> jax.stages.Wrapped:
        in_specs, out_specs = jax.tree.map(_by_owner, (in_specs, out_specs))
        return devices.mapped(jax.vmap(fn, axis_name=SEEDS), self._whole_mesh, in_specs, out_specs, donate)

    def _compiler_options(self, program: str) -> Mapping[str, str | int | bool]:
        """On a CPU, LLVM's last level adds a third to the compilation, and helps only a large simulator."""
        usual, env = super()._compiler_options(program), self.algorithm.envs.env
        size = sum(1 for _ in jaxprs.equations(jaxprs.split(env.traced_step.jaxpr)[0]))
        if usual or size > _SMALL_STEP or not quick_options():
            return usual
        return {"xla_backend_optimization_level": 2}


@contextlib.contextmanager
def for_seeds(job: Job, count: int, most: int) -> Iterator[Job]:
    """A traced job for up to `most` of `count` seeds at once. For one at a time, it is `job` itself."""
    most, reason = min(count, most, MOST_SEEDS), None
    while most > 1 and isinstance(job, DeviceJob):
        stacked = StackedJob(job, _evenly(count, most))
        with contextlib.closing(stacked.programs):
            reason = _obstacle(stacked)
            share = 0 if reason else stacked.share_that_fits()
            if share >= 1:
                with memory.explained(stacked):
                    yield stacked
                return
        most, reason = int(stacked.seeds_at_once * share), reason or "two would not fit in memory"
    with job.processes.together():
        job.trace()
    if reason:
        note = f"The seeds train one after another, because {reason}."
        job.loaded = job.loaded._replace(notes=(*job.loaded.notes, note))
    yield job


def _obstacle(job: StackedJob) -> str | None:
    if job.processes.count > 1:
        return "there are several processes"
    if job.settings.run.debug_nans:
        return "debug_nans could not tell whose NaN it found"
    try:
        # They compile on a core that tracing leaves idle.
        job.programs.start("init", *(["play"] if job.settings.run.run_evals else []))
        step = job.trace()
    except Exception as error:  # if the step fails without `vmap` too, that error is the one to be raised
        cause = str(error.__cause__ or error).partition("\n")[0]
        return f"vmap fails on the update ({cause})"
    return "the update has a side effect, such as jax.debug.print" if step.jaxpr.effects else None


def _by_owner(spec: jax.P) -> jax.P:
    return jax.P(_OWNERS, *spec)


def _evenly(count: int, most: int) -> int:
    """The least size of group with which there are no more groups than with `most`."""
    return math.ceil(count / math.ceil(count / most))


def _shards(array: jax.Array, places: Iterable[jax.Device]) -> list[np.ndarray]:
    raw = jax.random.key_data(array) if is_key(array) else array
    held = {shard.device: shard.data for shard in raw.addressable_shards}
    return [np.asarray(held[device]) for device in places]


def _assembled(template: PyTree, pieces: Sequence[Sequence[np.ndarray]], source: PyTree) -> PyTree:
    """Each leaf from a piece for each of its devices. `source` says of what kind any keys are."""
    likes, structure = jax.tree.flatten(template)
    places = list(likes[0].sharding.mesh.devices.flat)
    placed = jax.device_put([list(each) for each in pieces], [places] * len(pieces))

    def whole(like: jax.ShapeDtypeStruct, shards: list[jax.Array], original: jax.Array) -> jax.Array:
        shape = (*like.shape, *shards[0].shape[like.ndim :])
        raw = jax.make_array_from_single_device_arrays(shape, like.sharding, shards)
        return jax.random.wrap_key_data(raw, impl=jax.random.key_impl(original)) if is_key(original) else raw

    return jax.tree.unflatten(structure, map(whole, likes, placed, jax.tree.leaves(source)))
