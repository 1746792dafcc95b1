"""Typed, bounded settings. Flags, config files and keyword arguments are all read by this one parser."""

import dataclasses
import decimal
import math
import os
import re
import types
import typing
from typing import Any, Literal

import numpy as np

from jaxrl_sentinel.errors import UsageError, unknown

_MULTIPLIERS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9}
_NUMBER = re.compile(r"([-+]?[\d_.]+(?:e[-+]?\d{1,3})?)\s*([kmbg]?)")


def setting(default: Any, doc: str, low: float = 0, high: float = 2**31 - 1, *, zero: bool = False) -> Any:
    """A dataclass field. Numbers lie from `low` to `high`, and may be 0 only if `zero` is set."""
    return dataclasses.field(default=default, metadata={"doc": doc, "low": low, "high": high, "zero": zero})


def part(default: str | None, doc: str, *choices: str) -> Any:
    """A field, annotated `object`, for one of `choices` or for something of the user's own."""
    return dataclasses.field(default=default, metadata={"doc": doc, "choices": choices})


def inherited(base: type["Schema"], name: str, default: Any) -> Any:
    """A base class's setting, with another default."""
    return dataclasses.field(default=default, metadata=base.__dataclass_fields__[name].metadata)


@dataclasses.dataclass(frozen=True)
class Schema:
    """Base of the config classes: converts each field to its annotated type, or says why it cannot."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, _parse(field, kind_of(field), getattr(self, field.name)))


def kind_of(field: dataclasses.Field) -> Any:
    """The field's type without its `| None`."""
    return typing.get_args(field.type)[0] if isinstance(field.type, types.UnionType) else field.type


def _parse(field: dataclasses.Field, kind: Any, value: Any) -> Any:
    if value is None and field.default is None:
        return None
    if kind is object:  # a name, a reference, or from Python the thing itself
        choices = field.metadata["choices"]
        if isinstance(value, str) and value not in choices and not re.search(r"[:<]|\.py$", value):
            raise unknown(field.name, value, [*choices, "file.py:name"])
        return value
    if kind in (int, float):
        return _number(field, kind, value)
    if kind == tuple[int, ...]:
        items = (
            value.strip("[]()").replace(",", " ").split()
            if isinstance(value, str)
            else np.ravel(np.array(value, object))
        )
        return tuple(_number(field, int, item) for item in items)
    if typing.get_origin(kind) is Literal:
        if value not in typing.get_args(kind):
            raise unknown(field.name, value, typing.get_args(kind))
        return value
    if kind is bool:
        if str(value).lower() not in ("true", "false"):
            raise UsageError(f"{field.name} must be true or false, not {value!r}.")
        return str(value).lower() == "true"
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise UsageError(f"{field.name} must be non-empty text, not {value!r}.")
    return os.fspath(value)


def _number(field: dataclasses.Field, kind: type, value: Any) -> Any:
    """Reads `10M`, `1e7` and `10_000_000` alike, through Decimal so that `4.1M` is exact."""
    match = _NUMBER.fullmatch(str(value).strip().lower())
    try:
        number = decimal.Decimal(match[1] if match else "") * _MULTIPLIERS[match[2] if match else ""]
    except decimal.InvalidOperation:
        examples = "500, 10M, 1e7 or 10_000_000" if kind is int else "0.97 or 3e-4"
        raise UsageError(f"{field.name} must be a number such as {examples}, not {value!r}.") from None
    if kind is int and number != number.to_integral_value():
        raise UsageError(f"{field.name} must be a whole number, not {value!r}.")
    low, high, zero = (field.metadata[name] for name in ("low", "high", "zero"))
    if number > high or math.isinf(number):
        raise UsageError(f"{field.name} must be at most {high:,}, not {value}.")
    if number < low or (kind(number) == 0 and not zero):
        raise UsageError(f"{field.name} must be {'at least' if zero or low else 'above'} {low}, not {value}.")
    return kind(number)
