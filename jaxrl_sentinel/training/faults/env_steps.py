"""Explains a quarantine by replaying one step of one environment, from what the devices kept."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_sentinel.algorithms.state import State
from jaxrl_sentinel.envs.kept_steps import KeptSteps, Step
from jaxrl_sentinel.sentinel.locate.diagnosis import Diagnosis
from jaxrl_sentinel.sentinel.locate.nonfinite import any_nonfinite
from jaxrl_sentinel.sentinel.locate.tracing import Traced
from jaxrl_sentinel.sentinel.locate.verdict import Analysis
from jaxrl_sentinel.sentinel.probe import probe
from jaxrl_sentinel.sentinel.replay.arrays import Arrays
from jaxrl_sentinel.sentinel.replay.call import Call
from jaxrl_sentinel.sentinel.replay.context import replaying
from jaxrl_sentinel.training import devices
from jaxrl_sentinel.training.jobs.base import Job

_ACTION, _TIME_STEP = "args[1]", ["output['obs']", "output['reward']"]


class Break(NamedTuple):
    """One environment's row of `KeptSteps`, on the host."""

    steps: Any
    start_key: Any
    environment: Any


class Finding(NamedTuple):
    diagnosis: Diagnosis
    story: str
    """Which step made the value, and when it broke the episode."""
    arrays: dict[str, np.ndarray]
    """What that step took: the leaves of the "state" and the "action", or else the "key" of a reset."""


def kept_in(state: State) -> KeptSteps | None:
    return getattr(getattr(state.local, "episodes", None), "kept_steps", None)


def first_break(before: State, after: State) -> Break | None:
    """Of the first environment that broke in an update. Every process must call this."""
    if (kept := kept_in(after)) is None:
        return None
    return next(iter(_breaks(devices.gathered((kept_in(before), kept)), 0, 1)), None)


def local_breaks(before: State, after: State, most: int) -> list[Break]:
    """Likewise, of up to `most` environments on this process's devices."""
    if (kept := kept_in(after)) is None:
        return []
    found: list[Break] = []
    for i, shard in enumerate(kept.breaks.addressable_shards):
        shards = jax.tree.map(lambda x, i=i: x.addressable_shards[i].data, (kept_in(before), kept))
        found += _breaks(shards, shard.index[0].start or 0, most - len(found))
    return found


def _breaks(pair: tuple[KeptSteps, KeptSteps], offset: int, most: int) -> list[Break]:
    before, after = pair
    rows = np.flatnonzero(np.asarray(after.breaks) != np.asarray(before.breaks))[: max(most, 0)]
    return [
        Break(
            np.array(np.asarray(after.last_break)[row]),
            np.array(np.asarray(after.start_key)[row]),
            np.int32(offset + row),
        )
        for row in rows
    ]


class StepReplay:
    """It traces and compiles the step once, and explains each line once, for any number of episodes."""

    def __init__(self, job: Job) -> None:
        self._env, self._keeper = job.algorithm.envs.env, job.algorithm.envs.keeper
        self._per_device = max(job.algorithm.config.num_envs // job.mesh.size, 1)
        self._diagnoses: dict[Any, Diagnosis] = {}

    def explain(self, broke: Break) -> Finding | None:
        """None if the environment is not to blame, or its steps do not fail when they are replayed."""
        first_inf, first_nan, latest, last = map(self._keeper.unpacked, np.asarray(broke.steps))
        with replaying("locate"):
            if last is None or (found := self._diagnose(self._step, last.leaves, _TIME_STEP)) is None:
                return None
            blamed: Step | None = last
            for earlier, wanted in self._suspects(_came_in_with(found), [first_nan, first_inf, latest]):
                program, ins = (self._step, earlier.leaves) if earlier else (self._reset, [broke.start_key])
                if (behind := self._diagnose(program, ins, wanted)) and behind.verdict == "located":
                    found, blamed = behind, earlier
                    if _came_in_with(found) is None:
                        break
        if found.verdict != "located":
            return None
        arrays = {"key": np.asarray(broke.start_key)} if blamed is None else self._named(blamed)
        steps, environment = () if blamed is None else (blamed.number - 1,), int(broke.environment)
        found = _placed(found, steps, environment // self._per_device)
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
            arguments = list(self._step[0].given)
            leaf = arguments.index(argument)
            for leaves in ([leaf], self._keeper.leaves_behind(leaf)):
                wanted = [arguments[i].replace("args[0]", "output['state']", 1) for i in leaves]
                yield from ((step, wanted) for step in [*filter(None, steps), None])

    def _diagnose(
        self, program: tuple[Traced, list[str]], ins: Arrays, wanted: list[str]
    ) -> Diagnosis | None:
        traced = program[0].changed(ins=ins)
        outs = zip(program[1], traced.top.recording.outs, strict=True)
        outputs = {path: x if path in wanted else np.zeros_like(x) for path, x in outs}
        if not (failed := tuple(path for path, x in outputs.items() if any_nonfinite(x))):
            return None
        analysis = Analysis(traced, outputs)
        origin = analysis.search.origin
        alike = (program[0], origin and origin.line, tuple(analysis.reached), failed)
        if alike not in self._diagnoses:
            self._diagnoses[alike] = analysis.diagnosis()
        return self._diagnoses[alike]

    @functools.cached_property
    def _step(self) -> tuple[Traced, list[str]]:
        return self._traced(self._env.step, *self._env.step_arguments)

    @functools.cached_property
    def _reset(self) -> tuple[Traced, list[str]]:
        return self._traced(self._env.reset, jax.eval_shape(jax.random.key, 0))

    def _traced(self, method: Callable[..., Any], *shapes: Any) -> tuple[Traced, list[str]]:
        def outputs(*arguments: Any) -> dict[str, Any]:
            state, step = method(*arguments)
            leaves, structure = jax.tree.flatten(state)
            live = [x if i in self._keeper.live else None for i, x in enumerate(leaves)]
            obs, reward = probe((step.obs, step.reward), "simulator")
            return {"obs": obs, "reward": reward, "state": jax.tree.unflatten(structure, live)}

        call = Call.of(outputs, jax.tree.map(_zeros, shapes), {})
        paths = call.output_paths()
        return Traced(call, paths), paths

    def _named(self, step: Step) -> dict[str, np.ndarray]:
        paths = [path for path, _ in jax.tree.leaves_with_path(self._env.step_arguments[0])]
        state = {f"state{jax.tree_util.keystr(paths[i])}": step.leaves[i] for i in self._keeper.live}
        return state | {"action": step.leaves[-1]}


def _zeros(x: jax.ShapeDtypeStruct) -> Any:
    return (jnp if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else np).zeros(x.shape, x.dtype)


def _came_in_with(diagnosis: Diagnosis) -> str | None:
    """The argument whose value the step only passed on, or whose infinity it turned into a NaN."""
    if diagnosis.input is not None:
        return diagnosis.input.path
    named = re.match(r"The infinity came in with (.*)\.$", diagnosis.note or "")
    return named[1] if named else None


def _placed(diagnosis: Diagnosis, steps: tuple[int, ...], device: int) -> Diagnosis:
    """With the step of the episode and the device, which the replay of one step cannot know."""
    origins, chain = (
        tuple(dataclasses.replace(x, steps=steps + x.steps, replica=device, replicas=(device,)) for x in part)
        for part in (diagnosis.origins, diagnosis.chain)
    )
    return diagnosis.amended(origin=origins[0], origins=origins, chain=chain)


def _story(environment: int, blamed: Step | None, last: Step) -> str:
    made = f"Environment {environment} made it" + " in its reset" * (blamed is None)
    if (delay := last.number - (blamed.number if blamed else 0)) > 0:
        return f"{made}, and its episode broke {delay:,} step{'s' * (delay > 1)} later."
    return f"{made}." if delay == 0 else f"{made} in an earlier episode, and kept it through the reset."
