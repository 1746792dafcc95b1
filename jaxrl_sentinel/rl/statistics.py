"""Means and variances over all devices: of one batch, and running."""

from typing import NamedTuple, Self

import chex
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, UInt32

from jaxrl_sentinel.rl.counter import Counter

_VARIANCE_FLOOR = 1e-8
_CLIP = 10.0


class Moments(NamedTuple):
    size: UInt32[Array, ""]
    mean: Float[Array, "*features"]
    variance: Float[Array, "*features"]


def moments(x: Float[Array, "..."], valid: Bool[Array, "*batch"], axis_name: str) -> Moments:
    """The moments of the valid samples on all devices, in two passes so that nothing cancels."""
    chex.assert_equal_shape_prefix([x, valid], valid.ndim)
    batch = tuple(range(valid.ndim))
    size = lax.psum(valid.sum(dtype=jnp.uint32), axis_name)
    valid = jnp.expand_dims(valid, range(valid.ndim, x.ndim))

    def average(values: Array) -> Array:
        return lax.psum(jnp.where(valid, values, 0).sum(batch), axis_name) / jnp.maximum(size, 1)

    mean = average(x)
    return Moments(size, mean, average(jnp.square(x - mean)))


class Normalizer(NamedTuple):
    """Running moments of everything seen so far."""

    seen: Counter
    mean: Float[Array, "*features"]
    variance: Float[Array, "*features"]

    @classmethod
    def create(cls, shape: tuple[int, ...], dtype: str = "float32") -> Self:
        return cls(Counter.of(), jnp.zeros(shape, dtype), jnp.ones(shape, dtype))

    def update(self, batch: Moments) -> "Normalizer":
        """The pairwise merge of Chan, Golub and LeVeque. No term is negative, so neither is the variance."""
        seen = self.seen.add(batch.size)
        new = batch.size / jnp.maximum(seen.as_float(), 1)
        shift = batch.mean - self.mean
        variance = (1 - new) * self.variance + new * batch.variance + (new * shift) * ((1 - new) * shift)
        return Normalizer(seen, self.mean + new * shift, variance)

    def normalize(self, x: Float[Array, "..."]) -> Float[Array, "..."]:
        return jnp.clip((x - self.mean) * lax.rsqrt(self.variance + _VARIANCE_FLOOR), -_CLIP, _CLIP)
