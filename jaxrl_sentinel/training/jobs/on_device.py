"""The job whose environments run in JAX, within the compiled step."""

from collections.abc import Callable, Sequence
from typing import Self

import jax
import numpy as np

from jaxrl_sentinel.algorithms.base import Algorithm
from jaxrl_sentinel.algorithms.config import EPISODE_LENGTH, Derived, Preset
from jaxrl_sentinel.algorithms.state import State
from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.background import Background
from jaxrl_sentinel.envs import lanes
from jaxrl_sentinel.envs.base import Env
from jaxrl_sentinel.envs.batch import EnvBatch
from jaxrl_sentinel.envs.checked import CheckedEnv, Rules
from jaxrl_sentinel.envs.lanes import choice
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.sentinel import endless
from jaxrl_sentinel.sentinel.logic import Finding, LogicReport
from jaxrl_sentinel.suites.base import Loaded
from jaxrl_sentinel.training import devices, evaluation
from jaxrl_sentinel.training.devices import REPLICATED, SPLIT
from jaxrl_sentinel.training.jobs import memory
from jaxrl_sentinel.training.jobs.base import (
    Footprint,
    Job,
    load_environment,
    make_algorithm,
    seeded_key,
    size_of,
)
from jaxrl_sentinel.training.processes.group import Processes
from jaxrl_sentinel.training.settings.config import RunConfig, Settings
from jaxrl_sentinel.training.sinks.base import Sink


class DeviceJob(Job):
    """The environments are part of the step."""

    def __init__(
        self, settings: Settings, loaded: Loaded, algorithm: Algorithm, processes: Processes, evaluated: Env
    ) -> None:
        super().__init__(settings, loaded, algorithm, processes)
        self.shown, self._evaluated = evaluated, EnvBatch(evaluated, algorithm.envs.episode_length)
        self._checks: list[Background[LogicReport]] = []  # one at most, which the jobs of other seeds share

    @classmethod
    def defaults(cls, algorithm: type[Algorithm], accelerator: bool) -> Preset:
        return {
            "episode_length": EPISODE_LENGTH,
            "action_repeat": 1,
            "matmul_precision": "highest",
            "num_eval_envs": Derived(_episodes_to_evaluate),
            "resets": "ahead" if accelerator else "fresh",
        }

    @classmethod
    def load(cls, settings: Settings, processes: Processes, sink: Sink) -> Self:
        run, loaded = settings.run, load_environment(settings, settings.env, processes)
        if run.reset_every is not None and run.resets != "cached":
            raise UsageError(
                "reset_every says when cached starts are replaced, so it needs resets to be cached."
            )
        # A preset leaves these open where only the environment, once it is made, can tell.
        own = {"episode_length": run.time_limit, "action_repeat": 1} | loaded.settings
        settings = settings.with_run(**{name: x for name, x in own.items() if getattr(run, name) is None})
        rules = Rules(settings.run.action_repeat or 1, run.resets or "fresh", run.reset_every)

        def prepared(one: Loaded) -> CheckedEnv:
            env = CheckedEnv.of(one.env, settings.algorithm.dtype)
            return _with_lanes(env if run.action_masks else env.without_masks(), run.lanes, sink).under(rules)

        for_evaluation = prepared(loaded)
        for_training = for_evaluation.under(rules._replace(keeps_steps=True))
        if run.eval_env is not None:
            for_evaluation = prepared(load_environment(settings, run.eval_env, processes, "eval_env"))
            if for_evaluation.spec != for_training.spec:
                raise UsageError(
                    f"eval_env has {for_evaluation.spec}, but the environment has {for_training.spec}."
                )
        return cls(settings, loaded, make_algorithm(settings, for_training), processes, for_evaluation)

    @property
    def uses_lanes(self) -> bool:
        return self.algorithm.envs.env.in_lanes

    def doubts_lanes(self, *meanwhile: str) -> bool:
        envs = [self.algorithm.envs.env, *([self._evaluated.env] if self.settings.run.eval_env else [])]
        untried = [env for env in envs if env.in_lanes and env.has_untried_lanes]
        if self.settings.run.lanes or not untried:
            return False
        self.programs.start(*meanwhile)
        return not all(map(choice.agrees_with_vmap, untried))

    def check_logic(self) -> Callable[[], Sequence[Finding]]:
        env = self.algorithm.envs.env
        if not self._checks:
            self._checks.append(
                Background("the check of the environment", lambda: env.check_logic(plays=False))
            )
        if env.changed_by_tracing:  # it is being traced again, which must not happen on two threads
            self._checks[0].thread.join()
        return lambda: self._checks[0].result().findings

    def footprint(self) -> Footprint:
        local = self.template.local
        each = (size_of(local) - size_of(getattr(local, "buffer", None))) / self.algorithm.config.num_envs
        return Footprint(environment=each, pending_steps=0, needs_host=False)

    def trace(self) -> jax.stages.Traced:
        step = super().trace()
        if self.settings.run.run_evals:
            self.programs.traced("play")
        return step

    def compile(self) -> None:
        self._expect_endless_loops()
        super().compile()

    def compile_to_begin(self) -> None:
        self._expect_endless_loops()
        run = self.settings.run
        if run.run_evals and run.num_evals > 1:  # the first is of the untrained policy
            self.programs.compile("step", "play", "init")
        super().compile_to_begin()

    def evaluate(self, state: State, meanwhile: Callable[[], object] | None = None) -> dict[str, float]:
        self._expect_endless_loops()

        def play() -> evaluation.Scores:
            return jax.device_get(devices.gathered(program(state.learner, keys)))

        with memory.explained(self, evaluating=True):
            self.programs.compile("play", meanwhile=meanwhile)
            program, keys = self.programs["play"], self._evaluation_keys
            scores = self.watchdog.watch(play, "evaluating", uneven=True)
        return evaluation.summarize(jax.tree.map(lambda x: x[: self.settings.run.num_eval_envs], scores))

    def _expect_endless_loops(self) -> None:
        """An environment with a `while` loop can hang the devices, so it always has a timeout."""
        if self.watchdog.suspects is not None:
            return
        envs, run = (self.algorithm.envs.env, self._evaluated.env), self.settings.run
        programs = [traced.jaxpr for env in envs for traced in (env.traced_reset, env.traced_step)]
        self.watchdog.suspects = endless.describe_loops(*programs)
        if self.watchdog.suspects and self.watchdog.timeout is None:
            reset, step = (endless.allowance(program, run.num_eval_envs) for program in programs[2:])
            update = endless.allowance(self.programs.traced("step").jaxpr)
            uneven = update + reset + self._evaluated.episode_length * step
            self.watchdog.expect(endless.patience(), update, uneven)

    def _tracers(self) -> dict[str, Callable[[], jax.stages.Traced]]:
        def play(learner: PyTree, keys: jax.Array) -> evaluation.Scores:
            policy, deterministic = self.algorithm.policy(learner), self.settings.run.deterministic_eval
            return evaluation.play(self._evaluated, policy, jax.random.wrap_key_data(keys), deterministic)

        def trace_play() -> jax.stages.Traced:
            mapped = devices.mapped(play, self.mesh, (REPLICATED, SPLIT), SPLIT)
            return mapped.trace(self.template.learner, self._evaluation_keys)

        return super()._tracers() | {"play": trace_play}

    @property
    def _evaluation_keys(self) -> jax.Array:
        """Repeated, if need be, to fill the devices evenly."""
        episodes = self.settings.run.num_eval_envs
        keys = jax.random.key_data(jax.random.split(seeded_key(self.settings.run.seed, stream=1), episodes))
        padded = np.arange(episodes + -episodes % self.mesh.size) % episodes
        return devices.place(np.asarray(keys)[padded], jax.NamedSharding(self.mesh, SPLIT))


def _episodes_to_evaluate(settings: Preset) -> int:
    """Short episodes are cheap, and the mean of a few says little if the reward comes from a rare event."""
    return min(max(16, 16_000 // RunConfig.pick(settings).time_limit), 128)


def _with_lanes(env: CheckedEnv, wanted: bool | None, sink: Sink) -> CheckedEnv:
    """With `wanted` None, the environment's own `vmap` decides."""
    if not (env.in_lanes if wanted is None else wanted):
        return env.batched_by(jax.vmap) if env.in_lanes else env
    if lanes.supports(env.traced_step.jaxpr):
        return env.batched_by(lanes.vmap)
    reason = "the environment's step has a side effect, such as jax.debug.print, or uses a mutable reference"
    if wanted:
        raise UsageError(f"Lanes cannot be used, because {reason}.")
    sink.warning(
        "lanes", f"Lanes are off, so the physics is slower: {reason}. To hide this, train with --no-lanes."
    )
    return env.batched_by(jax.vmap)
