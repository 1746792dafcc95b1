"""Which charts a report has, and each as SVG."""

import io
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from scipy import ndimage

from jaxrl_sentinel.training.evaluation import SHARE
from jaxrl_sentinel.training.metrics import SET_ASIDE, Row

_FEW_POINTS, _MANY_POINTS = 25, 100


class Chart(NamedTuple):
    title: str
    series: dict[str, str]
    """The legend's text, by metric. A comparison of runs draws only the first that they have."""
    log: bool = False


class Curve(NamedTuple):
    label: str
    colour: str
    steps: np.ndarray
    values: np.ndarray
    band: np.ndarray | None = None
    """The lower and upper ends of an interval."""


def _training(title: str, name: str, log: bool = False) -> Chart:
    return Chart(title, {f"training/{name}": ""}, log)


_RETURNS = (
    Chart("Return in evaluation", {"eval/episode_reward": ""}),
    Chart("Return in training", {"episode/sum_reward": ""}),
    Chart("Episode length", {"episode/length": "training", "eval/avg_episode_length": "evaluation"}),
)
_NONFINITE = Chart("Share of evaluation episodes that went non-finite", {SHARE: ""})
_LEARNING = (
    _training("Entropy", "entropy"),
    _training("KL divergence", "kl_mean", log=True),
    _training("Explained variance", "explained_variance"),
    Chart("Gradient norm", {"training/grad_norm": "mean", "training/grad_norm_max": "largest"}, log=True),
    _training("Update norm", "update_norm", log=True),
    _training("Steps a second", "sps"),
)
_UNLESS_ZERO = (
    Chart("Set aside as non-finite", {name: name for name in SET_ASIDE}),
    Chart("Policy lag", {"training/policy_lag": "mean", "training/policy_lag_max": "largest"}),
)
_NOT_CHARTED = re.compile(r"training/(walltime|usable_share|grad_at_horizon_\d+)")


def sections(
    rows: Sequence[Row], curves_of: Callable[[Chart], list[Curve]]
) -> dict[str, list[tuple[str, str]]]:
    """By heading, the title and SVG of each chart that there are figures for."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    known = {name for chart in (*_RETURNS, *_LEARNING, *_UNLESS_ZERO) for name in chart.series}
    others = [name for name in names if name not in known and not _NOT_CHARTED.fullmatch(name)]
    own = [name.removeprefix("training/") for name in others if name.startswith("training/")]
    losses = [_training(name, name) for name in own if name.endswith("loss")]
    rest = [_training(name, name, log=name == "learning_rate") for name in own if not name.endswith("loss")]
    faults = [chart for chart in _UNLESS_ZERO if any(row.get(name) for row in rows for name in chart.series)]
    nonfinite = [_NONFINITE] if any(row.get(SHARE) for row in rows) else []
    planned = {
        "Episodes": [_RETURNS[0], *nonfinite, *_RETURNS[1:]],
        "Reward terms, and the environment's other metrics": list(_terms(others)),
        "Learning": [*losses, *_LEARNING, *rest, *faults],
    }
    drawn: dict[str, list[tuple[str, str]]] = {}
    for heading, charts in planned.items():
        for chart in charts:
            curves = curves_of(chart)
            if curves:
                drawn.setdefault(heading, []).append((chart.title, _svg(curves, chart.log)))
    return drawn


def of_one_run(rows: Sequence[Row], chart: Chart) -> list[Curve]:
    curves = (
        Curve(label, f"C{i}", *points(rows, name)) for i, (name, label) in enumerate(chart.series.items())
    )
    return [curve for curve in curves if len(curve.steps)]


def points(rows: Sequence[Row], name: str) -> tuple[np.ndarray, np.ndarray]:
    steps, values = np.reshape([(row["env_steps"], row[name]) for row in rows if name in row], (-1, 2)).T
    return steps, values


def _terms(names: Sequence[str]) -> Iterator[Chart]:
    matches = (re.fullmatch(r"(?:episode/|eval/episode_)(.*)", name) for name in names)
    terms = dict.fromkeys(match[1] for match in matches if match)
    for term in terms:
        if not (term.endswith("_std") and term.removesuffix("_std") in (*terms, "reward")):
            yield Chart(term, {f"episode/{term}": "training", f"eval/episode_{term}": "evaluation"})


def returns(curves_of: Callable[[Chart], list[Curve]], kind: str) -> bytes:
    """The returns in evaluation and in training, as an image of this kind, such as "png"."""
    figure = Figure(figsize=(9.0, 3.2), dpi=150, layout="constrained")
    for axes, chart in zip(figure.subplots(1, 2), _RETURNS[:2], strict=True):
        _draw(axes, curves_of(chart), chart.log)
        axes.set(title=chart.title, xlabel="Environment steps")
    image = io.BytesIO()
    figure.savefig(image, format=kind)
    return image.getvalue()


def _svg(curves: Sequence[Curve], log: bool) -> str:
    figure = Figure(figsize=(4.0, 2.5), layout="constrained")
    _draw(figure.subplots(), curves, log)
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    # Inside HTML, an SVG needs neither a prologue nor namespaces.
    return re.sub(r' xmlns(:\w+)?="[^"]*"', "", text.getvalue()[text.getvalue().index("<svg") :])


def _draw(axes: Axes, curves: Sequence[Curve], log: bool) -> None:
    for label, colour, steps, values, band in curves:
        marker = "o" if len(steps) < _FEW_POINTS else ""
        if len(steps) > _MANY_POINTS:  # the spikes stay, behind a moving median
            axes.plot(steps, values, color=colour, linewidth=0.6, alpha=0.3)
            values = ndimage.median_filter(values, len(steps) // 60 * 2 + 1, mode="nearest")
        axes.plot(steps, values, color=colour, label=label, linewidth=1.2, marker=marker, markersize=3)
        if band is not None:
            axes.fill_between(steps, *band, color=colour, alpha=0.2, linewidth=0)
    if log and any((curve.values > 0).any() for curve in curves):
        axes.set_yscale("log", nonpositive="mask")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.25)
    if len(curves) > 1 and any(curve.label for curve in curves):
        axes.legend(frameon=False, fontsize="small")
