"""Nested settings, as in `--env-config reward.scales.height=2`. Here their keys are joined with dots."""

import ast
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, NewType, TypeGuard

import numpy as np

from jaxrl_sentinel import user_code
from jaxrl_sentinel.errors import UsageError, unknown

Table = NewType("Table", dict[str, Any])


def parse(name: str, given: object) -> Table:
    """From a dictionary, whose keys may be nested or dotted, or from words of the form KEY=VALUE."""
    if not is_table(given):
        words = np.ravel(np.array(given, object))
        bad = [word for word in words if not (isinstance(word, str) and word.find("=") > 0)]
        if bad:
            raise UsageError(f"{name} takes a dictionary, or KEY=VALUE pairs, and not {bad[0]!r}.")
        given = {key.strip(): _literal(text) for key, _, text in (word.partition("=") for word in words)}
    table = {key: _storable(f"{name}.{key}", value) for key, value in flattened(given).items()}
    both = [key for key in table if any(other.startswith(f"{key}.") for other in table)]
    if both:
        raise UsageError(f"{name} gives {both[0]} both a value and keys of its own.")
    return Table(table)


def is_table(value: object) -> TypeGuard[dict[str, Any]]:
    """True for a `ConfigDict` too, which is no `Mapping`."""
    return callable(getattr(value, "items", None)) and not isinstance(value, type)


def flattened(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in table.items():
        flat |= flattened(value, f"{prefix}{key}.") if is_table(value) else {f"{prefix}{key}": value}
    return flat


def nested(flat: Mapping[str, Any]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in flat.items():
        *parents, last = key.split(".")
        inner = table
        for parent in parents:
            inner = inner.setdefault(parent, {})
        inner[last] = value
    return table


def as_json(value: object) -> Any:
    """For the record. What JSON cannot hold is described in words."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if is_table(value):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(as_json, value))
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    return value if isinstance(value, bool | int | str | None) else user_code.stand_in(value)


def as_source(value: object) -> str:
    """As Python writes it."""
    if is_table(value):
        return "{" + ", ".join(f"{key!r}: {as_source(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(as_source, value))}]"
    return f"float('{value}')" if isinstance(value, float) and not math.isfinite(value) else repr(value)


def checked(
    name: str, changes: Mapping[str, Any], defaults: Mapping[str, Any], *, closed: bool
) -> dict[str, Any]:
    """`changes` in the types of the `defaults`. A key may be new, unless the table is `closed`."""
    for key in changes:
        inner = next((other for other in defaults if other.startswith(f"{key}.")), None)
        if inner:
            raise UsageError(f"{name}.{key} has keys of its own. Name one, as in {inner}.")
        if closed and not defaults:
            raise UsageError(f"{name} has {key}, but the environment's constructor takes no arguments.")
        if key not in defaults and closed:
            raise unknown(f"{name} key", key, defaults)
    return {key: _like(f"{name}.{key}", value, defaults.get(key)) for key, value in changes.items()}


def _like(name: str, value: object, default: object) -> object:
    if isinstance(default, bool):
        if not isinstance(value, bool):
            raise UsageError(f"{name} must be true or false, not {value!r}.")
    elif isinstance(default, int | float):
        if isinstance(value, bool) or not isinstance(value, int | float):
            raise UsageError(f"{name} must be a number, not {value!r}.")
        # A default of 1 may stand for 1.0, so a fraction is let through.
        return type(default)(value) if float(value).is_integer() else value
    elif isinstance(default, list | tuple):
        if not isinstance(value, list | tuple):
            raise UsageError(f"{name} must be a list, such as {list(default)}, not {value!r}.")
        return tuple(value) if isinstance(default, tuple) else value
    return value


def _literal(text: str) -> object:
    """A number, a truth value or a list, as Python writes them. Anything else is text."""
    word = text.strip()
    if word.lower() in ("true", "false"):
        return word.lower() == "true"
    try:
        return ast.literal_eval(re.sub(r"(?<![^\s,(\[+-])inf(?![^\s,)\]])", "1e999", word))
    except (SyntaxError, TypeError, ValueError):
        return word


def _storable(name: str, value: object) -> object:
    """As TOML holds it, so that a resumed run gets the same value."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Iterable) and not is_table(value):
        return [_storable(name, item) for item in value]
    raise UsageError(
        f"{name} is {value!r}, but config.toml can hold only numbers, text and lists. For any other value, "
        "write a function that makes the environment."
    )
