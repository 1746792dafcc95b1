"""Action spaces. Each knows the shape and bounds of an action, and the distribution that a policy draws from.

A *sample* is what a distribution gives. `bounded` makes it a choice counted from 0, or a vector in [-1, 1],
and `scaled` turns that into the action that the environment takes.
"""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float

from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.rl.distributions import (
    ILLEGAL,
    Categorical,
    ClippedGaussian,
    Distribution,
    MultiCategorical,
    TanhGaussian,
)

_NEAR_A_BOUND = 0.99


@dataclasses.dataclass(frozen=True)
class Continuous:
    """`size` numbers between `low` and `high`, whose shape they take. With no bounds, a vector in [-1, 1]."""

    size: int
    low: ArrayLike | None = None
    high: ArrayLike | None = None

    dtype, dtype_kinds = np.float32, "f"

    @property
    def sample_shape(self) -> tuple[int, ...]:
        return (self.size,)

    @property
    def policy_outputs(self) -> int:
        """A mean and a scale for each entry."""
        return 2 * self.size

    def distribution(self, outputs: Float[Array, "*B outputs"], squash: bool, noise: float) -> Distribution:
        """With `squash`, tanh brings a sample within its bounds, and `noise` multiplies its spread."""
        if squash:
            return TanhGaussian.from_outputs(outputs, noise)
        return ClippedGaussian.from_outputs(outputs)

    def bounded(self, sample: Array, squash: bool) -> Array:
        return jnp.tanh(sample) if squash else jnp.clip(sample, -1, 1)

    def scaled(self, action: Array) -> Array:
        if self.low is None:
            return action
        low, high = jnp.float32(self.low), jnp.float32(self.high)
        action = action.reshape(action.shape[:-1] + low.shape)
        return jnp.clip((low + high) / 2 + action * (high - low) / 2, low, high)

    def idle(self, batch: tuple[int, ...] = (), dtype: str = "float32") -> Array:
        """Actions that the environment accepts, for when no policy gives any."""
        return self.scaled(jnp.zeros((*batch, self.size), dtype))

    def spanning(self, numbers: np.ndarray) -> np.ndarray:
        """The actions for numbers in [-1, 1], which have a sample's shape after any leading axes."""
        return np.asarray(self.scaled(jnp.asarray(numbers, jnp.float32)))

    def saturation(self, actions: Float[Array, "T B ..."]) -> Float[Array, "entries"]:
        """For each entry of these scaled actions, the share that is at a bound."""
        low, high = (self.scaled(jnp.full(self.size, x)) for x in (-_NEAR_A_BOUND, _NEAR_A_BOUND))
        return ((actions < low) | (actions > high)).mean((0, 1), dtype=jnp.float32).ravel()

    def least_entropy(self, spread: float, share: float) -> float:
        """That of a Gaussian with this `spread`."""
        return self.size * math.log(spread * math.sqrt(2 * math.pi * math.e))

    def plain_bounds(self, owner: str) -> tuple[ArrayLike | None, ArrayLike | None]:
        """`low` and `high` as lists with a value for each entry, or as None if neither was given."""
        if self.low is None and self.high is None:
            return None, None
        low = np.asarray(-1 if self.low is None else self.low, np.float32)
        high = np.asarray(1 if self.high is None else self.high, np.float32)
        shape = np.broadcast_shapes(low.shape, high.shape) or (self.size,)
        if math.prod(shape) != self.size or not (np.isfinite(high - low) & (low <= high)).all():
            raise UsageError(
                f"{owner}.spec must have finite bounds, with low below high, for each of its {self.size} "
                f"actions. It has {self.low} and {self.high}."
            )
        return np.broadcast_to(low, shape).tolist(), np.broadcast_to(high, shape).tolist()


@dataclasses.dataclass(frozen=True)
class Discrete:
    """One of `size` choices, which the environment counts from `low`. The methods are as above."""

    size: int
    low: ArrayLike | None = None
    high: ArrayLike | None = None

    dtype, dtype_kinds, sample_shape = np.int32, "iu", ()

    @property
    def policy_outputs(self) -> int:
        """A logit for each choice."""
        return self.size

    def distribution(self, outputs: Float[Array, "*B outputs"], squash: bool, noise: float) -> Distribution:
        return Categorical(outputs)

    def bounded(self, sample: Array, squash: bool) -> Array:
        return sample

    def scaled(self, action: Array) -> Array:
        return action if self.low is None else action + self.low

    def idle(self, batch: tuple[int, ...] = (), dtype: str = "float32") -> Array:
        return self.scaled(jnp.zeros(batch, jnp.int32))

    def spanning(self, numbers: np.ndarray) -> np.ndarray:
        choices = np.minimum((numbers + 1) / 2 * self.size, self.size - 1)
        return np.asarray(self.scaled(jnp.asarray(choices, jnp.int32)))

    def saturation(self, actions: Array) -> Float[Array, "entries"]:
        return jnp.zeros(0, jnp.float32)

    def least_entropy(self, spread: float, share: float) -> float:
        """This `share` of the entropy of a uniform choice."""
        return share * math.log(self.size)

    def plain_bounds(self, owner: str) -> tuple[ArrayLike | None, ArrayLike | None]:
        return self.low, self.high


@dataclasses.dataclass(frozen=True)
class MultiDiscrete:
    """Several choices, each among one of the `sizes`. The environment counts from `low`, in its shape."""

    sizes: tuple[int, ...]
    low: ArrayLike | None = None
    high: ArrayLike | None = None

    dtype, dtype_kinds = np.int32, "iu"

    @property
    def sample_shape(self) -> tuple[int, ...]:
        return (len(self.sizes),)

    @property
    def policy_outputs(self) -> int:
        """The logits of each part, end to end."""
        return sum(self.sizes)

    def distribution(self, outputs: Float[Array, "*B outputs"], squash: bool, noise: float) -> Distribution:
        parts = jnp.split(outputs, np.cumsum(self.sizes)[:-1], axis=-1)
        return MultiCategorical(tuple(map(Categorical, parts)))

    def bounded(self, sample: Array, squash: bool) -> Array:
        return sample

    def scaled(self, action: Array) -> Array:
        if self.low is None:
            return action
        low = np.asarray(self.low, np.int32)
        return action.reshape(action.shape[:-1] + low.shape) + low

    def idle(self, batch: tuple[int, ...] = (), dtype: str = "float32") -> Array:
        return self.scaled(jnp.zeros((*batch, len(self.sizes)), jnp.int32))

    def spanning(self, numbers: np.ndarray) -> np.ndarray:
        choices = np.minimum((numbers + 1) / 2 * self.sizes, np.subtract(self.sizes, 1))
        return np.asarray(self.scaled(jnp.asarray(choices, jnp.int32)))

    def saturation(self, actions: Array) -> Float[Array, "entries"]:
        return jnp.zeros(0, jnp.float32)

    def least_entropy(self, spread: float, share: float) -> float:
        return share * sum(map(math.log, self.sizes))

    def plain_bounds(self, owner: str) -> tuple[ArrayLike | None, ArrayLike | None]:
        if self.low is not None and np.size(self.low) != len(self.sizes):
            raise UsageError(f"{owner}.spec.low must have a value for each of the {len(self.sizes)} choices.")
        return np.asarray(self.low).tolist(), np.asarray(self.high).tolist()


@dataclasses.dataclass(frozen=True)
class Joint(MultiDiscrete):
    """Several choices that are drawn as one, among all their combinations, so that a mask can name each.

    A sample counts the combinations in the order of a C array. The environment still takes the parts.
    """

    @property
    def sample_shape(self) -> tuple[int, ...]:
        return ()

    @property
    def policy_outputs(self) -> int:
        return math.prod(self.sizes)

    def distribution(self, outputs: Float[Array, "*B outputs"], squash: bool, noise: float) -> Distribution:
        return Categorical(outputs)

    def scaled(self, action: Array) -> Array:
        # With `lax.div` alone, which the ONNX export has.
        parts, rest = [], jnp.asarray(action, jnp.int32)
        for size in reversed(self.sizes):
            whole, rest = rest, lax.div(rest, jnp.int32(size))
            parts.append(whole - rest * size)
        return super().scaled(jnp.stack(parts[::-1], -1))

    def idle(self, batch: tuple[int, ...] = (), dtype: str = "float32") -> Array:
        return self.scaled(jnp.zeros(batch, jnp.int32))

    def spanning(self, numbers: np.ndarray) -> np.ndarray:
        """The numbers have an entry for each part."""
        return MultiDiscrete(self.sizes, self.low, self.high).spanning(numbers)


ActionSpace = Continuous | Discrete | MultiDiscrete


def masked(logits: Float[Array, "*B outputs"], mask: Bool[Array, "*B outputs"] | None) -> Array:
    """A part with no legal choice becomes uniform, so that an episode's last observation stays finite."""
    return logits if mask is None else jnp.where(mask, logits, ILLEGAL)
