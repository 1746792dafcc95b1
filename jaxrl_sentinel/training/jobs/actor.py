"""The threads that step environments on the host: the actor in training, and the evaluator."""

import abc
import collections
import multiprocessing
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Generic

import jax
import numpy as np

from jaxrl_sentinel import background
from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.background import Background, Result
from jaxrl_sentinel.envs.base import Spec
from jaxrl_sentinel.envs.host.children import is_pool_process
from jaxrl_sentinel.envs.host.pool import Pool
from jaxrl_sentinel.envs.host.trajectories import Assembler, Trajectories, sanitized
from jaxrl_sentinel.errors import NoLegalAction
from jaxrl_sentinel.training.evaluation import Scores
from jaxrl_sentinel.training.jobs.inference import Carries, Inference
from jaxrl_sentinel.training.processes import watchdog
from jaxrl_sentinel.training.processes.watchdog import STARTING

STEPPING, INFERRING = "stepping the environments", "running the policy"
_TIME_TO_CLOSE, _TIME_TO_CLOSE_AFTER_A_STALL = 30.0, 2.0


class PoolThread(abc.ABC, Generic[Result]):
    """The thread is a daemon, so one that is stuck does not keep the process alive."""

    def __init__(self, name: str, open_pool: Callable[[], Pool]) -> None:
        self._open_pool, self._time_to_close = open_pool, _TIME_TO_CLOSE
        self._pool: Pool | None = None
        self._others = set(multiprocessing.active_children())
        self._results: collections.deque[Result] = collections.deque()
        self._given = threading.Semaphore(0)
        self._error: BaseException | None = None
        self._activity, self._since = STARTING, time.perf_counter()
        self._seconds: dict[str, float] = collections.defaultdict(float)
        self._work = Background(name, self._produce, daemon=True)

    @abc.abstractmethod
    def play(self, pool: Pool) -> Iterator[Result]:
        """Yields results. It must often say what it is `doing`, which is where closing stops it."""

    def doing(self, activity: str) -> None:
        now = time.perf_counter()
        self._seconds[self._activity] += now - self._since
        self._activity, self._since = activity, now
        background.doing(activity)

    def spent(self) -> dict[str, float]:
        """Seconds by activity, since the last call. For `play`."""
        self.doing(self._activity)
        seconds, self._seconds = self._seconds, collections.defaultdict(float)
        return seconds

    def take(self, timeout: float | None, meanwhile: Callable[[], object] | None = None) -> Result:
        """The next result. Raises `TrainingStalled` if `play` raised, or stands still for `timeout`."""

        def arrived(within: float) -> bool:
            return self._error is not None or self._given.acquire(timeout=within)

        try:
            watchdog.wait(self._work, "the learner", timeout, meanwhile, arrived)
            if isinstance(self._error, NoLegalAction):
                raise self._error
            if self._error is not None:
                trace = "".join(traceback.format_exception(self._error)).rstrip()
                failure = f"{self._work.name.capitalize()} failed while {self._activity}.\n{trace}"
                raise watchdog.stalled(failure) from self._error
        except BaseException:
            self._time_to_close = _TIME_TO_CLOSE_AFTER_A_STALL
            raise
        return self._results.popleft()

    def close(self) -> None:
        self._work.cancel()
        if not self._work.has_ended(self._time_to_close) and self._pool is not None:
            closer = Background("the closer", self._pool.kill, daemon=True)  # it may hang too
            closer.has_ended(self._time_to_close)
            self._work.has_ended(0.5)
        if self._pool is None:  # it never opened, but may have started its processes
            for process in set(multiprocessing.active_children()) - self._others:
                if is_pool_process(process):
                    process.kill()
                    process.join()

    def _produce(self) -> None:
        try:
            # Whatever the caller has chosen, a NaN must get as far as its quarantine.
            with jax.debug_nans(False), jax.debug_infs(False), np.errstate(all="warn", under="ignore"):
                self.doing(STARTING)
                self._pool = self._open_pool()
                self.doing("resetting the environments")
                for result in self.play(self._pool):
                    self._results.append(result)
                    self._given.release()
        except BaseException as error:  # handed over before closing, which may hang
            self._error = error
            self._given.release()
        if self._pool is not None:
            self._pool.close()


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
        self._policy: tuple[int, PyTree] = -1, None
        self._permits = threading.Semaphore(0)
        super().__init__("the actor", open_pool)

    def next_batch(
        self, learner: PyTree, timeout: float | None, meanwhile: Callable[[], object] | None = None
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


ENDLESS = 30_000
"""Where an episode is cut if no time limit was given. Atari's own limit is 27,000 steps."""


class Evaluator(PoolThread[Scores]):
    def __init__(
        self, open_pool: Callable[[], Pool], spec: Spec, infer: Inference, learner: PyTree, limit: int | None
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
            if self._spec.masked:
                goes_on = running[ids] & ~(arrival.terminated | arrival.truncated)
                for stuck in ids[goes_on & self._spec.has_no_choice(arrival.obs)]:
                    raise NoLegalAction(int(stuck), int(length[stuck]), evaluating=True)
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
