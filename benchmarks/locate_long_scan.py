"""Time `locate` on cheap scans of many steps, from cold, and show that its memory does not grow with them."""

import argparse
import sys
import time
import tracemalloc
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxrl_sentinel import locate

MAX_SECONDS, WIDTH = 10.0, 64

Problem = tuple[Callable[..., Any], jax.Array]


def rollout(
    steps: int, body: Callable[[jax.Array, jax.Array], jax.Array]
) -> Callable[[jax.Array], jax.Array]:
    def final(x: jax.Array) -> jax.Array:
        return lax.fori_loop(0, steps, lambda t, x: body(x, t), x).sum()

    return final


def forward(steps: int, at: int) -> Problem:
    """One NaN, which then stays in the state."""
    return rollout(steps, lambda x, t: jnp.tanh(x + jnp.sqrt(jnp.where(t == at, -x, x)))), jnp.ones(WIDTH)


def backward(steps: int, at: int) -> Problem:
    """A root at zero, which spoils the gradient only."""
    return jax.grad(rollout(steps, lambda x, t: x + 1e-4 * jnp.sqrt(x * (t != at)))), jnp.ones(WIDTH)


def recurring(steps: int, at: int) -> Problem:
    """A new NaN in every step from some point on, added to a total."""
    return rollout(steps, lambda x, t: x + jnp.log(at - 0.5 - t)), jnp.ones(WIDTH)


def after_resets(steps: int, at: int) -> Problem:
    """The same line fails every 1,000 steps, and a reset wipes out all but the last failure."""

    def body(x: jax.Array, t: jax.Array) -> jax.Array:
        x = jnp.where((t < at) & (t % 1000 == (at + 500) % 1000), 1.0, x)
        return jnp.tanh(x + jnp.sqrt(jnp.where((t <= at) & (t % 1000 == at % 1000), -x, x)))

    return rollout(steps, body), jnp.ones(WIDTH)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--memory", action="store_true", help="also report the host's peak, which costs time")
    options = parser.parse_args()
    jax.config.update("jax_enable_compilation_cache", False)
    at, passed = int(0.3712 * options.steps), True
    for build in (forward, backward, recurring, after_resets):
        jax.clear_caches()
        fn, x = build(options.steps, at)
        if options.memory:
            tracemalloc.start()
        start = time.perf_counter()
        origin = locate(jax.jit(fn), x).origin
        seconds = time.perf_counter() - start
        memory = f"{tracemalloc.get_traced_memory()[1] / 1e6:6.1f} MB" if options.memory else ""
        tracemalloc.stop()
        right = origin is not None and origin.steps == (at,)
        passed &= right and seconds < MAX_SECONDS
        print(
            f"{build.__name__:13} {seconds:5.1f} s {memory}  step {'right' if right else 'WRONG'}", flush=True
        )
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
