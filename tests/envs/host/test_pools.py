"""What the adapters promise, on the real libraries."""

import contextlib

import jax
import numpy as np
import pytest

from jaxrl_sentinel.envs.host.pool import pool_seed
from jaxrl_sentinel.envs.host.trajectories import Assembler
from jaxrl_sentinel.suites.envpool import EnvPoolTask
from jaxrl_sentinel.suites.gymnasium.pool import GymnasiumTask

TASKS = {
    "synchronous": lambda limit: EnvPoolTask("CartPole-v1", limit, None),
    "asynchronous": lambda limit: EnvPoolTask("CartPole-v1", limit, 2),
    "gymnasium": lambda limit: GymnasiumTask("CartPole-v1", limit, subprocesses=False),
}


def histories(task, restart_at=None, steps=8):
    """Each of three carts' speeds, rewards and truncations, when always pushed right."""
    seen = [[], [], []]
    with contextlib.closing(task.open(3, seed=7, training=True)) as pool:
        while min(map(len, seen)) < steps:
            arrival = pool.receive()
            for i, *step in zip(
                arrival.env_id, arrival.obs[:, 1], arrival.reward, arrival.truncated, strict=True
            ):
                seen[i].append(step)
            restart = np.array([(i, len(seen[i])) == restart_at for i in arrival.env_id])
            pool.send(arrival.env_id, np.ones(len(restart), np.int32), restart)
    return np.array([history[:steps] for history in seen]).transpose(2, 0, 1)


@pytest.mark.parametrize("kind", TASKS)
def test_an_end_gives_the_final_observation_and_the_next_step_only_resets(kind):
    speeds, rewards, truncated = histories(TASKS[kind](3))
    np.testing.assert_allclose(speeds, [0.195 * np.array([0, 1, 2, 3] * 2)] * 3, atol=0.06)
    assert rewards.tolist() == [[0, 1, 1, 1] * 2] * 3 and truncated.tolist() == [[0, 0, 0, 1] * 2] * 3
    assert len(np.unique(speeds[:, [0, 4]])) == 6


@pytest.mark.parametrize("kind", TASKS)
def test_one_environment_can_be_restarted(kind):
    speeds, rewards, _ = histories(TASKS[kind](None), restart_at=(1, 3), steps=6)
    expected = [range(6), [0, 1, 2, 0, 1, 2], range(6)]
    np.testing.assert_allclose(speeds, 0.195 * np.array(expected), atol=0.06)
    assert rewards.tolist() == np.sign(expected).tolist()


def test_envpool_gives_the_same_trajectories_in_both_modes():
    np.testing.assert_array_equal(*(histories(TASKS[kind](5), steps=40) for kind in list(TASKS)[:2]))


@pytest.mark.parametrize(
    ("name", "env_id", "actions", "message"),
    [
        ("Pong-v5", [0, 1], [0, 10**6], "1000000 is not from"),
        ("Pong-v5", [0, 1], [0, -1], "-1 is not from"),
        ("Pong-v5", [0, 1], [0, np.nan], "type float64"),
        ("Pong-v5", [0, 1], [0], r"shape \(2,\)"),
        ("Pong-v5", [0, 99], [0, 0], "cannot be their ids"),
        ("Pendulum-v1", [0, 1], [[0.0], [np.nan]], "nan is not from"),
        ("Pendulum-v1", [0, 1], [[0.0], [2.1]], "2.1 is not from"),
    ],
)
def test_bad_actions_never_reach_native_code(name, env_id, actions, message):
    with contextlib.closing(EnvPoolTask(name, None, None).open(2, 0, training=True)) as pool:
        pool.receive()
        with pytest.raises(ValueError, match=message):
            pool.send(np.array(env_id), np.array(actions), np.zeros(2, bool))


@pytest.mark.parametrize("env_config", [None, {"reward_clip": True}])
def test_atari_learns_from_lives_clips_only_if_asked_and_reports_whole_games(env_config):
    task = EnvPoolTask("SpaceInvaders-v5", None, None, env_config)
    assembler, rng = Assembler(task.spec, 1, 50, 1, max_lag=99), np.random.default_rng(0)
    batches = []
    with contextlib.closing(task.open(1, 0, training=True)) as pool:
        while not any(batch.length.any() for batch in batches):
            arrival = pool.receive()
            assembler.arrived(arrival)
            pool.send(arrival.env_id, rng.integers(6, size=1), np.zeros(1, bool))
            batches += [assembler.take()] if assembler.ready else []
    whole = jax.tree.map(lambda *parts: np.concatenate(parts)[:, 0], *batches)._asdict()
    game = slice(whole["length"].argmax() + 1)
    points, hits = whole["score"].max(), whole["reward"][game].sum()
    assert whole["obs"].dtype == np.uint8 and whole["terminated"][game].sum() == 3
    assert points > 0 and points % 5 == 0
    assert whole["reward"].max() == 1 and points >= 5 * hits if env_config else hits == points


def test_pools_share_no_seeds():
    seeds = [
        pool_seed(seed, updates, kind) for seed in range(10) for updates in (0, 1) for kind in (True, False)
    ]
    assert np.diff(sorted(seeds)).min() > 10_000 and max(seeds) < 2**31 - 2**28
