"""Pins each algorithm's first steps. After an intended change, run pytest with --numerics-update."""

import math
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxrl_sentinel.algorithms import apg, ppo, sac, vtrace
from jaxrl_sentinel.envs.host.trajectories import Trajectories
from jaxrl_sentinel.testing.numerics import Numerics
from jaxrl_sentinel.training import devices
from jaxrl_sentinel.training.devices import BATCH, REPLICATED, STATE
from tests.toys import Point, on_devices

pytestmark = pytest.mark.usefixtures("quick_compiles")

SHARED = {"num_envs": 8, "policy_hidden_sizes": 8, "value_hidden_sizes": 8, "learning_rate": 0.03}


def make_ppo(**changes):
    config = ppo.Config(**SHARED, unroll_length=6, batch_size=4, num_minibatches=2, **changes)
    return ppo.PPO(Point(), config, 10), None


def make_apg():
    return apg.APG(Point(), apg.Config(**SHARED, horizon_length=6, terminal_value=True), 10), None


def make_sac():
    sizes = {"unroll_length": 2, "batch_size": 16, "grad_updates_per_step": 1, "min_replay_size": 0}
    return sac.SAC(Point(), sac.Config(**SHARED, **sizes, max_replay_size=32), 10), None


def make_vtrace(**changes):
    """The batch is from a policy of unit spread, so there are ratios on both sides of any limit."""
    batch, rng = Trajectories.blank(Point.spec, 6, 8), np.random.RandomState(0)  # a stream that never changes
    for field in (batch.obs, batch.sample, batch.reward):
        field[:] = rng.normal(size=field.shape)
    z = batch.sample[..., 0]
    batch.log_prob[:] = -0.5 * (z**2 + math.log(2 * math.pi)) - np.log(1 - np.tanh(z) ** 2)
    batch.usable[:], batch.terminated[2, 0], batch.truncated[3, 1] = True, True, True
    return vtrace.VTrace(Point.spec, vtrace.Config(**SHARED, unroll_length=6, batch_size=8, **changes)), batch


def pin(numerics, algorithm, batch):
    step = on_devices(algorithm.step, 2, (STATE, BATCH), (STATE, REPLICATED))
    state = jax.jit(algorithm.init)(jax.random.key(0))
    state = jax.device_put(state, devices.shardings(state, devices.mesh_of(jax.devices()[:2]), STATE))
    numerics.check_steps(
        lambda last: step(last[0], batch),
        (state, None),
        steps=3,
        keep=lambda last: {"params": last[0].learner.params, "metrics": last[1].metrics},
        rtol=1e-3,
        atol=1e-4,
    )


@pytest.mark.parametrize(
    "make", [make_ppo, make_apg, make_vtrace, make_sac], ids=["ppo", "apg", "vtrace", "sac"]
)
def test_steps(numerics, make):
    pin(numerics, *make())


@pytest.mark.parametrize(
    ("name", "made"),
    [("ppo", lambda: make_ppo(clipping_epsilon=0.31)), ("vtrace", lambda: make_vtrace(max_rho=1.05))],
)
def test_the_goldens_notice_a_small_change_of_the_clip_range_or_rho(name, made):
    golden = Numerics(Path(__file__).parent / "goldens" / "test_goldens", f"test_steps[{name}]", update=False)
    with pytest.raises(AssertionError, match=r"First at step \d.*moved"):
        pin(golden, *made())
