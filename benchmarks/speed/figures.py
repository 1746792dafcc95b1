"""Figures, and the table in the docs that holds them."""

import datetime
import importlib.metadata
import platform
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from jaxrl_sentinel.training.devices import usable_cores

PAGE = Path(__file__).parents[2] / "docs/speed.md"
_START, _END = "<!-- versus_brax.py writes from here -->\n", "<!-- to here -->\n"
_HEAD = "| Measure | Ours | Against | Ratio | Spread | Pairs | Target |\n|---|---|---|---|---|---|---|\n"
_PACKAGES = ("jax", "brax", "mujoco-mjx", "playground", "envpool", "stable-baselines3", "torch")


class Figure(NamedTuple):
    name: str
    """Its key in the JSON."""
    label: str
    unit: str
    ours: Sequence[float]
    theirs: Sequence[float]
    """Of the same pairs."""
    target: float | None
    """What the ratio must reach."""
    less_is_better: bool = False

    @property
    def ratios(self) -> np.ndarray:
        return np.divide(self.ours, self.theirs)

    @property
    def ratio(self) -> float:
        return float(np.median(self.ratios))

    @property
    def spread(self) -> list[float]:
        """The quartiles or, of fewer than eight pairs, the range."""
        return np.percentile(self.ratios, [25, 75] if len(self.ours) >= 8 else [0, 100]).tolist()

    def __str__(self) -> str:
        sides = (
            f"{_rounded(np.median(side))} {self.unit}" * bool(self.unit) for side in (self.ours, self.theirs)
        )
        spread = "–".join(map(_rounded, self.spread)) if len(self.ours) > 1 else ""
        cells = [
            self.label,
            *sides,
            f"**{_rounded(self.ratio)}**",
            spread,
            str(len(self.ours)),
            self._verdict(),
        ]
        return f"| {' | '.join(cells)} |"

    def _verdict(self) -> str:
        if self.target is None:
            return ""
        met = self.ratio <= self.target if self.less_is_better else self.ratio >= self.target
        return f"{'≤' if self.less_is_better else '≥'} {self.target:.3g}: {'met' if met else '**missed**'}"


def machine() -> str:
    cpus = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpus.read_text() if cpus.exists() else "")
    hardware = f"{usable_cores()} cores of {model[1] if model else platform.machine()}"
    if jax.default_backend() != "cpu":
        hardware = f"{jax.device_count()} × {jax.devices()[0].device_kind}, with {hardware}"
    installed = {each.name.replace("_", "-"): each.version for each in importlib.metadata.distributions()}
    versions = [f"{name} {installed[name]}" for name in _PACKAGES if name in installed]
    return f"{hardware}; Python {platform.python_version()}, {', '.join(versions)}"


def publish(figures: Sequence[Figure], keep_others: bool, page: Path = PAGE) -> None:
    """Other rows can stay only if they are from the same hardware, Python and JAX."""
    before, _, rest = page.read_text().partition(_START)
    old, _, after = rest.partition(_END)
    is_same = ", ".join(machine().split(", ")[:2]) in old
    kept = old.partition(_HEAD)[2].splitlines() if keep_others and is_same else []
    rows = {row.split("|")[1]: row for row in [*kept, *map(str, figures)]}
    table = f"Measured by {datetime.date.today()} on {machine()}.\n\n{_HEAD}" + "\n".join(rows.values())
    page.write_text(f"{before}{_START}{table}\n{_END}{after}")


def _rounded(x: float) -> str:
    return f"{x:,.0f}" if x >= 100 else f"{x:#.3g}"
