"""One episode of a run's policy, drawn by the run's suite."""

from pathlib import Path

import jax

from jaxrl_sentinel import user_code
from jaxrl_sentinel.algorithms.state import State
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.training import runs
from jaxrl_sentinel.training.job import Job
from jaxrl_sentinel.training.sinks.caller import Caller
from jaxrl_sentinel.training.storage.run_folder import PathLike

_MOST_FRAMES = 1000


def render(run_dir: PathLike, file: PathLike, env: object = None, **changes: object) -> Path:
    """Draws an episode of the policy in a run's newest checkpoint, up to 1,000 steps long.

    Args:
        run_dir: the run folder.
        file: the file to write: `.html` for Brax and Playground, and `.gif` for other environments.
        env: the run's environment, if it was a Python object or its file has moved.
        **changes: another `seed`, `episode_length` or number of `devices`; and `algo`, `network` or other
            code of your own, as for `js.resume`.

    Returns:
        The file's path.

    Raises:
        ValueError: the file has the wrong suffix, or the environment cannot be drawn.

    Example:
        >>> import jaxrl_sentinel as js
        >>> def film(run_dir, seeds=(0, 1)):
        ...     return [js.render(run_dir, f"episode-{seed}.html", seed=seed) for seed in seeds]
    """
    with runs.newest(run_dir, env, changes, Caller()) as (job, state):
        draw(job, state, path := target(file, job))
    return path


def target(file: PathLike, job: Job) -> Path:
    path, suffix = Path(file).expanduser(), job.settings.suite.render_suffix
    if path.suffix.lower() != suffix:
        raise UsageError(f"This run renders to a {suffix} file, so name one, as in {path.stem}{suffix}.")
    if not path.parent.is_dir():
        raise UsageError(f"There is no folder {path.parent} to render into.")
    return path


def draw(job: Job, state: State, path: Path) -> None:
    run, policy = job.settings.run, job.algorithm.policy(jax.device_get(state.learner))
    with user_code.blamed("Rendering"):
        job.settings.suite.render(
            job.shown, policy, path, run.seed, min(run.episode_length or _MOST_FRAMES, _MOST_FRAMES)
        )
