"""One episode of a run's policy, drawn by the run's suite."""

from pathlib import Path

from jaxrl_sentinel.training import runs
from jaxrl_sentinel.training.jobs import rendering
from jaxrl_sentinel.training.sinks.base import Caller
from jaxrl_sentinel.training.storage.run_folder import PathLike


def render(run_dir: PathLike, file: PathLike, env: object = None, **changes: object) -> Path:
    """Draws an episode of the policy in a run's newest checkpoint, up to 1,000 steps long.

    Args:
        run_dir: the run folder.
        file: the file to write: `.mp4`, `.gif`, or for Brax and Playground also `.html`.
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
        ...     return [js.render(run_dir, f"episode-{seed}.mp4", seed=seed) for seed in seeds]
    """
    with runs.newest(run_dir, env, changes, Caller()) as (job, state):
        return rendering.draw(job, job.policy(state), file)
