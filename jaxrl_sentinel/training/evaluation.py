"""Measures a policy: one episode in each of several environments, always taking the likeliest action."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxrl_sentinel.algorithms.policy import Policy, initial_carries
from jaxrl_sentinel.envs.batch import EnvBatch, finite_rows, select_rows


class Scores(NamedTuple):
    totals: dict[str, Float[Array, "B"]]
    """The reward and the environment's own metrics, summed over the episode."""
    length: Int[Array, "B"]
    running: Bool[Array, "B"]
    broken: Bool[Array, "B"]


def play(envs: EnvBatch, policy: Policy, keys: PRNGKeyArray) -> Scores:
    """Stops as soon as every episode has ended."""
    state, first = envs.mapped(envs.env.reset)(keys)
    totals = {name: jnp.zeros_like(first.reward) for name in ["reward", *first.metrics]}
    broken = ~finite_rows(first.obs)

    def advance(before: tuple[Any, Any, Array, Scores]) -> tuple[Any, Any, Array, Scores]:
        state, carry, obs, scores = before
        carry, action = jax.vmap(policy.act)(carry, obs, None)
        state, step = envs.mapped(envs.env.step)(state, action)
        totals = jax.tree.map(jnp.add, scores.totals, step.metrics | {"reward": step.reward})
        length = scores.length + 1
        broken = ~(finite_rows(step.obs) & finite_rows(totals["reward"]))
        running = ~(step.terminated | broken) & (length < envs.episode_length)
        return (
            state,
            carry,
            step.obs,
            select_rows(scores.running, Scores(totals, length, running, broken), scores),
        )

    scores = Scores(totals, jnp.zeros(len(keys), jnp.int32), ~broken, broken)
    start = state, initial_carries(policy, len(keys)), first.obs, scores
    return lax.while_loop(lambda now: now[-1].running.any(), advance, start)[-1]


def summarize(scores: Scores) -> dict[str, float]:
    """Non-finite episodes are counted apart. With no others, there is no mean, and no key for it."""
    good = ~np.asarray(scores.broken)
    metrics: dict[str, float] = {
        "eval/episodes": int(good.sum()),
        "eval/nonfinite_episodes": int((~good).sum()),
    }
    if good.any():
        metrics["eval/avg_episode_length"] = float(np.mean(scores.length[good]))
        for name, totals in scores.totals.items():
            if np.isfinite(values := np.asarray(totals[good], np.float64)).all():
                metrics[f"eval/episode_{name}"] = float(values.mean())
                metrics[f"eval/episode_{name}_std"] = float(values.std())
    return metrics
