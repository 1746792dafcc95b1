"""Looks for mistakes in an environment on the host. There is no program to read, so it plays episodes."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from jaxrl_sentinel.envs.host.pool import Arrival, Task
from jaxrl_sentinel.sentinel import logic
from jaxrl_sentinel.sentinel.logic import Finding, LogicReport, Origin

_ENVS, _STEPS = 8, 300  # in which an action must have some effect
_NO_PROGRAM = "It runs outside JAX, so only the kinds that playing it can show were looked for."
_NOT_SEEDED = (
    " Two episodes with the same seed and actions differ, so the effect of an action cannot be told. Draw "
    "from `self.np_random`, and call `super().reset(seed=seed)`."
)


def check(task: Task, kind: type | None) -> LogicReport:
    """`kind` is the environment's class, if it is written in Python."""
    origin = Origin.at_end_of(getattr(kind, "step", None))
    findings = list(_early_endings(task, origin))
    shape = task.spec.actions.sample_shape
    plan = np.random.default_rng(0).uniform(-1, 1, (_STEPS, _ENVS, *shape))
    usual = list(_play(task, plan))
    if not all(_looks_same(*pair) for pair in zip(usual, _play(task, plan), strict=True)):
        return LogicReport.of(findings, logic.all_but("ends_at_once"), _NO_PROGRAM + _NOT_SEEDED)
    dead = [i for i, entry in enumerate(np.ndindex(shape)) if _is_dead(task, plan, entry, usual)]
    if dead and not findings:
        evidence = f", in {_ENVS * _STEPS:,} steps of random play"
        findings.append(logic.dead_action(dead if shape else None, origin, evidence))
    return LogicReport.of(findings, logic.all_but("dead_action", "ends_at_once"), _NO_PROGRAM)


def _play(task: Task, plan: np.ndarray) -> Iterator[Arrival]:
    """The arrival after each step. `plan` has numbers in [-1, 1], for each step and environment."""
    count = plan.shape[1]
    with contextlib.closing(task.open(count, seed=0, training=False)) as pool:
        arrival = pool.receive()
        for actions in task.spec.actions.spanning(plan):
            legal = task.spec.made_legal(actions[arrival.env_id], arrival.obs)
            pool.send(arrival.env_id, legal, np.zeros(count, bool))
            arrival = pool.receive()
            yield Arrival(*(np.asarray(x)[np.argsort(arrival.env_id)] for x in arrival))


def _looks_same(a: Arrival, b: Arrival) -> bool:
    return np.array_equal(a.obs, b.obs, equal_nan=True) and np.array_equal(a.terminated, b.terminated)


def _is_dead(task: Task, plan: np.ndarray, entry: tuple[int, ...], usual: Iterable[Arrival]) -> bool:
    """An entry that can raise the reward is a guess or a bid. One that only ever costs is not."""
    space = task.spec.actions
    for value in (0.0, -1.0, 1.0):
        changed = plan.copy()
        np.moveaxis(changed, (0, 1), (-2, -1))[entry] = value
        if value and np.array_equal(space.spanning(changed), space.spanning(plan)):
            return False  # its bounds are equal
        for before, now in zip(usual, _play(task, changed), strict=True):
            gain = before.reward - now.reward if value == 0 else now.reward - before.reward
            if not _looks_same(before, now) or (gain > 0).any():
                return False
    return True


def _early_endings(task: Task, origin: Origin) -> Iterator[Finding]:
    lengths, firsts = [], []
    for plan in logic.plans(task.spec.actions.sample_shape):
        arrivals = list(_play(task, np.repeat(plan[:, None], logic.STARTS, axis=1)))
        ended = np.array([arrival.terminated for arrival in arrivals] + [np.ones(logic.STARTS, bool)])
        lengths.append(1 + ended.argmax(0))
        firsts.append(arrivals[0].obs)
        if (lengths[-1] > logic.FIRST_STEPS).sum() > logic.MOST_SURVIVORS:
            return
    doomed = [each for each in np.transpose(lengths).tolist() if logic.is_hopeless(each)]
    if len(doomed) < logic.STARTS - logic.MOST_SURVIVORS:
        return
    # A bandit's action does not move its observation, and a short horizon gives episodes of one length.
    seen = set(itertools.chain(*doomed))
    is_moved = any(not np.array_equal(obs, firsts[0]) for obs in firsts)
    if is_moved and (seen == {1} or len(seen) > 1):
        yield logic.ends_at_once(len(doomed), max(seen), origin)
