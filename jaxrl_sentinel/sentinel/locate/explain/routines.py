"""Puts a remedy in terms of the JAX function that the user called, and not of a primitive inside it."""

import ast

import jax.numpy as jnp

from jaxrl_sentinel.sentinel.locate.search.events import Event
from jaxrl_sentinel.sentinel.locate.search.tags import FORWARD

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
            f"It has no finite {'derivative' if backward else 'value'} for this argument. Keep the argument "
            "within its domain, and away from the edge: clip it, or replace it first with `jnp.where`."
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
