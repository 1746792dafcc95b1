"""One episode of a policy: as the frames that its environment draws, or as the poses of a Brax system."""

from __future__ import annotations

import contextlib
import itertools
import types
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING
from unittest import mock

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxrl_sentinel.algorithms.policy import Policy
from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.envs.base import Env, TimeStep
from jaxrl_sentinel.envs.checked import CheckedEnv
from jaxrl_sentinel.envs.host.pool import Task, pool_seed
from jaxrl_sentinel.envs.host.trajectories import sanitized
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.suites import video

if TYPE_CHECKING:
    from brax.base import System, Transform


POSE_SUFFIXES = (".html", *video.SUFFIXES)
_PIXELS = 400


def on_device(
    env: Env, policy: Policy, seed: int, steps: int, draw: Callable[[PyTree], np.ndarray] | None = None
) -> Iterator[np.ndarray]:
    checked = CheckedEnv.of(env)
    draw = draw or getattr(checked.unwrapped, "render", None)
    if draw is None:
        name = type(checked.unwrapped).__name__
        raise UsageError(f"To be drawn, {name} needs a method render(state) that gives an image.")
    for taken, (state, step) in enumerate(itertools.islice(_played(checked, policy, seed), steps)):
        if taken and (step.terminated or not np.isfinite(step.obs).all()):
            return
        yield draw(state)


def of_board(board: ArrayLike) -> np.ndarray:
    """Each cell of a `[height, width, channels]` board in the colour of its last channel that is not zero."""
    from matplotlib import colormaps

    filled = np.atleast_3d(np.asarray(board)) != 0
    cells = (filled * np.arange(1, filled.shape[2] + 1)).max(2)
    colours = colormaps["tab10" if filled.shape[2] <= 10 else "tab20"]
    picture = colours((cells - 1) % colours.N, bytes=True)[..., :3] * (cells[..., None] > 0)
    zoom = max(_PIXELS // max(cells.shape), 1)
    return picture.repeat(zoom, 0).repeat(zoom, 1)


def plotted(draw: Callable[[], object]) -> np.ndarray:
    """The picture that `draw` returns, or else the figure that it makes with pyplot. No window opens.

    `pyplot.switch_backend` cannot be undone where no backend had been chosen yet, so this lends pyplot Agg.
    """
    from matplotlib import pyplot
    from matplotlib.backends import backend_agg

    theirs = set(pyplot.get_fignums())
    with (
        pyplot.ioff(),
        mock.patch.object(pyplot, "_backend_mod", backend_agg),
        pyplot.rc_context(),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "FigureCanvasAgg is non-interactive")
        try:
            picture = draw()
            if getattr(picture, "ndim", 0) == 3:
                return np.array(picture)[..., :3]
            if not set(pyplot.get_fignums()) - theirs:
                raise UsageError(
                    "The environment's render gave no image, and made no new figure. If it has a window "
                    "open, close that."
                )
            figure = pyplot.gcf()
            figure.set_dpi(_PIXELS / max(figure.get_size_inches()))
            canvas = backend_agg.FigureCanvasAgg(figure)
            canvas.draw()
            return np.array(canvas.buffer_rgba())[..., :3]
        finally:
            for number in set(pyplot.get_fignums()) - theirs:
                pyplot.close(number)


def on_host(task: Task, policy: Policy, seed: int, steps: int) -> Iterator[np.ndarray]:
    act, carry = jax.jit(policy.act), policy.initial_carry()
    with contextlib.closing(task.open_for_rendering(pool_seed(seed, 0, training=False))) as pool:
        for _ in range(steps):
            arrival, nonfinite = sanitized(task.spec, pool.receive())
            yield pool.frame()
            if arrival.over[0] or nonfinite[0]:
                return
            carry, action = act(carry, arrival.obs[0])
            if arrival.terminated[0]:  # a lost life
                carry = policy.initial_carry()
            pool.send(arrival.env_id, np.asarray(action)[None], np.zeros(1, bool))


def poses(
    env: Env, policy: Policy, seed: int, steps: int, pose_of: Callable[[PyTree], Transform]
) -> list[Transform]:
    """The links' poses after each step but the one that ends the episode, unless that is the first."""
    found: list[Transform] = []
    for state, step in itertools.islice(_played(env, policy, seed), 1, steps + 1):
        pose = jax.device_get(pose_of(state))
        if step.terminated or not np.isfinite(pose.pos).all():
            return found or [pose]
        found.append(pose)
    return found


def save_poses(system: System, timestep: float, poses: list[Transform], path: Path) -> None:
    from brax.io import html

    if path.suffix in video.SUFFIXES:
        video.film(system.mj_model, float(timestep), poses, path)
        return
    states = [types.SimpleNamespace(x=pose) for pose in poses]
    page = html.render(system.tree_replace({"opt.timestep": timestep}), states, height="100vh", colab=False)
    path.write_text(page, encoding="utf-8")


def _played(env: Env, policy: Policy, seed: int) -> Iterator[tuple[PyTree, TimeStep]]:
    """What `reset` gives, and then each step, for as long as the caller asks."""

    @jax.jit
    def advance(state: PyTree, carry: PyTree, obs: jax.Array) -> tuple[PyTree, tuple[PyTree, TimeStep]]:
        carry, action = policy.act(carry, obs)
        return carry, env.step(state, action)

    carry = policy.initial_carry()
    state, step = env.reset(jax.random.key(np.uint32(seed)))
    while True:
        yield state, step
        carry, (state, step) = advance(state, carry, step.obs)
