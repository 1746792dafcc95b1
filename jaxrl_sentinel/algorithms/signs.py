"""What a step measures beside its metrics, so that the host can tell when a finite run is sick."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxrl_sentinel.algorithms.axis import AXIS, call_mapped
from jaxrl_sentinel.algorithms.rollout import Batch
from jaxrl_sentinel.envs.base import Spec
from jaxrl_sentinel.rl.statistics import moments

_NEAR_A_BOUND = 0.99


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ByLeaf:
    """A number for each leaf of a pytree, as one array."""

    values: Float[Array, "leaves"]
    paths: tuple[str, ...] = dataclasses.field(metadata={"static": True})


def of_experience(batch: Batch) -> dict[str, Any]:
    """The extremes of the reward, of termination, and of each entry of a vector observation."""
    obs, reward, terminated, valid = batch.obs, batch.reward, batch.terminated, batch.valid
    vectors = obs if obs.ndim == 3 and obs.dtype != jnp.uint8 else jnp.zeros((*valid.shape, 0))
    parts = [x.astype(reward.dtype) for x in (reward[..., None], terminated[..., None], vectors)]
    low = jnp.concatenate([x.min((0, 1), where=valid[..., None], initial=jnp.inf) for x in parts])
    high = jnp.concatenate([x.max((0, 1), where=valid[..., None], initial=-jnp.inf) for x in parts])
    extremes = lax.pmax(jnp.stack([-low, high]), AXIS)
    return {"ranges": jnp.where(jnp.isfinite(extremes), extremes, 0) * jnp.array([[-1], [1]])}


def of_gradients(gradients: Any) -> dict[str, Any]:
    """The largest entry of each leaf. All devices must hold the same gradients."""
    leaves = jax.tree.leaves_with_path(gradients)
    sizes = jnp.stack([jnp.abs(leaf).max(initial=0) for _, leaf in leaves])
    return {"gradients": ByLeaf(sizes, tuple(jax.tree_util.keystr(path) for path, _ in leaves))}


def of_actions(actions: Float[Array, "T B ..."], spec: Spec) -> dict[str, Any]:
    """For each entry of a continuous action, as the environment takes it, the share that is at a bound."""
    low, high = (spec.scaled(jnp.full(spec.action_size, x)) for x in (-_NEAR_A_BOUND, _NEAR_A_BOUND))
    share = ((actions < low) | (actions > high)).mean((0, 1), dtype=jnp.float32)
    return {"saturated": lax.pmean(share.ravel(), AXIS)}


def explained_variance(values: Any, targets: Array, valid: Array) -> Float[Array, ""]:
    """1 for a perfect value function, and 0 for a constant one. Targets that are all the same give 1."""
    both = lax.stop_gradient(jnp.stack([targets - values, targets], axis=-1))
    error, spread = call_mapped(lambda: moments(both, valid, AXIS)).variance
    return 1 - jnp.where(spread > 0, jnp.minimum(error, 1e3 * spread), 0) / jnp.where(spread > 0, spread, 1)
