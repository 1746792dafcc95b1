"""The right iteration is named, and few are opened."""

import math
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxrl_sentinel import locate
from jaxrl_sentinel.sentinel.locate import trials
from jaxrl_sentinel.sentinel.replay import executables, program, runner
from tests.sentinel.locate.expect import expect


@pytest.fixture(params=["compiled", "driven", "short chunks"])
def every_way(request, monkeypatch):
    """Small loops are compiled whole and large ones driven from Python. The answer must be the same."""
    if request.param == "driven":
        monkeypatch.setattr(program, "LARGE", 0)
    if request.param == "short chunks":
        monkeypatch.setattr(executables, "CHUNK_STEPS", 3)


@pytest.fixture
def openings(monkeypatch):
    """The blocks that the search ran one operation at a time. Trying a remedy is left out."""
    monkeypatch.setattr(trials, "MOST_OPERATIONS", -1)
    opened, original = [], runner.Runner.step_through

    def counting(self, block, *args, **kwargs):
        opened.append(block)
        return original(self, block, *args, **kwargs)

    monkeypatch.setattr(runner.Runner, "step_through", counting)
    return opened


def negative_at(shape, *indices):
    x = np.ones(shape, np.float32)
    for index in indices:
        x[index] = -1.0
    return x


def rollout(inputs, resets):
    def step(x, given):
        u, reset = given
        return jnp.tanh(jnp.where(reset, 0.0, x) + jnp.sqrt(u)), None  # origin

    return lax.scan(step, jnp.zeros(inputs.shape[1:]), (inputs, resets))[0]


@pytest.mark.parametrize(
    ("faults", "resets", "step", "lane"),
    [
        ([(7, 1)], [], 7, 1),
        ([(3, 0), (12, 0)], [(8, 0)], 12, 0),
        ([(3, 0), (8, 0)], [(8, 0)], 8, 0),
        ([(3, 0), (5, 1)], [(17, 0)], 5, 1),
        ([(3, 0), (5, 1), (9, 0)], [(9, 0)], 5, 1),
        ([(t, 1) for t in range(20)], [(4, 1), (11, 1)], 11, 1),
    ],
    ids=["lasting", "reset", "reset and remade", "other lane reset", "other lane remade", "every step"],
)
def test_a_fault_that_a_reset_wipes_out_is_not_blamed(every_way, faults, resets, step, lane):
    expect(
        rollout,
        negative_at((20, 2), *faults),
        negative_at((20, 2), *resets) < 0,
        steps=(step,),
        index=(lane,),
    )


def test_a_carry_that_is_overwritten_blames_the_last_writer(every_way):
    def last(xs):
        return lax.scan(lambda _, x: (jnp.sqrt(x), None), 0.0, xs)[0]  # origin

    expect(last, -jnp.ones(9), steps=(8,))


def test_a_bad_element_replaced_by_a_younger_one(every_way):
    def resample(inputs):
        def step(x, given):
            t, u = given
            return jnp.where(t == 9, x[1], x) + jnp.sqrt(u), None  # origin

        return lax.scan(step, jnp.zeros(2), (jnp.arange(20), inputs))[0]

    expect(resample, negative_at((20, 2), (2, 0), (5, 1)), steps=(5,), index=(1,))


def test_padding_that_is_masked_inside_the_loop(every_way):
    def total(raw, valid):
        rewards = jnp.log(raw)  # origin
        return lax.scan(lambda c, x: (c + jnp.where(x[1], x[0], 0.0), None), 0.0, (rewards, valid))[0]

    expect(total, -jnp.ones(20), jnp.arange(20) >= 6, index=(6,))


def test_a_bad_value_that_moves_round_a_buffer(every_way):
    def stack_frames(xs):
        def step(frames, x):
            return jnp.roll(frames, 1).at[0].set(jnp.sqrt(x)), None  # origin

        return lax.scan(step, jnp.zeros(4), xs)[0]

    expect(stack_frames, negative_at(20, 3, 15, 17, 18), steps=(17,))


def test_masked_outputs_of_the_same_line(every_way):
    def tail(xs):
        return lax.map(lambda x: jnp.log(x), xs)[5:]  # origin

    expect(tail, negative_at((12, 2), (1, 0), (7, 1), (9, 0), (10, 0)), steps=(7,), index=(1,))


def test_a_deliberate_infinity_in_every_step_hides_nothing(every_way):
    def logits(xs):
        def step(x):
            scaled = 1 / x  # origin
            return jnp.where(jnp.array([True, False]), scaled, -jnp.inf)

        return lax.map(step, xs)

    expect(logits, jnp.ones((12, 2)).at[5].set(0.0), steps=(5,), index=(0,))


def test_a_carried_infinity_is_blamed_on_the_step_that_makes_it_nan(every_way):
    def decay(keep):
        return lax.scan(lambda best, k: (best * k, None), -jnp.inf, keep)[0]  # origin

    expect(decay, jnp.ones(20).at[6].set(0.0), steps=(6,), cause="zero_times_inf")


def test_reverse_scans_count_in_forward_time(every_way):
    def returns(rewards):
        def step(total, reward):
            total = jnp.sqrt(reward) + 0.9 * total  # origin
            return total, total

        return lax.scan(step, 0.0, rewards, reverse=True, unroll=2)[1].sum()

    expect(returns, negative_at(11, 2, 8), steps=(8,), phase="forward")
    expect(jax.grad(returns), jnp.ones(11).at[3].set(0.0), steps=(3,), phase="backward")


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint], ids=["plain", "remat"])
def test_backward_fault_in_nested_scans(every_way, wrap):
    def cost(x, gains):
        def substep(x, gain):
            return x + 0.1 * jnp.sqrt(x * gain), None  # origin

        return lax.scan(wrap(lambda x, gain: lax.scan(substep, x, gain)), x, gains)[0].sum()

    gains = jnp.ones((6, 4, 3)).at[4, 1, 2].set(0.0)
    expect(jax.value_and_grad(cost), jnp.ones(3), gains, steps=(4, 1), index=(2,), phase="backward")


def test_while_in_cond_in_scan(every_way):
    def f(limits):
        def count_down(limit):
            def body(state):
                return state[0] + 1, state[1] + jnp.log(3.5 - state[0])  # origin

            return lax.while_loop(lambda state: state[0] < limit, body, (0, 0.0))[1]

        return lax.map(lambda limit: lax.cond(limit < 9, count_down, lambda _: 0.0, limit), limits)

    expect(f, jnp.array([2, 20, 4, 7, 8]), steps=(3, 4))


def test_a_finished_lane_of_a_batched_while_is_not_blamed(every_way):
    def solve(stop, pole):
        def body(state):
            return state[0] + 1, state[1] + 1 / (pole - state[0])  # origin

        return lax.while_loop(lambda state: state[0] < stop, body, (0, 0.0))[1]

    expect(jax.vmap(solve), jnp.array([1, 8]), jnp.array([1.0, 5.0]), steps=(5,), index=(1,))


def test_loops_of_no_iterations(every_way):
    def f(x):
        x = jnp.log(x)  # origin
        x = lax.scan(lambda c, _: (c + 1, c), x, length=0)[0]
        return lax.while_loop(lambda c: c > 0, lambda c: c - 1, x)

    expect(f, jnp.float32(-1), steps=())


def test_a_nan_argument_is_found_through_a_loop(every_way):
    inputs = np.ones((20, 2), np.float32)
    inputs[[4, 13], 1] = np.nan
    diagnosis = locate(rollout, inputs, negative_at((20, 2), (9, 1)) < 0)
    assert (diagnosis.verdict, diagnosis.input.path, diagnosis.input.index) == ("input", "args[0]", (13, 1))


def test_few_of_ten_thousand_steps_are_opened(openings):
    inputs, resets = negative_at((10_000, 2), (10, 0), (3712, 1)), negative_at((10_000, 2), (9000, 0)) < 0
    expect(rollout, inputs, resets, steps=(3712,), index=(1,))
    assert len(openings) <= 4


def test_few_steps_are_opened_when_the_fault_recurs(openings):
    def total(xs):
        return lax.scan(lambda c, x: (c + jnp.log(x), c), 0.0, xs)  # origin

    expect(total, 3711.5 - jnp.arange(10_000), steps=(3712,))
    assert len(openings) <= 12


def test_a_reset_is_seen_among_thousands_of_recurrences(openings):
    resets = negative_at((10_000, 2), (2000, 0), (6000, 0), (4321, 1)) < 0
    expect(rollout, -jnp.ones((10_000, 2)), resets, steps=(4321,), index=(1,))
    assert len(openings) <= 12


def test_memory_does_not_follow_the_length(monkeypatch):
    monkeypatch.setattr(executables, "CHUNK_STEPS", 64)

    def peak(length):
        def f(x):
            return lax.fori_loop(0, length, lambda t, x: x + jnp.sqrt(jnp.where(t == 3, -x, x)), x)  # origin

        x = jnp.ones(4096)
        tracemalloc.start()
        expect(f, x, steps=(3,))
        _, size = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return size

    peak(256)
    # Keeping every carry of the longer loop would take 67 MB.
    assert peak(4096) < 1.5 * peak(256)


@pytest.mark.parametrize("gain", [1.5, 8.0])
def test_a_growing_gradient_gets_its_rate_and_horizon(gain):
    def gradient(length):
        def final(x):
            return lax.scan(lambda x, _: (jnp.sin(gain * x), None), x, length=length)[0]  # origin

        return jax.grad(final)

    diagnosis = expect(gradient(400), 0.0, phase="backward", cause="gradient_growth")
    growth = diagnosis.growth
    assert (growth.of, growth.per_step) == ("gradient", pytest.approx(gain, rel=1e-3))
    assert growth.horizon == int(math.log(np.finfo(np.float32).max, gain))
    assert np.isfinite(gradient(growth.horizon)(0.0)) and np.isinf(gradient(growth.horizon + 1)(0.0))
    assert np.isfinite(gradient(growth.safe_horizon)(0.0) ** 2)
    assert f"{growth.safe_horizon} steps" in diagnosis.remedy


def test_an_unstable_integrator_grows_over_the_outer_loop():
    def simulate(x):
        def frame(x, _):
            return lax.fori_loop(0, 3, lambda _, x: x - 3.0 * x, x), None  # origin

        return lax.scan(frame, x, length=100)[0]

    growth = expect(simulate, jnp.ones(2), cause="growth").growth
    assert (growth.of, growth.per_step, growth.horizon) == ("value", pytest.approx(8.0), 42)


def test_a_gradient_that_grows_and_overflows_only_when_squared():
    def update(x):
        gradient = jax.grad(lambda x: lax.fori_loop(0, 100, lambda _, x: 2 * x, x))(x)
        return jnp.square(gradient)  # origin

    growth = expect(update, 0.0, steps=(), cause="gradient_growth").growth
    assert (growth.per_step, growth.horizon, growth.safe_horizon) == (pytest.approx(2), 100, 63)


def test_a_grown_value_divided_by_zero_is_not_growth():
    def step(i, x):
        return 2 * x / (i != 50)  # origin

    expect(lambda x: lax.fori_loop(0, 60, step, x), 1.0, steps=(50,), cause="division_by_zero")


def test_one_huge_step_is_not_growth():
    def product(gains):
        return lax.scan(lambda x, gain: (x * gain, None), 1.0, gains)[0]  # origin

    assert (
        expect(product, jnp.full(30, 1.5).at[20:22].set(1e30), steps=(21,), cause="overflow").growth is None
    )
