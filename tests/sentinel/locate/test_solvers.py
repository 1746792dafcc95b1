"""Equinox, Lineax and Diffrax raise at a NaN, and Diffrax differentiates its loop by hand."""

import jax
import jax.numpy as jnp
import pytest

from tests.sentinel.locate.expect import expect

diffrax, eqx, lineax = map(pytest.importorskip, ("diffrax", "equinox", "lineax"))

pytestmark = pytest.mark.usefixtures("quick_compiles")


def test_error_if():
    @eqx.filter_jit
    def fn(x):
        y = jnp.log(x)  # origin
        return eqx.error_if(x, ~(y < 9), "too large")

    assert "too large" in expect(jax.vmap(fn), jnp.array([1.0, -1.0]), index=(1,)).error


def test_a_linear_solve():
    def fn(x):
        load = jnp.sqrt(x)  # origin
        return lineax.linear_solve(lineax.MatrixLinearOperator(jnp.eye(2) + 1), load).value

    expect(fn, jnp.array([1.0, -1.0]), index=(1,))


@pytest.mark.parametrize("throw", [True, False])
def test_an_adaptive_solve_that_runs_out_of_steps(throw):
    def field(t, y, _):
        return jnp.sqrt(1 - t) - y  # origin

    def solve(y):
        options = {"stepsize_controller": diffrax.PIDController(1e-3, 1e-3), "max_steps": 60, "throw": throw}
        options["saveat"] = diffrax.SaveAt(ts=[0.5, 1.1])
        return diffrax.diffeqsolve(diffrax.ODETerm(field), diffrax.Heun(), 0.0, 1.2, 0.1, y, **options).ys

    assert (expect(solve, jnp.float32(1), cause="root_of_negative").error is not None) == throw


def test_a_backward_fault_has_the_solvers_own_step():
    def field(t, y, _):
        return jnp.sqrt(jnp.abs(t - 5) * y**2) / 100  # origin

    def final(y):
        options = {"adjoint": diffrax.RecursiveCheckpointAdjoint(checkpoints=3), "max_steps": 16}
        return diffrax.diffeqsolve(diffrax.ODETerm(field), diffrax.Euler(), 0.0, 12.0, 1.0, y, **options).ys[
            0
        ]

    expect(jax.grad(final), jnp.float32(1), phase="backward", steps=(5,))
