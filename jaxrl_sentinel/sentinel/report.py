"""What all reports share: readable text, an HTML repr for notebooks, and strict JSON."""

import abc
import dataclasses
import html
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np


class Report(abc.ABC):
    """Base of the dataclasses that `audit`, `locate` and the other tools return."""

    @abc.abstractmethod
    def __str__(self) -> str: ...

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        headline, _, body = str(self).partition("\n")
        return f"<pre><b>{html.escape(headline)}</b>\n{html.escape(body)}</pre>"

    def to_dict(self) -> dict[str, Any]:
        """The report as strict JSON data."""
        return strict_json(self)


@dataclasses.dataclass(frozen=True)
class Place:
    """A leaf of the arguments or of the output, and one element of it if that is known."""

    path: str
    index: tuple[int, ...] | None = None

    def __str__(self) -> str:
        return f"{self.path}{list(self.index) if self.index else ''}"


def strict_json(value: Any) -> Any:
    """`value` as plain data. JSON has no non-finite numbers, so they become "nan", "inf" and "-inf"."""
    if dataclasses.is_dataclass(value):
        return {f.name: strict_json(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): strict_json(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return strict_json(value.tolist())
    if isinstance(value, list | tuple):
        return [strict_json(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    return value if isinstance(value, int | str | None) else str(value)
