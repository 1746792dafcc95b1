"""Where the time goes, and what to do about it."""

import collections

from jaxrl_sentinel.training.host.actor import TRANSFERRING
from jaxrl_sentinel.training.host.player import INFERRING, STEPPING
from jaxrl_sentinel.training.settings import Settings

_ACTING = {"environments": STEPPING, "inference": INFERRING, "transfer": TRANSFERRING}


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

    def bottleneck(self, settings: Settings) -> str | None:
        if not (shares := _shares(self._total)):
            return None
        acting = [shares[part] for part in _ACTING]
        # Where they overlap, the learner is held up by all of the actor's work, and not by one part of it.
        rival = sum(acting) if settings.run.algo == "vtrace" else max(acting)
        part = "learning" if shares["learning"] > rival else max(_ACTING, key=shares.__getitem__)
        return f"Bottleneck: {part}, {shares[part]:.0%} of the time. {_remedy(part, settings)}"


def _shares(seconds: dict[str, float]) -> dict[str, float]:
    whole = seconds.get("learning", 0) + seconds.get("waiting", 0)
    return {part: min(spent / whole, 1) for part, spent in seconds.items()} if whole else {}


def _remedy(part: str, settings: Settings) -> str:
    run, ppo = settings.run, settings.run.algo == "ppo"
    if part == "learning":
        cheaper = "Lower --num-updates-per-batch" if ppo else "Raise --batch-size"
        return f"{cheaper}; on accelerators, try --bfloat16 or more --devices."
    if part == "inference":
        more = "--env-batch-size" if run.env_batch_size else "--num-envs"
        return f"Raise {more}, so that each call of the policy serves more environments."
    if part == "transfer":
        return "Use --algo vtrace, which transfers while it learns." if ppo else "Raise --batch-size."
    if run.library == "gymnasium" and not run.subprocesses:
        return "If a step takes a millisecond or more, pass --subprocesses; or else use EnvPool."
    if run.library == "envpool" and not run.env_batch_size:
        return "Double --num-envs and set --env-batch-size to half of it, so that the policy waits for none."
    return "Raise --num-envs while there are idle cores."
