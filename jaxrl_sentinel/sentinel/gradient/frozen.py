"""The operations at which a derivative can leave the slope, and each one's form as JAX's derivative sees it.

The function runs at the point and near it, side by side, as the lanes of a `vmap`. An operation is frozen by
making it linear: it keeps the choices that it made at the point, and follows its derivative rule from there.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrl_sentinel import jaxprs
from jaxrl_sentinel.leaves import is_float
from jaxrl_sentinel.sentinel.gradient import program
from jaxrl_sentinel.sentinel.gradient.program import Rule
from jaxrl_sentinel.sentinel.replay import precision
from jaxrl_sentinel.sentinel.replay.build import Builder
from jaxrl_sentinel.sentinel.replay.dependence import Marks
from jaxrl_sentinel.sentinel.replay.kernels import numpy_move
from jaxrl_sentinel.sentinel.replay.program import Block, Op
from jaxrl_sentinel.sentinel.replay.staging import Bind, Trail, Values

LANES = "jaxrl_sentinel_lanes"

# Wherever these have a finite derivative, it is the slope. Some take a condition or an index as well.
_SMOOTH = frozenset(
    """add add_any all_gather atan conv_general_dilated convert_element_type cos cosh cumsum div dot_general
    dynamic_slice dynamic_update_slice erf exp expm1 gather integer_pow log log1p logistic mul neg psum
    psum_invariant reduce_sum reduce_window_sum rsqrt scatter scatter-add select_n sin sinh sqrt square sub
    tan tanh""".split()  # noqa: SIM905
)
# A backward rule is tried on a cotangent this large, which also shows one that clips.
_COTANGENT = 1e4


def at_the_point(x: jax.Array) -> jax.Array:
    """The first lane's value."""
    return lax.all_gather(x, LANES)[0]


class Lanes(Trail):
    """A branch that no lane takes is not run, and a lane cannot stay in a loop much longer than the first."""

    is_batched = True

    def in_any_row(self, flag: jax.Array) -> jax.Array:
        return lax.all_gather(flag, LANES).any()

    def goes_on(self, condition: jax.Array, count: jax.Array) -> jax.Array:
        return condition & (count < 4 * at_the_point(count) + 100)


class Suspects:
    """Of a program. With `reverse`, a rule is judged by its backward pass. `thorough` adds smooth ones."""

    def __init__(self, whole: Block, marks: Sequence[Marks], reverse: bool, thorough: bool = False) -> None:
        self.program, self.reverse, self.thorough, self._marks = whole, reverse, thorough, marks
        self._linear = functools.cache(self._trace_rule)
        while True:
            self._changes, self._slopes = (f(self.program, marks) for f in (program.values, program.slopes))
            spared = program.only_decide(self.program)
            self.ops = [op for op in self.program.walk() if op not in spared and self._is_suspect(op)]
            closed = {op for op in self.ops if isinstance(op, Rule) and self._linear(op) is None}
            if not closed:
                break
            self.program = program.opened(self.program, closed.__contains__)

    def opening(self, rule: Rule) -> "Suspects":
        """With the operations inside this rule in its place."""
        return Suspects(program.opened(self.program, lambda op: op is rule), self._marks, self.reverse)

    def frozen(self, op: Op, ins: Values, usual: Bind) -> Values:
        ins = [x if is_float(x.dtype) else at_the_point(x) for x in ins]
        if isinstance(op, Rule):
            return self._frozen_rule(op, ins, usual(op, ins))
        if op.name in program.CONDITIONS or (op.name in _SMOOTH and not self.thorough):
            return usual(op, ins)
        floats = [i for i, x in enumerate(ins) if is_float(x.dtype)]
        point = [at_the_point(ins[i]) for i in floats]
        moves = [_move(ins[i], x) for i, x in zip(floats, point, strict=True)]
        outs, changes = jax.jvp(lambda xs: list(usual(op, _replaced(ins, floats, xs))), [point], [moves])
        return [_moved(out, change) for out, change in zip(outs, changes, strict=True)]

    def _is_suspect(self, op: Op) -> bool:
        changing = [var for var in op.ins if self._changes[var]]
        if op.blocks or not changing or isinstance(op, Rule):
            return bool(changing) and isinstance(op, Rule)
        if op.name in program.CONDITIONS:
            return True
        if numpy_move(op) or precision.has_fixed_dtypes(op) or not any(is_float(x.dtype) for x in op.outs):
            return False
        return self.thorough or op.name not in _SMOOTH or not all(is_float(x.dtype) for x in changing)

    def _varied(self, rule: Rule) -> tuple[list[int], list[int]]:
        """The positions of its operands that have a slope, and of its float results."""
        results = [i for i, var in enumerate(rule.outs) if is_float(var.dtype)]
        return [i for i, var in enumerate(rule.ins) if self._slopes[var]], results

    def _goes_backwards(self, rule: Rule) -> bool:
        return self.reverse and rule.site.eqn.primitive.name != "custom_jvp_call"

    def _trace_rule(self, rule: Rule) -> Block | None:
        """From its operands and some tangents or cotangents to the others. None if it cannot be traced."""
        eqn, (operands, results) = rule.site.eqn, self._varied(rule)
        backwards = self._goes_backwards(rule)

        def linear(ins: list[jax.Array], seeds: list[jax.Array]) -> list[jax.Array]:
            def apply(varied: list[jax.Array]) -> list[jax.Array]:
                params = eqn.primitive.get_bind_params(eqn.params)
                outs = jax.tree.leaves(eqn.primitive.bind(*_replaced(ins, operands, varied), **params))
                return [outs[i] for i in results]

            point = [ins[i] for i in operands]
            return jax.vjp(apply, point)[1](seeds)[0] if backwards else jax.jvp(apply, [point], [seeds])[1]

        seeds = [eqn.outvars[i] for i in results] if backwards else [eqn.invars[i] for i in operands]
        try:
            closed = jaxprs.trace_beside(eqn, linear, rule.axes, eqn.invars, seeds)
        except Exception:
            return None
        return None if jaxprs.needs_transposing(closed) else Builder.build(closed, rule.axes)

    def _frozen_rule(self, rule: Rule, ins: Values, outs: Values) -> Values:
        linear, (operands, results) = self._linear(rule), self._varied(rule)
        assert linear is not None
        point, centre = list(map(at_the_point, ins)), list(map(at_the_point, outs))
        moves = [_move(ins[i], point[i]) for i in operands]
        if not self._goes_backwards(rule):
            changes = precision.stage_wide(linear, point + moves, trail=Lanes())
            return _replaced(centre, results, list(map(_moved, [centre[i] for i in results], changes)))
        # A backward rule cannot be run forwards. So the results are corrected for one random cotangent.
        rng = np.random.default_rng(0)
        signs = [rng.choice([-1.0, 1.0], outs[i].shape).astype(outs[i].dtype) for i in results]
        cotangents = precision.stage_wide(linear, point + [_COTANGENT * sign for sign in signs])
        claimed = sum(
            (_moved(jnp.asarray(0), x * move)).sum() for x, move in zip(cotangents, moves, strict=True)
        )
        actual = sum((sign * _move(outs[i], centre[i])).sum() for i, sign in zip(results, signs, strict=True))
        # It goes to the elements that have moved, if any have.
        moved = [outs[i] != centre[i] for i in results]
        moved = [x | ~jnp.stack([each.any() for each in moved]).any() for x in moved]
        error = jnp.real(actual - claimed / _COTANGENT) / jnp.sqrt(sum(x.sum() for x in moved))
        changes = [-error * sign * x for sign, x in zip(signs, moved, strict=True)]
        return _replaced(outs, results, list(map(_moved, [outs[i] for i in results], changes)))


def _move(x: jax.Array, start: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(start), x - start, 0)


def _moved(start: jax.Array, change: jax.Array) -> jax.Array:
    """An infinite derivative that the program masks later must not spoil the lanes."""
    return start + jnp.where(jnp.isfinite(change), change, 0) if is_float(change.dtype) else start


def _replaced(items: Values, positions: list[int], new: Values) -> list[jax.Array]:
    changed = dict(zip(positions, new, strict=True))
    return [changed.get(i, item) for i, item in enumerate(items)]
