"""A few observations and the policy's answers, stored in each checkpoint.

Weights are only half of a policy. The rest is code, which may have been edited since, and then the same
weights would give another policy in silence.
"""

import io
from pathlib import Path

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr

from jaxrl_sentinel import jaxprs
from jaxrl_sentinel.algorithms.agent import AgentPolicy
from jaxrl_sentinel.algorithms.base import Algorithm
from jaxrl_sentinel.algorithms.policy import along_episodes, plausible_observations
from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.training.sinks.base import Sink
from jaxrl_sentinel.training.storage import sources
from jaxrl_sentinel.training.storage.store import Leaves
from jaxrl_sentinel.user_files import Files

FILE = "actions.npz"

_ANSWERS = ("action", "sample", "log_prob")
_STEPS = 4
_SPREADS = (1, 1, 1, 1, 1, 1, 10, 100)
"""Of each episode's observations, in standard deviations. The wide ones show a change in a clip."""
_TOLERANCE, _IN_16_BITS = 1e-3, 5e-2
"""Of an episode's largest answer. Another processor rounds differently, by far less."""
_TIES = 1 / 8
"""The share of discrete actions that may differ, because rounding decides between two equal logits."""


class Witness:
    def __init__(self, algorithm: Algorithm) -> None:
        self._algorithm = algorithm

        def choices(learner: PyTree, obs: jax.Array) -> list[jax.Array]:
            policy = algorithm.policy(learner)
            # Ours also give a log-probability, which shows a change that a discrete action would hide.
            choose = policy.act_with_log_prob if isinstance(policy, AgentPolicy) else policy.act
            return along_episodes(policy, lambda carry, one: choose(carry, one, None), obs)

        self._choices = jax.jit(choices)

    def testimony(self, learner: PyTree) -> bytes:
        """The contents of the checkpoint's `FILE`."""
        learner = jax.device_get(self._algorithm.policy_state(learner))
        policy, spec = self._algorithm.policy(learner), self._algorithm.spec
        obs = plausible_observations(
            policy, spec, np.random.default_rng(0), (len(_SPREADS), _STEPS), np.array(_SPREADS)
        )
        file = io.BytesIO()
        np.savez_compressed(file, allow_pickle=False, obs=obs, **self._answers(learner, obs))
        return file.getvalue()

    def require_same(self, learner: PyTree, checkpoint: Path, files: Files, sink: Sink) -> None:
        """`files` hold the policy's code."""
        stored, run_dir = _read(checkpoint / FILE, sink), checkpoint.parents[1]
        if stored is None:
            return
        learner = jax.device_get(self._algorithm.policy_state(learner))
        is_coarse = _has_16_bits(self._choices.trace(learner, stored["obs"]).jaxpr)
        for name, found in self._answers(learner, stored["obs"]).items():
            difference = _difference(stored.get(name, found), found, _IN_16_BITS if is_coarse else _TOLERANCE)
            if difference:
                raise UsageError(
                    f"This is not the policy that was trained in {run_dir}: for a stored observation, its "
                    f"{name} {difference}. {_suspects(run_dir, files)} To train the new "
                    f"code from these weights, start a run with --init-from {run_dir}."
                )

    def _answers(self, learner: PyTree, obs: np.ndarray) -> Leaves:
        with jax.default_matmul_precision("highest"), jax.debug_nans(False):
            answers = self._choices(learner, obs)
        return {name: _as_numbers(answer) for name, answer in zip(_ANSWERS, answers, strict=False)}


def _read(file: Path, sink: Sink) -> Leaves | None:
    """None for a checkpoint from format 1, or one that was saved while the devices were stuck."""
    if not file.exists():
        return None
    try:
        with np.load(file) as arrays:
            return {name: arrays[name] for name in ("obs", "action", *arrays.files)}
    except Exception as error:  # NumPy, zipfile and zlib each have their own
        sink.warning("checkpoint", f"{file} is damaged ({error}), so the policy is not checked.")
        return None


def _has_16_bits(program: Jaxpr | ClosedJaxpr) -> bool:
    for eqn in jaxprs.split(program)[0].eqns:
        if any(str(getattr(out.aval, "dtype", "")).endswith("float16") for out in eqn.outvars):
            return True
        if any(map(_has_16_bits, jaxprs.inner_jaxprs(eqn))):
            return True
    return False


def _as_numbers(answer: PyTree) -> np.ndarray:
    """A row for each episode."""
    leaves = [np.asarray(leaf).reshape(len(leaf), -1) for leaf in jax.tree.leaves(answer)]
    whole = all(leaf.dtype.kind in "biu" for leaf in leaves)
    return np.hstack([leaf.astype(np.int64 if whole else np.float32) for leaf in leaves])


def _difference(was: np.ndarray, now: np.ndarray, tolerance: float) -> str | None:
    if was.shape != now.shape:
        return "has another shape"
    size = np.abs(was).max(1, keepdims=True, where=np.isfinite(was), initial=1e-3)
    size = np.maximum(size, np.median(size))
    is_discrete = was.dtype.kind == "i"
    differs = was != now if is_discrete else ~np.isclose(was, now, 0, tolerance * size, equal_nan=True)
    if differs.sum() <= (_TIES * differs.size if is_discrete else 0):
        return None
    worst = np.nan_to_num(np.abs(was - now) * differs, nan=np.inf).argmax()
    return f"was {was.flat[worst]:.4g}, and is now {now.flat[worst]:.4g}"


def _suspects(run_dir: Path, files: Files) -> str:
    edited = sources.changed(run_dir, files)
    if edited:
        return f"Its code has changed since: restore {' and '.join(map(str, edited))}."
    named = "".join(f"{file}, " for file in files)
    return f"Look for a change in {named}config.toml, an object that you passed, or an upgraded library."
