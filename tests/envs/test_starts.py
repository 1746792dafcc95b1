"""Where each episode starts from, repeated actions, and the environment's own metrics."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxrl_sentinel as js
from jaxrl_sentinel.envs.batch import EnvBatch
from jaxrl_sentinel.envs.checked import CheckedEnv, Rules
from jaxrl_sentinel.envs.starts import reset_rows
from tests.runs import rows, summary
from tests.user_algorithms import Reinforce

pytestmark = pytest.mark.usefixtures("quick_compiles")


class Walk(js.Env):
    """Observes where it started, and the time. It pays the time, and an action above 0.5 ends it."""

    spec = js.Spec(observation_shape=(2,), action_size=1)

    def reset(self, key):
        obs = jnp.array([jax.random.uniform(key), 0.0])
        return obs, js.TimeStep(obs)

    def step(self, obs, action):
        obs = obs.at[1].add(1)
        metrics = {"one": 1.0, "time_per_step": obs[1], "never": jnp.nan}
        return obs, js.TimeStep(obs, obs[1], action[0] * obs[1] > 1.5, metrics)


class Settling(Walk):
    """Its reset is too costly to run at every step."""

    def reset(self, key):
        obs, _ = super().reset(key)
        obs = lax.fori_loop(0, 1000, lambda _, obs: jnp.abs(obs), obs)
        return obs, js.TimeStep(obs)


def play(rules, actions, length=5, columns=slice(None), env=Walk, rollout=1):
    """The observation after each step and any restart, and the outcomes."""
    envs = EnvBatch(CheckedEnv.of(env()).under(rules), length)
    keys = jax.random.split(jax.random.key(0), (len(actions) + 1, actions.shape[1]))[:, columns]

    def advance(episodes, inputs):
        episodes, outcome = envs.step(episodes, *inputs)
        return episodes, (episodes.obs, outcome)

    def roll(episodes, inputs):
        return lax.scan(advance, envs.prepare(episodes, rollout), inputs)

    def run():
        inputs = [x.reshape(-1, rollout, *x.shape[1:]) for x in (actions[:, columns, None], keys[1:])]
        return jax.tree.map(lambda x: lax.collapse(x, 0, 2), lax.scan(roll, envs.reset(keys[0]), inputs)[1])

    return jax.device_get(jax.jit(run)())


def test_only_the_rows_that_ended_are_reset_and_each_from_its_own_key():
    computed, keys = [], jax.random.split(jax.random.key(0), 100)

    def reset(keys):
        jax.debug.callback(
            lambda drawn: computed.append(len(drawn)), drawn := jax.vmap(jax.random.uniform)(keys)
        )
        return drawn

    some, expected = jax.jit(lambda mask: reset_rows(reset, mask, keys, -jnp.ones(100))), reset(keys)
    for share in (0, 0.02, 0.3, 1):
        mask = np.random.default_rng(1).random(100) < share
        computed.clear()
        np.testing.assert_array_equal(some(mask), np.where(mask, expected, -1))
        jax.effects_barrier()
        assert sum(computed) == mask.sum()


ENDING_OFTEN = np.random.default_rng(0).choice(np.float32([0, 0.6, 2]), (30, 40))


@pytest.mark.parametrize(
    ("resets", "env", "rollout"), [("fresh", Settling, 30), ("ahead", Walk, 30), ("ahead", Settling, 1)]
)
def test_every_episode_has_a_new_start(resets, env, rollout):
    obs, outcome = play(Rules(resets=resets), ENDING_OFTEN * (np.arange(40) < 20), env=env, rollout=rollout)
    starts = [*outcome.obs[0, :, 0], *obs[outcome.ended, 0]]
    assert len(set(starts)) == len(starts) > 300 and not obs[outcome.ended, 1].any()


def test_a_fresh_start_does_not_depend_on_the_other_environments():
    some, every = (play(Rules(), ENDING_OFTEN, columns=columns)[0] for columns in (slice(3), slice(None)))
    np.testing.assert_array_equal(some, every[:, :3])


def test_spare_starts_are_replaced_once_half_are_used(monkeypatch):
    draws, draw = [], EnvBatch._draw

    def counted(self, keys):
        jax.debug.callback(lambda: draws.append(1))
        return draw(self, keys)

    monkeypatch.setattr(EnvBatch, "_draw", counted)
    actions = np.zeros((60, 40), np.float32)
    actions[:, :2] = 2  # these two end at every step, and the others never
    ended = play(Rules(resets="ahead"), actions, length=100, env=Settling)[1].ended.sum()
    jax.effects_barrier()
    assert (ended, len(draws)) == (120, 1 + math.ceil(120 / 22))


def test_spare_starts_that_run_out_within_a_rollout_are_all_used_and_then_repeated_evenly():
    obs, _ = play(Rules(resets="ahead"), np.full((60, 40), 2, np.float32), env=Settling, rollout=30)
    first, second = obs[:30, :, 0], obs[30:, :, 0]
    assert len(set(first[0])) == len(set(second[0])) == 40 and not np.isin(second, first).any()
    counts = np.unique(first, return_counts=True)[1]
    assert len(counts) == 40 and counts.min() > 10 and counts.max() < 55


def test_a_cached_start_that_broke_is_left_at_once_and_replaced_after_the_rollout():
    actions = np.zeros((12, 50), np.float32)
    actions[1, 7] = np.nan

    class Fragile(Walk):
        def step(self, obs, action):
            return super().step(obs + 0 * action, action)

    obs, outcome = play(Rules(resets="cached"), actions, length=3, env=Fragile, rollout=6)
    starts = obs[..., 0]
    assert outcome.broken.sum() == 1 and starts[1, 7] in np.delete(starts[0], 7)
    assert starts[7, 7] == starts[10, 7] not in starts[0]
    assert not np.ptp(np.delete(starts, 7, axis=1), axis=0).any()


@pytest.mark.parametrize("resets", ["fresh", "ahead", "cached"])
def test_an_accelerators_steps_without_branches_give_what_a_cpus_do(resets, monkeypatch):
    class Fragile(Settling):
        def step(self, obs, action):
            return super().step(obs + 0 * action, action)

    def run():
        envs = EnvBatch(CheckedEnv(Fragile()).under(Rules(resets=resets, keeps_steps=True)), 5)
        actions = np.where(np.arange(1200).reshape(30, 40) % 97 == 0, np.nan, ENDING_OFTEN)[..., None]
        keys = jax.random.split(jax.random.key(0), (31, 40))
        episodes = envs.prepare(envs.reset(keys[0]), 30)
        end, outcomes = lax.scan(lambda now, given: envs.step(now, *given), episodes, (actions, keys[1:]))
        return end.obs, end.kept_steps.last_break, end.kept_steps.start_key, end.kept_steps.breaks, outcomes

    on_a_cpu = jax.jit(run)()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    jax.tree.map(np.testing.assert_array_equal, jax.jit(lambda: run())(), on_a_cpu)
    assert on_a_cpu[3].sum() == 13


def test_a_cached_start_comes_back_until_all_are_replaced():
    obs, outcome = play(Rules(resets="cached", reset_every=7), np.zeros((15, 2), np.float32), length=3)
    changed = np.flatnonzero(np.diff(obs[:, 0, 0])) + 2
    assert changed.tolist() == [7, 14]
    assert (np.flatnonzero(outcome.truncated[:, 0]) + 1).tolist() == [3, 6, 7, 9, 12, 14, 15]
    assert (np.flatnonzero(outcome.finished[:, 0]) + 1).tolist() == [3, 6, 12]


def test_what_is_kept_from_the_last_episode_always_belongs_to_the_cached_start():
    class Paired(js.Env):
        """Its `reset` makes two equal entries. `Keeping` keeps the second, as Brax's wrappers keep `info`."""

        spec = js.Spec(observation_shape=(2,), action_size=1)

        def reset(self, key):
            obs = jnp.full(2, jax.random.uniform(key))
            return obs, js.TimeStep(obs)

        def step(self, obs, action):
            return obs, js.TimeStep(obs, action[0], False)

    class Keeping(CheckedEnv):
        def restart(self, previous, start, cached, broken):
            return start.at[1].set(jnp.where(cached, previous[1], start[1]))

    actions = np.zeros((24, 5), np.float32)
    actions[1, 0] = np.nan
    rules = Rules(resets="cached", reset_every=16)
    _, outcome = play(rules, actions, length=2, env=lambda: Keeping(Paired()), rollout=4)
    np.testing.assert_array_equal(outcome.obs[..., 0], outcome.obs[..., 1])
    assert len(set(outcome.obs[:, 0, 0])) >= 3 and len(set(outcome.obs[:, 1, 0])) == 2


def test_a_repeated_action_sums_its_rewards_and_stops_with_the_episode():
    _, outcome = play(Rules(action_repeat=3), np.float32([[0, 1], [0, 0]]), length=6)
    assert outcome.reward.tolist() == [[1 + 2 + 3, 1 + 2], [4 + 5 + 6, 1 + 2 + 3]]
    assert outcome.terminated.tolist() == [[False, True], [False, False]]
    assert outcome.truncated.tolist() == [[False, False], [True, False]]


class Endless(Walk):
    def step(self, obs, action):
        return super().step(obs, 0 * action)


@pytest.mark.parametrize(("resets", "repeat"), [("ahead", 1), ("cached", 2)])
def test_a_run_logs_the_environments_metrics_counts_every_step_and_resumes_exactly(resets, repeat, tmp_path):
    sizes = {"algo": Reinforce, "devices": 2, "num_envs": 40, "unroll_length": 5, "step_size": 1e-3}
    settings = sizes | {"episode_length": 6, "num_evals": 1, "checkpoint_every": "1M"}
    settings |= {"resets": resets, "action_repeat": repeat}
    last = js.train(Endless, out=tmp_path / "whole", steps=2400, **settings).metrics
    assert [row["env_steps"] for row in rows(tmp_path / "whole")][:2] == [200 * repeat, 400 * repeat]
    assert last["episode/sum_reward"] == last["eval/episode_reward"] == 21
    assert last["episode/length"] == last["eval/avg_episode_length"] == 6
    # As in Brax, a metric is read once for each action.
    assert last["episode/one"] == last["eval/episode_one"] == 6 / repeat
    assert (
        last["episode/time_per_step"] == last["eval/episode_time_per_step"] == {1: 21 / 6, 2: 12 / 6}[repeat]
    )
    assert "episode/never" not in last and last["quarantined"] == 0

    js.train(Endless, out=tmp_path / "halves", steps=1200, **settings)
    js.resume(tmp_path / "halves", env=Endless, steps=2400)
    assert summary(tmp_path / "halves")["state_digest"] == summary(tmp_path / "whole")["state_digest"]
