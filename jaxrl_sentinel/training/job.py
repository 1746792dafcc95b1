"""An algorithm bound to its environment and devices: the compiled programs that the loop calls."""

import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np

from jaxrl_sentinel.algorithms import ppo
from jaxrl_sentinel.algorithms.base import Algorithm
from jaxrl_sentinel.algorithms.state import Proposal, State, Update
from jaxrl_sentinel.envs import brax, user_code
from jaxrl_sentinel.envs.batch import EnvBatch
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.training import devices, evaluation
from jaxrl_sentinel.training.devices import BATCH, REPLICATED, SPLIT, STATE
from jaxrl_sentinel.training.observer import Observer
from jaxrl_sentinel.training.run_folder import RunFolder
from jaxrl_sentinel.training.settings import Settings


def object_label(env: Any) -> str:
    """What a config file says in place of an environment that was passed as a Python object."""
    return f"<{getattr(env, '__name__', type(env).__name__)}>"


class Job:
    """For environments on the host, override `batch_template`, `feed` and `evaluate`."""

    batch_template: Any = None
    """The shapes, types and shardings of what `feed` returns."""

    def __init__(self, settings: Settings, algorithm: Algorithm, envs: EnvBatch) -> None:
        self.settings, self.algorithm, self.envs = settings, algorithm, envs
        self.mesh = devices.mesh_of(devices.choose(settings.run.devices))
        self._play = devices.mapped(self._play_locally, self.mesh, (REPLICATED, SPLIT), SPLIT)
        self._compiled_step: Any = None

    @classmethod
    def create(cls, settings: Settings, env: Any = None) -> Self:
        """`env` is a Python object to use in place of the one that the settings name."""
        run = settings.run
        if env is None and run.env.startswith("<"):
            raise UsageError(
                f"This run's environment, {run.env}, was a Python object, so it cannot be rebuilt by name. "
                "Name it with --env file.py:Name, or with env= in Python."
            )
        devices.choose(run.devices)  # before the environment's code starts JAX
        devices.enable_compilation_cache()
        loaded = brax.load(run.env if env is None else env, run.backend)
        algorithm = ppo.PPO(loaded, settings.algorithm, run.episode_length)
        return cls(settings, algorithm, algorithm.envs)

    @classmethod
    def reopen(cls, folder: RunFolder, env: Any, observer: Observer, **changes: Any) -> Self:
        """The job of an earlier run. An `env` that is given replaces the one that the run names."""
        named = isinstance(env, str)
        settings = folder.read_settings(env=user_code.absolute(env) if named else None, **changes)
        observer.phase("loading the environment")
        return cls.create(settings, None if named else env)

    def __str__(self) -> str:
        run, count = self.settings.run, self.mesh.size
        env = run.env.rpartition(":")[2] + (f" ({run.backend})" if run.backend else "")
        hardware = f"{count} {self.mesh.devices[0].platform.upper()} device{'s' * (count > 1)}"
        return f"{run.algo.upper()} on {env}, {hardware}"

    @functools.cached_property
    def template(self) -> State:
        """The state's shapes, types and shardings."""
        shapes = jax.eval_shape(self.algorithm.init, jax.random.key(0))
        return jax.tree.map(
            lambda leaf, sharding: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding),
            shapes,
            devices.shardings(shapes, self.mesh, STATE),
        )

    def init(self) -> State:
        placed = jax.tree.map(lambda leaf: leaf.sharding, self.template)
        return jax.jit(self.algorithm.init, out_shardings=placed)(_key(self.settings.run.seed, stream=0))

    def feed(self, state: State) -> Any:
        """The batch for the next update. Environments on the device need none."""
        return None

    def compile(self) -> None:
        if self._compiled_step is None:
            step = devices.mapped(self.algorithm.step, self.mesh, (STATE, BATCH), (STATE, REPLICATED))
            self._compiled_step = step.lower(self.template, self.batch_template).compile()

    def step(self, state: State, batch: Any) -> tuple[State, Update]:
        """Returns without waiting for the devices. `state` is not donated: it is the last good one."""
        self.compile()
        return self._compiled_step(state, batch)

    def inspector(self, select: Callable[[Proposal], Any]) -> Callable[[State, Any], Any]:
        """A program that gives part of every device's proposal, stacked, for replaying a fault."""

        def inspect(state: State, batch: Any) -> Any:
            return jax.tree.map(lambda x: x[None], select(self.algorithm.propose(state, batch)))

        return devices.mapped(inspect, self.mesh, (STATE, BATCH), SPLIT)

    def evaluate(self, state: State) -> dict[str, float]:
        """Every evaluation of a run starts from the same states, so that returns can be compared."""
        episodes = self.settings.run.num_eval_envs
        padded = np.arange(episodes + -episodes % self.mesh.size)
        keys = jax.random.split(_key(self.settings.run.seed, stream=1), episodes)[padded % episodes]
        scores = jax.device_get(self._play(state.learner, keys))
        return evaluation.summarize(jax.tree.map(lambda x: x[:episodes], scores))

    def _play_locally(self, learner: Any, keys: jax.Array) -> evaluation.Scores:
        return evaluation.play(self.envs, self.algorithm.policy(learner), keys)


def _key(seed: int, stream: int) -> jax.Array:
    return jax.random.fold_in(jax.random.key(np.uint32(seed)), stream)
