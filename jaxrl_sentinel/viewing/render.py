"""One episode of a policy: in Brax's HTML viewer or, for environments on the host, as a GIF."""

import contextlib
import types
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import lax
from PIL import Image

from jaxrl_sentinel.algorithms.agent import Policy
from jaxrl_sentinel.algorithms.state import State
from jaxrl_sentinel.envs import brax_setup, user_code
from jaxrl_sentinel.envs.host.pool import pool_seed
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.training import api
from jaxrl_sentinel.training.host.job import HostJob
from jaxrl_sentinel.training.job import Job
from jaxrl_sentinel.training.observer import Observer

_MOST_FRAMES = 1000
_MILLISECONDS_A_FRAME = 40


def render(run_dir: api.PathLike, file: api.PathLike, env: Any = None, **parts: Any) -> Path:
    """Draws an episode of the run's newest checkpoint. `env` and `parts` are as for `resume`."""
    with api.newest(run_dir, env, Observer(), **parts) as (job, state):
        draw(job, state, path := target(file, job.settings.run.on_host))
    return path


def target(file: api.PathLike, on_host: bool) -> Path:
    path, suffix = Path(file).expanduser(), ".gif" if on_host else ".html"
    if path.suffix.lower() != suffix:
        raise UsageError(f"This run renders to a {suffix} file, so name one, as in {path.stem}{suffix}.")
    if not path.parent.is_dir():
        raise UsageError(f"There is no folder {path.parent} to render into.")
    return path


def draw(job: Any, state: State, path: Path) -> None:
    policy = job.algorithm.policy(jax.device_get(state.learner))
    with user_code.blamed("Rendering"):
        (_animate if isinstance(job, HostJob) else _view)(job, policy, path)


def _view(job: Job, policy: Policy, path: Path) -> None:
    from brax import base
    from brax.io import html, mjcf

    envs = job.algorithm.envs  # type: ignore[attr-defined]
    env, playground = envs.env, job.settings.run.library == "playground"
    if not (playground or hasattr(env.unwrapped, "sys")):
        raise UsageError("This environment has no physics, so there is nothing to draw.")

    def advance(carry: tuple[Any, jax.Array], _: None) -> tuple[Any, Any]:
        state, step = env.step(carry[0], policy(carry[1]))
        x = (
            base.Transform(state.data.xpos[1:], state.data.xquat[1:])
            if playground
            else state.pipeline_state.x
        )
        return (state, step.obs), (x, step.terminated | ~jax.numpy.isfinite(x.pos).all())

    @jax.jit
    def episode(key: jax.Array) -> Any:
        state, first = env.reset(key)
        return lax.scan(advance, (state, first.obs), length=min(envs.episode_length, _MOST_FRAMES))[1]

    poses, ended = jax.device_get(episode(jax.random.key(np.uint32(job.settings.run.seed))))
    length = max(ended.argmax(), 1) if ended.any() else len(ended)
    states = [types.SimpleNamespace(x=base.Transform(poses.pos[t], poses.rot[t])) for t in range(length)]
    with brax_setup.quiet():
        system = mjcf.load_model(env.unwrapped.mj_model) if playground else env.unwrapped.sys
    system = system.tree_replace({"opt.timestep": env.unwrapped.dt})
    path.write_text(html.render(system, states, height="100vh", colab=False), encoding="utf-8")


def _animate(job: HostJob, policy: Policy, path: Path) -> None:
    act = jax.jit(policy)
    frames: list[Image.Image] = []
    with contextlib.closing(job.task.film(pool_seed(job.settings.run.seed, 0, training=False))) as pool:
        while len(frames) < _MOST_FRAMES:
            arrival = pool.receive()
            frames.append(Image.fromarray(pool.frame()).quantize(method=Image.Quantize.FASTOCTREE))
            if arrival.over[0]:
                break
            pool.send(arrival.env_id, np.asarray(act(arrival.obs)), np.zeros(1, bool))
    frames[0].save(path, save_all=True, append_images=frames[1:], duration=_MILLISECONDS_A_FRAME, loop=0)
