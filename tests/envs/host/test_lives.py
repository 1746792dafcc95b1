"""Breakout serves a ball only after FIRE. Evaluation and rendering start each life as training does."""

import contextlib
import functools
import types

import jax
import jax.numpy as jnp
import pytest

import jaxrl_sentinel as js
from jaxrl_sentinel.suites import frames
from jaxrl_sentinel.suites.envpool import EnvPoolTask
from jaxrl_sentinel.training.jobs.actor import Evaluator
from jaxrl_sentinel.training.jobs.inference import Inference

pytestmark = pytest.mark.usefixtures("quick_compiles")

STEPS_TO_MISS_A_BALL, LIMIT = 24, 150


class Idle(js.Policy):
    """Never fires. If it `runs`, it goes right once it remembers more steps than an idle life has."""

    def __init__(self, runs):
        self.runs = runs

    def initial_carry(self):
        return jnp.int32(0)

    def act(self, carry, obs, key=None):
        return carry + 1, jnp.where(self.runs & (carry > STEPS_TO_MISS_A_BALL), 2, 0)


def watched(task):
    """The task, and a list that fills with the actions which its pools are sent."""
    sent, original = [], task.open

    def open_pool(*arguments, **options):
        pool = original(*arguments, **options)
        send = pool.send
        pool.send = lambda ids, actions, restart: (sent.extend(actions), send(ids, actions, restart))
        return pool

    task.open = open_pool
    return task, sent


def evaluated_length(task, policy):
    algorithm = types.SimpleNamespace(spec=task.spec, policy=lambda _: policy, policy_state=lambda _: ())
    infer = Inference(algorithm, (), jax.devices()[0], 1, None)
    open_pool = functools.partial(task.open, 1, 0, training=False)
    with contextlib.closing(Evaluator(open_pool, task.spec, infer, (), LIMIT)) as evaluator:
        return evaluator.take(60).length.item()


def test_a_policy_that_never_fires_plays_all_five_lives_and_starts_each_with_no_memory():
    task, sent = watched(EnvPoolTask("Breakout-v5", None, None))
    assert evaluated_length(task, Idle(runs=True)) == 5 * STEPS_TO_MISS_A_BALL
    drawn = list(frames.on_host(task, Idle(runs=True), 0, LIMIT))
    assert len(drawn) == 5 * (STEPS_TO_MISS_A_BALL + 1) and set(sent) == {0}
    assert task.config["episodic_life"] and not task.config["reward_clip"]


def test_without_episodic_life_the_game_waits_for_the_policy_to_fire():
    task = EnvPoolTask("Breakout-v5", None, None, {"episodic_life": False})
    assert evaluated_length(task, Idle(runs=False)) == LIMIT
