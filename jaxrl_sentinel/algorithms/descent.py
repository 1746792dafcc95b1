"""Minibatch gradient descent across devices, keeping the diagnostics that the audit needs."""

import math
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Int, PRNGKeyArray

from jaxrl_sentinel.algorithms import signs
from jaxrl_sentinel.algorithms.audited import with_metrics
from jaxrl_sentinel.algorithms.axis import AXIS, as_varying, average
from jaxrl_sentinel.algorithms.rollout import split_each
from jaxrl_sentinel.algorithms.state import Diagnostics
from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.envs.rarely import rarely
from jaxrl_sentinel.rl.gradients import clip_by_global_norm
from jaxrl_sentinel.sentinel.audit import fingerprint, nonfinite_sum
from jaxrl_sentinel.sentinel.probe import probe

Loss = Callable[[PyTree, PyTree], tuple[Array, dict[str, Array]]]
"""`loss(params, minibatch)` gives this device's mean loss, and metrics."""

Point = tuple[PyTree, optax.OptState]
"""Parameters, and their optimiser's state."""


def minibatch_indices(keys: PRNGKeyArray, length: int, count: int) -> Int[Array, "count size"]:
    """Deals a `[length, B]` batch, flattened, into `count` random minibatches. `keys` is `[B]`.

    Transitions are shuffled within the smallest groups of neighbouring environments that `count` divides.
    No group spans two devices, so the minibatches are the same on any number of them.
    """
    group = count // math.gcd(count, length)
    positions = jnp.arange(length * len(keys)).reshape(length, -1).T.reshape(-1, group * length)
    shuffled = jax.vmap(jax.random.permutation)(keys[::group], positions)
    return shuffled.reshape(len(positions), count, -1).swapaxes(0, 1).reshape(count, -1)


def shuffled_epochs(keys: PRNGKeyArray, length: int, count: int, epochs: int) -> Int[Array, "all size"]:
    """`minibatch_indices` for one epoch after another."""
    each = jax.vmap(lambda keys: minibatch_indices(keys, length, count))(split_each(keys, epochs))
    return lax.collapse(each, 0, 2)


def apply(
    optimizer: optax.GradientTransformation, start: Point, gradients: PyTree, **extra: Any
) -> tuple[Point, Diagnostics]:
    """Gives the optimiser gradients that every device agrees on, and `extra` arguments if it takes any."""
    (params, opt_state), optimizer = start, optax.with_extra_args_support(optimizer)
    updates, opt_state = optimizer.update(gradients, opt_state, params, **extra)
    updates = probe(updates, "optimiser")
    norm = optax.tree.norm(updates)
    return (optax.apply_updates(params, updates), opt_state), Diagnostics(
        metrics={"update_norm": norm},
        stages=OrderedDict(updates=_nonfinite_sum_given(norm, updates)),
        fingerprints=OrderedDict(
            [("averaged gradients", fingerprint(gradients)), ("optimiser", fingerprint((updates, opt_state)))]
        ),
    )


def descend_once(
    loss: Loss, optimizer: optax.GradientTransformation, max_grad_norm: float, start: Point, minibatch: PyTree
) -> tuple[Point, Diagnostics]:
    """Averages the gradients, clips them, and takes one step. The metrics are still this device's own."""

    def objective(params: PyTree) -> tuple[Array, dict[str, Array]]:
        return with_metrics(loss(params, minibatch), "loss", "the total")

    (value, metrics), own = jax.value_and_grad(objective, has_aux=True)(as_varying(start[0]))
    averaged = average(own)
    clipped, norm = _clipped(averaged, max_grad_norm)
    end, found = apply(optimizer, start, clipped, metrics=metrics)
    return end, found._replace(
        metrics={"total_loss": value, "grad_norm": norm} | found.metrics | metrics,
        stages=OrderedDict(loss=nonfinite_sum(value), gradients=_nonfinite_sum_given(norm, own))
        | found.stages,
        signs=signs.of_gradients(averaged),
    )


def descend(
    loss: Loss,
    optimizer: optax.GradientTransformation,
    max_grad_norm: float,
    start: Point,
    samples: PyTree,
    indices: Int[Array, "minibatches size"],
) -> tuple[Point, Diagnostics]:
    """Takes an optimiser step for each row of `indices`."""

    def step(point: Point, rows: Array) -> tuple[Point, Diagnostics]:
        return descend_once(loss, optimizer, max_grad_norm, point, jax.tree.map(lambda x: x[rows], samples))

    end, found = lax.scan(step, start, indices)
    return end, combined(found)


def combined(found: Diagnostics) -> Diagnostics:
    """From the stacked results of `descend_once` in a scan."""
    metrics = average(jax.tree.map(jnp.mean, found.metrics))
    sizes = jax.tree.map(lambda x: x.mean(0), found.signs)
    return Diagnostics(metrics, _first_fault(found.stages), found.fingerprints, sizes)


def after_normalizer(normalizer: PyTree, found: Diagnostics) -> Diagnostics:
    """With the normaliser's update as the first stage."""
    return found._replace(
        stages=nonfinite_sum(OrderedDict(normalizer=normalizer)) | found.stages,
        fingerprints=OrderedDict(normaliser=fingerprint(normalizer)) | found.fingerprints,
    )


def _clipped(gradients: PyTree, limit: float) -> tuple[PyTree, Array]:
    """The clipped gradients, and their norm before clipping.

    A policy and a value function that share no weights are clipped apart. Otherwise the value's error after a
    large reward would leave the policy no step, in the very update that it has most to learn from.
    """
    if not (isinstance(gradients, dict) and gradients.keys() == {"policy", "value"}):
        return clip_by_global_norm(gradients, limit)
    policy, policy_norm = clip_by_global_norm(gradients["policy"], limit)
    value, value_norm = clip_by_global_norm(gradients["value"], limit)
    return {"policy": policy, "value": value}, jnp.hypot(policy_norm, value_norm)


def _nonfinite_sum_given(norm: Array, tree: PyTree) -> PyTree:
    """`nonfinite_sum(tree)`, for a tree that must be finite if `norm` is. A CPU then skips reading it.

    A GPU would stall on the branch.
    """
    if jax.default_backend() != "cpu":
        return nonfinite_sum(tree)
    zeros = jax.tree.map(lambda leaf: jnp.zeros_like(leaf, jnp.float32, shape=()), tree)
    return rarely(~jnp.isfinite(norm), lambda: nonfinite_sum(tree), zeros)


def _first_fault(stages: OrderedDict[str, PyTree]) -> OrderedDict[str, PyTree]:
    """Keeps the first bad minibatch. By the next one the NaN is everywhere, which hides who made it."""
    bad = (jnp.stack(jax.tree.leaves(stages)) != 0).sum(0)
    first = jnp.argmax(lax.psum(bad, AXIS) > 0)
    return jax.tree.map(lambda x: x[first], stages)
