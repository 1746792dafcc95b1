"""What all reports share: a headline and rows as text, an HTML repr for notebooks, and strict JSON."""

import abc
import dataclasses
import html
import math
import textwrap
import types
import typing
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import jax
import numpy as np

MOST_SHOWN = 8
_WIDTH, _LABEL = 100, 11
_PROSE = ("growth", "note", "problem", "remedy", "unchecked", "raises", "tried")

UNLISTED = {"listed": False}
"""The metadata of a field that is only for code, and stays out of the JSON."""

Row = tuple[str | None, str | None]
"""A label and its content. A row without content is left out, and one without a label starts at the left."""

Data = TypeVar("Data")


class Report(abc.ABC):
    """Base of the dataclasses that `audit`, `locate` and the other tools return."""

    @property
    @abc.abstractmethod
    def headline(self) -> str:
        """The verdict and the finding, in one line."""

    @abc.abstractmethod
    def rows(self) -> Iterable[Row]:
        """The details, as they are printed under the headline."""

    def __str__(self) -> str:
        lines = [self.headline]
        for label, content in self.rows():
            if content is None:
                continue
            if label is None:
                lines.append(f"  {content}")
                continue
            wrapped = textwrap.wrap(content, _WIDTH - _LABEL, break_on_hyphens=False)
            parts = wrapped if label in _PROSE else content.split("\n")
            lines += [f"  {'' if i else label:{_LABEL}}{part}" for i, part in enumerate(parts)]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        headline, _, body = str(self).partition("\n")
        return f"<pre><b>{html.escape(headline)}</b>\n{html.escape(body)}</pre>"

    def to_dict(self) -> dict[str, Any]:
        """The report as strict JSON data."""
        return to_json(self)


@dataclasses.dataclass(frozen=True)
class Place:
    """A leaf of the arguments or of the output, and one element of it if that is known."""

    path: str
    index: tuple[int, ...] | None = None

    def __str__(self) -> str:
        return f"{self.path}{list(self.index) if self.index else ''}"


def plural(word: str, count: int) -> str:
    return word if count == 1 else f"{word}s"


def to_json(value: object) -> Any:
    """`value` as plain data. JSON has no non-finite numbers, so they become "nan", "inf" and "-inf"."""
    if dataclasses.is_dataclass(value):
        listed = (field.name for field in dataclasses.fields(value) if field.metadata != UNLISTED)
        return {name: to_json(getattr(value, name)) for name in listed}
    if isinstance(value, Mapping):
        return {str(key): to_json(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return to_json(value.tolist())
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    return value if isinstance(value, int | str | None) else str(value)


def from_json(kind: type[Data], data: Mapping[str, object]) -> Data:
    """The dataclass that `to_json` gave this data for.

    A field that an earlier release did not write takes its default, or else is None.
    """
    assert dataclasses.is_dataclass(kind)
    hints, values = typing.get_type_hints(kind), dict[str, object]()
    for field in dataclasses.fields(kind):
        if field.name in data or field.default is dataclasses.MISSING:
            values[field.name] = _typed(hints[field.name], data.get(field.name))
    return typing.cast(Data, kind(**values))


def _typed(hint: object, value: object) -> object:
    is_union = typing.get_origin(hint) in (types.UnionType, typing.Union)
    options = typing.get_args(hint) if is_union else (hint,)
    first = options[0]
    if isinstance(value, dict) and isinstance(first, type) and dataclasses.is_dataclass(first):
        return from_json(first, value)
    if isinstance(value, list) and typing.get_origin(first) is tuple:
        return tuple(_typed(typing.get_args(first)[0], item) for item in value)
    if isinstance(value, str) and float in options:
        return complex(value) if "j" in value else float(value)
    return value
