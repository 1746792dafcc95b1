"""Several runs side by side. Those with the same settings and code, and other seeds, form a group."""

import collections
import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from scipy import stats

from jaxrl_sentinel import tables
from jaxrl_sentinel.algorithms import registry
from jaxrl_sentinel.training.evaluation import nonfinite_share
from jaxrl_sentinel.training.metrics import History
from jaxrl_sentinel.training.settings.config import RunConfig
from jaxrl_sentinel.training.sinks.base import Row
from jaxrl_sentinel.training.storage import sources
from jaxrl_sentinel.training.storage.run_folder import RunFolder
from jaxrl_sentinel.user_code import names_code
from jaxrl_sentinel.viewing import charts

_RESAMPLES, _MOST_POINTS = 2000, 100
NO_EFFECT = ("seed", "preset", "checkpoint_every", "wandb", "diagnose", "check_gradient", "stall_timeout")


class Estimate(NamedTuple):
    middle: float
    low: float
    high: float


def interquartile_mean(values: Sequence[float]) -> Estimate:
    """With its 95% percentile bootstrap interval, as in Agarwal et al., 2021."""
    if len(values) == 1:
        return Estimate(*[float(values[0])] * 3)
    resampled = np.random.default_rng(0).choice(np.sort(values), (_RESAMPLES, len(values)))
    ends = np.percentile(stats.trim_mean(resampled, 0.25, axis=1), [2.5, 97.5])
    return Estimate(float(stats.trim_mean(values, 0.25)), *ends.tolist())


def complete(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A run's settings, flat, and in a form that can be compared with another's."""
    # A run from an earlier release lacks the newer settings, and had their defaults.
    shipped = registry.shipped().get(stored.get("algo", ""))
    defaults = RunConfig().to_dict() | (shipped.Config().to_dict() if shipped else {})
    settings = tables.flattened(tables.as_json({**defaults, **stored}))
    # The digests say whether two files are the same, wherever each lay.
    return settings | {name: x.rpartition("/")[2] for name, x in settings.items() if names_code(x)}


class Run:
    def __init__(self, folder: RunFolder, root: Path) -> None:
        self.folder, self.name = folder, folder.path.resolve().relative_to(root)
        self.rows, self.summary = folder.read_rows(), folder.read_summary()
        settings = complete(folder.stored_settings())
        self.settings = {name: value for name, value in settings.items() if name not in NO_EFFECT}
        self.settings |= _code(folder, self.summary)
        self.seed, self.is_finished = settings.get("seed"), self.summary.get("status") == "finished"
        self.last_return = self.summary.get("eval/episode_reward")
        self.nonfinite = nonfinite_share(History(self.rows).latest("eval/episodes"))


def _code(folder: RunFolder, summary: dict[str, Any]) -> dict[str, str]:
    """Digests, as rows for the table of what differs."""
    rows: dict[str, list[str]] = collections.defaultdict(list)
    for source in sources.read(folder.path) or ():
        rows[f"code in {Path(source.absolute).name}"].append(source.sha256[:12])
    rows["all code and constants"] = [digest[:12] for digest in summary.get("code_digests", ())]
    return {name: ", then ".join(digests) for name, digests in rows.items() if digests}


@dataclasses.dataclass
class Group:
    runs: list[Run]
    colour: str
    label: str = ""
    """For a chart's legend."""

    @property
    def name(self) -> str:
        paths = [run.name for run in self.runs]
        listed = [*paths[:3], "…"] if len(paths) > 3 else paths
        return os.path.commonpath(paths) or ", ".join(map(str, listed))

    @property
    def final_returns(self) -> list[float]:
        return [run.last_return for run in self.runs if run.is_finished and run.last_return is not None]

    @property
    def nonfinite(self) -> float:
        """The share of the final evaluations' episodes that went non-finite."""
        return float(np.mean([run.nonfinite for run in self.runs if run.is_finished] or 0))

    def takes(self, run: Run) -> bool:
        """A seed that is run twice is no second sample, and would narrow the interval."""
        return self.runs[0].settings == run.settings and all(other.seed != run.seed for other in self.runs)

    @property
    def final(self) -> Estimate | None:
        return interquartile_mean(self.final_returns) if self.final_returns else None

    def curve(self, metric: str) -> charts.Curve | None:
        """Each point is over the runs that got that far. Dense rows are first averaged in stretches."""
        each = [charts.points(run.rows, metric) for run in self.runs]
        steps = np.unique(np.concatenate([steps for steps, _ in each]))
        if not len(steps):
            return None
        ends = np.array([part[-1] for part in np.array_split(steps, min(len(steps), _MOST_POINTS))])
        found = collections.defaultdict(list)
        for steps, values in each:
            stretch = np.searchsorted(ends, steps)
            for index in np.unique(stretch):
                found[index].append(values[stretch == index].mean())
        estimates = np.transpose([interquartile_mean(found[index]) for index in range(len(ends))])
        band = estimates[1:] if len(each) > 1 else None
        return charts.Curve(self.label, self.colour, ends, estimates[0], band)


def grouped(runs: Iterable[Run]) -> list[Group]:
    groups: list[Group] = []
    for run in runs:
        group = next((group for group in groups if group.takes(run)), None)
        if group is None:
            group = Group([], matplotlib.colors.to_hex(f"C{len(groups)}"))
            groups.append(group)
        group.runs.append(run)
    return groups


def overlaid(groups: Sequence[Group]) -> tuple[list[Row], Callable[[charts.Chart], list[charts.Curve]]]:
    """All their rows, and what gives each group's curve in a chart."""
    rows: list[Row] = [row for group in groups for run in group.runs for row in run.rows]
    logged = {name for row in rows for name in row}

    def curves_of(chart: charts.Chart) -> list[charts.Curve]:
        metric = next((name for name in chart.series if name in logged), "")
        return list(filter(None, (group.curve(metric) for group in groups)))

    return rows, curves_of


def compare(folders: Sequence[RunFolder]) -> dict[str, object]:
    """What the page shows."""
    root = Path(os.path.commonpath([folder.path.resolve().parent for folder in folders]))
    groups = grouped(Run(folder, root) for folder in folders)
    settings = [group.runs[0].settings for group in groups]
    by_name = {name: [each.get(name) for each in settings] for one in settings for name in one}
    differing = {name: values for name, values in by_name.items() if values.count(values[0]) < len(values)}
    return {
        "name": root.name,
        "groups": groups,
        "differing": differing,
        "sections": charts.sections(*overlaid(groups)),
    }
