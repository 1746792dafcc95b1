"""Keeps the state and action of the steps that explain a quarantine, so that one step can be replayed alone.

A NaN can sit in an environment's state for many updates before it reaches a reward. So each environment keeps
the step that first put an infinity in its state, the one that first put a NaN there, and the last one that
added either. When its episode breaks, those three are set aside together with the step that broke it.
"""

import itertools
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int, UInt8, UInt32

from jaxrl_sentinel import jaxprs
from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.envs.checked import CheckedEnv
from jaxrl_sentinel.envs.rarely import can_branch_in_a_rollout
from jaxrl_sentinel.envs.rows import keep_rows, select_rows
from jaxrl_sentinel.leaves import is_float, is_key

if TYPE_CHECKING:
    from jaxrl_sentinel.envs.batch import Episodes


class KeptSteps(NamedTuple):
    """Each step is held as `N` bytes, so that no NaN outlives its episode as a number. Zeros mean none."""

    made: UInt8[Array, "B 3 N"]
    """The steps that made the state's first infinity, its first NaN, and its latest of either."""
    threshold: Int[Array, "B 2"]
    """Each of the first two holds for as long as the state has this many. Any fewer were there on purpose."""
    last_break: UInt8[Array, "B 4 N"]
    """Of the last episode that broke: those three, and the step that broke it."""
    start_key: UInt32[Array, "B *key"]
    """The key of that episode's reset."""
    breaks: Int[Array, "B"]


class Step(NamedTuple):
    """One kept step, on the host."""

    number: int
    """Within its episode, counted from 1."""
    leaves: list[np.ndarray]
    """The leaves of the state, and then the action. Those that do not matter are zero."""


class Keeper:
    """It keeps only the leaves of the state that can affect an observation, a reward or a termination."""

    def __init__(self, env: CheckedEnv) -> None:
        state, action = env.step_arguments
        self._shapes = [_raw_shape(x) for x in [*jax.tree.leaves(state), action]]
        self._step = env.traced_step.jaxpr
        self.live = self.leaves_behind(None)
        self._by_dtype: dict[np.dtype, list[int]] = {}
        for i in self.live:
            self._by_dtype.setdefault(self._shapes[i].dtype, []).append(i)
        self._stored = [*itertools.chain(*self._by_dtype.values()), len(self._shapes) - 1]
        self._bytes = [self._shapes[i].size * self._shapes[i].dtype.itemsize for i in self._stored]

    def leaves_behind(self, leaf: int | None) -> list[int]:
        """The leaves of the state that can affect this one in a later step. With None, a time step."""
        count = len(self._shapes) - 1
        metrics = len(jaxprs.split(self._step)[0].outvars) - count - 3
        wanted, others = [i == leaf for i in range(count)], [leaf is None] * 3 + [False] * metrics
        return list(itertools.compress(range(count), jaxprs.needed_in_a_loop(self._step, wanted, others)))

    def nothing(self, start_key: UInt32[Array, "B *key"]) -> KeptSteps:
        count, size = len(start_key), 4 + sum(self._bytes)
        return KeptSteps(
            made=jnp.zeros((count, 3, size), jnp.uint8),
            threshold=jnp.zeros((count, 2), jnp.int32),
            last_break=jnp.zeros((count, 4, size), jnp.uint8),
            start_key=jnp.zeros_like(start_key),
            breaks=jnp.zeros(count, jnp.int32),
        )

    def updated(
        self, kept: KeptSteps, before: "Episodes", actions: Array, after: PyTree, broken: Bool[Array, "B"]
    ) -> KeptSteps:
        """`before` took `actions`, and `after` is the state that they led to."""
        old, new, actions = lax.stop_gradient((self._matter(before.state), self._matter(after), actions))

        def record(kept: KeptSteps) -> KeptSteps:
            step = self._packed([before.length + 1, *old, actions.astype(self._shapes[-1].dtype)])[:, None]
            had, has = _counts(old, len(broken)), _counts(new, len(broken))
            held = (kept.threshold > 0) & (had >= kept.threshold)
            born = (has > had) & ~held
            first = select_rows(born, step, keep_rows(held, kept.made[:, :2]))
            latest = select_rows((has > had).any(1) & ~broken, step, keep_rows(had.any(1), kept.made[:, 2:]))
            made = jnp.concatenate([first, latest], axis=1)
            assert before.start_key is not None
            return KeptSteps(
                made=made,
                threshold=jnp.where(born, had + 1, jnp.where(held, kept.threshold, 0)),
                last_break=select_rows(broken, jnp.concatenate([made, step], axis=1), kept.last_break),
                start_key=select_rows(broken, before.start_key, kept.start_key),
                breaks=kept.breaks + broken,
            )

        if not can_branch_in_a_rollout():
            return record(kept)
        healthy = [~broken.any(), *(jnp.isfinite(x).all() for x in new if is_float(x.dtype))]
        # A loop that never runs copies nothing, unlike a `cond`. The `cond` within keeps XLA from moving the
        # work out of the loop.
        return lax.fori_loop(
            0, 1 - jnp.stack(healthy).all(), lambda i, x: lax.cond(i == 0, record, lambda x: x, x), kept
        )

    def unpacked(self, packed: np.ndarray) -> Step | None:
        number, *parts = np.split(packed, np.cumsum([4, *self._bytes[:-1]]))
        leaves = [np.zeros(x.shape, x.dtype) for x in self._shapes]
        for i, part in zip(self._stored, parts, strict=True):
            leaves[i] = part.copy().view(leaves[i].dtype).reshape(leaves[i].shape)
        return Step(int(number.copy().view(np.int32)[0]), leaves) if number.any() else None

    def _matter(self, state: PyTree) -> list[Array]:
        """The live leaves, joined into one matrix for each dtype, which is cheaper to check and to hold."""
        leaves = [jax.random.key_data(x) if is_key(x) else x for x in jax.tree.leaves(state)]
        return [
            jnp.concatenate([leaves[i].reshape(len(leaves[i]), self._shapes[i].size) for i in group], axis=1)
            for group in self._by_dtype.values()
        ]

    def _packed(self, leaves: list[Array]) -> UInt8[Array, "B N"]:
        return jnp.concatenate([x.reshape(len(x), -1).view(jnp.uint8) for x in leaves if x.size], axis=1)


def _counts(leaves: list[Array], rows: int) -> Int[Array, "B 2"]:
    """Of infinities and of NaNs, in each row."""
    floats = [x for x in leaves if is_float(x.dtype)]
    each = (jnp.stack([jnp.isinf(x), jnp.isnan(x)], axis=1).sum(2, jnp.int32) for x in floats)
    return sum(each, jnp.zeros((rows, 2), jnp.int32))


def _raw_shape(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    return jax.eval_shape(jax.random.key_data, x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x
