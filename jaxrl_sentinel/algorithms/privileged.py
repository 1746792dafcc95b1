"""Refuses a policy that reads the privileged entries of an observation, which a robot will not have."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxrl_sentinel.algorithms.base import Algorithm
from jaxrl_sentinel.algorithms.policy import along_episodes
from jaxrl_sentinel.envs.packing import is_privileged
from jaxrl_sentinel.errors import UsageError

_EPISODES, _STEPS = 32, 4
_STIRS = ((0, 0), (-0.03, 0.03), (0, 0.003))
"""Ranges of noise for the learner. A weight of zero hides what it reads, and so does a saturated output.

The last keeps a variance positive.
"""


def require_unread(algorithm: Algorithm) -> None:
    """The policy acts twice, on observations that differ only in those entries.

    Its carry may hold them, for a critic, as long as they never reach an action.
    """
    spec, kind = algorithm.spec, type(algorithm)
    hidden = [key for key in spec.parts or () if is_privileged(key)]
    # Our own policies are split by key, and a user's network for one of them has been checked already.
    if not hidden or kind.policy.__module__.startswith("jaxrl_sentinel."):
        return
    if getattr(algorithm.config, "policy_obs_key", None) in hidden:  # a teacher, on purpose
        return

    def differs(key: PRNGKeyArray, stir: Array) -> Array:
        init_key, noise_key, obs_key, action_key = jax.random.split(key, 4)

        def stirred(leaf: Array) -> Array:
            if not jnp.issubdtype(jnp.result_type(leaf), jnp.floating):
                return leaf
            return leaf + jax.random.uniform(noise_key, jnp.shape(leaf), jnp.result_type(leaf), *stir)

        policy = algorithm.policy(jax.tree.map(stirred, algorithm.init_learner(init_key)))
        ways = (
            lambda carry, obs: policy.act(carry, obs, None),
            lambda carry, obs: policy.act_with_log_prob(carry, obs, action_key),
        )
        obs = jax.random.normal(obs_key, (_EPISODES, _STEPS, *spec.packed_shape))
        obs = (64 * jnp.abs(obs)).astype("uint8") if spec.observation_dtype == "uint8" else obs
        both = jnp.stack([obs, spec.without_privileged(obs)])
        choices = jax.lax.map(lambda x: [along_episodes(policy, way, x) for way in ways], both)
        return jnp.stack([~jnp.allclose(x[0], x[1], equal_nan=True) for x in jax.tree.leaves(choices)]).any()

    each = jax.jit(lambda key: jax.lax.map(functools.partial(differs, key), jnp.array(_STIRS)))
    if np.any(each(jax.random.key(0))):
        raise UsageError(
            f"The policy of {kind.__name__} reads the privileged {' and '.join(map(repr, hidden))}, which it "
            "will not have outside training. Only a value function may. Give the policy "
            "spec.without_privileged(obs), both when it acts and in the loss. For a teacher that should read "
            "them, give your Config a field policy_obs_key, and set it to that key."
        )
