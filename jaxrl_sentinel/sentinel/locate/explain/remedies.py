"""Recognises the usual causes of a fault, and says what to do about each."""

from collections.abc import Iterator

from jaxrl_sentinel.sentinel.locate.diagnosis import Growth
from jaxrl_sentinel.sentinel.locate.explain import routines
from jaxrl_sentinel.sentinel.locate.nonfinite import has_infinite_float16_factor
from jaxrl_sentinel.sentinel.locate.search.dataflow import Opaque, flow_of
from jaxrl_sentinel.sentinel.locate.search.events import Event
from jaxrl_sentinel.sentinel.locate.search.tags import FORWARD
from jaxrl_sentinel.sentinel.locate.trials import is_tiny_divisor
from jaxrl_sentinel.sentinel.replay.program import Op, Var

REMEDIES = {
    "where_guard": (
        "A `where` discards this value, but not its derivative: the zero cotangent still meets the bad "
        "factor. Guard the input too: `safe = jnp.where(ok, x, 1.0)`, then `jnp.where(ok, f(safe), 0.0)`."
    ),
    "norm_at_zero": (
        "A norm has no derivative at zero. Use `jnp.sqrt(jnp.sum(x * x, axis) + eps)` or `optax.safe_norm`."
        " An epsilon added after the norm protects only the value."
    ),
    "root_at_zero": (
        "The slope of a root is infinite at zero. Put an epsilon inside it: `jnp.sqrt(x + eps)`."
    ),
    "root_of_negative": (
        "A root or fractional power was taken of a negative number. If rounding made it negative, use "
        "`jnp.maximum(x, eps)`; if not, find out why it is."
    ),
    "log_of_zero": (
        "A logarithm was taken of zero. Stay in log space (`jax.nn.log_softmax`, `log_sigmoid`), use "
        "`jax.scipy.special.xlogy` for `p * log(p)`, or add an epsilon."
    ),
    "log_of_negative": (
        "A logarithm was taken of a negative number. Keep its argument positive, with `jax.nn.softplus` or "
        "`jnp.maximum(x, eps)`."
    ),
    "arccos_at_one": (
        "arccos and arcsin have infinite slope at ±1 and no value beyond. Clip to `[-1 + eps, 1 - eps]`, or"
        " get the angle from `jnp.arctan2`."
    ),
    "arctanh_at_one": (
        "arctanh is infinite at ±1, which tanh reaches by rounding. Keep the value from before the tanh "
        "instead of recovering it, or clip to `[-1 + eps, 1 - eps]`."
    ),
    "exp_overflow": (
        "An exponential overflowed. Clip its argument, subtract the maximum first, or use "
        "`jax.nn.softplus`, `softmax` or `logsumexp`."
    ),
    "zero_times_inf": (
        "0 × inf is NaN, so multiplying does not mask an infinity. Select instead, before the product: `p *"
        " jnp.where(p > 0, x, 0.0)`."
    ),
    "inf_minus_inf": (
        "Two infinities cancelled, as they do in a softmax over a row that is all masked. Leave one entry "
        "unmasked, or mask with a large finite number such as `jnp.finfo(x.dtype).min`."
    ),
    "float16_underflow": (
        "A float16 divisor is zero. float16 rounds anything below 3e-8 to zero, which includes the usual "
        "epsilon and the square of 1e-4. Keep this computation, and any optimiser state, in float32."
    ),
    "float16_overflow": "float16 ends at 65,504. Do this step in float32 or bfloat16, or scale it down.",
    "float16_factor": (
        "float16 ends at 65,504, so a larger factor, such as a loss scale of 2**16, is infinite before it is "
        "used. Use a smaller one, or multiply in float32."
    ),
    "zero_spread": (
        "All the values are equal, so their spread is zero. Normalise by `jnp.sqrt(x.var() + eps)`, which "
        "protects the derivative as well."
    ),
    "division_by_zero": (
        "A divisor is zero. Add an epsilon, or replace it first: `jnp.where(d == 0, 1.0, d)`."
    ),
    "tiny_divisor": (
        "The derivative of a division divides by the square of the divisor, which overflows in float32 once "
        "that is below about 1e-19. A test for exactly zero misses this, and so does a `where` on the "
        "result. Replace the divisor first: `jnp.where(jnp.abs(d) < 1e-15, 1.0, d)`."
    ),
    "cholesky": (
        "The matrix is not positive definite, at least not in this precision. Add jitter, `a + eps * "
        "jnp.eye(n)`, and use `try_precision()` to see whether rounding is to blame."
    ),
    "singular_matrix": "The matrix is singular. Add `eps * jnp.eye(n)`, or use `jnp.linalg.lstsq`.",
    "index_out_of_range": (
        'An index is out of range, and this lookup yields NaN for it. Fix the index, or pass `mode="clip"` '
        "or a `fill_value`."
    ),
    "nan_constant": (
        "This NaN was not computed: it is a literal, or part of an array that the function closes over. "
        "Find out why it is used here."
    ),
    "outside_domain": (
        "The function returns this value for an argument that it cannot handle, such as a singular matrix or "
        "a point outside a distribution's support. Check the argument."
    ),
    "repeated_eigenvalues": (
        "Eigenvectors and singular vectors have no derivative where two of their values are equal. Add a "
        "small, uneven diagonal to part them, or differentiate only the values."
    ),
    "arctan2_at_zero": (
        "The angle of a zero vector has no derivative. Replace the vector first, as in "
        "`jnp.arctan2(y, jnp.where((x == 0) & (y == 0), 1.0, x))`."
    ),
    "overflow": "The result is too large for its dtype. Scale or clip the operands.",
    "growth": "No one step is at fault. Bound the state, shorten the time step, or add damping.",
    "gradient_growth": (
        "No one step is at fault. Differentiate through at most {safe_horizon} steps, cutting the rest off "
        "with `lax.stop_gradient`, or clip the cotangent at every step. Clipping at the end is too late."
    ),
}


def advise(
    origin: Event, later: list[Event], staged: set[str], growth: Growth | None
) -> tuple[str | None, str | None]:
    """A cause and its remedy.

    `later` is what happened to the value after `origin`. `staged` names the primitives and JAX functions that
    the source expression at `origin` traced.
    """
    if growth is not None:
        cause = "gradient_growth" if growth.of == "gradient" else "growth"
        return cause, REMEDIES[cause].format(safe_horizon=growth.safe_horizon)
    if is_tiny_divisor(origin) and origin.result.dtype != "float16":
        return "tiny_divisor", REMEDIES["tiny_divisor"]
    if not origin.tag & FORWARD and any(map(_meets_masked_cotangent, [origin, *later])):
        return "where_guard", REMEDIES["where_guard"]
    found = _cause(origin, staged)
    return found, routines.reworded(origin, found, REMEDIES.get(found or ""), staged)


def _cause(origin: Event, staged: set[str]) -> str | None:
    name, values = origin.op.name, [operand.value for operand in origin.operands]
    if has_infinite_float16_factor(origin.op):
        return "float16_factor"
    if origin.kind == "constant":
        return "outside_domain" if origin.op.site.is_in_scipy_or_linalg() else "nan_constant"
    if origin.kind == "inf_to_nan":
        cancelled = "inf_minus_inf" if name in ("add", "add_any", "sub", "reduce_sum") else None
        return "zero_times_inf" if name in ("mul", "dot_general") else cancelled
    if staged & {"acos", "asin"} and name in ("acos", "asin", "div", "rsqrt", "sqrt"):
        return "arccos_at_one"
    if "atanh" in staged:
        return "arctanh_at_one"
    if name in ("log", "log1p", "log2"):
        return "log_of_zero" if values[0] == (-1 if name == "log1p" else 0) else "log_of_negative"
    if name in ("div", "rem", "rsqrt", "pow", "integer_pow"):
        divisor = 1 if name in ("div", "rem") else 0
        if values[divisor] == 0 or origin.kind == "compiled":
            return _zero_divisor(origin, origin.op.ins[divisor], staged)
    if name in ("sqrt", "rsqrt", "pow") and origin.result.value != origin.result.value:
        return "root_of_negative"
    if name in _BY_PRIMITIVE:
        return _BY_PRIMITIVE[name]
    if name in _ARITHMETIC and flow_of(origin.op) is not Opaque:
        return "float16_overflow" if origin.result.dtype == "float16" else "overflow"
    return None


_BY_PRIMITIVE = {
    **dict.fromkeys(["cosh", "exp", "exp2", "expm1", "sinh"], "exp_overflow"),
    "cholesky": "cholesky",
    "gather": "index_out_of_range",
    "triangular_solve": "singular_matrix",
}
_ARITHMETIC = frozenset(
    """add add_any conv_general_dilated convert_element_type cumprod cumsum div dot_general integer_pow mul
    pow psum reduce_prod reduce_sum square sub""".split()  # noqa: SIM905
)


def _zero_divisor(origin: Event, divisor: Var, staged: set[str]) -> str:
    """Why a divisor is zero. It may be in a derivative: those of `sqrt` and `log` both divide."""
    if "std" in staged:
        return "zero_spread"
    if staged & {"norm", "vector_norm", "hypot"}:
        return "norm_at_zero"
    slope_of_root = origin.operands[0].value == 0.5 and any(
        op.name == "sqrt" for op in _ancestors(divisor, 1)
    )
    if slope_of_root or staged & {"sqrt", "cbrt"} or (origin.op.name == "pow" and not origin.tag & FORWARD):
        return "root_at_zero"
    if staged & {"eigh", "svd"}:
        return "repeated_eigenvalues"
    if "atan2" in staged:
        return "arctan2_at_zero"
    if staged & {"log", "log1p", "log2", "log10"}:
        return "log_of_zero"
    behind = list(_ancestors(divisor, depth=6))
    if origin.result.dtype == "float16" and any(op.name in ("integer_pow", "mul", "square") for op in behind):
        return "float16_underflow"
    names = {op.name for op in behind}.union(*(op.site.jax_functions() for op in behind))
    if names & {"std", "var"} or names >= {"reduce_max", "reduce_min", "sub"}:
        return "zero_spread"
    return "float16_underflow" if origin.result.dtype == "float16" else "division_by_zero"


def _meets_masked_cotangent(event: Event) -> bool:
    """Whether this step of the backward pass works on a zero that the transpose of a `where` supplied."""
    if not event.op.site.backward or event.op.name not in ("mul", "div"):
        return False
    zeros = [var for var, operand in zip(event.op.ins, event.operands, strict=True) if operand.value == 0]
    return any(op.name == "select_n" and op.site.backward for var in zeros for op in _ancestors(var, depth=5))


def _ancestors(var: Var, depth: int) -> Iterator[Op]:
    if depth and var.producer is not None and not var.producer.blocks:
        yield var.producer
        for operand in var.producer.ins[:3]:
            yield from _ancestors(operand, depth - 1)
