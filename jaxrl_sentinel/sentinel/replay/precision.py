"""Runs a program's operations with more precision than they were traced with.

Random numbers are made from bits, and constants keep the values that they were rounded to, so neither
changes.
"""

import contextlib
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import jaxprs_in_params

from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.jaxprs import Params
from jaxrl_sentinel.leaves import is_float
from jaxrl_sentinel.sentinel.replay.arrays import SameArray
from jaxrl_sentinel.sentinel.replay.kernels import kernel
from jaxrl_sentinel.sentinel.replay.program import Block, Op
from jaxrl_sentinel.sentinel.replay.staging import Bind, Trail, Values, bind_op, stage
from jaxrl_sentinel.upstream import quick_options

_HIGHEST = (lax.Precision.HIGHEST, lax.Precision.HIGHEST)
_FIXED = ("bitcast_convert_type", "ffi_call", "nextafter", "random_", "rng_")


def wide_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.complex128 if dtype.kind == "c" else np.float64) if is_float(dtype) else dtype


def widen(x: SameArray) -> SameArray:
    """`x` in float64, if it holds floats. For a JAX array this needs `jax.enable_x64`."""
    return x.astype(wide_dtype(x.dtype))


def has_fixed_dtypes(op: Op) -> bool:
    """Whether `op` works only in the dtypes that it was traced with, as a callback or a bit-cast does."""
    if op.primitive is None:
        return op.function is not None
    holds_code = any(jaxprs_in_params(op.params)) and not op.name.startswith("scatter-")
    return holds_code or op.name.startswith(_FIXED) or op.name.endswith("callback")


def bind_narrow(op: Op, ins: Values) -> Values:
    """`op` in its own dtypes, on wide values."""
    return list(map(widen, bind_op(op, [x.astype(var.dtype) for x, var in zip(ins, op.ins, strict=True)])))


def bind_wide(op: Op, ins: Values) -> Values:
    if has_fixed_dtypes(op):
        return bind_narrow(op, ins)
    if op.name == "reduce_precision":
        return ins
    dtypes: Params = {
        key: wide_dtype(value) for key, value in op.params.items() if isinstance(value, np.dtype)
    }
    return list(map(widen, kernel(op, **(_highest(op) | dtypes))(*ins)))


def bind_highest(op: Op, ins: Values) -> Values:
    """`op` with the highest matmul precision."""
    return kernel(op, **_highest(op))(*ins)


def stage_wide(block: Block, ins: Values, bind: Bind = bind_wide, trail: Trail | None = None) -> Values:
    """Like `stage`, with every float in float64. It needs `jax.enable_x64`."""
    return stage(block, [widen(jnp.asarray(x)) for x in ins], bind, lambda x: jnp.asarray(widen(x)), trail)


@contextlib.contextmanager
def in_float64() -> Iterator[None]:
    """A TPU has no double precision, so there the CPU stands in.

    A GPU keeps the work, since the program may hold kernels that only it can run.
    """
    with jax.enable_x64(True), contextlib.ExitStack() as stack:
        if jax.default_backend() == "tpu":
            stack.enter_context(jax.default_device(jax.local_devices(backend="cpu")[0]))
        yield


def compiled(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """`function`, from NumPy arrays to NumPy arrays. No rounding is left out."""
    jitted = jax.jit(function, compiler_options={"xla_allow_excess_precision": False} | quick_options())

    def run(*args: PyTree) -> PyTree:
        with in_float64():
            return jax.tree.map(np.asarray, jitted(*args))

    return run


def _highest(op: Op) -> Params:
    return {"precision": _HIGHEST} if "precision" in op.params else {}
