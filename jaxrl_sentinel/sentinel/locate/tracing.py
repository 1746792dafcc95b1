"""Traces a function and builds its program so that every non-finite value can be followed to its source."""

import copy
import functools
import math
from collections.abc import Sequence
from typing import Self

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxrl_sentinel import jaxprs
from jaxrl_sentinel.leaves import holds_floats, is_array
from jaxrl_sentinel.sentinel.locate.nonfinite import (
    any_nonfinite,
    gave_nonfinite,
    nans,
    nonfinite,
    prefer_nonfinite,
)
from jaxrl_sentinel.sentinel.locate.probes import holds_probe
from jaxrl_sentinel.sentinel.locate.search.backward import Search
from jaxrl_sentinel.sentinel.locate.search.decisions import holds_decision
from jaxrl_sentinel.sentinel.locate.search.events import Tags
from jaxrl_sentinel.sentinel.locate.search.skipping import stage_suppressed
from jaxrl_sentinel.sentinel.replay import rules
from jaxrl_sentinel.sentinel.replay.arrays import Arrays
from jaxrl_sentinel.sentinel.replay.build import Builder, host_inputs
from jaxrl_sentinel.sentinel.replay.call import Call
from jaxrl_sentinel.sentinel.replay.context import report_progress
from jaxrl_sentinel.sentinel.replay.program import LARGE, Block, Op, Var
from jaxrl_sentinel.sentinel.replay.runner import BlockRun, Position, Runner
from jaxrl_sentinel.sentinel.replay.source import Site


class Traced:
    """A call as a program with its arguments, ready to be replayed and searched.

    It computes the outputs at `paths`, or else all. With `checks`, it also has the callbacks and assertions
    whose results nothing reads. `problem` begins the error if the call cannot be traced.
    """

    def __init__(
        self, call: Call, paths: Sequence[str] | None, problem: str | None = None, checks: bool = False
    ) -> None:
        report_progress("tracing the function")
        # A non-finite scalar is traced too, so that it can be blamed.
        self._trace = functools.partial(call.trace, paths, is_data, _is_surely_data, problem)
        self._builder = CheckKeepingBuilder if checks else NonFiniteBuilder
        self.closed, self.given = self._trace()
        large = len(list(jaxprs.equations(jaxprs.split(self.closed)[0]))) > LARGE
        self.runner, self._suppressed_runner = Runner(quick=large), Runner(stage_suppressed, large)

    @functools.cached_property
    def program(self) -> Block:
        return self._builder.build(self.closed)

    @functools.cached_property
    def ins(self) -> Arrays:
        return host_inputs(self.program, self.given, prefer_nonfinite)

    @functools.cached_property
    def top(self) -> BlockRun:
        report_progress(f"replaying {self.program.size:,} operations")
        return BlockRun.of(self.runner, self.program, self.ins, _is_needed)

    def changed(self, program: Block | None = None, ins: Arrays | None = None) -> Self:
        """A copy with another program or other arguments. It shares what has been compiled."""
        other = copy.copy(self)
        other.program, other.ins = program or self.program, self.ins if ins is None else ins
        if ins is not None:
            other.given = dict(zip(self.given, ins, strict=True))
        vars(other).pop("top", None)
        return other

    def new_search(self) -> Search:
        return Search(self.runner, self._suppressed_runner)

    def follow(self, outputs: Arrays) -> tuple[Search, Tags]:
        """Follows the non-finite elements of `outputs` back. Also gives the tags that reach each argument."""
        recording, search = self.top.recording, self.new_search()
        report_progress("following the bad values back")
        tags = [
            search.events.start(i, nonfinite(x)) if any_nonfinite(x) else None for i, x in enumerate(outputs)
        ]
        return search, search.block(self.program, self.ins, tags, Position(), recording)

    def enter_custom_rules(self, sites: Sequence[Site]) -> None:
        """If one of these is in a custom derivative rule, makes the program's sites name the rule's lines."""
        rules.enter_custom_rules(self.program, sites, lambda: self._builder.build(self._trace()[0]))


def _is_needed(op: Op, results: Arrays) -> bool:
    return gave_nonfinite(op, results) or holds_probe(op) or holds_decision(op)


def is_data(leaf: object) -> bool:
    """Arrays are data. A scalar may decide a shape or a Python branch, so it is data only if non-finite."""
    return not math.isfinite(leaf) if isinstance(leaf, float | np.floating) else is_array(leaf)


def _is_surely_data(leaf: object) -> bool:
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
            # The constant has no sign, and a sort by bits would notice one.
            (unsigned,) = (
                op.ins[:1]
                if out.dtype.kind == "c"
                else self.primitive(lax.abs_p, {}, op.ins[:1], [Var(out.shape, out.dtype)], op.site)
            )
            return self.primitive(lax.select_n_p, {}, [flags, zeros, unsigned], [out], op.site)[0]
        if op.name not in ("broadcast_in_dim", "reduce_or"):
            return None
        x = self._nans_behind(op.ins[0], like)
        if x is None:
            return None
        if op.name == "reduce_or":
            params = op.params | {"out_sharding": None}
            return self.primitive(lax.reduce_sum_p, params, [x], [out], op.site)[0]
        return self.primitive(op.primitive, op.params, [x], [out], op.site)[0]


class CheckKeepingBuilder(NonFiniteBuilder):
    keeps_checks = True


def _is_nan_constant(x: Var) -> bool:
    return x.value is not None and bool(nans(x.value).all())
