"""A digest of what a run computes, which tells whether two runs are seeds of one experiment.

Files alone would miss a class in a notebook, a constructor's arguments, an optimiser that was passed ready
made, and a library's upgrade. All of those show in the traced step.
"""

import hashlib
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from jaxrl_sentinel.sentinel.audit.copies import is_key
from jaxrl_sentinel.sentinel.replay import jaxprs


def of(step: ClosedJaxpr, file_digests: Iterable[str]) -> str:
    """It depends on neither names, nor lines, nor the order of operations that are independent."""
    programs: dict[int, str] = {}

    def of_program(closed: Jaxpr | ClosedJaxpr) -> str:
        jaxpr, consts = jaxprs.split(closed)
        if id(closed) not in programs:
            known = {var: _hash(i, var.aval) for i, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}
            known |= dict(zip(jaxpr.constvars, map(_of_array, consts), strict=False))

            def read(atom: Any) -> str:
                return _of_array(atom.val) if isinstance(atom, Literal) else known[atom]

            for eqn in jaxpr.eqns:
                params = [of_parameter(eqn.params[name]) for name in sorted(eqn.params) if name != "name"]
                result = _hash(eqn.primitive.name, *params, *map(read, eqn.invars))
                known |= {var: f"{result}{i}" for i, var in enumerate(eqn.outvars)}
            programs[id(closed)] = _hash(*map(read, jaxpr.outvars))
        return programs[id(closed)]

    def of_parameter(value: Any) -> Any:
        if isinstance(value, Jaxpr | ClosedJaxpr):
            return of_program(value)
        if isinstance(value, tuple | list):
            return [of_parameter(each) for each in value]
        return value if isinstance(value, int | float | str | np.number | np.dtype) else None

    return _hash(of_program(step), *sorted(file_digests))


def _of_array(value: Any) -> str:
    array = np.asarray(jax.random.key_data(value) if is_key(value) else value)
    return hashlib.sha256(array.tobytes()).hexdigest()


def _hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()
