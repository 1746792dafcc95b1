"""Plays one episode in each environment of a new pool."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxrl_sentinel.envs.base import Spec
from jaxrl_sentinel.envs.host.pool import Pool
from jaxrl_sentinel.envs.host.trajectories import sanitized
from jaxrl_sentinel.training.evaluation import Scores
from jaxrl_sentinel.training.host.inference import Carries, Inference
from jaxrl_sentinel.training.host.pool_thread import INFERRING, STEPPING, PoolThread

ENDLESS = 30_000
"""Where an episode is cut if no time limit was given. Atari's own limit is 27,000 steps."""


class Evaluator(PoolThread[Scores]):
    def __init__(
        self, open_pool: Callable[[], Pool], spec: Spec, infer: Inference, learner: Any, limit: int | None
    ) -> None:
        self._spec, self._infer, self._weights = spec, infer, infer.weights(learner)
        self._limit = limit or ENDLESS
        super().__init__("the evaluator", open_pool)

    def play(self, pool: Pool) -> Iterator[Scores]:
        """An Atari game goes on after a lost life. As in training, the next step only starts the next."""
        arrival, nonfinite = sanitized(self._spec, pool.receive())
        count, restart = len(nonfinite), nonfinite != 0
        broken, tickets = restart[np.argsort(arrival.env_id)], np.zeros(count, np.uint32)
        total, length, running = np.zeros(count), np.zeros(count, int), ~broken
        carries = Carries(self._infer, count)
        while running.any():
            self.doing(INFERRING)
            ids, (unsound, resetting) = arrival.env_id, np.zeros((2, count), bool)
            decision = carries.decide(self._weights, ids, arrival.obs, tickets)
            resetting[ids] = arrival.terminated | arrival.truncated
            unsound[ids] = ~np.isfinite(decision.log_prob)
            carries.forget(np.flatnonzero(resetting))
            self.doing(STEPPING)
            pool.send(ids, decision.action, restart)
            arrival, nonfinite = sanitized(self._spec, pool.receive())
            restart, by_id = (nonfinite != 0) | ~np.isfinite(arrival.reward), np.argsort(arrival.env_id)
            total += np.where(running & np.isfinite(arrival.reward[by_id]), arrival.score[by_id], 0)
            length += running & ~resetting
            broken |= running & (unsound | restart[by_id])
            running &= ~(broken | arrival.over[by_id]) & (length < self._limit)
        yield Scores({"reward": total}, length, running, broken)  # type: ignore[arg-type,dict-item]
