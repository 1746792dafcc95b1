"""Where the time goes, and what to do about it."""

import collections

from jaxrl_sentinel.algorithms.config import RolloutConfig
from jaxrl_sentinel.suites.base import SuiteConfig
from jaxrl_sentinel.training.host.actor import TRANSFERRING
from jaxrl_sentinel.training.host.pool_thread import INFERRING, STEPPING

_ACTING = {"environments": STEPPING, "inference": INFERRING, "transfer": TRANSFERRING}
_ADVICE = {
    "environments": "Raise --num-envs while there are idle cores.",
    "inference": "Raise --num-envs, so that each call of the policy serves more environments.",
    "transfer": "Make each batch larger, so that there are fewer transfers.",
    "learning": "On accelerators, try more --devices.",
}


class Timing:
    """Shares are of the learner's time, which it spends learning or waiting. The actor works alongside."""

    def __init__(self) -> None:
        self._recent: dict[str, float] = collections.defaultdict(float)
        self._total: dict[str, float] = collections.defaultdict(float)

    def add(self, part: str, seconds: float) -> None:
        self._recent[part] += seconds
        self._total[part] += seconds

    def add_acting(self, seconds: dict[str, float]) -> None:
        for part, activity in _ACTING.items():
            self.add(part, seconds.get(activity, 0))

    def take(self) -> dict[str, float]:
        """The shares since the last call."""
        shares = _shares(self._recent)
        self._recent.clear()
        return {f"time/{part}": share for part, share in shares.items()}

    def bottleneck(self, algorithm: RolloutConfig, suite: SuiteConfig) -> str | None:
        if not (shares := _shares(self._total)):
            return None
        acting = [shares[part] for part in _ACTING]
        # Where they overlap, the learner is held up by all of the actor's work, and not by one part of it.
        rival = sum(acting) if algorithm.batches_ahead else max(acting)
        part = "learning" if shares["learning"] > rival else max(_ACTING, key=shares.__getitem__)
        advice = _ADVICE | algorithm.speed_advice() | suite.speed_advice()
        return f"Bottleneck: {part}, {shares[part]:.0%} of the time. {advice[part]}"


def _shares(seconds: dict[str, float]) -> dict[str, float]:
    whole = seconds.get("learning", 0) + seconds.get("waiting", 0)
    return {part: min(spent / whole, 1) for part, spent in seconds.items()} if whole else {}
