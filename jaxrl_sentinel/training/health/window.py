"""The metrics and signs of a few updates in a row, read together."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from jaxrl_sentinel.algorithms.base import Algorithm
from jaxrl_sentinel.algorithms.state import Update
from jaxrl_sentinel.envs.base import Spec

_REWARD, _TERMINATED, _OBSERVATIONS = 0, 1, slice(2, None)
_MOST_NAMED = 4


@dataclasses.dataclass(frozen=True)
class Range:
    low: np.ndarray
    high: np.ndarray

    @property
    def width(self) -> np.ndarray:
        return self.high - self.low

    @property
    def size(self) -> np.ndarray:
        return np.maximum(np.abs(self.low), np.abs(self.high))


class Window:
    """A figure that the algorithm does not give is NaN or empty, so it passes no threshold."""

    def __init__(self, algorithm: Algorithm, updates: Sequence[Update]) -> None:
        self.algorithm, self._updates = algorithm, updates
        # Medians, so that one odd update says nothing.
        ranges = self.typical("ranges", np.full((2, 2), np.nan))
        self.reward, self.observations = (Range(*ranges[:, part]) for part in (_REWARD, _OBSERVATIONS))
        self.terminates = any(x[1, _TERMINATED] for x in self.series("ranges"))

    def series(self, name: str) -> list[np.ndarray]:
        found = ((update.metrics | dict(update.signs)).get(name) for update in self._updates)
        return [np.asarray(getattr(x, "values", x), np.float64) for x in found if x is not None]

    def typical(self, name: str, missing: np.ndarray | float = math.nan) -> np.ndarray:
        return np.median(self.series(name) or [np.asarray(missing)], axis=0)

    def gradients(self) -> dict[str, float]:
        """The size of each parameter's gradient."""
        paths = getattr(self._updates[0].signs.get("gradients"), "paths", ())
        sizes = self.typical("gradients", np.zeros(0)).tolist()
        return {f"params{path}": size for path, size in zip(paths, sizes, strict=True)}

    def name_observations(self, chosen: np.ndarray) -> str:
        return listed([name_entry(self.algorithm.spec, i) for i in np.flatnonzero(chosen).tolist()])

    def largest_reward_term(self) -> str | None:
        """Of the environment's own metrics, the one nearest in size to the return, if any is near."""
        tallies = [update.tally for update in self._updates if update.tally.metrics is not None]
        total = abs(sum(float(tally.total_reward) for tally in tallies))
        if not total:
            return None
        sums = np.abs(np.sum([np.asarray(tally.metrics)[0] for tally in tallies], axis=0, dtype=np.float64))
        terms = zip(self.algorithm.envs.env.metric_names, sums / total, strict=True)
        near = {name: abs(math.log(share)) for name, share in terms if 0.1 < share < 1e3 and name != "reward"}
        return min(near, key=near.__getitem__, default=None)


def name_entry(spec: Spec, entry: int) -> str:
    """Of a flattened observation."""
    for key, shape in (spec.parts or {}).items():
        if entry < math.prod(shape):
            return f"obs[{key!r}][{entry}]"
        entry -= math.prod(shape)
    return f"obs{list(map(int, np.unravel_index(entry, spec.observation_shape))) or ''}"


def listed(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMED
    named = ", ".join(names[:_MOST_NAMED])
    return f"{named} and {more:,} more" if more > 0 else named
