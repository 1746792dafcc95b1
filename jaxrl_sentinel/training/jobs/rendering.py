"""Has a job's suite draw one episode."""

import math
from pathlib import Path

from jaxrl_sentinel import user_code
from jaxrl_sentinel.algorithms.policy import Policy
from jaxrl_sentinel.errors import UsageError, require_extra
from jaxrl_sentinel.training.jobs.base import Job
from jaxrl_sentinel.training.storage.run_folder import PathLike

_MOST_STEPS = 1000


def target(job: Job, file: PathLike) -> Path:
    """The path of `file`, if an episode can be drawn into it."""
    path, suffixes = Path(file).expanduser(), job.settings.suite.render_suffixes
    if path.suffix.lower() not in suffixes:
        raise UsageError(
            f"This run renders to a {' or '.join(suffixes)} file, so name one, as in "
            f"{path.stem}{suffixes[0]}."
        )
    if not path.parent.is_dir():
        raise UsageError(f"There is no folder {path.parent} to render into.")
    if path.suffix.lower() == ".mp4":
        require_extra("video", "av")
    return path


def draw(job: Job, policy: Policy, file: PathLike) -> Path:
    """A failure leaves any earlier file as it was."""
    run, path = job.settings.run, target(job, file)
    draft = path.with_suffix(f".partial{path.suffix.lower()}")
    steps = min(math.ceil((run.episode_length or _MOST_STEPS) / (run.action_repeat or 1)), _MOST_STEPS)
    with user_code.blamed("Rendering"):
        try:
            job.settings.suite.render(job.shown, policy, draft, run.seed, steps)
            return draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
