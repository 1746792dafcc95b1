"""Keeps a few huge values from spoiling what is learned from the rest, and leaves the data as it is.

Size cannot tell a glitch from a prize or a contact force, so nothing here decides which one a value is.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

ABSURD = 1e5
"""A spike that is this far from the rest of its batch is unlikely to be a sensor's reading."""

_TIMES_THE_REST, _MARGIN, _LARGEST_SHARE = 100, 10, 1 / 4
_TOO_FEW_FOR_SIMD = 8


class Range(NamedTuple):
    low: Float[Array, "*entries"]
    high: Float[Array, "*entries"]

    @property
    def size(self) -> Float[Array, "*entries"]:
        return jnp.maximum(jnp.abs(self.low), jnp.abs(self.high))

    def widened(self) -> "Range":
        """By ten times its width on each side."""
        width = self.high - self.low
        margin = jnp.where(width > 0, _MARGIN * width, jnp.maximum(self.size, 1))
        return Range(self.low - margin, self.high + margin)


def usual_range(
    x: Float[Array, "..."], valid: Bool[Array, "*batch"], axis_name: str, least: float = 0
) -> tuple[Range, Range]:
    """Of each entry of the valid samples on all devices: the whole range, and the range without its spikes.

    A spike is 100 times as far from the middle of the batch as three quarters of the batch are, and `least`
    or more. Where the rest is constant it is more likely a flag that is raised, so it must be `ABSURD`.
    """
    entries = x.shape[valid.ndim :]
    x, rows = lax.stop_gradient(x).reshape(valid.size, -1), valid.reshape(-1, 1)
    along = int(x.shape[1] < _TOO_FEW_FOR_SIMD)  # the axis of the samples
    x, rows = (x.T, rows.T) if along else (x, rows)

    def extremes(x: Array, among: Array) -> Range:
        ends = jnp.stack(
            [signed.max(along, where=among, initial=-jnp.inf, keepdims=True) for signed in (-x, x)]
        )
        low, high = lax.pmax(ends, axis_name)
        return Range(*(jnp.where(jnp.isfinite(end), end, 0) for end in (-low, high)))

    def count(among: Array) -> Array:
        return lax.psum(among.sum(along, keepdims=True), axis_name)

    def peel(before: tuple[Range, Array]) -> tuple[Range, Array]:
        """Spikes of very different sizes come off one size at a time."""
        low, high = before[0]
        held = jnp.clip(x, low, high)

        def narrow(so_far: tuple[Array, Array], share: Array) -> tuple[tuple[Array, Array], None]:
            near = so_far[0]
            terms = held / jnp.maximum(count(near), 1)
            middle = lax.psum(terms.sum(along, where=near, keepdims=True), axis_name)
            reach = jnp.maximum(high - middle, middle - low)
            return (rows & (jnp.abs(held - middle) <= reach / share), reach), None

        # The first middles are pulled towards the spikes. A Python loop would compile this three times.
        shares = jnp.array([2, 10, _TIMES_THE_REST], x.dtype)
        (near, reach), _ = lax.scan(narrow, (rows | jnp.zeros_like(held, bool), high - low), shares)
        rest, total = extremes(held, near), count(rows)
        far, needed = total - count(near), jnp.where(rest.high > rest.low, least, ABSURD)
        found = (far > 0) & (far <= _LARGEST_SHARE * total) & (reach >= needed)
        return Range(jnp.where(found, rest.low, low), jnp.where(found, rest.high, high)), found.any()

    whole = extremes(x, rows)
    usual, _ = lax.while_loop(lambda now: now[1], peel, (whole, (whole.high - whole.low > least).any()))
    return Range(*(end.reshape(entries) for end in whole)), Range(*(end.reshape(entries) for end in usual))


def winsorized(
    x: Float[Array, "..."], valid: Bool[Array, "*batch"], axis_name: str, least: float = 0
) -> Float[Array, "..."]:
    """`x` with its spikes pulled in, for running statistics, which would never recover from one."""
    return jnp.clip(x, *usual_range(x, valid, axis_name, least)[1].widened())


def tempered(
    errors: Float[Array, "*batch"], valid: Bool[Array, "*batch"], axis_name: str, most: float = 100
) -> Float[Array, "*batch"]:
    """`errors`, scaled down until their root mean square is at `most` so many times their geometric mean.

    For normal errors that ratio is 1.9. One factor scales the errors on all devices, so the gradient keeps
    its direction, and a huge reward keeps its weight beside the others. Only the step is shorter: it cannot
    overflow, or fill Adam's averages for thousands of steps.
    """
    size = jnp.where(valid, jnp.abs(lax.stop_gradient(errors)), 0)
    counted, peak = size > 0, jnp.maximum(lax.pmax(size.max(), axis_name), jnp.finfo(size.dtype).tiny)
    sums = jnp.stack([counted, jnp.log(jnp.where(counted, size, 1)), jnp.square(size / peak)])
    count, logs, squares = lax.psum(sums.reshape(3, -1).sum(1), axis_name)
    count = jnp.maximum(count, 1)
    usual, spread = jnp.exp(logs / count), peak * jnp.sqrt(squares / count)
    return jnp.where(spread > most * usual, errors / spread * (most * usual), errors)
