"""From arrivals in any order to the samples that a learner sees."""

import jax
import numpy as np
import pytest

from jaxrl_sentinel.algorithms import ppo, quarantine, rollout
from jaxrl_sentinel.envs.base import Spec
from jaxrl_sentinel.envs.host.pool import Arrival
from jaxrl_sentinel.envs.host.trajectories import Assembler, Trajectories
from jaxrl_sentinel.training.devices import BATCH, REPLICATED
from tests.toys import assert_close, on_devices

pytestmark = pytest.mark.usefixtures("quick_compiles")

SPEC, LENGTH = Spec((2,), 3, discrete=True), 6


def scripted(env_id, spoil=None):
    """Observes its id and a clock, and pays the clock. Episodes last `2 + env_id` steps."""
    clock = 0
    while True:
        yield [env_id, clock], 0.0, False, False
        for step in range(1, 3 + env_id):
            clock, last = clock + 1, step == 2 + env_id
            if clock == spoil:
                yield [env_id, np.inf], 1.0, False, False
                break
            yield [env_id, clock], float(clock), last and env_id % 2 == 1, last and env_id % 2 == 0
        clock += 1


def assemble(envs, order, batch_size=1, max_lag=10**6):
    """The batches, from stepping the environments that each element of `order` names."""
    assembler, batches = Assembler(SPEC, len(envs), LENGTH, batch_size, max_lag), []
    for ids in map(np.array, order):
        obs, reward, terminated, truncated = map(np.array, zip(*(next(envs[i]) for i in ids), strict=True))
        obs, _ = assembler.arrived(
            Arrival(ids, obs, reward, terminated, truncated, reward, terminated | truncated)
        )
        assembler.acted(ids, obs[:, 1] % 3, -obs[:, 1] / 10, policy=len(batches))
        while assembler.ready:
            batches.append(assembler.take())
    return batches


def joined(batches):
    return jax.tree.map(lambda *x: np.concatenate(x, axis=1), *batches)


def quarantined(given):
    experience = rollout.from_host(given)
    return quarantine.apply(experience, 10, 0.0), experience.tally


def experience_of(batch):
    return on_devices(quarantined, 1, (BATCH,), (BATCH, REPLICATED))(batch)


def test_the_order_of_arrival_changes_no_trajectory_and_no_advantage():
    learner = ppo.PPO(SPEC, ppo.Config(policy_hidden_sizes=(4,), value_hidden_sizes=(4,)))
    weights = learner.agent.init(jax.random.key(0))
    samples = on_devices(lambda b: learner.samples(*weights, quarantined(b)[0]), 1, (BATCH,), REPLICATED)

    def first_three_of_each(order):
        whole = joined(assemble([scripted(i) for i in range(5)], order, batch_size=3))
        columns = np.concatenate([np.flatnonzero(whole.obs[0, :, 0] == i)[:3] for i in range(5)])
        batch = jax.tree.map(lambda x: x[:, columns], whole._replace(lag=0 * whole.lag))
        return batch, samples(batch)

    expected = first_three_of_each([range(5)] * 30)
    assert np.ptp(expected[1].advantage) > 1
    for seed in range(5):
        rng = np.random.default_rng(seed)
        assert_close(first_three_of_each([rng.permutation(5)[:2] for _ in range(150)]), expected)


def test_the_step_after_an_end_is_left_out_and_a_time_limit_keeps_its_final_observation():
    batch, tally = experience_of(*assemble([scripted(0), scripted(1)], [[0, 1]] * 7, batch_size=2))
    assert batch.valid.T.tolist() == [[1, 1, 0, 1, 1, 0], [1, 1, 1, 0, 1, 1]]
    assert batch.truncated[:, 0].tolist() == [0, 1, 0, 0, 1, 0] and batch.terminated[2, 1]
    assert batch.obs[..., 1].T.tolist() == [list(range(6))] * 2 and batch.next_obs[-1, 1, 1] == 6
    assert batch.reward[:, 0].tolist() == [1, 2, 0, 4, 5, 0]
    assert (tally.finished, tally.total_reward, tally.total_length) == (3, 3 + 9 + 6, 2 + 2 + 3)


def test_an_episode_that_breaks_is_charged_and_reports_what_it_earned():
    (given,) = assemble([scripted(0, spoil=5)], [[0]] * 7)
    batch, tally = experience_of(given)
    assert given.obs_nonfinite[:, 0].tolist() == [0, 0, 0, 0, np.inf, 0]
    assert batch.valid[:, 0].tolist() == [1, 1, 0, 1, 1, 0] and batch.obs[2, 0, 1] == 2
    assert batch.reward[3, 0] == 4 and batch.reward[4, 0] == pytest.approx(-10 * (1 + 2 + 4) / 3)
    assert all(np.isfinite(leaf).all() for leaf in batch)
    assert (tally.quarantined, tally.finished, tally.total_reward) == (1, 2, 3 + 4 + 1)


def test_steps_from_too_old_a_policy_are_left_out():
    # Environment 1 takes three steps, and then stands still while 0 fills four batches.
    order = [[0, 1]] * 3 + [[0]] * 22 + [[1]] * 4
    late: Trajectories = assemble([scripted(0), scripted(9)], order, max_lag=3)[-1]
    assert late.lag[:, 0].tolist() == [4, 4, 4, 0, 0, 0]
    assert late.usable[:, 0].tolist() == [0, 0, 0, 1, 1, 1]
