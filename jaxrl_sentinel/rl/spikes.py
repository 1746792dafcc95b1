"""Finds values that are finite, but rare and vastly larger than the rest of their batch."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

_TIMES_THE_REST, _MARGIN = 100, 10
_RARE, _UNCOMMON = 1 / 50, 1 / 4


class Distances(NamedTuple):
    """How far from the middle of its batch a value must be, to be a spike."""

    if_rare: float
    if_uncommon: float
    """A simulator that has blown up may stay so until its episode ends."""
    among_zeros: float
    """There, a value is more likely a sensor that has fired."""


class Range(NamedTuple):
    low: Float[Array, "E"]
    high: Float[Array, "E"]

    @property
    def size(self) -> Float[Array, "E"]:
        return jnp.maximum(jnp.abs(self.low), jnp.abs(self.high))

    def widened(self) -> "Range":
        """So that a value which is clipped to it still stands out."""
        width = self.high - self.low
        margin = jnp.where(width > 0, _MARGIN * width, jnp.maximum(self.size, 1))
        return Range(self.low - margin, self.high + margin)


def usual_range(
    x: Float[Array, "N E"], valid: Bool[Array, "N"], least: Distances, axis_name: str
) -> tuple[Range, Range]:
    """Of each of `E` entries over all devices: the whole range, and the range without its spikes.

    A spike is 100 times as far from the middle of the batch as three quarters of the batch, or more, are.
    """
    rows = valid[:, None]

    def extremes(x: Array, among: Array) -> Range:
        ends = jnp.stack(
            [(-x).max(0, where=among, initial=-jnp.inf), x.max(0, where=among, initial=-jnp.inf)]
        )
        low, high = lax.pmax(ends, axis_name)
        return Range(*(jnp.where(jnp.isfinite(end), end, 0) for end in (-low, high)))

    def count(among: Array) -> Array:
        return lax.psum(among.sum(0), axis_name)

    def peel(before: tuple[Range, Array]) -> tuple[Range, Array]:
        """Spikes of very different sizes come off one size at a time."""
        (low, high), near = before[0], rows
        held = jnp.clip(x, low, high)
        for share in (2, _TIMES_THE_REST):  # the first middle is pulled towards the spikes
            middle = lax.psum((held / jnp.maximum(count(near), 1)).sum(0, where=near), axis_name)
            reach = jnp.maximum(high - middle, middle - low)
            near = rows & (jnp.abs(held - middle) <= reach / share)
        rest, total = extremes(held, near), count(rows)
        far = total - count(near)
        needed = jnp.where(far <= jnp.ceil(_RARE * total), least.if_rare, least.if_uncommon)
        found = (far <= _UNCOMMON * total) & (reach >= jnp.where(rest.size > 0, needed, least.among_zeros))
        return Range(jnp.where(found, rest.low, low), jnp.where(found, rest.high, high)), found.any()

    whole = extremes(x, rows)
    return whole, lax.while_loop(
        lambda now: now[1], peel, (whole, (whole.high - whole.low >= min(least)).any())
    )[0]
