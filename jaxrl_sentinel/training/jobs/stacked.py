"""Several seeds in one program: their states are stacked along a first axis, and the step is under `vmap`.

If the seeds divide evenly among the devices, each device takes whole seeds, and none waits for another.
Otherwise every seed is shared among all the devices, as a run on its own is.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl_sentinel.algorithms.state import AXIS, State, Update
from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.envs.host.trajectories import Trajectories
from jaxrl_sentinel.envs.rarely import SEEDS
from jaxrl_sentinel.leaves import is_key
from jaxrl_sentinel.training import devices
from jaxrl_sentinel.training.jobs import memory
from jaxrl_sentinel.training.jobs.base import Job
from jaxrl_sentinel.training.jobs.on_device import DeviceJob

MOST_SEEDS = 64
"""Each holds files open, and perhaps a run in W&B."""

_OWNERS = "owners"
"""The mesh's axis along which devices hold different seeds."""
_STATE: Any = State(jax.P(_OWNERS), jax.P(_OWNERS), jax.P(_OWNERS, AXIS))  # type: ignore[arg-type]


class StackedJob(DeviceJob):
    """The job of the seed in one `row`. Its `mesh` and its states are those of that seed alone."""

    overwrites_buffer = False

    def __init__(self, alone: DeviceJob, count: int) -> None:
        super().__init__(alone.settings, alone.loaded, alone.algorithm, alone.processes, alone.shown)
        self.sources, self.warm_starts, self.seeds_at_once = alone.sources, alone.warm_starts, count
        self._alone, self._checks = alone, alone._checks
        owners = self.mesh.size if count % self.mesh.size == 0 else 1
        self._whole_mesh = jax.sharding.Mesh(self.mesh.devices.reshape(owners, -1), (_OWNERS, AXIS))
        self.mesh = devices.mesh_of(self._whole_mesh.devices[0])

    def _digest(self) -> str:
        return self._alone.code_digest

    def _describe_devices(self, count: int) -> str:
        return f"{self.seeds_at_once} seeds at once on {super()._describe_devices(self._whole_mesh.size)}"

    def share_that_fits(self) -> float:
        """Of its seeds, in memory. This compiles the step."""
        self.check_logic()  # which can go on meanwhile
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

    def step_all(self, stack: State, batch: Trajectories | None) -> tuple[State, Update]:
        return super().step(stack, batch)

    def stacked(self, states: Mapping[int, State]) -> State:
        """From states by row. A row with none repeats another, whose update is thrown away."""
        filler, owners = next(iter(states.values())), self._whole_mesh.shape[_OWNERS]
        rows = [states.get(row, filler) for row in range(self.seeds_at_once)]

        def stack(like: jax.ShapeDtypeStruct, *leaves: jax.Array) -> jax.Array:
            shards = np.array([_shards(leaf, self.mesh.devices) for leaf in leaves]).swapaxes(0, 1)
            pieces = [each for owned in np.split(shards, owners, axis=1) for each in owned]
            return _assembled(pieces, like, leaves[0])

        return jax.tree.map(stack, self._stack_template, *rows)

    def own(self, stack: State) -> State:
        """This seed's state. Replicas that have diverged stay so."""
        return jax.tree.map(self._own_leaf, self.template, stack)

    def own_learner(self, stack: PyTree) -> PyTree:
        return jax.tree.map(self._own_leaf, self.template.learner, stack)

    def _own_leaf(self, like: jax.ShapeDtypeStruct, stack: jax.Array) -> jax.Array:
        owner, row = divmod(self.row, self.seeds_at_once // self._whole_mesh.shape[_OWNERS])
        pieces = [shard[row].copy() for shard in _shards(stack, self._whole_mesh.devices[owner])]
        return _assembled(pieces, like, stack)

    @functools.cached_property
    def _stack_template(self) -> State:
        def stacked(x: jax.ShapeDtypeStruct, sharding: jax.NamedSharding) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((self.seeds_at_once, *x.shape), x.dtype, sharding=sharding)

        return jax.tree.map(
            stacked, self.template, devices.shardings(self.template, self._whole_mesh, _STATE)
        )

    def _tracers(self) -> dict[str, Callable[[], jax.stages.Traced]]:
        def trace_step() -> jax.stages.Traced:
            each = jax.vmap(self.algorithm.step, axis_name=SEEDS)
            step = devices.mapped(each, self._whole_mesh, (_STATE, None), (_STATE, jax.P(_OWNERS)))
            return step.trace(self._stack_template, None)

        return super()._tracers() | {"step": trace_step}


@contextlib.contextmanager
def for_seeds(job: Job, count: int, most: int) -> Iterator[Job]:
    """A job that trains up to `most` of `count` seeds at once, or else `job` itself, for one at a time."""
    if not isinstance(job, DeviceJob) or min(count, most) == 1:
        yield job
        return
    most, reason = min(most, MOST_SEEDS), _obstacle(job)
    while reason is None:
        stacked = StackedJob(job, _evenly(count, most))
        with contextlib.closing(stacked.programs):
            try:
                stacked.trace()
            except Exception as error:  # though the step traces without `vmap`
                reason = f"vmap fails on the update ({str(error.__cause__ or error).splitlines()[0]})"
                break
            share = stacked.share_that_fits()
            if share >= 1:
                with memory.explained(stacked):
                    yield stacked
                return
        most = int(stacked.seeds_at_once * share)
        reason = "two would not fit in memory" if most < 2 else None
    note = f"The seeds train one after another, because {reason}."
    job.loaded = job.loaded._replace(notes=(*job.loaded.notes, note))
    yield job


def _obstacle(job: Job) -> str | None:
    if job.processes.count > 1:
        return "there are several processes"
    if job.settings.run.debug_nans:
        return "debug_nans could not tell whose NaN it found"
    if job.trace().jaxpr.effects:
        return "the update has a side effect, such as jax.debug.print"
    return None


def _evenly(count: int, most: int) -> int:
    """The least size of group with which there are no more groups than with `most`."""
    return math.ceil(count / math.ceil(count / most))


def _shards(array: jax.Array, places: Iterable[jax.Device]) -> list[np.ndarray]:
    raw = jax.random.key_data(array) if is_key(array) else array
    held = {shard.device: shard.data for shard in raw.addressable_shards}
    return [np.asarray(held[device]) for device in places]


def _assembled(pieces: Sequence[np.ndarray], like: jax.ShapeDtypeStruct, source: jax.Array) -> jax.Array:
    """From a piece for each device of `like`. If they are of keys, `source` says of what kind."""
    shape = (*like.shape, *pieces[0].shape[like.ndim :])
    placed = jax.device_put(list(pieces), list(like.sharding.mesh.devices.flat))
    raw = jax.make_array_from_single_device_arrays(shape, like.sharding, placed)
    return jax.random.wrap_key_data(raw, impl=jax.random.key_impl(source)) if is_key(source) else raw
