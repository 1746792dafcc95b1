"""What a step measures beside its metrics, so that the host can tell when a finite run is sick."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxrl_sentinel.algorithms.axis import AXIS, call_mapped
from jaxrl_sentinel.algorithms.rollout import Batch
from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.envs.base import Spec
from jaxrl_sentinel.rl.spikes import ABSURD, Range, usual_range
from jaxrl_sentinel.rl.statistics import moments


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ByLeaf:
    """A number for each leaf of a pytree, as one array."""

    values: Float[Array, "leaves"]
    paths: tuple[str, ...] = dataclasses.field(metadata={"static": True})


class Spike(NamedTuple):
    """The largest in a batch."""

    entries: Int[Array, ""]
    """How many entries had one."""
    entry: Int[Array, ""]
    value: Float[Array, ""]
    usual: Range


def of_experience(batch: Batch) -> dict[str, PyTree]:
    """The usual range of the reward, of termination and of each entry of a vector observation; and spikes."""
    valid = batch.valid
    obs = jnp.zeros((*valid.shape, 0)) if batch.obs.dtype == jnp.uint8 else batch.obs
    columns = [batch.reward[..., None], batch.terminated[..., None], lax.collapse(obs[..., None], 2)]
    table = jnp.concatenate(columns, axis=-1, dtype=batch.reward.dtype)
    whole, usual = (jnp.stack(each) for each in usual_range(table, valid, AXIS, least=ABSURD))
    found = {
        "ranges": usual if obs.ndim == 3 else usual[:, :2],
        "reward_spike": _largest_spike(whole[:, :1], usual[:, :1]),
    }
    if obs.size:
        found["observation_spike"] = _largest_spike(whole[:, 2:], usual[:, 2:])
    return found


def _largest_spike(whole: Float[Array, "2 E"], usual: Float[Array, "2 E"]) -> Spike:
    beyond = jnp.abs(whole - usual)
    side, entry = jnp.unravel_index(beyond.argmax(), beyond.shape)
    return Spike(beyond.any(0).sum(), entry, whole[side, entry], Range(*usual[:, entry]))


def of_gradients(gradients: PyTree) -> dict[str, PyTree]:
    """The largest entry of each leaf. All devices must hold the same gradients."""
    leaves = jax.tree.leaves_with_path(gradients)
    sizes = jnp.stack([jnp.abs(leaf).max(initial=0) for _, leaf in leaves])
    return {"gradients": ByLeaf(sizes, tuple(jax.tree_util.keystr(path) for path, _ in leaves))}


def of_actions(actions: Array, spec: Spec) -> dict[str, PyTree]:
    """For each entry of these `[T, B]` actions, as the environment takes them, the share at a bound."""
    return {"saturated": lax.pmean(spec.actions.saturation(actions), AXIS)}


def explained_variance(values: PyTree, targets: Array, valid: Array) -> Float[Array, ""]:
    """1 for a perfect value function, and 0 for a constant one. Targets that are all the same give 1."""
    both = lax.stop_gradient(jnp.stack([targets - values, targets], axis=-1))
    error, spread = call_mapped(lambda: moments(both, valid, AXIS)).variance
    return 1 - jnp.where(spread > 0, jnp.minimum(error, 1e3 * spread), 0) / jnp.where(spread > 0, spread, 1)
