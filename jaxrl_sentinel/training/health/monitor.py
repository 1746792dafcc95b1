"""Follows a run's updates and evaluations, and gives each warning once."""

import contextlib
import functools
import math
from collections.abc import Iterable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_sentinel.algorithms.state import Update
from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.background import Background
from jaxrl_sentinel.envs.checked import CheckedEnv
from jaxrl_sentinel.sentinel.gradient import GradientReport, check_simulator
from jaxrl_sentinel.training.health import symptoms
from jaxrl_sentinel.training.health.symptoms import Window
from jaxrl_sentinel.training.jobs.base import Job
from jaxrl_sentinel.training.sinks.base import Row, Sink

_WINDOW = 10  # updates
_PATIENCE = 20  # updates before a return can be called stuck
_STANDARD_ERRORS = 2
_STARTS, _STEPS = 4, 3  # of the check of a simulator


class Monitor:
    """It only warns, so the processes of a run need not agree on what it finds."""

    def __init__(self, job: Job, sink: Sink, earlier: Iterable[str]) -> None:
        """`earlier` has the topics that the run warned about before it was resumed."""
        self._job, self._sink, self._warned = job, sink, set(earlier)
        self._updates: list[Update] = []
        self._simulator: Background[str | None] | None = None

    @contextlib.contextmanager
    def checking_logic(self) -> Iterator[None]:
        """Reads the environment's program while the block compiles, and then reports its mistakes."""
        wait = self._job.check_logic() if self._job.processes.is_first else tuple
        yield
        try:
            warnings: list[tuple[str, str]] = [(finding.kind, str(finding)) for finding in wait()]
        except Exception as error:  # a check must never stop a run
            warnings = [("check", f"The environment could not be checked ({type(error).__name__}: {error}).")]
        for topic, message in warnings:
            if topic not in self._warned:
                self._sink.warning(topic, message)

    def check_simulator(self) -> None:
        job, run = self._job, self._job.settings.run
        if (
            job.algorithm.differentiates_env
            and run.check_gradient
            and job.processes.is_first
            and not job.is_repeat
        ):
            check = functools.partial(_simulator_warning, job.algorithm.envs.env, run.seed)
            self._simulator = Background("the gradient check", check)  # so training need not wait for it

    def after_update(self, update: Update, number: int) -> None:
        self._warn(self._job.algorithm.warnings(update.metrics).items(), f"In update {number}: ")
        self._warn(symptoms.spikes(update, self._job.algorithm.spec), f"In update {number}: ")
        if update.applied:
            self._updates = [*self._updates[1 - _WINDOW :], update._replace(learner=None)]
        if number % _WINDOW == 0:
            self._examine(number, stuck=False)
        if self._simulator and self._simulator.has_ended():
            self._report_simulator()

    def after_evaluation(self, rows: Sequence[Row], number: int) -> None:
        is_late = number >= max(_PATIENCE, self._job.settings.total_updates / 2)
        is_telling = "reward_spike" not in self._warned  # one spike swamps a mean return
        self._examine(number, stuck=is_late and is_telling and is_stuck(rows))

    def finish(self) -> None:
        if self._simulator:
            self._sink.phase("checking the simulator's gradient")
            self._report_simulator()

    def close(self) -> None:
        if self._simulator:
            self._simulator.cancel()

    def _examine(self, number: int, stuck: bool) -> None:
        if self._updates:
            window = Window(self._job.algorithm, self._updates)
            self._warn(symptoms.found(window, stuck), f"By update {number}: ")

    def _report_simulator(self) -> None:
        assert self._simulator is not None
        message, self._simulator = self._simulator.result(), None
        self._warn([("simulator", message)] if message else [], "")

    def _warn(self, warnings: Iterable[tuple[str, str]], when: str) -> None:
        for topic, message in warnings:
            if topic not in self._warned:
                self._warned.add(topic)
                self._sink.warning(topic, when + message)


def is_stuck(rows: Sequence[Row]) -> bool:
    """Whether the return has risen by no more than chance explains.

    The latest evaluation is held against the untrained policy's, or else late episodes against the first.
    """
    first, last = rows[0], rows[-1]
    returns = [row["episode/sum_reward"] for row in rows if "episode/sum_reward" in row]
    if not first["updates"] and all("eval/episode_reward" in row for row in (first, last)):
        rise = last["eval/episode_reward"] - first["eval/episode_reward"]
        errors = [
            row.get("eval/episode_reward_std", 0) / math.sqrt(row["eval/episodes"]) for row in (first, last)
        ]
    elif len(returns) >= 8:
        late = np.array_split(returns, 4)[-1]
        rise, errors = late.mean() - returns[0], [late.std(), late.std() / math.sqrt(len(late))]
    else:
        return False
    return bool(rise <= _STANDARD_ERRORS * math.hypot(*errors))


@contextlib.contextmanager
def _on_the_cpu() -> Iterator[None]:
    """The check is in float64, which a TPU lacks. Nor should it take a GPU from training."""
    device = None
    if jax.default_backend() != "cpu":
        with contextlib.suppress(RuntimeError):  # JAX_PLATFORMS leaves the CPU out
            device = jax.local_devices(backend="cpu")[0]
    with jax.default_device(device) if device else contextlib.nullcontext():
        yield


@_on_the_cpu()
def simulator_report(env: CheckedEnv, seed: int) -> GradientReport:
    """Checks the gradient of an environment's first few steps, from a few starts, with random actions."""
    starts, _ = jax.jit(jax.vmap(env.reset))(jax.random.split(jax.random.key(np.uint32(seed)), _STARTS))
    drawn = np.random.default_rng(seed).uniform(-0.9, 0.9, (_STARTS, _STEPS, env.spec.action_size))
    actions = env.spec.scaled(jnp.asarray(drawn, env.dtype))

    def advance(state: PyTree, action: jax.Array) -> tuple[PyTree, dict[str, PyTree]]:
        state, step = env.step(state, action)
        return state, {"obs": step.obs, "reward": step.reward}

    return check_simulator(advance, starts, actions)


def _simulator_warning(env: CheckedEnv, seed: int) -> str | None:
    """What a run should say about its simulator's gradient, if anything."""
    try:
        report = simulator_report(env, seed)
    except Exception as error:
        return f"The simulator's gradient could not be checked ({type(error).__name__}: {error})."
    if report.verdict == "agrees":
        return None
    return f"The simulator's gradient has a fault. This algorithm relies on it, and PPO does not.\n{report}"
