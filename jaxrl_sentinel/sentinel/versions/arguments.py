"""A call's arguments as plain data, and back again without running any code."""

import dataclasses
import enum
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.leaves import is_array, is_key
from jaxrl_sentinel.sentinel.replay.devices import to_host

Data = list[Any]
"""The name of a kind, and what is needed to make one."""

_MAPPINGS = [["collections", "OrderedDict"], ["flax.core.frozen_dict", "FrozenDict"]]


class NotRestorable(Exception):
    """Its message names the type."""


def as_data(thing: PyTree, store: Callable[[np.ndarray], int]) -> Data:
    """`store` keeps an array, and gives its number."""

    def each(things: PyTree) -> list[Data]:
        return [as_data(x, store) for x in things]

    kind = type(thing)
    if thing is None or kind in (bool, int, float, str):
        return ["plain", thing]
    if is_key(thing):
        return ["key", store(to_host(thing)), str(jax.random.key_impl(thing))]
    if isinstance(thing, jax.Array):
        return ["jax", store(to_host(thing)), thing.weak_type]
    if is_array(thing) or (isinstance(thing, np.generic) and is_array(np.asarray(thing))):
        return ["numpy", store(np.array(thing)), isinstance(thing, np.generic)]
    if kind in (tuple, list):
        return [kind.__name__, each(thing)]
    if kind is dict:
        return ["dict", each(thing), each(thing.values())]
    name = [kind.__module__, kind.__qualname__]
    if name in _MAPPINGS:
        return ["mapping", name, each(thing), each(thing.values())]
    if isinstance(thing, enum.Enum):
        return ["enum", name, thing.name]
    if _fields(kind) is not None:
        return [
            "fields",
            name,
            _fields(kind),
            each(getattr(thing, field, None) for field in _fields(kind) or ()),
        ]
    return ["other", name]


def restored(data: Data, load: Callable[[int], np.ndarray]) -> PyTree:
    """A class must be imported already. Other than for `_MAPPINGS`, its constructor is not called."""

    def each(items: list[Data]) -> list[PyTree]:
        return [restored(item, load) for item in items]

    match data:
        case ["plain", value]:
            return value
        case ["key", number, implementation]:
            return jax.random.wrap_key_data(jnp.array(load(number)), impl=implementation)
        case ["jax", number, is_weak]:
            x = load(number)
            return jnp.full(x.shape, x.flat[0].item()).at[...].set(x) if is_weak and x.size else jnp.array(x)
        case ["numpy", number, is_scalar]:
            return load(number)[()] if is_scalar else load(number).copy()
        case ["tuple", items]:
            return tuple(each(items))
        case ["list", items]:
            return each(items)
        case ["dict", keys, values]:
            return dict(zip(each(keys), each(values), strict=True))
        case ["mapping", name, keys, values] if name in _MAPPINGS and _imported(*name):
            return _imported(*name)(zip(each(keys), each(values), strict=True))
        case ["enum", name, member] if member in getattr(_imported(*name), "_member_names_", ()):
            return _imported(*name)[member]
        case ["fields", name, fields, values] if _fields(_imported(*name)) == fields:
            kind = _imported(*name)
            if issubclass(kind, tuple):
                return tuple.__new__(kind, each(values))
            thing = object.__new__(kind)
            for field, value in zip(fields, each(values), strict=True):
                object.__setattr__(thing, field, value)
            return thing
    raise NotRestorable(".".join(data[1]))


def _fields(kind: type | None) -> list[str] | None:
    if kind is not None and issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return list(kind._fields)
    return [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else None


def _imported(module: str, name: str) -> Any:
    found = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else None
