"""Helpers for tests that make and read run folders."""

import contextlib
import io
import json
import runpy
from pathlib import Path

from jaxrl_sentinel.training.resolving import with_preset
from jaxrl_sentinel.training.settings.config import Settings
from tests.toys import SMALL, STEPS

USER_ENVS = Path(__file__).with_name("user_envs.py")
TINY = SMALL | {"devices": 2, "episode_length": 20, "num_evals": 2, "num_eval_envs": 4, "steps": 8 * STEPS}
TINY["checkpoint_every"] = "1M"  # saving takes longer than these runs train


def strict(text):
    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def summary(run_dir):
    return strict((run_dir / "summary.json").read_text())


def outcome(run_dir):
    """The summary, without what depends on the way that the run took."""
    return summary(run_dir) | {"warnings": None}


def rows(run_dir):
    return [strict(line) for line in (run_dir / "metrics.jsonl").read_text().splitlines()]


def incident(run_dir, number=1):
    return strict((run_dir / "incidents" / str(number) / "report.json").read_text())


def repro(run_dir, number=1):
    """What the incident's script prints."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(str(run_dir / "incidents" / str(number) / "repro.py"))
    return printed.getvalue()


def preset(given, accelerator):
    return with_preset(Settings.parse(given), given, accelerator)


def flags(**settings):
    """`TINY`, with changes, as command-line arguments."""
    return [f"--{name.replace('_', '-')}={value}" for name, value in (TINY | settings).items()]
