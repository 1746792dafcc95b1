"""A digest of what a run computes, which tells whether two runs are seeds of one experiment.

Files alone would miss a class in a notebook, a constructor's arguments, an optimiser that was passed ready
made, and a library's upgrade. All of those show in the traced programs. An environment on the host is not
traced, so its code and attributes stand for it.
"""

import functools
import hashlib
import inspect
import sys
import types
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from jaxrl_sentinel import jaxprs, user_code
from jaxrl_sentinel.leaves import is_key


def of(traced: Iterable[ClosedJaxpr], other_digests: Iterable[str]) -> str:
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

    return _hash(*map(of_program, traced), *sorted(other_digests))


def of_object(thing: object, depth: int = 8) -> str:
    """Of an environment or its factory: the code of the user that it reaches, and its plain values."""
    if isinstance(thing, int | float | str | bytes | np.generic | None):
        return repr(thing)
    if isinstance(thing, np.ndarray) and not thing.dtype.hasobject:
        return _of_array(thing)
    return _hash(user_code.label(thing), *(of_object(part, depth - 1) for part in _parts(thing) if depth))


def _parts(thing: object) -> Iterable[object]:
    if isinstance(thing, list | tuple):
        return thing
    if isinstance(thing, Mapping):
        return [thing[key] for key in sorted(thing, key=str)]
    if isinstance(thing, functools.partial):
        return thing.func, thing.args, thing.keywords
    if isinstance(thing, types.CodeType):
        return thing.co_code, thing.co_names, thing.co_consts
    if isinstance(thing, types.FunctionType) and _is_users(thing):
        reached = inspect.getclosurevars(thing)
        return thing.__code__, thing.__defaults__, reached.nonlocals, reached.globals
    if isinstance(thing, type):
        own = [vars(kind) for kind in thing.__mro__ if _is_users(kind)]
        return [x for names in own for name, x in names.items() if name == "__init__" or name[:2] != "__"]
    if isinstance(thing, types.ModuleType | types.FunctionType):
        return ()
    # A library's private attributes are its running state, such as a random generator.
    attributes = getattr(thing, "__dict__", {}).items()
    return [type(thing), *(x for name, x in attributes if _is_users(type(thing)) or name[0] != "_")]


def _is_users(code: type | types.FunctionType) -> bool:
    file = getattr(sys.modules.get(code.__module__), "__file__", None)
    return user_code.is_users(file) if file else code.__module__ not in sys.builtin_module_names


def _of_array(value: jax.typing.ArrayLike) -> str:
    array = np.asarray(jax.random.key_data(value) if is_key(value) else value)
    return hashlib.sha256(array.tobytes()).hexdigest()


def _hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()
