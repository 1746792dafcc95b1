"""The libraries' models that take lanes by default, against `jax.vmap`: values and gradients in float64."""

from pathlib import Path

import jax
import numpy as np
import pytest
from jax import lax

from jaxrl_sentinel.envs import brax, lanes
from jaxrl_sentinel.suites import playground
from jaxrl_sentinel.suites.base import Request
from jaxrl_sentinel.suites.brax.adapter import Options
from jaxrl_sentinel.suites.brax.suite import BUNDLED

pytestmark = [
    pytest.mark.slow,
    pytest.mark.long,
    pytest.mark.heavy,
    pytest.mark.usefixtures("quick_compiles"),
]

ENVS, STEPS = 3, 20
BRAX_MODELS = [
    *((name, each) for name, has in BUNDLED.items() for each in ("positional", "spring") if each in has),
    *((name, "generalized") for name in ("inverted_pendulum", "reacher")),
]
# A task for each model of Playground's control suite, and for each robot that walks.
MJX_TASKS = """AcrobotSwingup BallInCup CartpoleBalance CheetahRun FingerSpin FishSwim HopperStand
    HumanoidWalk PendulumSwingup PointMass ReacherEasy SwimmerSwimmer6 WalkerWalk ApolloJoystickFlatTerrain
    BarkourJoystick BerkeleyHumanoidJoystickFlatTerrain G1JoystickFlatTerrain Go1JoystickFlatTerrain
    Go1JoystickRoughTerrain H1JoystickGaitTracking Op3Joystick SpotFlatTerrainJoystick
    T1JoystickFlatTerrain"""


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield
    jax.clear_caches()  # a process that kept all of these programs would run out of memory mappings


@pytest.fixture
def load_task(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    import robots

    def load(task, solver_iterations=None):
        with robots.offline():
            env = playground.load(task, None, Request()).env
        return Options(solver_iterations, dtype="float64").adapt(env, "_mjx_model")

    return load


def assert_unchanged(env, derivative):
    """Random actions make the bodies fall and touch. Each step of lanes then starts where `vmap`'s did."""
    assert env.vmap is lanes.vmap
    actions = jax.random.uniform(jax.random.key(1), (STEPS, ENVS, env.spec.action_size), minval=-1)

    def both(state, action):
        ours, theirs = (derivative(vmap(env.step), state, action) for vmap in (lanes.vmap, jax.vmap))
        return theirs[0], (ours[1:], theirs[1:])

    def play(keys):
        return lax.scan(both, jax.vmap(env.reset)(keys)[0], actions)[1]

    ours, theirs = jax.jit(play)(jax.random.split(jax.random.key(0), ENVS))
    assert np.isfinite(theirs[1]).mean() > 0.5 and np.nan_to_num(theirs[1]).any()
    for actual, expected in zip(*map(jax.tree.leaves, (ours, theirs)), strict=True):
        scale = np.nanmax(np.abs(np.float64(expected)))
        np.testing.assert_allclose(actual, expected, 1e-6, 1e-6 * scale, strict=True)


def plain(step, state, action):
    after, result = step(state, action)
    return after, result, after.data.qvel


def backward(step, state, action):
    """The next state, the time step, and a gradient with respect to the action."""

    def total(action):
        after, result = step(state, action)
        return result.obs.sum() + result.reward.sum(), (after, result)

    gradient, (after, result) = jax.grad(total, has_aux=True)(action)
    return after, result, gradient


def forward(step, state, action):
    """Likewise, in forward mode, which is the only one that a solver's while loop allows."""
    (after, result), (_, slope) = jax.jvp(lambda action: step(state, action), [action], [action])
    return after, result, slope.obs


@pytest.mark.parametrize(("name", "backend"), BRAX_MODELS)
def test_braxs_physics_is_unchanged(name, backend):
    assert_unchanged(brax.load(name, backend, Options(dtype="float64")), backward)


@pytest.mark.parametrize("task", MJX_TASKS.split())
def test_mjx_is_unchanged(task, load_task):
    assert_unchanged(load_task(task), plain)


@pytest.mark.parametrize("task", ["CartpoleBalance", "CheetahRun", "Go1JoystickFlatTerrain"])
def test_mjxs_derivatives_are_unchanged(task, load_task):
    if (env := load_task(task)).unwrapped.mj_model.opt.iterations > 1:
        assert_unchanged(env, forward)
        env = load_task(task, solver_iterations=1)
    assert_unchanged(env, backward)
