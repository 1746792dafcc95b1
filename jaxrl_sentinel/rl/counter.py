"""A 64-bit count held in two 32-bit words, because JAX has no 64-bit integers by default."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, UInt32


class Counter(NamedTuple):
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
