"""A few observations and the policy's answers, stored in each checkpoint.

Weights are only half of a policy. The rest is code, which may have been edited since, and then the same
weights would give another policy in silence.
"""

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl_sentinel.algorithms.base import Algorithm
from jaxrl_sentinel.algorithms.policy import first_choices, plausible_observations
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.training.sinks.base import Sink
from jaxrl_sentinel.training.storage import sources
from jaxrl_sentinel.training.storage.store import Leaves

FILE = "actions.npz"

_ANSWERS = ("action", "sample", "log_prob")
_STEPS, _EPISODES = 2, 8
_TOLERANCE, _IN_BFLOAT16 = 1e-3, 5e-2
"""Of the largest answer. Another processor rounds differently, by far less."""
_TIES = 1 / 8
"""The share of discrete actions that may differ, because rounding decides between two equal logits."""


class Witness:
    def __init__(self, algorithm: Algorithm) -> None:
        self._algorithm = algorithm
        self._choices: Callable[..., Any] = jax.jit(
            lambda learner, obs: first_choices(algorithm.policy(learner), obs)
        )

    def testimony(self, learner: Any) -> bytes:
        """The contents of the checkpoint's `FILE`."""
        learner = jax.device_get(self._algorithm.policy_state(learner))
        policy, spec = self._algorithm.policy(learner), self._algorithm.spec
        obs = plausible_observations(policy, spec, np.random.default_rng(0), (_EPISODES, _STEPS))
        np.savez_compressed(file := io.BytesIO(), allow_pickle=False, obs=obs, **self._answers(learner, obs))
        return file.getvalue()

    def require_same(self, learner: Any, checkpoint: Path, files: sources.Digests, sink: Sink) -> bool:
        """`files` hold the policy's code. False if the checkpoint has no answers to hold it against."""
        if (stored := _read(checkpoint / FILE, sink)) is None:
            return False
        run_dir = checkpoint.parents[1]
        found = self._answers(jax.device_get(self._algorithm.policy_state(learner)), stored["obs"])
        tolerance = _IN_BFLOAT16 if self._algorithm.config.network_dtype == "bfloat16" else _TOLERANCE
        for name in _ANSWERS:
            if difference := _difference(stored[name], found[name], tolerance):
                raise UsageError(
                    f"This is not the policy that was trained in {run_dir}: for a stored observation, its "
                    f"{name} {difference}. {_suspects(run_dir, files)} To train the new "
                    f"code from these weights, start a run with --init-from {run_dir}."
                )
        return True

    def _answers(self, learner: Any, obs: np.ndarray) -> Leaves:
        with jax.default_matmul_precision("highest"), jax.debug_nans(False):
            answers = self._choices(learner, obs)
        return {name: _as_numbers(answer) for name, answer in zip(_ANSWERS, answers, strict=True)}


def _read(file: Path, sink: Sink) -> Leaves | None:
    """None for a checkpoint from format 1, or one that was saved while the devices were stuck."""
    if not file.exists():
        return None
    try:
        with np.load(file) as arrays:
            return {name: arrays[name] for name in ("obs", *_ANSWERS)}
    except Exception as error:  # NumPy, zipfile and zlib each have their own
        sink.warning("checkpoint", f"{file} is damaged ({error}), so the policy is not checked.")
        return None


def _as_numbers(answer: Any) -> np.ndarray:
    leaves = [np.ravel(leaf) for leaf in jax.tree.leaves(answer)]
    whole = all(leaf.dtype.kind in "biu" for leaf in leaves)
    return np.concatenate([np.zeros(0), *leaves]).astype(np.int64 if whole else np.float32)


def _difference(was: np.ndarray, now: np.ndarray, tolerance: float) -> str | None:
    if was.shape != now.shape:
        return "has another shape"
    size = np.abs(was).max(where=np.isfinite(was), initial=1e-3)
    is_discrete = was.dtype.kind == "i"
    differs = was != now if is_discrete else ~np.isclose(was, now, 0, tolerance * size, equal_nan=True)
    if differs.sum() <= (_TIES * differs.size if is_discrete else 0):
        return None
    worst = np.nan_to_num(np.abs(was - now) * differs, nan=np.inf).argmax()
    return f"was {was[worst]:.4g}, and is now {now[worst]:.4g}"


def _suspects(run_dir: Path, files: sources.Digests) -> str:
    if edited := sources.changed(run_dir, files):
        return f"Its code has changed since: restore {' and '.join(map(str, edited))}."
    named = "".join(f"{file}, " for file in files)
    return f"Look for a change in {named}config.toml, an object that you passed, or an upgraded library."
