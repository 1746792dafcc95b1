"""Recognises the usual causes of a fault, and says what to do about each.

Where it can, it speaks of the JAX function that the user called, and not of a primitive inside it.
"""

import ast
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp

from jaxrl_sentinel import jaxprs
from jaxrl_sentinel.sentinel.locate.diagnosis import Growth
from jaxrl_sentinel.sentinel.locate.nonfinite import has_infinite_float16_factor
from jaxrl_sentinel.sentinel.locate.operand import find_excursion
from jaxrl_sentinel.sentinel.locate.search.dataflow import Opaque, flow_of
from jaxrl_sentinel.sentinel.locate.search.events import FORWARD, Event
from jaxrl_sentinel.sentinel.locate.tracing import Traced
from jaxrl_sentinel.sentinel.locate.trials import is_tiny_divisor
from jaxrl_sentinel.sentinel.replay.program import Op, Var, is_one_number
from jaxrl_sentinel.sentinel.replay.source import primitives_of_expression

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
        "A root or fractional power was taken of a negative number. Find out why it is negative. A floor, "
        "`jnp.maximum(x, eps)`, is right only if it should be zero, and rounding took it below."
    ),
    "log_of_zero": (
        "A logarithm was taken of zero. Stay in log space (`jax.nn.log_softmax`, `log_sigmoid`), use "
        "`jax.scipy.special.xlogy` for `p * log(p)`, or add an epsilon."
    ),
    "log_of_negative": (
        "A logarithm was taken of a negative number. Find out why it is negative. A floor, "
        "`jnp.maximum(x, eps)`, is right only if it should be zero, and rounding took it below."
    ),
    "cancellation": (
        "Nearly equal numbers cancel, and their rounding takes the operand out of the domain. A floor or a "
        "clip would give a finite result that is wrong. Subtract first and then combine, as in "
        "`mean((x - mean(x)) ** 2)`, start a running mean from the first batch, or use a wider dtype."
    ),
    "one_sample": (
        "A spread needs more samples than `ddof`, and this one has a single sample or none, so no value of "
        "theirs helps. Drop or merge a batch that small, or skip the normalisation for it. With `ddof=0`, "
        "the variance of one sample is zero."
    ),
    "negative_power": (
        "Zero to a negative power is the reciprocal of zero. Find out why the base is zero, since a floor "
        "would give this element a huge value. If it should count for nothing, as an empty slot does, use "
        "`jnp.where(x > 0, jnp.where(x > 0, x, 1.0) ** p, 0.0)`."
    ),
    "masked_input": (
        "A mask keeps this NaN out of the value, but not out of the derivative: the zero cotangent still "
        "meets it on this line. Replace it before anything is computed from it, as in "
        "`x = jnp.where(valid, x, 0.0)`, and keep the mask on the result too."
    ),
    "multiplied_mask": (
        "0 × NaN is NaN, so multiplying by a mask does not remove it. Replace it before anything is "
        "computed from it, as in `x = jnp.where(valid, x, 0.0)`, and keep the mask on the result too."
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
        "The matrix is not positive definite, at least not in this precision. If `try_precision()` shows "
        "that rounding is to blame, add jitter, `a + eps * jnp.eye(n)`. If not, find out why it is not."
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
    "unstable_adjoint": (
        "The adjoint reconstructs the state by solving backwards in time, where damping becomes growth. The "
        "true gradient may well be small, so clipping it does not help. Differentiate through the stored "
        "steps instead: use Diffrax's `RecursiveCheckpointAdjoint`, or a `lax.scan` with `jax.checkpoint` in "
        "place of `odeint` or the custom rule."
    ),
}

# For an operand that is outside the domain of the function, by how it got there.
_EXCURSIONS = {
    "edge": "The operand is within rounding of the edge of its domain, so a clip is right: `{clip}`.",
    "outside": (
        "The operand is outside the domain of `{name}` by more than rounding, so a floor or a clip here "
        "would only hide the mistake. Mend the earlier formula, state or argument that gives it this value."
    ),
    "unknown": (
        "The operand is outside the domain of `{name}`. Find out why. `{clip}` is right only if it should be "
        "at the edge, and rounding took it over."
    ),
    "cancelled": REMEDIES["cancellation"],
}
_CLIPS = {
    **dict.fromkeys(["acos", "asin", "atanh", "erf_inv"], "jnp.clip(x, -1 + eps, 1 - eps)"),
    "acosh": "jnp.maximum(x, 1 + eps)",
    "log1p": "jnp.maximum(x, -1 + eps)",
}


class Advice(NamedTuple):
    cause: str | None
    remedy: str | None
    note: str | None = None
    guard_hides: bool = False  # a guard on the operand would remove the symptom, and leave the mistake


def advise(traced: Traced, origin: Event, later: list[Event], growth: Growth | None) -> Advice:
    """`later` is what happened to the value after `origin`."""
    if growth is not None:
        cause = "gradient_growth" if growth.of == "gradient" else "growth"
        cause = "unstable_adjoint" if growth.reconstructed else cause
        return Advice(cause, REMEDIES[cause].format(safe_horizon=growth.safe_horizon))
    if is_tiny_divisor(origin) and origin.result.dtype != "float16":
        return Advice("tiny_divisor", REMEDIES["tiny_divisor"])
    if not origin.tag & FORWARD and any(map(_meets_masked_cotangent, [origin, *later])):
        return Advice("where_guard", REMEDIES["where_guard"])
    if _has_too_few_samples(origin):
        return Advice("one_sample", REMEDIES["one_sample"], guard_hides=True)
    # The primitives and JAX functions that the source expression at the origin traced.
    site = origin.op.site
    staged = primitives_of_expression(site, jaxprs.split(traced.closed)[0]) | site.jax_functions()
    found = _cause(origin, staged)
    # The operand of a solver's root, or of the logarithm in a power's derivative, is not the user's.
    is_hidden = any(name in _ITERATIVE for name in site.routines()) or (
        "pow" in staged and origin.op.name == "log"
    )
    excursion = None if is_hidden else find_excursion(traced, origin)
    if excursion is None:
        remedy = reworded(origin, found, REMEDIES.get(found or ""), staged)
        return Advice(found, remedy, guard_hides=found == "negative_power")
    name = min(staged & _CLIPS.keys(), default=origin.op.name)
    remedy = _EXCURSIONS[excursion.kind].format(name=name, clip=_CLIPS.get(name, "jnp.maximum(x, eps)"))
    if excursion.kind == "edge":
        return Advice(found, remedy)
    if excursion.kind == "cancelled":
        return Advice("cancellation", remedy, excursion.note, guard_hides=True)
    if name == "pow":
        remedy += " If a negative base is meant, use `jnp.sign(x) * jnp.abs(x) ** p`."
    return Advice(found, remedy, excursion.note, guard_hides=excursion.kind == "outside")


def _has_too_few_samples(origin: Event) -> bool:
    """Whether a variance's count less `ddof` is zero, or a divisor is the spread of one sample."""
    op, values = origin.op, [operand.value for operand in origin.operands]
    if not _SPREADS.isdisjoint(op.site.routines()) and origin.kind == "constant":
        return True
    if op.name != "div" or values[1] != 0:
        return False
    dividend, divisor = (list(_ancestors(var, depth=8)) for var in op.ins)
    spreads = [each for each in divisor if not _SPREADS.isdisjoint(each.site.routines())]
    sums = [each for each in spreads if each.name == "reduce_sum"]
    if sums and all(math.prod(each.ins[0].shape) == math.prod(each.outs[0].shape) for each in sums):
        return True
    computed = [each for each in divisor if each.name not in ("broadcast_in_dim", "convert_element_type")]
    is_summed = any(each.name in ("dot_general", "reduce_sum") for each in dividend)
    if values[0] != 0 or not is_summed or dividend[0].name in ("log", "sub"):
        return False
    if computed:
        one = computed[0].ins[-1].value if computed[0].name == "sub" else None
        return one is not None and bool((one == 1).all())
    return is_one_number(op.ins[1])


_SPREADS = frozenset({"corrcoef", "cov", "nanstd", "nanvar", "sem", "std", "var"})


def _is_negative_power(origin: Event, staged: set[str]) -> bool:
    """Whether the user wrote the negative exponent. A derivative makes one by lowering a positive one."""
    op = origin.op
    if op.name == "integer_pow":
        return bool(origin.tag & FORWARD) and "div" not in staged
    if op.name != "pow":
        return False
    lowered = [each for each in _ancestors(op.ins[1], depth=3) if each.name in ("add", "sub")]
    written = [each.ins[0].value for each in lowered if each.site.expression() == op.site.expression()]
    return not written or (written[-1] is not None and bool((written[-1] < 0).all()))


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
        if values[0] == 0 and _is_negative_power(origin, staged):
            return "negative_power"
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


_POWER = (
    "Each derivative of a power lowers its exponent by one, so a base of zero is divided by. With an array "
    "or a float as the exponent, that happens even where the polynomial is smooth. Write a whole exponent "
    "as a Python int, as in `x**2`. Otherwise keep the base above zero: `jnp.maximum(x, eps) ** p`."
)
_NEGATIVE_BASE = (
    "A power of a negative base has no real value for a fractional exponent, and no derivative by the "
    "exponent. Use `jnp.sign(x) * jnp.abs(x) ** p`, or keep the base above zero."
)
_KRYLOV = (
    "The iteration broke down, with a step that divides by zero or overflows. `cg` needs a symmetric, "
    "positive definite operator; `gmres` and `bicgstab` need a nonsingular one. None checks that, or reports "
    "that it used up `maxiter`. Add damping, `A(x) + eps * x`, and keep `tol` above the dtype's precision."
)
_SINGULAR = "The matrix is singular, at least in this precision."
_ADVICE = {
    "expm": (
        "The matrix exponential gives NaN if it needs more than `max_squarings` squarings. The default of 16 "
        "allows a norm of about 5e5. Raise `max_squarings`, or take shorter steps and multiply them. A large "
        "positive eigenvalue overflows in any case."
    ),
    "cg bicgstab gmres": _KRYLOV,
    "odeint": (
        "This is an explicit Runge-Kutta solver, which fails if the problem is stiff or blows up. It does "
        "not report that it ran out of `mxstep` steps, or that its step became zero. Its adjoint solves the "
        "equation backwards in time, which is unstable if that is strongly damped. The times must increase "
        "strictly. Shorten the intervals, set `hmax`, or use an implicit solver."
    ),
    "solve inv tensorinv tensorsolve lu_solve solve_triangular matrix_power": (
        f"{_SINGULAR} Add `eps * jnp.eye(n)`, or use `jnp.linalg.lstsq` or `pinv`."
    ),
    "det slogdet lu lu_factor": "If the matrix is singular, add `eps * jnp.eye(n)`. If large, use `slogdet`.",
    "qr": "The QR factors have no derivative where the columns are linearly dependent. Add a small ridge.",
    "pinv lstsq polyfit": (
        "It goes through an SVD, whose derivative fails at equal or zero singular values. Solve the damped "
        "normal equations, `solve(a.T @ a + eps * eye, a.T @ b)`, or raise the cut-off, `rcond` or `rtol`."
    ),
    "sqrtm": f"{_SINGULAR} It then has no differentiable square root. Add `eps * jnp.eye(n)`.",
    "multivariate_normal": (
        "The covariance must be positive definite. Add `eps * jnp.eye(n)`, or sample with `method='svd'`."
    ),
    "minimize": (
        "BFGS fails if its line search finds no step, or the gradient does not change. Check the result's "
        "`success`, scale the problem, and lower `maxiter` or raise `tol`."
    ),
    "logsumexp": (
        "It is not finite if every term is -inf, or if the weights `b` make the sum zero or negative. Leave "
        "one term unmasked, or pass `return_sign=True`."
    ),
    "mean average nanmean nanvar nanstd": (
        "It divides by the count or the total weight, which is zero: nothing was selected. Divide the sum by "
        "`jnp.maximum(count, 1)`."
    ),
    "var cov corrcoef": (
        "It divides by the count less `ddof`, and a correlation by each spread. Give it more than `ddof` "
        "samples, and no constant column."
    ),
    "standardize": "It divides by the spread. Keep `epsilon` above zero, and subtract a large mean first.",
    "angle": "The angle of zero has no derivative. Replace it first: `jnp.angle(jnp.where(z == 0, 1, z))`.",
    "arccosh acosh": "arccosh has an infinite slope at 1 and no value below. Use `jnp.maximum(x, 1 + eps)`.",
    "cbrt": "The cube root has an infinite slope at zero. Guard it: `jnp.cbrt(jnp.where(x == 0, eps, x))`.",
    "logit ndtri ppf": "It is infinite at a probability of 0 or 1. Clip that to `[eps, 1 - eps]`.",
    "erfinv erf_inv": "The inverse error function is infinite at ±1. Clip to `[-1 + eps, 1 - eps]`.",
    "xlogy xlog1py entr rel_entr kl_div": (
        "Its value at zero is defined, but its slope there is that of a logarithm. Keep the probabilities "
        "above zero, or work from `jax.nn.log_softmax`."
    ),
    "gamma factorial comb beta": (
        "The gamma function has poles at 0, -1, -2 and so on, and overflows float32 above 35. Use `gammaln`."
    ),
    "gammaln lgamma digamma polygamma betaln": "It has poles at 0, -1, -2 and so on. Stay above zero.",
    "hyp1f1 hyp2f1": "Its series has a fixed number of terms, and fails for large arguments. Use float64.",
    "interp": "Two of the points `xp` are equal, or nearly so. They must increase strictly.",
    "prod cumprod": "The product is too large. Sum the logarithms.",
}
_BY_ROUTINE = {name: advice for names, advice in _ADVICE.items() for name in names.split()}

# Causes that go by the primitive alone, and the functions that a user would recognise in their remedies.
_OF_A_PRIMITIVE = frozenset(
    """division_by_zero log_of_negative log_of_zero nan_constant outside_domain root_at_zero
    root_of_negative""".split()  # noqa: SIM905
)
_PLAIN = frozenset(
    """array asarray clip concatenate divide fmod full full_like log log10 log1p log2 mod reciprocal remainder
    rsqrt select sqrt stack true_divide where""".split()  # noqa: SIM905
)
_ALSO_REWORDED = (None, "repeated_eigenvalues", "singular_matrix", "cholesky")
_OVERFLOWS, _MAY_OVERFLOW = (
    ("exp_overflow", "overflow"),
    ("comb", "cumprod", "det", "factorial", "gamma", "prod"),
)
_ITERATIVE = ("bicgstab", "cg", "expm", "gmres", "minimize", "odeint")  # reworded whatever the cause
_DEPTH = 4  # the routine that the user called is among the outermost, behind a wrapper or two


def reworded(origin: Event, cause: str | None, remedy: str | None, staged: set[str]) -> str | None:
    """`remedy`, or a better one, after a sentence that names the function if the fault is hidden in one."""
    site, backward = origin.op.site, not origin.tag & FORWARD
    called = _called(site.written())
    routines = [called.rpartition(".")[2], *site.routines()] if called else site.routines()
    known = next((name for name in routines[:_DEPTH] if name in _BY_ROUTINE), None)
    name = routines[0] if called else known
    is_jax = name in routines[1:] or hasattr(jnp, name or "")
    fits = known in _MAY_OVERFLOW if cause in _OVERFLOWS else cause in (*_OF_A_PRIMITIVE, *_ALSO_REWORDED)
    if known and (fits or known in _ITERATIVE):
        remedy = _BY_ROUTINE[known]
    elif "pow" in staged and cause in _OF_A_PRIMITIVE and origin.op.name in ("log", "pow"):
        remedy = _POWER if origin.operands[0].value == 0 else _NEGATIVE_BASE
    elif is_jax and name not in _PLAIN and origin.kind != "inf_to_nan" and cause in (None, *_OF_A_PRIMITIVE):
        remedy = (
            f"It has no finite {'derivative' if backward else 'value'} for this argument. If the argument "
            "is at the edge of its domain, clip it, or replace it first with `jnp.where`. If it is beyond, "
            "find out why."
        )
    if name is None or not (is_jax or known) or (not backward and name in (*_PLAIN, origin.op.name)):
        return remedy
    where = "in the derivative of" if backward else "inside"
    return f"The fault is {where} `{called or name}`. {remedy or ''}".strip()


def _called(written: ast.expr | None) -> str | None:
    """The name of the function that is called, with its modules."""
    if not isinstance(written, ast.Call):
        return None
    name = ast.unparse(written.func)
    return name if all(map(str.isidentifier, name.split("."))) else getattr(written.func, "attr", None)
