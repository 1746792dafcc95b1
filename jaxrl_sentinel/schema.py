"""Typed, bounded settings. Flags, config files and keyword arguments are all read by this one parser."""

import dataclasses
import decimal
import functools
import inspect
import math
import os
import re
import types
import typing
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self, cast

import jax
import numpy as np

from jaxrl_sentinel import tables, user_code
from jaxrl_sentinel.errors import UsageError, unknown

_MULTIPLIERS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9}
_NUMBER = re.compile(r"([-+]?[\d_.]+(?:e[-+]?\d{1,3})?)\s*([kmbg]?)")


def setting(default: Any, doc: str, low: float = 0, high: float = 2**31 - 1, *, zero: bool = False) -> Any:
    """A field of a config class, with a description for `--help` and limits for its value.

    A field with a plain default is a setting too. It has no description and no limits.

    Args:
        default: the value when neither the user nor a preset gives one.
        doc: one sentence for `--help`.
        low: the smallest number allowed. If `default` is negative, by default `-high`.
        high: the largest number allowed.
        zero: whether 0 is allowed. It also is if `default` is 0 or `low` is negative.

    Returns:
        A `dataclasses.field`.

    Example:
        >>> import dataclasses
        >>> import jaxrl_sentinel as js
        >>> @dataclasses.dataclass(frozen=True)
        ... class Config(js.PPO.Config):
        ...     smoothing: float = js.setting(0.1, "The weight of the smoothness loss.", high=1)
        >>> Config(smoothing="0.5").smoothing
        0.5
    """
    if isinstance(default, int | float) and default < low == 0:
        low = -high
    limits = {"low": low, "high": high, "zero": zero or default == 0 or low < 0}
    return dataclasses.field(default=default, metadata={"doc": doc, **limits})


def part(default: str | None, doc: str, *choices: str, training_only: bool = False) -> Any:
    """A field, annotated `object`, that holds one of `choices` or the user's own code.

    A policy can be loaded without a part that is `training_only`.
    """
    metadata = {"doc": doc, "choices": choices, "training_only": training_only}
    return dataclasses.field(default=default, metadata=metadata)


class Setting(NamedTuple):
    """What is known about one field of a config class."""

    name: str
    kind: Any
    """`int`, `float`, `bool`, `str`, a `Literal`, a tuple of numbers or names, a `Table`, or `object`."""
    default: Any
    doc: str = ""
    low: float = -math.inf
    high: float = math.inf
    zero: bool = True
    choices: tuple[str, ...] | None = None
    training_only: bool = False


@dataclasses.dataclass(frozen=True)
class Schema:
    """Base of the config classes: converts each field to its annotated type, or says why it cannot."""

    def __post_init__(self) -> None:
        for name, described in settings_of(type(self)).items():
            object.__setattr__(self, name, _parse(described, getattr(self, name)))

    @classmethod
    def pick(cls, values: Mapping[str, Any]) -> Self:
        """A config from those of `values` that are its own settings."""
        own = settings_of(cls)
        missing = [name for name in own if own[name].default is dataclasses.MISSING and name not in values]
        if missing:
            raise UsageError(f"{', '.join(missing)} must be given, since {cls.__qualname__} has no default.")
        return cls(**{name: values[name] for name in own if name in values})

    def to_dict(self) -> dict[str, Any]:
        """The settings as a config file holds them. A Python object is written as `<its name>`."""
        values: dict[str, Any] = {}
        for name, described in settings_of(type(self)).items():
            value = getattr(self, name)
            if described.kind is object and isinstance(value, str):
                values[name] = user_code.absolute(value)
            elif described.kind is object and value is not described.default:
                values[name] = user_code.stand_in(value)
            elif described.kind is tables.Table and value is not None:
                values[name] = tables.nested(value)
            elif described.kind is not object and value is not None:
                values[name] = value
        return values

    def with_own_code(self) -> Self:
        """A copy in which each `file.py:name` has been replaced by the object that it names."""
        named = {name: getattr(self, name) for name in parts_of(type(self))}
        loaded = {name: user_code.obtain(name, x) for name, x in named.items() if user_code.names_code(x)}
        return dataclasses.replace(self, **loaded)


def settings_of(schema: type[Schema]) -> dict[str, Setting]:
    return _described(cast(Hashable, schema))


@functools.cache
def _described(schema: Any) -> dict[str, Setting]:
    """A field that a subclass repeats with a plain default keeps its description and limits."""
    _require_dataclass(schema)
    hints, described = typing.get_type_hints(schema), {}
    for field in dataclasses.fields(schema):
        versions = (getattr(base, "__dataclass_fields__", {}).get(field.name) for base in schema.__mro__)
        metadata: Any = next((one.metadata for one in versions if one and "doc" in one.metadata), {})
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        known = {key: value for key, value in metadata.items() if key in Setting._fields}
        described[field.name] = Setting(field.name, _kind(hints[field.name]), default, **known)
    return described


def parts_of(schema: type[Schema]) -> list[str]:
    """The names of the settings that may hold the user's own code."""
    return [name for name, described in settings_of(schema).items() if described.kind is object]


def _require_dataclass(schema: type[Schema]) -> None:
    """Python silently ignores a field whose class lacks the decorator, or that lacks its annotation."""
    for base in schema.__mro__:
        annotated, fields = inspect.get_annotations(base), getattr(base, "__dataclass_fields__", {})
        if fields and annotated and "__dataclass_fields__" not in vars(base):
            raise UsageError(f"Put @dataclasses.dataclass(frozen=True) above the class {base.__qualname__}.")
        settings = {field.name for field in dataclasses.fields(base)} if fields else set()
        bare = [name for name in vars(base) if name in settings and name not in annotated]
        if bare:
            raise UsageError(f"{base.__qualname__}.{bare[0]} needs a type annotation to be a setting.")


def _kind(annotation: Any) -> Any:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (types.UnionType, typing.Union) and len(arguments) == 2 and types.NoneType in arguments:
        return _kind(next(each for each in arguments if each is not types.NoneType))
    if origin in (tuple, list, Sequence) and set(arguments) - {...} in ({int}, {float}, {str}):
        return types.GenericAlias(tuple, (arguments[0], ...))
    return annotation if origin is Literal or annotation in (int, float, bool, str, tables.Table) else object


def _parse(described: Setting, value: Any) -> Any:
    name, kind, choices = described.name, described.kind, described.choices
    if value is None and described.default is None:
        return None
    if kind is object:  # a choice, a reference, or from Python the object itself
        if choices and isinstance(value, str) and value not in choices and not user_code.names_code(value):
            raise unknown(name, value, [*choices, "file.py:name"])
        return value
    if kind is float and isinstance(value, jax.core.Tracer):  # as when a learning rate is vmapped
        return value
    if kind in (int, float):
        return _number(described, kind, value)
    if kind is tables.Table:
        return tables.parse(name, value)
    if kind == tuple[str, ...]:
        words = np.ravel(np.array(list(value) if isinstance(value, set) else value, object))
        return tuple(_parse(described._replace(kind=str), word) for word in words)
    if typing.get_origin(kind) is tuple:
        items = (
            value.strip("[]()").replace(",", " ").split()
            if isinstance(value, str)
            else np.ravel(np.array(value, object))
        )
        return tuple(_number(described, typing.get_args(kind)[0], item) for item in items)
    if typing.get_origin(kind) is Literal:
        options = {str(option): option for option in typing.get_args(kind)}
        if str(value) not in options:
            raise unknown(name, value, options)
        return options[str(value)]
    if kind is bool:
        if str(value).lower() not in ("true", "false"):
            raise UsageError(f"{name} must be true or false, not {value!r}.")
        return str(value).lower() == "true"
    if not isinstance(value, str | os.PathLike) or not (os.fspath(value) or described.default == ""):
        raise UsageError(f"{name} must be non-empty text, not {value!r}.")
    return os.fspath(value)


def _number(described: Setting, kind: type, value: Any) -> Any:
    """Reads `10M`, `1e7` and `10_000_000` alike, through Decimal so that `4.1M` is exact."""
    name, low, high, zero = described.name, described.low, described.high, described.zero
    if kind is float and str(value) in ("inf", "-inf") and low <= float(value) <= high:
        return float(value)
    match = _NUMBER.fullmatch(str(value).strip().lower())
    try:
        number = decimal.Decimal(match[1] if match else "") * _MULTIPLIERS[match[2] if match else ""]
    except decimal.InvalidOperation:
        examples = "500, 10M, 1e7 or 10_000_000" if kind is int else "0.97 or 3e-4"
        raise UsageError(f"{name} must be a number such as {examples}, not {value!r}.") from None
    if kind is int and number != number.to_integral_value():
        raise UsageError(f"{name} must be a whole number, not {value!r}.")
    if number > high or math.isinf(number):
        raise UsageError(f"{name} must be at most {high:,}, not {value}.")
    if number < low or (kind(number) == 0 and not zero):
        raise UsageError(f"{name} must be {'at least' if zero or low else 'above'} {low}, not {value}.")
    return kind(number)
