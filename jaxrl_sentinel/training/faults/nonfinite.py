"""Follows a non-finite value in an update back to the line that made it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl_sentinel.algorithms.state import Proposal, State
from jaxrl_sentinel.sentinel.audit.fingerprint import nonfinite_sum
from jaxrl_sentinel.sentinel.locate import locate
from jaxrl_sentinel.sentinel.locate.diagnosis import Diagnosis
from jaxrl_sentinel.sentinel.locate.verdict import diagnose_without_running
from jaxrl_sentinel.training.faults.replays import RUNS, Replay
from jaxrl_sentinel.training.jobs.base import Job

_FINITE = "The replay from the same state stayed finite"
_FROM_HOST = (
    "The environment itself gave {value} in {what}, at step {step} of trajectory {trajectory}, so the line "
    "is outside JAX. The incident's batch holds the observations and actions that led there."
)
_ONLY_IN_THE_STEP = (
    "The fault recurs in the compiled step, but not in the program that looks for its line, which rounds "
    "differently. Suspect a value at the edge of its range, such as a root of nearly zero."
)
_UNSTEADY = "Since the update does not repeat, the fault may come and go by chance, and not by compiling."


def suspects(kind: str, proposal: Proposal) -> Any:
    """What to follow back for a kind of incident. A quarantined NaN is not the cause of a rejected update."""
    if kind == "nonfinite":
        return proposal.diagnostics.stages | {"learner": nonfinite_sum(proposal.learner)}
    if kind == "debug_nans":
        return nonfinite_sum(proposal.local)
    return proposal.environment if kind == "quarantine" else proposal.left_out[kind]


def search(job: Job, state: State, batch: Any, kind: str, replay: Replay) -> Diagnosis:
    suspect = job.inspector(functools.partial(suspects, kind))
    find = diagnose_without_running if replay.recurs else locate  # which would compile the update again
    for _ in range(1 if replay.repeats else RUNS):  # a fault that comes and goes gets more chances
        if (diagnosis := find(suspect, state, batch)).verdict in ("located", "input"):
            break
    if diagnosis.verdict == "input" and kind == "nonfinite" and batch is not None:
        # The actor's policy made that input. The learner runs the same network, so it may do so again.
        again = locate(suspect, state, jax.tree.map(jnp.nan_to_num, batch))
        return again if again.verdict == "located" else diagnosis
    return diagnosis


def describe(diagnosis: Diagnosis, replay: Replay, from_host: bool) -> str:
    """`from_host` says that the incident is a quarantine of environments on the host."""
    if diagnosis.input is not None and from_host:
        step, trajectory = diagnosis.input.index[:2]
        what = "a reward" if "reward" in diagnosis.input.path else "an observation"
        return _FROM_HOST.format(value=diagnosis.input.value, what=what, step=step, trajectory=trajectory)
    if diagnosis.verdict == "unreproduced" and not replay.repeats:
        return f"{diagnosis}\n{_UNSTEADY}"
    if diagnosis.verdict != "clean":
        return str(diagnosis)
    if diagnosis.output is not None:
        return f"No operation overflowed. {diagnosis.note} Training needs a finite value there."
    if replay.recurs:
        return _ONLY_IN_THE_STEP
    if replay.suspect == "machine":
        return f"{_FINITE}. If the code is as it was, suspect the machine, and run `jaxrl-sentinel doctor`."
    return f"{_FINITE}, but that is no evidence against the machine."
