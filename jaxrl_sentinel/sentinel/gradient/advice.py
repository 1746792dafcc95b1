"""What to do about each kind of operation that `check_gradient` can name."""

from jaxrl_sentinel.sentinel.gradient import program
from jaxrl_sentinel.sentinel.gradient.cuts import COMPARISONS
from jaxrl_sentinel.sentinel.replay.program import Op

CHAOS = (
    "Over so long a rollout the gradient is right but of no use, since it describes only changes too small "
    "to make. Shorten the horizon, or cut the gradient every few steps with `stop_gradient`."
)
UNEXPLAINED = (
    "No one operation explains the difference. Look for a callback, or a primitive from outside JAX."
)

_RULE = (
    "This function's custom derivative is not its slope. Compare the rule with `jax.grad` of the "
    "plain function. If they differ on purpose, as for a straight-through estimator, write that as "
    "`x + stop_gradient(f(x) - x)`, which this check accepts."
)
_SOLVE = (
    "The derivative of a solver assumes that its answer is exact. Let it converge, with more iterations or a "
    "tighter tolerance, and check that the problem has the form that it needs, such as a symmetric matrix."
)
_GUARD = (
    "This condition singles out the point, and JAX differentiates only the side that is taken there. Give "
    "that side the slope of the function as well as its value, by returning the first terms of its Taylor "
    "series in place of a constant. Or write the derivative with `jax.custom_jvp`."
)
_STOPS_EARLY = (
    "The loop stops once its values have converged, and their derivative has not. Take a fixed number of "
    "steps, or differentiate the solution itself with `jax.lax.custom_root`."
)
_TIE = (
    "The function is smooth here, but is put together from pieces that switch at this point, and JAX's "
    "choices for them do not add up. Write it in one piece, or write its derivative with `jax.custom_jvp`."
)
_OTHER = (
    "JAX's derivative of `{name}` does not hold at these operands. If they are degenerate, as repeated "
    "eigenvalues are, move them a little. If they swamp a small change, scale them down."
)
_KINK = (
    "The point lies exactly where `{name}` switches, so the function has no one slope there. That is "
    "harmless if training soon leaves the point. If it starts or rests there, add a little noise to the "
    "start, or smooth the switch with `jax.nn.softplus` or `jax.nn.sigmoid`."
)
_JUMP = (
    "The function is not continuous where `{name}` switches, so the value itself may be wrong here. Check "
    "that the cases on both sides, and the tie between them, give the same result: at a whole number, "
    "`ceil(x)` is `floor(x)` and not `floor(x) + 1`. If the jump is meant, the gradient does not see it, so "
    "smooth it with `jax.nn.sigmoid`."
)
_CUTS = {
    ("argmax", "argmin", "sort", "top_k"): (
        "An index has no derivative. Use `jax.nn.softmax` in place of the choice, or a loss on the scores "
        "themselves, such as cross-entropy."
    ),
    COMPARISONS: "A comparison has no derivative. Use a smooth step, such as `jax.nn.sigmoid(x / width)`, "
    "or `jnp.interp` to look a value up in a table.",
    ("sign",): "`sign` is flat on both sides. Use `jnp.tanh(x / width)`.",
    (program.STOP,): "Remove the `stop_gradient`, or put it on a path that need not be learned through.",
}
_STAIRS = (
    "Rounding is flat between its steps. Interpolate, or pass the gradient straight through: "
    "`x + stop_gradient(jnp.round(x) - x)`."
)
_TIES = ("abs", "clamp", "max", "min", "reduce_max", "reduce_min", "sort", *program.STAIRS)


def for_wrong(op: Op) -> str:
    if isinstance(op, program.Rule):
        if op.name == "custom_linear_solve" or any(x.stem in ("ode", "solves") for x in op.site.jax_files()):
            return _SOLVE
        return _TIE if program.is_jaxs_own(op) else _RULE
    if op.name == "while":
        return _STOPS_EARLY
    if op.name in ("convert_element_type", "select_n", "cond"):
        return _GUARD
    return _TIE if op.name in _TIES else _named(_OTHER, op)


def for_kink(op: Op) -> str:
    return _named(_KINK, op)


def for_jump(op: Op) -> str:
    return _named(_JUMP, op)


def for_cut(op: Op) -> str:
    return next((remedy for names, remedy in _CUTS.items() if op.name in names), _STAIRS)


def _named(remedy: str, op: Op) -> str:
    return remedy.format(name="where" if op.name == "select_n" else op.name)
