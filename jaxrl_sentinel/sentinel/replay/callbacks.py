"""Replays callbacks and `checkify`'s checks so that they report an error, and do not raise it."""

from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from jaxrl_sentinel.sentinel.replay import devices
from jaxrl_sentinel.sentinel.replay.program import Axes, Op, Var
from jaxrl_sentinel.sentinel.replay.source import Site

NAMES = frozenset({"check", "debug_callback", "io_callback", "pure_callback"})


def guarded(eqn: JaxprEqn, ins: list[Var], outs: list[Var], site: Site, axes: Axes, is_check: bool) -> Op:
    """The equation with one more result, which says whether it raised. The others are then zero."""
    shapes = [jax.ShapeDtypeStruct(var.shape[len(axes) :], var.dtype) for var in outs]
    errors: list[Exception] = []

    def on_host(*operands: Any) -> list[Any]:
        try:
            return [*_call(eqn, operands), np.False_]
        except Exception as error:
            errors[1:] = [error]
            return [*(np.zeros(x.shape, x.dtype) for x in shapes), np.True_]

    def function(*operands: Any) -> list[Any]:
        results = [*shapes, jax.ShapeDtypeStruct((), bool)]
        return jax.pure_callback(on_host, results, *operands, vmap_method="sequential")

    return Op(
        name=eqn.primitive.name,
        function=jax.jit(devices.on_every_device(function, axes)),
        params={"errors": errors},
        ins=ins,
        outs=[*outs, Var(tuple(size for _, size in axes), np.dtype(bool))],
        site=site,
        axes=axes,
        is_check=is_check,
    )


def first_error(op: Op) -> str:
    """In one line, the first error that a guarded operation raised."""
    error = op.params["errors"][0]
    message = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__.lstrip('_')}: {message}".removesuffix(": ")


def _call(eqn: JaxprEqn, operands: Any) -> list[Any]:
    if eqn.primitive.name != "check":
        return list(eqn.params["callback"](*operands))
    failure = jax.tree.unflatten(eqn.params["err_tree"], map(np.asarray, operands)).get_exception()
    if failure is not None and not eqn.params["debug"]:
        raise failure
    return []
