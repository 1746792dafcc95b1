"""Measures a policy: one episode in each of several environments."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxrl_sentinel.algorithms.policy import Policy, initial_carries
from jaxrl_sentinel.envs.base import is_per_step
from jaxrl_sentinel.envs.batch import EnvBatch
from jaxrl_sentinel.envs.rows import finite_rows, select_rows


class Scores(NamedTuple):
    totals: dict[str, Float[Array, "B"]]
    """The reward and the environment's own metrics, summed over the episode."""
    length: Int[Array, "B"]
    running: Bool[Array, "B"]
    broken: Bool[Array, "B"]


def play(envs: EnvBatch, policy: Policy, keys: PRNGKeyArray, deterministic: bool = True) -> Scores:
    """Stops as soon as every episode has ended. A `deterministic` policy takes the likeliest action."""
    state, first = envs.mapped(envs.env.reset)(keys)
    totals = {name: jnp.zeros_like(first.reward) for name in ["reward", *first.metrics]}
    broken = ~finite_rows(first.obs)

    def advance(before: tuple[Any, Any, Array, Scores]) -> tuple[Any, Any, Array, Scores]:
        state, carry, obs, scores = before
        action_keys = None if deterministic else jax.vmap(jax.random.fold_in)(keys, scores.length + 2**16)
        carry, action = jax.vmap(policy.act)(carry, obs, action_keys)
        state, step = envs.mapped(envs.env.step)(state, action)
        totals = jax.tree.map(jnp.add, scores.totals, step.metrics | {"reward": step.reward})
        length = scores.length + envs.env.rules.action_repeat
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
        lengths = np.asarray(scores.length[good])
        metrics["eval/avg_episode_length"] = float(lengths.mean())
        metrics["eval/std_episode_length"] = float(lengths.std())
        for name, totals in scores.totals.items():
            values = np.asarray(totals[good], np.float64) / (lengths if is_per_step(name) else 1)
            if np.isfinite(values).all():
                metrics[f"eval/episode_{name}"] = float(values.mean())
                metrics[f"eval/episode_{name}_std"] = float(values.std())
    return metrics
