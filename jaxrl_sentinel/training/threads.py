"""JAX's contexts hold for one thread, so work in the background has to take them along."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple, Self

import jax


class Precision(NamedTuple):
    x64: bool
    matmuls: str | None

    @classmethod
    def of_this_thread(cls) -> Self:
        return cls(jax.config.values["jax_enable_x64"], jax.config.values["jax_default_matmul_precision"])

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with jax.enable_x64(self.x64), jax.default_matmul_precision(self.matmuls):
            yield
