"""Each environment's gradient, through a stretch of the simulator.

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
from jaxrl_sentinel.algorithms.descent import vary
from jaxrl_sentinel.algorithms.rollout import split_each
from jaxrl_sentinel.envs.batch import EnvBatch, Episodes, Outcome
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.rl.distributions import Distribution
from jaxrl_sentinel.sentinel.probe import probe

_LOOP = (
    "APG cannot differentiate this environment, because its step has a while loop. In MJX that is the "
    'constraint solver: pass --solver-iterations 1, or set <option iterations="1"/> in the model '
    "(opt.iterations). In your own code, use lax.scan, or lax.fori_loop with fixed bounds."
)


class Stretch(NamedTuple):
    """`horizon_length` steps of each environment."""

    episodes: Episodes
    obs: Float[Array, "T B *observation"]
    outcome: Outcome
    losses: Float[Array, "B"]


class Gradients(NamedTuple):
    of_params: Any
    """`[B]` first."""
    of_actions: Float[Array, "T B A"]
    """Of the discounted return from that step on."""


def differentiate(
    config: Config,
    envs: EnvBatch,
    policy: Callable[[Any, Array], Distribution],
    value: Callable[[Array], Array] | None,
    params: Any,
    episodes: Episodes,
    keys: PRNGKeyArray,
) -> tuple[Stretch, Gradients]:
    """`policy(params, obs)` is what is differentiated. `value(obs)` stands for the rewards beyond a cut."""
    action_keys, reset_keys = (split_each(each, config.horizon_length) for each in split_each(keys, 2))

    def act(params: Any, obs: Array, keys: PRNGKeyArray) -> Array:
        distribution = policy(params, obs)
        return distribution.action(jax.vmap(lambda one, key: one.sample(key))(distribution, keys))

    def advance(episodes: Episodes, inputs: tuple[Array, ...]) -> tuple[Episodes, tuple[Array, Outcome]]:
        nudge, action_keys, reset_keys = inputs
        # A reset replaces the whole state by selection, which lets no gradient through, not even a NaN.
        after, outcome = envs.step(episodes, act(params, episodes.obs, action_keys) + nudge, reset_keys)
        return after, (episodes.obs, outcome)

    def total_loss(nudges: Array) -> tuple[Array, Stretch]:
        # Only each step's input is stored. The backward pass computes the rest again.
        body = jax.checkpoint(advance, prevent_cse=False)
        after, (obs, outcome) = lax.scan(body, episodes, (nudges, action_keys, reset_keys))
        losses = probe(_losses(config, outcome, value), "loss")
        return losses.sum(), Stretch(after, obs, outcome, losses)

    actions = jax.eval_shape(act, params, episodes.obs, keys)
    nudges = jnp.zeros((config.horizon_length, *actions.shape), actions.dtype)
    try:
        pulls, stretch = jax.grad(total_loss, has_aux=True)(vary(nudges))
    except ValueError as error:
        if "while_loop" in str(error):
            raise UsageError(_LOOP) from error
        if "JVP" in str(error):
            raise UsageError(f"APG cannot differentiate this environment: {error}") from error
        raise

    def pull_back(obs: Array, keys: PRNGKeyArray, pulls: Array) -> Any:
        return jax.vjp(lambda params: act(params, obs, keys), vary(params))[1](pulls)[0]

    weights = _weights(config, stretch.outcome)[..., None]
    of_actions = jnp.where(weights > 0, -pulls / weights, 0)
    return stretch, Gradients(jax.vmap(pull_back, 1)(stretch.obs, action_keys, pulls), of_actions)


def reach(ended: Bool[Array, "T B"]) -> Int[Array, "T B"]:
    """How many rewards each action can affect: those up to the end of its episode, or of the stretch."""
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
