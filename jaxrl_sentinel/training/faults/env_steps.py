"""Explains a quarantine by replaying one step of one environment, from what the devices kept."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_sentinel.algorithms.state import State
from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.envs.base import TimeStep
from jaxrl_sentinel.envs.kept_steps import KeptSteps, Step
from jaxrl_sentinel.sentinel.locate import Diagnosis, Locator
from jaxrl_sentinel.sentinel.probe import probe
from jaxrl_sentinel.sentinel.report import plural
from jaxrl_sentinel.training import devices
from jaxrl_sentinel.training.faults.incidents import Break
from jaxrl_sentinel.training.jobs.base import Job

_ACTION, _TIME_STEP = "args[1]", ["output['obs']", "output['reward']"]


class Finding(NamedTuple):
    diagnosis: Diagnosis
    story: str
    """Which step made the value, and when it broke the episode."""
    arrays: dict[str, np.ndarray]
    """What that step took: the leaves of the "state" and the "action", or else the "key" of a reset."""


def _kept_in(state: State) -> KeptSteps | None:
    return getattr(getattr(state.local, "episodes", None), "kept_steps", None)


def first_break(before: State, after: State) -> Break | None:
    """Of the first environment that broke in an update. Every process must call this."""
    kept = _kept_in(after)
    if kept is None:
        return None
    return next(iter(_breaks(devices.gathered((_kept_in(before), kept)), 0, 1)), None)


def local_breaks(before: State, after: State, most: int) -> list[Break]:
    """Likewise, of up to `most` environments on this process's devices."""
    kept = _kept_in(after)
    if kept is None:
        return []
    found: list[Break] = []
    for i, shard in enumerate(kept.breaks.addressable_shards):
        shards = jax.tree.map(lambda x, i=i: x.addressable_shards[i].data, (_kept_in(before), kept))
        found += _breaks(shards, shard.index[0].start or 0, most - len(found))
    return found


def _breaks(pair: tuple[KeptSteps, KeptSteps], offset: int, most: int) -> list[Break]:
    before, after = pair
    rows = np.flatnonzero(np.asarray(after.breaks) != np.asarray(before.breaks))[: max(most, 0)]
    return [
        Break(
            np.array(np.asarray(after.last_break)[row]),
            np.array(np.asarray(after.start_key)[row]),
            np.array(offset + row, np.int32),
        )
        for row in rows
    ]


class StepReplay:
    """It traces and compiles the step once, and explains each line once, for any number of episodes."""

    def __init__(self, job: Job) -> None:
        self._env, self._keeper = job.algorithm.envs.env, job.algorithm.envs.keeper
        self._per_device = max(job.algorithm.config.num_envs // job.mesh.size, 1)

    def explain(self, broke: Break) -> Finding | None:
        """None if the environment is not to blame, or its steps do not fail when they are replayed."""
        first_inf, first_nan, latest, last = map(self._keeper.unpacked, np.asarray(broke.steps))
        found = None if last is None else self._step.locate(last.leaves, _TIME_STEP)
        if last is None or found is None:
            return None
        blamed: Step | None = last
        for earlier, wanted in self._suspects(found.came_in_with, [first_nan, first_inf, latest]):
            if earlier:
                behind = self._step.locate(earlier.leaves, wanted)
            else:
                behind = self._reset.locate([broke.start_key], wanted)
            if behind and behind.verdict == "located":
                found, blamed = behind, earlier
                if found.came_in_with is None:
                    break
        if found.verdict != "located":
            return None
        arrays = {"key": np.asarray(broke.start_key)} if blamed is None else self._named(blamed)
        steps, environment = () if blamed is None else (blamed.number - 1,), int(broke.environment)
        found = found.placed(steps, environment // self._per_device)
        return Finding(found, _story(environment, blamed, last), arrays)

    def _suspects(
        self, argument: str | None, steps: list[Step | None]
    ) -> Iterator[tuple[Step | None, list[str]]]:
        """The steps that may have spoiled this argument, each with the outputs that would show it.

        None stands for the reset. Those that spoiled the very leaf come before those that it may come from.
        """
        if argument == _ACTION:  # the policy may have been shown a NaN
            yield None, ["output['obs']"]
        elif argument is not None:
            arguments = self._step.arguments
            leaf = arguments.index(argument)
            for leaves in ([leaf], self._keeper.leaves_behind(leaf)):
                wanted = [arguments[i].replace("args[0]", "output['state']", 1) for i in leaves]
                yield from ((step, wanted) for step in [*filter(None, steps), None])

    @functools.cached_property
    def _step(self) -> Locator:
        return self._locator(self._env.step, *self._env.step_arguments)

    @functools.cached_property
    def _reset(self) -> Locator:
        return self._locator(self._env.reset, jax.eval_shape(jax.random.key, 0))

    def _locator(self, method: Callable[..., tuple[PyTree, TimeStep]], *shapes: PyTree) -> Locator:
        def outputs(*arguments: PyTree) -> dict[str, PyTree]:
            state, step = method(*arguments)
            leaves, structure = jax.tree.flatten(state)
            live = [x if i in self._keeper.live else None for i, x in enumerate(leaves)]
            obs, reward = probe((step.obs, step.reward), "simulator")
            return {"obs": obs, "reward": reward, "state": jax.tree.unflatten(structure, live)}

        return Locator(outputs, *jax.tree.map(_zeros, shapes))

    def _named(self, step: Step) -> dict[str, np.ndarray]:
        paths = [path for path, _ in jax.tree.leaves_with_path(self._env.step_arguments[0])]
        state = {f"state{jax.tree_util.keystr(paths[i])}": step.leaves[i] for i in self._keeper.live}
        return state | {"action": step.leaves[-1]}


def _zeros(x: jax.ShapeDtypeStruct) -> jax.Array | np.ndarray:
    return (jnp if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else np).zeros(x.shape, x.dtype)


def _story(environment: int, blamed: Step | None, last: Step) -> str:
    if blamed is None:
        made, delay = f"Environment {environment} made it in its reset", last.number
    else:
        made, delay = f"Environment {environment} made it", last.number - blamed.number
    if delay > 0:
        return f"{made}, and its episode broke {delay:,} {plural('step', delay)} later."
    return f"{made}." if delay == 0 else f"{made} in an earlier episode, and kept it through the reset."
