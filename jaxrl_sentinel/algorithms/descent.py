"""Minibatch gradient descent across devices, keeping the evidence that the audit needs."""

import math
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Int, PRNGKeyArray

from jaxrl_sentinel.algorithms.state import AXIS
from jaxrl_sentinel.rl.clipping import clip_by_global_norm
from jaxrl_sentinel.sentinel.fingerprint import fingerprint, residue
from jaxrl_sentinel.sentinel.probe import probe

Loss = Callable[[Any, Any], tuple[Array, dict[str, Array]]]
"""`loss(params, minibatch)` gives this device's mean loss, and metrics."""


class Evidence(NamedTuple):
    """See the fields of the same names in `Proposal`."""

    metrics: dict[str, Array]
    stages: OrderedDict[str, Any]
    trail: OrderedDict[str, Array]


def minibatch_indices(keys: PRNGKeyArray, length: int, count: int) -> Int[Array, "count size"]:
    """Deals a `[length, B]` batch, flattened, into `count` random minibatches. `keys` is `[B]`.

    Transitions are shuffled within the smallest groups of neighbouring environments that `count` divides.
    No group spans two devices, so the minibatches are the same on any number of them.
    """
    group = count // math.gcd(count, length)
    positions = jnp.arange(length * len(keys)).reshape(length, -1).T.reshape(-1, group * length)
    shuffled = jax.vmap(jax.random.permutation)(keys[::group], positions)
    return shuffled.reshape(len(positions), count, -1).swapaxes(0, 1).reshape(count, -1)


def average(gradients: Any) -> Any:
    """The mean over devices, as one collective."""
    flat, unravel = ravel_pytree(gradients)
    return unravel(lax.pmean(flat, AXIS))


def descend(
    loss: Loss,
    optimizer: optax.GradientTransformation,
    max_grad_norm: float,
    start: tuple[Any, optax.OptState],
    samples: Any,
    indices: Int[Array, "minibatches size"],
) -> tuple[tuple[Any, optax.OptState], Evidence]:
    """Takes an optimiser step for each row of `indices`. `start` is the parameters and optimiser state."""

    def step(carry: tuple[Any, optax.OptState], rows: Array) -> tuple[tuple[Any, optax.OptState], Evidence]:
        params, opt_state = carry
        minibatch = jax.tree.map(lambda x: x[rows], samples)
        # Where shard_map tracks replication, it would otherwise sum the gradients over devices by itself.
        own_params = lax.pcast(params, AXIS, to="varying")
        (value, metrics), own_gradients = jax.value_and_grad(loss, has_aux=True)(own_params, minibatch)
        gradients = average(own_gradients)
        clipped, norm = clip_by_global_norm(gradients, max_grad_norm)
        updates, opt_state = optimizer.update(clipped, opt_state, params)
        updates = probe(updates, "optimiser")
        evidence = Evidence(
            metrics={
                "total_loss": value,
                "grad_norm": norm,
                "update_norm": optax.tree.norm(updates),
                **metrics,
            },
            stages=residue(OrderedDict(loss=value, gradients=own_gradients, updates=updates)),
            trail=OrderedDict(
                [
                    ("averaged gradients", fingerprint(gradients)),
                    ("optimiser", fingerprint((updates, opt_state))),
                ]
            ),
        )
        return (optax.apply_updates(params, updates), opt_state), evidence

    end, evidence = lax.scan(step, start, indices)
    metrics = lax.pmean(jax.tree.map(jnp.mean, evidence.metrics), AXIS)
    return end, Evidence(metrics, _first_fault(evidence.stages), evidence.trail)


def _first_fault(stages: OrderedDict[str, Any]) -> OrderedDict[str, Any]:
    """Keeps the first bad minibatch. By the next one the NaN is everywhere, which hides who made it."""
    bad = (jnp.stack(jax.tree.leaves(stages)) != 0).sum(0)
    first = jnp.argmax(lax.psum(bad, AXIS) > 0)
    return jax.tree.map(lambda x: x[first], stages)
