"""Traces a function and builds its program so that every non-finite value can be followed to its source."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxrl_sentinel.sentinel.locate.nonfinite import any_nonfinite, nans, prefer_nonfinite
from jaxrl_sentinel.sentinel.replay.build import Builder
from jaxrl_sentinel.sentinel.replay.call import Call, holds_floats, is_array
from jaxrl_sentinel.sentinel.replay.program import Var
from jaxrl_sentinel.sentinel.replay.source import Site


def trace(call: Call, failed: Sequence[str]) -> tuple[Any, dict[str, Any]]:
    """`Call.trace` for the outputs that failed. A non-finite scalar is traced too, so it can be blamed."""
    problem = f"{failed[0]} is not finite, but locate cannot trace the function to find out why."
    return call.trace(failed, traced=_is_data, fallback=_is_surely_data, problem=problem)


def _is_data(leaf: Any) -> bool:
    """Arrays are data. A scalar may decide a shape or a Python branch, so it is data only if non-finite."""
    return not math.isfinite(leaf) if isinstance(leaf, float | np.floating) else is_array(leaf)


def _is_surely_data(leaf: Any) -> bool:
    """Also excludes what may be a setting: a mask, an index, a NumPy array or an infinite bound."""
    return holds_floats(leaf) and (isinstance(leaf, jax.Array) or bool(nans(np.asarray(leaf)).any()))


class NonFiniteBuilder(Builder):
    """Tracks non-finite constants, and keeps a non-finite element that only one device holds."""

    prefer = staticmethod(prefer_nonfinite)

    def tracks(self, constant: np.ndarray) -> bool:
        return any_nonfinite(constant)

    def equation(self, eqn: JaxprEqn, ins: list[Var], site: Site) -> list[Var]:
        if eqn.primitive.name == "select_n" and len(ins) == 3 and _is_nan_constant(ins[2]):
            ins = [*ins[:2], self._nans_behind(ins[0], ins[2]) or ins[2]]
        return super().equation(eqn, ins, site)

    def _nans_behind(self, flags: Var, like: Var) -> Var | None:
        """If `flags` is `isnan(x)`, perhaps reduced and broadcast, returns x's NaNs treated the same way.

        `median` passes NaNs on with `where(isnan(x).any(), nan, x)`. With the returned value in place of the
        constant `nan`, the result is the same, but the search can follow it back to x.
        """
        op, out = flags.producer, Var(flags.shape, like.dtype)
        if op is None or op.primitive is None or op.axes != self.axes:
            return None
        if op.name == "ne" and op.ins[0] is op.ins[1] and op.ins[0].dtype == like.dtype:
            zeros = Var(out.shape, out.dtype, value=np.broadcast_to(np.zeros((), out.dtype), out.shape))
            return self.primitive(lax.select_n_p, {}, [flags, zeros, op.ins[0]], [out], op.site)[0]
        if op.name not in ("broadcast_in_dim", "reduce_or") or not (x := self._nans_behind(op.ins[0], like)):
            return None
        if op.name == "reduce_or":
            params = op.params | {"out_sharding": None}
            return self.primitive(lax.reduce_sum_p, params, [x], [out], op.site)[0]
        return self.primitive(op.primitive, op.params, [x], [out], op.site)[0]


def _is_nan_constant(x: Var) -> bool:
    return x.value is not None and bool(nans(x.value).all())
