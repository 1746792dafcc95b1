"""Measures a policy: one episode in each of several environments."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxrl_sentinel.algorithms.policy import Policy, initial_carries
from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.envs.base import is_per_step
from jaxrl_sentinel.envs.batch import EnvBatch
from jaxrl_sentinel.envs.rows import finite_rows, select_rows
from jaxrl_sentinel.errors import NoLegalAction

SHARE = "eval/nonfinite_share"


class Scores(NamedTuple):
    totals: dict[str, Float[Array, "B"]]
    """The reward and the environment's own metrics, summed for as long as the episode was finite."""
    length: Int[Array, "B"]
    running: Bool[Array, "B"]
    broken: Bool[Array, "B"]
    stuck: Bool[Array, "B"] | None = None
    """With masks: the episode was left with no legal action, after `length` steps."""


def play(envs: EnvBatch, policy: Policy, keys: PRNGKeyArray, deterministic: bool = True) -> Scores:
    """Stops as soon as every episode has ended. A `deterministic` policy takes the likeliest action."""
    state, first = envs.mapped(envs.env.reset)(keys)
    totals = {name: jnp.zeros_like(first.reward) for name in ["reward", *first.metrics]}
    broken = ~finite_rows(first.obs)

    def ended_if_stuck(scores: Scores, obs: Array) -> Scores:
        if not envs.env.spec.masked:
            return scores
        stuck = scores.running & envs.env.spec.has_no_choice(obs)
        return scores._replace(running=scores.running & ~stuck, stuck=stuck)

    def advance(before: tuple[PyTree, PyTree, Array, Scores]) -> tuple[PyTree, PyTree, Array, Scores]:
        state, carry, obs, scores = before
        action_keys = None if deterministic else jax.vmap(jax.random.fold_in)(keys, scores.length + 2**16)
        carry, action = jax.vmap(policy.act)(carry, obs, action_keys)
        state, step = envs.mapped(envs.env.step)(state, action)
        totals = jax.tree.map(jnp.add, scores.totals, step.metrics | {"reward": step.reward})
        length = scores.length + envs.env.rules.action_repeat
        broken = ~(finite_rows(step.obs) & finite_rows(totals["reward"]))
        totals = jax.tree.map(
            lambda x, earned: jnp.where(broken & ~jnp.isfinite(x), earned, x), totals, scores.totals
        )
        running = ~(step.terminated | broken) & (length < envs.episode_length)
        after = ended_if_stuck(Scores(totals, length, running, broken), step.obs)
        return (
            state,
            carry,
            step.obs,
            select_rows(scores.running, after, scores),
        )

    scores = ended_if_stuck(Scores(totals, jnp.zeros(len(keys), jnp.int32), ~broken, broken), first.obs)
    start = state, initial_carries(policy, len(keys)), first.obs, scores
    return lax.while_loop(lambda now: now[-1].running.any(), advance, start)[-1]


def summarize(scores: Scores) -> dict[str, float]:
    """An episode that went non-finite counts with what it had earned, since those are often the worst."""
    broken, lengths = np.asarray(scores.broken), np.asarray(scores.length)
    for stuck in np.flatnonzero(() if scores.stuck is None else scores.stuck):
        raise NoLegalAction(int(stuck), int(lengths[stuck]), evaluating=True)
    metrics: dict[str, float] = {
        "eval/episodes": len(broken),
        "eval/nonfinite_episodes": int(broken.sum()),
        SHARE: float(broken.mean()),
        "eval/avg_episode_length": float(lengths.mean()),
        "eval/std_episode_length": float(lengths.std()),
    }
    for name, totals in scores.totals.items():
        values = np.asarray(totals, np.float64) / (np.maximum(lengths, 1) if is_per_step(name) else 1)
        if np.isfinite(values).all():
            metrics[f"eval/episode_{name}"] = float(values.mean())
            metrics[f"eval/episode_{name}_std"] = float(values.std())
    return metrics


def nonfinite_share(row: Mapping[str, Any]) -> float:
    """Of an evaluation's episodes. In format 1, `eval/episodes` did not count them."""
    broken = row.get("eval/nonfinite_episodes", 0)
    return row.get(SHARE, broken / max(row.get("eval/episodes", 0) + broken, 1))
