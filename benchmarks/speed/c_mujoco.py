"""C MuJoCo as a contestant: the physics of a Playground task alone, with no policy, reward or learning."""

import time
from typing import Any

import jax
import mujoco
import numpy as np
from mujoco import rollout

from jaxrl_sentinel.training.devices import usable_cores
from speed.brax_trainer import playground_env
from speed.turns import Report

_STEPS = 100


def steps(report: Report, settings: dict[str, Any], updates: int) -> None:
    """In a turn, each environment takes random actions from the task's own start. Each core has a thread."""
    env, count = playground_env(settings["env"]), settings["num_envs"]
    model, threads = env.mj_model, usable_cores()
    first = jax.jit(jax.vmap(env.reset))(jax.random.split(jax.random.PRNGKey(0), count)).data
    starts = np.zeros((count, mujoco.mj_stateSize(model, mujoco.mjtState.mjSTATE_FULLPHYSICS)))
    starts[:, 1 : 1 + model.nq + model.nv] = np.hstack([first.qpos, first.qvel])  # after the time
    actions = np.random.default_rng(0).uniform(-1, 1, (count, _STEPS, model.nu))
    controls = np.asarray(first.ctrl)[:, None] + env._config.get("action_scale", 1) * actions
    controls, data = controls.repeat(env.n_substeps, axis=1), [mujoco.MjData(model) for _ in range(threads)]
    with rollout.Rollout(nthread=threads) as pool:
        state = sensors = None  # made once, and then written over
        while True:
            began = time.perf_counter()
            state, sensors = pool.rollout(model, data, starts, controls, state=state, sensordata=sensors)
            report(rate=count * _STEPS / (time.perf_counter() - began))
