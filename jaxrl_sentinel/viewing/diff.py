"""`jaxrl-sentinel diff`: what differs between two runs, and when they parted. It only reads their folders."""

import contextlib
import dataclasses
import itertools
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.sentinel.report import UNLISTED, Report, Row, plural
from jaxrl_sentinel.training.metrics import History
from jaxrl_sentinel.training.storage import setups
from jaxrl_sentinel.training.storage.run_folder import PathLike, RunFolder, output_file, write_output
from jaxrl_sentinel.viewing import changes, charts, comparison, report, results
from jaxrl_sentinel.viewing.changes import Changes
from jaxrl_sentinel.viewing.comparison import Group, Run
from jaxrl_sentinel.viewing.results import Gap, Parting

_PLOTS = (".png", ".svg", ".pdf", ".html")
_ENDINGS = {
    "finished": "finished",
    "fault": "stopped at a fault",
    "stalled": "stalled",
    "interrupted": "was interrupted, or is still running,",
}


@dataclasses.dataclass(frozen=True)
class Resume:
    after: int
    changes: Changes


@dataclasses.dataclass(frozen=True)
class Side:
    """The run that stands for one argument. Its `group` has the other seeds too."""

    run_dir: Path
    status: str | None
    updates: int
    env_steps: int
    last_return: float | None
    resumes: tuple[Resume, ...]
    """Those that changed something, and went on to train."""
    left_out: tuple[str, ...]
    """The seeds beside it that are not of the same experiment."""
    group: Group = dataclasses.field(metadata=UNLISTED)
    history: list[setups.Setup] = dataclasses.field(metadata=UNLISTED)

    def __str__(self) -> str:
        text = f"{self.run_dir} {_ENDINGS.get(self.status or '', 'has no summary, and ends')}"
        text += f" after {self.updates:,} {plural('update', self.updates)} and {self.env_steps:,} steps"
        return text if self.last_return is None else f"{text}; last return {self.last_return:.5g}"

    def notes(self) -> Iterator[str]:
        """What is not known of it, and which of its seeds do not count."""
        name, first = self.group.label, self.history[0]
        missing = [part for part in ("versions", "hardware") if not first.summary.get(part)]
        if first.sources is None:
            missing.append("code")
        if missing:
            yield f"{name} has no record of its {' or '.join(missing)}. It is an older run, or is damaged."
        stale = {x.absolute for setup in self.history for x in setup.sources or () if not x.is_as_loaded}
        for file in sorted(stale):
            yield f"{file} or its module changed after {name} imported it, so its text may not be what ran."
        if self.status == "fault":
            yield f"For the line behind {name}'s fault, run: jaxrl-sentinel explain {self.run_dir}"
        if self.left_out:
            seeds = ", ".join(self.left_out)
            yield f"These seeds of {name} have other settings or code, or cannot be read: {seeds}."
        unfinished = [run.name.name for run in self.group.runs if not run.is_finished]
        if unfinished and len(self.group.runs) > 1:
            yield f"These seeds of {name} did not finish, and have no final return: {', '.join(unfinished)}."
        if self.group.nonfinite:
            yield f"In {name}'s final evaluation, {self.group.nonfinite:.1%} of the episodes went non-finite."


@dataclasses.dataclass(frozen=True, repr=False)
class Diff(Report):
    verdict: Literal["same", "differs"]
    a: Side
    b: Side
    changes: Changes
    """Between the setups with which the runs began."""
    compared_up_to: int | None
    """The last update that both runs logged."""
    parting: Parting | None
    training_parting: Parting | None
    """Likewise, without the metrics of episodes and evaluations, which can differ while the weights agree."""
    gap: Gap | None
    notes: tuple[str, ...]

    @property
    def headline(self) -> str:
        setup = [self.changes, *(resume.changes for side in (self.a, self.b) for resume in side.resumes)]
        names = [name for name in self.changes.parts() if any(each.parts()[name] for each in setup)]
        found = [f"in {', '.join(names)}" if names else "nothing in the recorded setup has changed"]
        if self.parting:
            found.append(f"the metrics part {self.parting}")
        elif self.compared_up_to is not None:
            found.append(f"the metrics agree up to update {self.compared_up_to}")
        if self.gap and self.gap.difference and self.gap.verdict != "too_few_seeds":
            found.append(self.gap.summary)
        return f"{self.verdict}: {'; '.join(found)}"

    def rows(self) -> Iterator[Row]:
        yield from (("A", str(self.a)), ("B", str(self.b)))
        yield from self.changes.rows()
        for side in (self.a, self.b):
            for resume in side.resumes:
                lines = [f"{side.group.label}, after update {resume.after}"]
                for name, text in resume.changes.rows():
                    if text != "same":
                        lines += [f"{name}:", textwrap.indent(text, "  ")]
                yield "resumed", "\n".join(lines)
        yield "metrics", "\n".join(self._metrics())
        if self.gap is None:
            yield "return", "unknown: there is no evaluation of a trained policy to compare"
        elif self.verdict == "differs" or self.gap.difference:
            yield "return", str(self.gap)
        yield from (("note", note) for note in self.notes)

    def _metrics(self) -> Iterator[str]:
        if self.compared_up_to is None:
            yield "unknown: there is no update that both runs logged"
        elif self.parting is None:
            yield f"same, apart from timing, up to update {self.compared_up_to}"
        else:
            yield from (f"They part {self.parting}:", *self.parting.details())
            if self.training_parting is None and self.compared_up_to:
                yield f"Training's own metrics are the same up to update {self.compared_up_to}."
            elif self.training_parting and self.training_parting.update > self.parting.update:
                yield f"Training's own metrics part {self.training_parting}:"
                yield from self.training_parting.details()

    def __str__(self) -> str:
        """A terminal would obey the control characters in a run's text."""
        return "".join(x if x.isprintable() or x in "\n\t" else ascii(x)[1:-1] for x in super().__str__())


def diff(first: PathLike, second: PathLike) -> Diff:
    """Each argument is a run folder, or a folder of seeds."""
    given = _Given(first), _Given(second)
    pairs = itertools.product(*(each.candidates for each in given))
    one, other = min(pairs, key=lambda pair: pair[0].seed != pair[1].seed)
    a, b = given[0].side(one, "A", "C0"), given[1].side(other, "B", "C1")
    found = changes.between(a.history[0], b.history[0], a.run_dir, b.run_dir)
    shared = results.shared_rows(one.rows, other.rows, [setup.after for setup in (*a.history, *b.history)])
    parting = results.parting(shared)
    if {run.name for run in a.group.runs} & {run.name for run in b.group.runs}:
        gap = results.gap([one], [other], is_one_experiment=True)
    else:
        gap = results.gap(a.group.runs, b.group.runs, is_one_experiment=False)

    has_changes = any(found.parts().values()) or a.resumes or b.resumes
    ends_alike = (a.status, a.updates) == (b.status, b.updates)
    states = {run.summary.get("state_digest") for run in (one, other) if run.is_finished}
    notes = [*a.notes(), *b.notes()]
    if changes.may_hide_code(a.history[0], b.history[0]):
        notes.append(
            "A run was given a Python object. Its constructor's arguments, and code in a notebook, are not "
            "kept. Nor is the text of a data file."
        )
    if parting and one.seed != other.seed:
        notes.append(
            "Runs with different seeds always part. To see when a change takes effect, use one seed."
        )
    elif parting and not has_changes:
        notes.append(
            "Runs also part after an edit to a data file, on a GPU without deterministic kernels, and on the "
            "host after a resume or when the actor runs ahead."
        )
    elif not parting and ends_alike and len(states) > 1:
        notes.append("The final states differ, though no metric shows it.")
    if gap and gap.env_steps[0] != gap.env_steps[1]:
        notes.append("The runs differ in length, which is part of the gap in return.")
    differs = has_changes or parting or not ends_alike or len(states) > 1
    return Diff(
        verdict="differs" if differs or (gap and gap.verdict == "beyond_seeds") else "same",
        a=a,
        b=b,
        changes=found,
        compared_up_to=max(shared, default=None),
        parting=parting,
        training_parting=results.parting(shared, ignored=("eval/", "episode/")),
        gap=gap,
        notes=tuple(notes),
    )


class _Given:
    """One argument: the runs that may stand for it, and all the seeds that lie with them."""

    def __init__(self, path: PathLike) -> None:
        folder, self.seeds = RunFolder(path), []
        within = folder.seeds_within()
        beside = RunFolder(folder.path.resolve().parent).seeds_within() if folder.is_one_seed else []
        self.paths = within or beside
        for each in self.paths:
            with contextlib.suppress(UsageError):  # a note says that it was left out
                self.seeds.append(_read(each))
        if within and self.seeds:
            self.candidates = max((group.runs for group in comparison.grouped(self.seeds)), key=len)
        else:
            self.candidates = [_read(within[0] if within else folder.path)]

    def side(self, run: Run, label: str, colour: str) -> Side:
        path, history = run.folder.path, setups.read(run.folder)
        alike = comparison.grouped([run, *self.seeds])[0].runs
        # A run that is killed has rows beyond its summary, and one that logs sparsely may have the reverse.
        end = max([*run.rows[-1:], run.summary], key=lambda counts: counts.get("env_steps", 0))
        resumes = [
            Resume(later.after, changes.between(earlier, later, path, path))
            for earlier, later in itertools.pairwise(history)
            if later.after < end.get("updates", 0)
        ]
        return Side(
            run_dir=path,
            status=run.summary.get("status"),
            updates=end.get("updates", 0),
            env_steps=end.get("env_steps", 0),
            last_return=History(run.rows).latest(results.RETURN).get(results.RETURN),
            resumes=tuple(resume for resume in resumes if any(resume.changes.parts().values())),
            left_out=tuple(x.name for x in self.paths if not any(x.samefile(y.folder.path) for y in alike)),
            group=Group(alike, colour, label),
            history=history,
        )


def _read(path: Path) -> Run:
    return Run(RunFolder.existing(path), root=Path(path.resolve().anchor))


def plot(found: Diff, file: PathLike) -> Path:
    """A picture of both sides' returns, or a page with the whole diff and every metric."""
    path = output_file(file, Path("diff.png"))
    suffix = path.suffix.lower()
    if suffix not in _PLOTS:
        raise UsageError(f"The plot's name must end in one of {', '.join(_PLOTS)}, and {path} does not.")
    rows, curves_of = comparison.overlaid([found.a.group, found.b.group])
    if suffix == ".html":
        shown = {"name": "diff", "text": str(found), "sections": charts.sections(rows, curves_of)}
        contents: str | bytes = report.page("diff", shown)
    else:
        contents = charts.returns(curves_of, suffix[1:])
    write_output(path, contents, flag="--plot")
    return path
