"""Small programs with a known fault. The line that `locate` must blame ends in `# origin`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

Call = tuple[Callable[..., Any], tuple[Any, ...]]


class Case(NamedTuple):
    build: Callable[[], Call]
    verdict: str
    origin: dict[str, Any]
    """Fields that the diagnosis's origin must have."""
    devices: int


CASES: list[Case] = []


def case(verdict: str = "located", devices: int = 1, **origin: Any) -> Callable[[Callable[[], Call]], None]:
    return lambda build: CASES.append(Case(build, verdict, origin, devices))


@case(phase="backward", index=(1,))
def division_in_an_unselected_branch() -> Call:
    mass = jnp.array([2.0, 0.0, 1.0])

    def centre(moment: Array) -> Array:
        ratio = moment / mass  # origin
        return jnp.where(mass > 0, ratio, 0.0).sum()

    return jax.value_and_grad(centre), (jnp.ones(3),)


@case(phase="backward")
def norm_at_zero() -> Call:
    def speed(velocity: Array) -> Array:
        size = jnp.linalg.norm(velocity, axis=-1)  # origin
        return jnp.log(size + 1e-8).sum()

    return jax.jit(jax.value_and_grad(speed)), (jnp.ones((4, 3)).at[2].set(0.0),)


@case(phase="backward", index=(2741,))
def arccos_in_one_row_of_thousands() -> Call:
    def angle(cosine: Array) -> Array:
        return jnp.arccos(cosine)  # origin

    return jax.vmap(jax.value_and_grad(angle)), (jnp.linspace(-0.9, 0.9, 4096).at[2741].set(1.0),)


@case(phase="backward", steps=(37,))
def square_root_inside_a_scan() -> Call:
    def step(height: Array, floor: Array) -> tuple[Array, Array]:
        gap = jnp.sqrt(jnp.square(height - floor) + (floor == 0))  # origin
        return height + 1.0, gap

    def cost(height: Array) -> Array:
        return lax.scan(step, height, jnp.zeros(100).at[37].set(37.0))[1].sum()

    return jax.jit(jax.value_and_grad(cost)), (jnp.float32(0.0),)


@case(phase="backward")
def gradient_that_grows_until_it_overflows() -> Call:
    def step(x: Array, _: None) -> tuple[Array, None]:
        return 3.99 * x * (1.0 - x), None  # origin

    return jax.value_and_grad(lambda x: lax.scan(step, x, length=400)[0]), (jnp.float32(0.3),)


@case(phase="forward")
def harmless_nan_before_the_real_one() -> Call:
    def reward(x: Array) -> Array:
        bonus = jnp.where(x > 0, jnp.log(x), 0.0)
        scale = jnp.sqrt(bonus.sum() - 5.0)  # origin
        return scale * bonus

    return jax.jit(reward), (jnp.array([-1.0, 2.0, 3.0]),)


@case(phase="forward", index=(3,))
def importance_ratio_that_overflows() -> Call:
    def surrogate(log_ratio: Array, advantage: Array) -> Array:
        ratio = jnp.exp(log_ratio)  # origin
        return jnp.minimum(ratio * advantage, ratio.clip(0.8, 1.2) * advantage).mean()

    return surrogate, (jnp.array([0.1, -0.2, 0.0, 100.0]), jnp.array([1.0, -1.0, 0.5, 0.0]))


@case(phase="forward", steps=(3,), index=(1,))
def division_in_a_batched_solver() -> Call:
    def solve(curvature: Array) -> Array:
        def newton(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            i, x = carry
            return i + 1, x - 1.0 / (curvature - i)  # origin

        return lax.while_loop(lambda carry: carry[0] < curvature + 2, newton, (0.0, 1.0))[1]

    return jax.jit(jax.vmap(solve)), (jnp.array([4.5, 3.0, 0.5]),)


@case(devices=2, phase="backward", replica=1)
def one_device_that_poisons_the_mean() -> Call:
    def loss(weights: Array, batch: Array) -> Array:
        return jnp.sqrt(jnp.square(batch @ weights).sum())  # origin

    def step(weights: Array, batch: Array) -> Array:
        return weights - 0.1 * lax.pmean(jax.grad(loss)(weights, batch), "i")

    count = jax.local_device_count()
    return jax.pmap(step, "i"), (jnp.ones((count, 3)), jnp.ones((count, 5, 3)).at[1].set(0.0))


@case("input")
def reward_that_arrives_as_nan() -> Call:
    def target(reward: Array, done: Array) -> Array:
        return (reward * (1.0 - done)).mean()

    return target, (jnp.ones(64).at[9].set(jnp.nan), jnp.zeros(64).at[9].set(1.0))


@case("clean")
def nan_that_is_discarded() -> Call:
    def unit(vector: Array) -> Array:
        size = jnp.linalg.norm(vector)
        return lax.cond(size > 0, lambda: vector / size, lambda: vector)

    return jax.vmap(unit), (jnp.ones((3, 2)).at[1].set(0.0),)
