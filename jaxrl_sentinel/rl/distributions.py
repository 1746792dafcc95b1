"""Action distributions. A *sample* is what `log_prob` scores; an *action* is what the environment gets."""

import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

_MIN_SCALE = 1e-3
ILLEGAL = -1e20
"""The logit of a masked choice. Its probability is zero, and unlike -inf it leaves any loss finite."""
_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(8)
_ONE_AND_NODE = np.vander(_NODES, 2, increasing=True)


class Gaussian(NamedTuple):
    """A diagonal Gaussian, whose samples are the actions."""

    loc: Float[Array, "*B A"]
    scale: Float[Array, "*B A"]

    def sample(self, key: PRNGKeyArray) -> Float[Array, "*B A"]:
        return self.loc + self.scale * jax.random.normal(key, self.loc.shape, self.loc.dtype)

    def mode(self) -> Float[Array, "*B A"]:
        return self.loc

    def action(self, sample: Float[Array, "*B A"]) -> Float[Array, "*B A"]:
        return sample

    def log_prob(self, sample: Float[Array, "*B A"]) -> Float[Array, "*B"]:
        return jax.scipy.stats.norm.logpdf(sample, self.loc, self.scale).sum(-1)

    def entropy(self) -> Float[Array, "*B"]:
        return (0.5 * math.log(2 * math.pi * math.e) + jnp.log(self.scale)).sum(-1)


class ClippedGaussian(Gaussian):
    """A diagonal Gaussian whose samples are clipped to [-1, 1] on their way to the environment."""

    @classmethod
    def from_outputs(cls, outputs: Float[Array, "*B 2*A"]) -> Self:
        loc, log_scale = jnp.split(outputs, 2, axis=-1)
        return cls(loc, jnp.exp(log_scale) + _MIN_SCALE)

    def action(self, sample: Float[Array, "*B A"]) -> Float[Array, "*B A"]:
        return jnp.clip(sample, -1, 1)


class TanhGaussian(Gaussian):
    """A diagonal Gaussian squashed into [-1, 1].

    Samples are kept unsquashed: tanh rounds to 1 from about 9 up, where its inverse is infinite.
    """

    @classmethod
    def from_outputs(cls, outputs: Float[Array, "*B 2*A"], noise: float = 1.0) -> Self:
        loc, raw_scale = jnp.split(outputs, 2, axis=-1)
        return cls(loc, noise * jax.nn.softplus(raw_scale) + _MIN_SCALE)

    def action(self, sample: Float[Array, "*B A"]) -> Float[Array, "*B A"]:
        return jnp.tanh(sample)

    def log_prob(self, sample: Float[Array, "*B A"]) -> Float[Array, "*B"]:
        z = (sample - self.loc) / self.scale
        gaussian = -0.5 * (jnp.square(z) + math.log(2 * math.pi)) - jnp.log(self.scale)
        return (gaussian - _log_tanh_slope(sample)).sum(-1)

    def entropy(self) -> Float[Array, "*B"]:
        """The squashing term has no closed form. Gauss-Hermite quadrature needs no key and adds no noise."""
        rows, weights = (jnp.asarray(x, self.loc.dtype) for x in (_ONE_AND_NODE, _WEIGHTS / _WEIGHTS.sum()))
        # `loc + node * scale`. As a sum, XLA would compute the scale again for each node, without SIMD.
        points = jnp.tensordot(rows, jnp.stack(jnp.broadcast_arrays(*self)), 1, precision="highest")
        gaussian = 0.5 * math.log(2 * math.pi * math.e) + jnp.log(self.scale)
        return (gaussian + jnp.tensordot(weights, _log_tanh_slope(points), 1)).sum(-1)


class Categorical(NamedTuple):
    """A choice of one among `A` actions."""

    logits: Float[Array, "*B A"]

    def sample(self, key: PRNGKeyArray) -> Int[Array, "*B"]:
        return jax.random.categorical(key, self.logits)

    def mode(self) -> Int[Array, "*B"]:
        return self.logits.argmax(-1)

    def action(self, sample: Int[Array, "*B"]) -> Int[Array, "*B"]:
        return sample

    def log_prob(self, sample: Int[Array, "*B"]) -> Float[Array, "*B"]:
        chosen = sample[..., None] == jnp.arange(self.logits.shape[-1])
        return jnp.where(chosen, jax.nn.log_softmax(self.logits), 0).sum(-1)

    def entropy(self) -> Float[Array, "*B"]:
        log_p = jax.nn.log_softmax(self.logits)
        return -(jnp.exp(log_p) * jnp.where(jnp.isneginf(log_p), 0, log_p)).sum(-1)


class MultiCategorical(NamedTuple):
    """Several independent choices, along the last axis of a sample."""

    parts: tuple[Categorical, ...]

    def sample(self, key: PRNGKeyArray) -> Int[Array, "*B parts"]:
        keys = jax.random.split(key, len(self.parts))
        return jnp.stack([part.sample(key) for part, key in zip(self.parts, keys, strict=True)], -1)

    def mode(self) -> Int[Array, "*B parts"]:
        return jnp.stack([part.mode() for part in self.parts], -1)

    def action(self, sample: Int[Array, "*B parts"]) -> Int[Array, "*B parts"]:
        return sample

    def log_prob(self, sample: Int[Array, "*B parts"]) -> Float[Array, "*B"]:
        return jnp.stack([part.log_prob(sample[..., i]) for i, part in enumerate(self.parts)]).sum(0)

    def entropy(self) -> Float[Array, "*B"]:
        return jnp.stack([part.entropy() for part in self.parts]).sum(0)


Distribution = Gaussian | Categorical | MultiCategorical


def _log_tanh_slope(x: Array) -> Array:
    """log(1 - tanh(x)²), in a form that stays finite where tanh saturates."""
    return 2 * (math.log(2) - jnp.abs(x) - jnp.log(1 + jnp.exp(-2 * jnp.abs(x))))
