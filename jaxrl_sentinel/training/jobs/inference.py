"""The policy as the host calls it, once for each arrival."""

import copy
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxrl_sentinel.algorithms.base import Algorithm
from jaxrl_sentinel.algorithms.policy import initial_carries, reset_carries
from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.envs.rows import finite_rows, select_rows
from jaxrl_sentinel.errors import UsageError


class Decision(NamedTuple):
    sample: PyTree
    log_prob: PyTree
    """Not finite if the policy was not."""
    action: PyTree
    """Always finite: where the policy's was not, this is a stand-in that the environment accepts."""
    carry: PyTree
    """The policy's, before it acted."""
    next_carry: PyTree


def one_step(algorithm: Algorithm, learner: PyTree) -> dict[str, Any]:
    """The shapes of what a trajectory records of the policy at each step."""

    def record(learner: PyTree) -> dict[str, Any]:
        spec, policy = algorithm.spec, algorithm.policy(learner)
        carry = jax.tree.map(lambda x: x[0], initial_carries(policy, 1))
        obs = jnp.zeros(spec.packed_shape, spec.observation_dtype)
        return {"sample": policy.act_with_log_prob(carry, obs, jax.random.key(0))[2], "carry": carry}

    return jax.eval_shape(record, learner)


class Inference:
    """Compiled for `count` observations on one device. Without a `key` it takes the likeliest actions."""

    def __init__(
        self, algorithm: Algorithm, learner: PyTree, device: jax.Device, count: int, key: PRNGKeyArray | None
    ) -> None:
        """Of `learner`, only the shapes are used."""
        self._algorithm, self._key, spec = algorithm, key, algorithm.spec
        self._sharding = jax.device_put(0, device).sharding
        weights = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), algorithm.policy_state(learner)
        )
        self._carry = one_step(algorithm, weights)["carry"]
        obs = np.zeros((count, *spec.packed_shape), spec.observation_dtype)
        example = (
            (weights, key),
            self.blank_carries(count),
            np.ones(count, bool),
            obs,
            np.zeros(count, np.uint32),
        )
        decide = jax.jit(self._decide, in_shardings=self._sharding, out_shardings=self._sharding)
        self._compiled = decide.lower(*example).compile()

    def with_key(self, key: PRNGKeyArray | None) -> Self:
        """A copy that shares the compiled program."""
        other = copy.copy(self)
        other._key = key
        return other

    def blank_carries(self, count: int) -> PyTree:
        return jax.tree.map(lambda x: np.zeros((count, *x.shape), x.dtype), self._carry)

    def weights(self, learner: PyTree) -> PyTree:
        """What the policy needs of a replicated learner, and the key, on this device."""
        one_copy = jax.tree.map(lambda x: x.addressable_data(0), self._algorithm.policy_state(learner))
        return jax.device_put((one_copy, self._key), self._sharding)

    def __call__(
        self, weights: PyTree, carry: PyTree, fresh: np.ndarray, obs: np.ndarray, tickets: np.ndarray
    ) -> Decision:
        """A `fresh` row starts an episode. A row's ticket fixes its random draw, in any batch."""
        return jax.tree.map(np.asarray, self._compiled(weights, carry, fresh, obs, tickets))

    def _decide(self, weights: PyTree, carry: PyTree, fresh: Array, obs: Array, tickets: Array) -> Decision:
        learner, key = weights
        spec, policy = self._algorithm.spec, self._algorithm.policy(learner)
        keys = None if key is None else jax.vmap(lambda ticket: jax.random.fold_in(key, ticket))(tickets)
        carry = reset_carries(policy, carry, fresh)
        next_carry, action, sample, log_prob = jax.vmap(policy.act_with_log_prob)(carry, obs, keys)
        stand_in = spec.actions.idle((len(obs),))
        if action.shape != stand_in.shape:
            raise UsageError(
                f"The policy must give an action of shape {stand_in.shape[1:]}, not {action.shape[1:]}."
            )
        finite = finite_rows(action)
        action = select_rows(finite, action, stand_in.astype(action.dtype))
        return Decision(sample, jnp.where(finite, log_prob, jnp.nan), action, carry, next_carry)


class Carries:
    """The policy's carry in each of a pool's environments, which answer in any order."""

    def __init__(self, infer: Inference, count: int) -> None:
        self._infer, self._carries, self._fresh = infer, infer.blank_carries(count), np.ones(count, bool)

    def decide(self, weights: PyTree, env_id: np.ndarray, obs: np.ndarray, tickets: np.ndarray) -> Decision:
        carry = jax.tree.map(lambda x: x[env_id], self._carries)
        decision = self._infer(weights, carry, self._fresh[env_id], obs, tickets)
        jax.tree.map(lambda x, rows: x.__setitem__(env_id, rows), self._carries, decision.next_carry)
        self._fresh[env_id] = False
        return decision

    def forget(self, env_id: np.ndarray) -> None:
        """The next observation of these environments starts an episode."""
        self._fresh[env_id] = True
