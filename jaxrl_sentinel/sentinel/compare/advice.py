"""Says why an operation lost digits, and what to do about it."""

import numpy as np

from jaxrl_sentinel.leaves import is_float
from jaxrl_sentinel.sentinel.compare.origin import Origin, Spot, is_out_of_range, narrows
from jaxrl_sentinel.sentinel.compare.sides import Against, Difference

NO_ORIGIN = (
    "No operation's rounding explains the difference. Suspect a callback, state that changes between calls, "
    "or a fault in the compiler or the device."
)

REMEDIES = {
    "matmul_precision": (
        'This product runs at reduced precision. Pass `precision="highest"` to it, or run the function under '
        '`jax.default_matmul_precision("highest")`.'
    ),
    "underflow": (
        "The result is too small for {dtype}. Work with logarithms, scale the values up first, as loss "
        "scaling does, or use a dtype with a wider range."
    ),
    "overflow": (
        "The result is too large for {dtype}. Work with logarithms, divide by the largest value first, or "
        "use a dtype with a wider range."
    ),
    "cast": "This cast to {dtype} drops digits that are needed later. Keep this value in the wider dtype.",
    "cancellation": (
        "Nearly equal numbers cancel here, which leaves mostly their rounding. Subtract first and then "
        "combine, as in `mean((x - mean(x)) ** 2)`, or use a function that does so: `jnp.expm1`, "
        "`jnp.log1p`, `jax.nn.log_sigmoid`, `jax.nn.log_softmax`."
    ),
    "absorption": (
        "A small term is added to a much larger one, and {dtype} rounds most of it away. Keep the running "
        "value in a wider dtype, count in integers and multiply once, or use compensated (Kahan) summation."
    ),
    "long_sum": "This sum is accumulated in {dtype}. Accumulate in a wider dtype, or centre the terms first.",
    "near_one": "Near 1, a logarithm keeps only the last digits. Use `jnp.log1p(x)` for `log(1 + x)`.",
    "saturated": (
        "The result is so near its limit that its distance from there is rounded away. Work from the "
        "operand: `log(1 - sigmoid(x))` is `-softplus(x)`, and `log(1 - tanh(x) ** 2)` is `2 * (log(2) - x "
        "- softplus(-2 * x))`."
    ),
    "large_angle": (
        "The angle is so large that its rounding is a good part of a turn. Wrap it as it grows, or start it "
        "nearer to zero."
    ),
    "steep_inverse": "This function is infinitely steep at ±1. Take the angle from `jnp.arctan2` instead.",
    "ill_conditioned": (
        "The matrix is too ill-conditioned for {dtype}. Add a little to its diagonal, scale its rows and "
        "columns, avoid forming `A.T @ A`, or solve in float64."
    ),
    "threshold": (
        "The operand is within rounding of where this operation switches. Leave a margin, or count in "
        "integers."
    ),
    "sensitive": (
        "Every step of the loop magnifies the rounding of the last, as in a chaotic system. More precision "
        "only delays that. Shorten the rollout, or compare statistics and not single paths."
    ),
    "rounding": "Compute this part in a wider dtype than {dtype}, or scale its operands to be near 1.",
}

_BY_NAME = {
    "near_one": ("log", "log2"),
    "saturated": ("erf", "logistic", "tanh"),
    "large_angle": ("cos", "rem", "sin", "tan"),
    "steep_inverse": ("acos", "acosh", "asin", "atanh"),
    "ill_conditioned": ("cholesky", "eig", "eigh", "geqrf", "lu", "qr", "svd", "triangular_solve"),
    "threshold": ("ceil", "floor", "round", "sign"),
}
_SUMS = ("conv_general_dilated", "cumsum", "dot_general", "psum", "reduce_sum", "scatter-add")


def cause(origin: Origin, difference: Difference, against: Against) -> str:
    spot, name, dtype = origin.spot, origin.spot.op.name, origin.spot.op.outs[0].dtype
    if against == "highest":
        return "matmul_precision"
    if is_out_of_range(spot.exact, dtype):
        return "underflow" if abs(spot.exact) < 1 else "overflow"
    if narrows(spot.op):
        return "cast"
    if not is_float(dtype):
        return "threshold"
    if spot.runs > 1 and difference.is_inherent:
        return "sensitive"
    if origin.other is not None and origin.other.name in _BY_NAME["ill_conditioned"]:
        return "ill_conditioned"
    if name in ("add", "add_any", "sub"):
        return "cancellation" if _cancels(spot) else "absorption"
    if name in _SUMS:
        return "cancellation" if _cancels(spot) else "long_sum"
    named = next((cause for cause, names in _BY_NAME.items() if name in names), "rounding")
    return "rounding" if named == "saturated" and abs(spot.exact) < 0.9 else named


def other_end(origin: Origin) -> str | None:
    frames = origin.other.site.frames() if origin.other else ()
    if origin.other is None or frames[:1] in ((), origin.spot.operation.frames[:1]):
        return None
    where = f"{origin.other.name} at {frames[0].position}"
    if origin.is_last:
        return f"The rounding that it magnifies begins with {where}."
    return f"Everything from here to {where} needs the digits."


def _cancels(spot: Spot) -> bool:
    ends = [x for each in spot.operation.operands for x in (each.value, each.min, each.max) if x is not None]
    largest = np.abs(ends).max(initial=0)
    return bool(abs(spot.exact) < (largest**2 if spot.op.name == "dot_general" else largest) / 4)
