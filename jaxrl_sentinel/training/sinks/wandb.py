"""A run in Weights & Biases."""

import tempfile
from pathlib import Path
from typing import Any

from jaxrl_sentinel.algorithms.policy import Policy
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.training.sinks.base import Row, RunInfo, Sink
from jaxrl_sentinel.training.storage.run_folder import RunFolder

_SECONDS_TO_FINISH = 120
"""Without a limit, W&B waits for a lost network for ever."""


class WandB(Sink):
    """`project` is PROJECT or ENTITY/PROJECT. The summary keeps the run's id, for a resume."""

    def __init__(self, project: str) -> None:
        self._entity, _, self._project = project.rpartition("/")

    def start(self, run: RunInfo) -> None:
        import wandb

        self._info, self._folder, path = run, RunFolder(run.run_dir), run.run_dir.resolve()
        self._policy: Policy | None = None
        self._run = wandb.init(
            entity=self._entity or None,
            project=self._project,
            id=self._folder.read_summary().get("wandb_id"),
            resume="allow",
            name=f"{path.parent.name}/{path.name}" if self._folder.is_one_seed else path.name,
            group=path.parent.name if self._folder.is_one_seed else None,
            notes=run.description,
            dir=path,
            reinit="create_new",  # which leaves a run of the caller's own alone
            settings=wandb.Settings(console="off", quiet=True, finish_timeout=_SECONDS_TO_FINISH),
        )
        self._folder.add_to_summary({"wandb_id": self._run.id})
        self._run.config.update(run.settings, allow_val_change=True)
        # W&B's own step cannot go back, as a resume from an older checkpoint does. It would drop those rows.
        self._run.define_metric("env_steps")
        self._run.define_metric("*", step_metric="env_steps")

    def write(self, env_steps: int, row: Row) -> None:
        self._run.log(row)

    def policy(self, env_steps: int, policy: Policy) -> None:
        self._policy = policy

    def incident(self, path: Path, report: dict[str, Any]) -> None:
        self._run.summary[f"incident/{path.name}"] = report["message"]
        level = "ERROR" if report["halted"] else "WARN"
        self._run.alert(f"Incident {path.name}: {report['kind']}", report["message"][:1000], level)

    def close(self) -> None:
        """By now the last checkpoint is safe, and incidents have their diagnoses."""
        summary = self._folder.read_summary()
        try:
            self._run.summary.update({name: summary.get(name) for name in ("status", "warnings")})
            for report in self._folder.incidents.resolve().glob("*/report.json"):
                self._run.save(report, base_path=report.parents[2], policy="now")
            if summary.get("status") == "finished":
                self._add_video()
        finally:
            self._run.finish(exit_code=int(summary.get("status") != "finished"))

    def _add_video(self) -> None:
        import wandb

        if self._policy is None or self._info.render is None:
            return
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, "episode.mp4")
            try:
                self._info.render(self._policy, path)
            except UsageError as error:  # many environments cannot be drawn
                self._run.summary["no video"] = str(error)
            else:
                self._run.log({"video": wandb.Video(str(path), format="mp4")})
