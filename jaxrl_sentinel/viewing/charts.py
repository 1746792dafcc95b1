"""A run's metrics as SVG charts."""

import io
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from jaxrl_sentinel.training.metrics import SET_ASIDE, Row


class Chart(NamedTuple):
    title: str
    series: dict[str, str]
    """The legend's text, by metric."""
    log: bool = False


_CHARTS = (
    Chart("Return", {"episode/sum_reward": "training episodes", "eval/episode_reward": "evaluation"}),
    Chart(
        "Gradient and update sizes",
        {
            "training/grad_norm": "gradient",
            "training/grad_norm_max": "largest environment's",
            "training/update_norm": "update",
        },
        log=True,
    ),
    Chart("Set aside as non-finite", {name: name for name in SET_ASIDE}),
    Chart("Steps a second", {"training/sps": "training"}),
    Chart("Policy lag", {"training/policy_lag": "mean", "training/policy_lag_max": "largest"}),
)


def draw(rows: Sequence[Row]) -> Iterator[tuple[str, str]]:
    """The title and SVG of each chart that there are figures for."""
    for chart in _CHARTS:
        figure = Figure(figsize=(4.0, 2.6), layout="constrained")
        axes = figure.subplots()
        for name, label in chart.series.items():
            shown = [row for row in rows if name in row and (row[name] > 0 or not chart.log)]
            if shown:
                steps, values = ([row[key] for row in shown] for key in ("env_steps", name))
                axes.plot(
                    steps, values, label=label, linewidth=1.2, marker="o" * (len(shown) < 25), markersize=3
                )
        if axes.lines:
            axes.set(xlabel="environment steps", yscale="log" if chart.log else "linear")
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            axes.spines[["top", "right"]].set_visible(False)
            if not any(line.get_ydata(orig=False).any() for line in axes.lines):  # type: ignore[union-attr]
                axes.set(ylim=(-0.05, 1), yticks=[0, 1])
            figure.legend(loc="outside upper left", ncols=3, frameon=False, fontsize="small", columnspacing=1)
            yield chart.title, _svg(figure)


def _svg(figure: Figure) -> str:
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    # Inside HTML, an SVG needs neither a prologue nor namespaces.
    return re.sub(r' xmlns(:\w+)?="[^"]*"', "", text.getvalue()[text.getvalue().index("<svg") :])
