"""The actor: steps a pool with the newest policy that it has been given, and delivers batches."""

import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxrl_sentinel.envs.host.pool import Pool
from jaxrl_sentinel.envs.host.trajectories import Assembler, Trajectories
from jaxrl_sentinel.training.host.inference import Carries, Inference
from jaxrl_sentinel.training.host.pool_thread import INFERRING, STEPPING, PoolThread

TRANSFERRING = "moving a batch to the devices"


class Actor(PoolThread[tuple[Trajectories, dict[str, float]]]):
    """Runs at most `ahead` batches ahead of the learner. At 0 it waits for each update, and is on-policy."""

    def __init__(
        self,
        open_pool: Callable[[], Pool],
        assembler: Assembler,
        infer: Inference,
        place: Callable[[Trajectories], Trajectories],
        ahead: int,
    ) -> None:
        self._assembler, self._infer, self._place, self._ahead = assembler, infer, place, ahead
        self._policy: tuple[int, Any] = -1, None
        self._permits = threading.Semaphore(0)
        super().__init__("the actor", open_pool)

    def next_batch(
        self, learner: Any, timeout: float | None, meanwhile: Callable[[], Any] | None = None
    ) -> tuple[Trajectories, dict[str, float]]:
        """A batch for `learner` to learn from, and the seconds that making it took, by activity."""
        number = self._policy[0] + 1
        self._policy = number, self._infer.weights(learner)
        self._permits.release(1 if number else 1 + self._ahead)
        return self.take(timeout, meanwhile)

    def close(self) -> None:
        self._work.cancel()
        self._permits.release()
        super().close()

    def play(self, pool: Pool) -> Iterator[tuple[Trajectories, dict[str, float]]]:
        assembler, count = self._assembler, np.uint32(self._assembler.num_envs)
        tickets, carries = np.arange(count, dtype=np.uint32), Carries(self._infer, assembler.num_envs)
        arrival = pool.receive()
        obs, broken = assembler.arrived(arrival)
        while True:
            self.doing("waiting for the learner")
            self._permits.acquire()
            while not assembler.ready:
                self.doing(INFERRING)
                (number, weights), ids = self._policy, arrival.env_id
                decision = carries.decide(weights, ids, obs, tickets[ids])
                carries.forget(ids[arrival.terminated | arrival.truncated | broken])
                self.doing(STEPPING)
                pool.send(ids, decision.action, broken)
                assembler.acted(ids, decision.sample, decision.log_prob, number, decision.carry)
                tickets[ids] += count
                arrival = pool.receive()
                obs, broken = assembler.arrived(arrival)
            self.doing(TRANSFERRING)
            yield self._place(assembler.take()), self.spent()
