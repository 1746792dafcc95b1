"""Contestants that time the way from a planted NaN to its line. Each checks that it is the right one."""

import tempfile
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from brax import envs
from brax.envs.humanoidstandup import HumanoidStandup

import jaxrl_sentinel as js
from speed.settings import steps_per_update
from speed.turns import Report

_ENVS, _STEPS = 16, 32
_FAULTY_ENV, _FAULTY_STEP = 11, 23
_HEALTHY_UPDATES, _UPDATES = 3, 1000


class Faulty(HumanoidStandup):
    """In a few episodes, its motors get a NaN at the step `after`."""

    def __init__(self, backend: str, after: int) -> None:
        super().__init__(backend)
        self._after = after

    def reset(self, rng: jax.Array) -> Any:
        state = super().reset(rng)
        return state.replace(info=state.info | {"age": jnp.zeros(())})

    def step(self, state: Any, action: jax.Array) -> Any:
        age = state.info["age"]
        power = jnp.where((age == self._after) & (action[0] > 0.9), -1.0, 1.0)
        state = super().step(state, action * jnp.sqrt(power))  # planted
        return state.replace(info=state.info | {"age": age + 1})


class FaultyPPO(js.PPO):
    def loss(self, params: Any, normalizer: Any, samples: Any) -> Any:
        total, metrics = super().loss(params, normalizer, samples)
        left = (_HEALTHY_UPDATES + 0.5) * self.config.steps_per_update - normalizer.seen.as_float()
        return total + jnp.log(left), metrics  # planted


class _Stopwatch(js.Sink):
    """Its first turn ends with the first update, and its second with the diagnosis."""

    def __init__(self, report: Report) -> None:
        self._report, self._is_faulty, self._last_sound_update = report, False, 0.0

    def write(self, env_steps: int, row: dict[str, Any]) -> None:
        if row["updates"] == 1:
            self._report()
        if not self._is_faulty:
            self._last_sound_update = time.perf_counter()

    def incident(self, path: Any, report: dict[str, Any]) -> None:
        self._is_faulty = True

    def warning(self, topic: str, message: str) -> None:
        if topic == "diagnosis":
            self.stop(message)

    def stop(self, diagnosis: str) -> None:
        if "# planted" not in diagnosis:
            raise SystemExit(f"The wrong line was named:\n{diagnosis}")
        self._report(seconds=time.perf_counter() - self._last_sound_update)


def in_training(report: Report, settings: dict[str, Any], where: str) -> None:
    """A NaN from the simulator is quarantined, and training goes on. One from the loss halts the run."""
    watch, each = _Stopwatch(report), steps_per_update(settings) // settings["num_envs"]
    settings = settings | {"steps": _UPDATES * each * settings["num_envs"], "on_fault": "halt"}
    if where == "loss":
        settings["algo"] = FaultyPPO
    else:
        settings |= {"env": Faulty(settings.pop("backend"), _HEALTHY_UPDATES * each), "backend": None}
    try:
        js.train(**settings, out=tempfile.mkdtemp(), sinks=[watch])
    except js.TrainingFault as fault:
        watch.stop(str(fault))


def gradient(report: Report) -> None:
    """Tracing, compiling and running it once."""
    function, args = _gradient_of_a_rollout()
    began = time.perf_counter()
    jax.block_until_ready(function(*args))
    report(seconds=time.perf_counter() - began)


def locating(report: Report) -> None:
    function, args = _gradient_of_a_rollout()
    began = time.perf_counter()
    diagnosis = js.locate(function, *args)
    seconds, origin = time.perf_counter() - began, diagnosis.origin
    found = origin and (origin.frames[0].code.endswith("# planted"), origin.phase, origin.steps, origin.index)
    if found != (True, "backward", (_FAULTY_STEP,), (_FAULTY_ENV,)):
        raise SystemExit(f"The wrong line, step or environment was named:\n{diagnosis}")
    report(seconds=seconds)


def _gradient_of_a_rollout() -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """With respect to a linear policy, and its arguments. One step of one environment has a norm at zero."""
    env = envs.get_environment("humanoidstandup", backend="generalized")

    def objective(policy: jax.Array, start: Any, weights: jax.Array) -> jax.Array:
        def step(state: Any, weight: jax.Array) -> tuple[Any, jax.Array]:
            state = jax.vmap(env.step)(state, jnp.tanh(state.obs @ policy))
            effort = jnp.linalg.norm(weight[:, None] * state.pipeline_state.qd, axis=-1)  # planted
            return state, state.reward - 0.01 * effort

        return jax.lax.scan(step, start, weights)[1].mean()

    start = jax.jit(jax.vmap(env.reset))(jax.random.split(jax.random.key(0), _ENVS))
    weights = jnp.ones((_STEPS, _ENVS)).at[_FAULTY_STEP, _FAULTY_ENV].set(0.0)
    policy = jnp.zeros((start.obs.shape[-1], env.action_size))
    return jax.jit(jax.grad(objective)), jax.block_until_ready((policy, start, weights))
