"""With its default settings, PPO solves the task that it was given."""

import functools

import jax
import numpy as np
import pytest

import jaxrl_sentinel as js
from jaxrl_sentinel.training import evaluation
from tests.honest_envs import TASKS, Tasks


# At the level that users have. With the rounding of level 1, this seed on Runaway earns only 31.
@functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 3})
def train_and_play(task, played):
    ppo, judge = (js.PPO(Tasks(number), episode_length=50) for number in (task, played))

    def update(state, _):
        state, record = ppo.step(state)
        return state, (record.applied, record.metrics["kl_mean"])

    state, (applied, kl) = jax.lax.scan(update, ppo.init(jax.random.key(0)), length=100)
    keys = jax.random.split(jax.random.key(1), 1024)
    return evaluation.play(judge.envs, ppo.policy(state.learner), keys), applied, kl


@pytest.mark.parametrize(
    ("task", "played", "least"),
    [
        ("Prize", "Prize", 9000),
        ("Windfall", "Spike", 48),
        ("Force", "Force", 5.5),
        ("Spike", "Spike", 48),
        ("Cliff", "Cliff", 100),
        ("CostlyCliff", "Cliff", 100),
        ("Explosion", "Cliff", 100),
        ("Runaway", "Cliff", 100),
        ("Unlucky", "Spike", 48),
    ],
)
def test_it_earns_what_the_task_offers(task, played, least):
    scores, applied, kl = jax.device_get(train_and_play(TASKS.index(task), TASKS.index(played)))
    assert scores.totals["reward"].mean() > least and not scores.broken.any()
    assert applied.all()
    # Once NaNs are rare, a runaway that the time limit ends is finite, so its rewards of 1e11 are paid.
    if task != "Runaway":
        assert np.quantile(kl, 0.9) < 0.1
