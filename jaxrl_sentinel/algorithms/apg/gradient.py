"""Each environment's gradient, through a rollout of the simulator.

The backward pass through the simulator gives the gradient with respect to every action. One more pass,
through the policy alone, turns that into a gradient of the parameters for each environment. Nothing is summed
over environments on the way, so a NaN stays with the environment that made it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxrl_sentinel.algorithms.apg.config import Config
from jaxrl_sentinel.algorithms.axis import as_varying
from jaxrl_sentinel.algorithms.policy import Policy, reset_carries
from jaxrl_sentinel.algorithms.rollout import Steps, split_each
from jaxrl_sentinel.algorithms.state import Local
from jaxrl_sentinel.envs.batch import EnvBatch, Outcome
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.sentinel.probe import probe

_LOOP = (
    "APG cannot differentiate this environment, because its step has a while loop. In MJX that is the "
    'constraint solver: pass --solver-iterations 1, or set <option iterations="1"/> in the model '
    "(opt.iterations). In your own code, use lax.scan, or lax.fori_loop with fixed bounds."
)


class Rollout(NamedTuple):
    """`horizon_length` steps of each environment."""

    local: Local
    """After the last step."""
    steps: Steps
    losses: Float[Array, "B"]


class Gradients(NamedTuple):
    of_params: Any
    """`[B]` first."""
    of_actions: Float[Array, "T B A"]
    """Of the discounted return from that step on."""


def differentiate(
    config: Config,
    envs: EnvBatch,
    policy_of: Callable[[Any], Policy],
    value: Callable[[Array], Array] | None,
    params: Any,
    start: Local,
) -> tuple[Rollout, Gradients]:
    """`policy_of(params)` is what is differentiated. `value(obs)` stands for the rewards beyond a cut."""
    action_keys, reset_keys = (split_each(each, config.horizon_length) for each in split_each(start.keys, 2))
    policy = policy_of(params)

    def advance(local: Local, inputs: tuple[Array, ...]) -> tuple[Local, Steps]:
        (perturbation, action_keys, reset_keys), obs = inputs, local.episodes.obs
        carry, action = jax.vmap(policy.act)(local.carry, obs, action_keys)
        # A reset replaces the whole state by selection, which lets no gradient through, not even a NaN.
        episodes, outcome = envs.step(local.episodes, action + perturbation, reset_keys)
        after = local._replace(episodes=episodes, carry=reset_carries(policy, carry, outcome.ended))
        return after, Steps(obs, action, None, (), outcome)

    def total_loss(perturbations: Array) -> tuple[Array, Rollout]:
        # Only each step's input is stored. The backward pass computes the rest again.
        body = jax.checkpoint(advance, prevent_cse=False)
        end, steps = lax.scan(body, start, (perturbations, action_keys, reset_keys))
        losses = probe(_losses(config, steps.outcome, value), "loss")
        return losses.sum(), Rollout(end, steps, losses)

    # The gradient with respect to a zero that is added to an action is the gradient of that action.
    _, actions = jax.eval_shape(jax.vmap(policy.act), start.carry, start.episodes.obs, start.keys)
    zeros = jnp.zeros((config.horizon_length, *actions.shape), actions.dtype)
    try:
        cotangents, rollout = jax.grad(total_loss, has_aux=True)(as_varying(zeros))
    except ValueError as error:
        if "while_loop" in str(error):
            raise UsageError(_LOOP) from error
        if "JVP" in str(error):
            raise UsageError(f"APG cannot differentiate this environment: {error}") from error
        raise

    def through_the_policy(carry: Any, inputs: tuple[Array, ...], cotangents: Array) -> Any:
        _, vjp = jax.vjp(lambda params: _act_again(policy_of(params), carry, *inputs), as_varying(params))
        return vjp(cotangents)[0]

    outcome = rollout.steps.outcome
    inputs = rollout.steps.obs, action_keys, outcome.ended
    of_params = jax.vmap(through_the_policy, (0, 1, 1))(start.carry, inputs, cotangents)
    weights = _weights(config, outcome).reshape(outcome.reward.shape + (1,) * (cotangents.ndim - 2))
    of_actions = jnp.where(weights > 0, -cotangents / weights, 0)
    return rollout, Gradients(of_params, of_actions.reshape(*outcome.reward.shape, -1))


def _act_again(policy: Policy, carry: Any, obs: Array, keys: PRNGKeyArray, ended: Bool[Array, "T"]) -> Array:
    """One environment's actions from its `[T]` observations. With no carry, all are computed at once."""
    if not jax.tree.leaves(carry):
        return jax.vmap(policy.act)(carry, obs, keys)[1]

    def advance(carry: Any, step: tuple[Array, ...]) -> tuple[Any, Array]:
        obs, key, ended = step
        carry, action = policy.act(carry, obs, key)
        return jax.tree.map(
            lambda first, x: jnp.where(ended, first, x), policy.initial_carry(), carry
        ), action

    return lax.scan(advance, carry, (obs, keys, ended))[1]


def remaining_horizon(ended: Bool[Array, "T B"]) -> Int[Array, "T B"]:
    """How many rewards each action can affect: those up to the end of its episode, or of the rollout."""
    time = jnp.arange(len(ended))[:, None]
    return lax.cummin(jnp.where(ended, time, len(ended) - 1), reverse=True) - time + 1


def _losses(config: Config, outcome: Outcome, value: Callable[[Array], Array] | None) -> Float[Array, "B"]:
    gains = outcome.reward * config.reward_scaling
    if value is not None:
        cut = outcome.truncated.at[-1].set(~outcome.terminated[-1])
        gains += jnp.where(cut, config.discounting * value(outcome.obs), 0)
    return -(_weights(config, outcome) * gains).sum(0)


def _weights(config: Config, outcome: Outcome) -> Float[Array, "T B"]:
    """The discount, which starts again with each episode, over the number of steps."""
    time = jnp.arange(config.horizon_length)[:, None]
    starts = jnp.roll(outcome.ended, 1, axis=0)
    age = time - lax.cummax(jnp.where(starts, time, 0))
    return jnp.asarray(config.discounting, outcome.reward.dtype) ** age / config.horizon_length
