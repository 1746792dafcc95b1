"""Counts, means and variances over all devices: of one batch, and running."""

from typing import NamedTuple, Self

import chex
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, UInt32

from jaxrl_sentinel.rl.spikes import winsorized


class Counter(NamedTuple):
    """A 64-bit count held in two 32-bit words, because JAX has no 64-bit integers by default."""

    high: UInt32[Array, ""]
    low: UInt32[Array, ""]

    @classmethod
    def of(cls, count: int = 0) -> Self:
        return cls(*map(jnp.uint32, divmod(count, 2**32)))

    def add(self, amount: ArrayLike) -> "Counter":
        """`amount` is below 2**32."""
        low = self.low + jnp.asarray(amount, jnp.uint32)
        return Counter(self.high + (low < self.low), low)

    def as_float(self) -> Float[Array, ""]:
        return self.high.astype(jnp.float32) * 2.0**32 + self.low.astype(jnp.float32)

    def __int__(self) -> int:
        return (int(self.high) << 32) + int(self.low)


_VARIANCE_FLOOR, _CONSTANT = 1e-8, 1e-12
_KNEE = 3.0
"""Standard deviations, beyond which a value is in the tail."""
_TAIL_WIDTH = 10.0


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


class Tail(NamedTuple):
    """Of each feature, the values that were beyond the knee."""

    size: Float[Array, "*features"]
    log_excess: Float[Array, "*features"]
    """The mean logarithm of how far beyond it they were."""


class Normalizer(NamedTuple):
    """Running moments of everything seen so far."""

    seen: Counter
    mean: Float[Array, "*features"]
    variance: Float[Array, "*features"]
    tail: Tail | None = None

    @classmethod
    def create(cls, shape: tuple[int, ...], dtype: str = "float32", with_tail: bool = False) -> Self:
        zeros = jnp.zeros(shape, dtype)
        return cls(Counter.of(), zeros, jnp.ones(shape, dtype), Tail(zeros, zeros) if with_tail else None)

    def update(self, batch: Moments) -> "Normalizer":
        """The pairwise merge of Chan, Golub and LeVeque. No term is negative, so neither is the variance."""
        seen = self.seen.add(batch.size)
        new = batch.size / jnp.maximum(seen.as_float(), 1)
        shift = batch.mean - self.mean
        variance = (1 - new) * self.variance + new * batch.variance + (new * shift) * ((1 - new) * shift)
        return self._replace(seen=seen, mean=self.mean + new * shift, variance=variance)

    def observe(self, x: Float[Array, "..."], valid: Bool[Array, "*batch"], axis_name: str) -> "Normalizer":
        """Adds the valid samples of all devices. A spike counts for little, except in the tail."""
        after = self.update(moments(winsorized(x, valid, axis_name), valid, axis_name))
        if self.tail is None:
            return after
        excess = jnp.abs(x - after.mean) - _KNEE * after._std
        beyond = jnp.expand_dims(valid, range(valid.ndim, x.ndim)) & (excess > 0)
        terms = beyond.astype(x.dtype), jnp.log(jnp.where(beyond, excess, 1))
        count, logs = lax.psum(jnp.stack([term.sum(range(valid.ndim)) for term in terms]), axis_name)
        size, mean = self.tail.size + count, self.tail.log_excess
        return after._replace(tail=Tail(size, mean + (logs - count * mean) / jnp.maximum(size, 1)))

    def clipped(self, x: Float[Array, "..."], limit: float) -> Float[Array, "..."]:
        """Standardises `x`, and clips it at ±`limit`, beyond which all values look alike."""
        return jnp.clip((x - self.mean) * lax.rsqrt(self.variance + _VARIANCE_FLOOR), -limit, limit)

    def normalize(self, x: Float[Array, "..."]) -> Float[Array, "..."]:
        """Standardises `x`, and compresses what is beyond three standard deviations. The order is kept.

        The tail has a scale of its own. So if a sensor reads noise near 1 and now and then a force of 600 to
        3,000, a network can tell the forces apart as well as the noise; and no float32 gives more than 15.
        """
        z = (x - self.mean) * (1 / self._std)
        excess = jnp.clip(jnp.abs(z) - _KNEE, 0, jnp.finfo(z.dtype).max)
        usual = jnp.zeros_like(self.mean)
        if self.tail is not None:
            usual = jnp.where(self.tail.size > 0, jnp.exp(self.tail.log_excess) / self._std, 0)
        scale = jnp.maximum(usual, _TAIL_WIDTH)
        # The first term levels off. The second keeps apart what is far above or below the tail's scale.
        compressed = _TAIL_WIDTH * (1 - 1 / (1 + excess / scale)) + jnp.log(1 + jnp.log(1 + excess)) / 4
        return jnp.where(excess > 0, jnp.sign(z) * (_KNEE + compressed), z)

    @property
    def _std(self) -> Float[Array, "*features"]:
        """A feature that has never varied keeps its own units, so that its first change is no shock."""
        return jnp.where(self.variance < _CONSTANT, 1, jnp.sqrt(self.variance + _VARIANCE_FLOOR))
