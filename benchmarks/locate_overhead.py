"""Time what `debug_nans` adds to a healthy call, for a trivial function and for a training step."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl_sentinel import debug_nans


def train_step(layers: list[jax.Array], batch: jax.Array) -> list[jax.Array]:
    def loss(layers: list[jax.Array]) -> jax.Array:
        x = batch
        for weights in layers:
            x = jnp.tanh(x @ weights)
        return jnp.square(x).mean()

    return jax.tree.map(lambda weights, gradient: weights - 0.01 * gradient, layers, jax.grad(loss)(layers))


def milliseconds(functions: list[Callable[..., Any]], *args: Any) -> list[float]:
    """The median time of each function, with their calls interleaved."""
    times: list[list[float]] = [[] for _ in functions]
    for _ in range(200):
        for function, record in zip(functions, times, strict=True):
            start = time.perf_counter()
            jax.block_until_ready(function(*args))
            record.append(time.perf_counter() - start)
    return [1e3 * statistics.median(record) for record in times]


def main() -> None:
    layers = list(0.05 * jax.random.normal(jax.random.key(0), (4, 256, 256)))
    problems: dict[str, tuple[Any, ...]] = {
        "one addition": (jnp.add, jnp.ones(3), jnp.ones(3)),
        "training step": (train_step, layers, jnp.ones((1024, 256))),
    }
    for name, (function, *args) in problems.items():
        compiled = jax.jit(function)
        plain, checked = milliseconds([compiled, debug_nans(compiled)], *args)
        print(f"{name:14} {plain:7.2f} ms plain, {checked:7.2f} ms under debug_nans")


if __name__ == "__main__":
    main()
