"""Writes `repro.py`, which shows an incident's fault without this package, and `repro.npz`, its arrays.

The two files run on another machine. Each `of_` function returns what the diagnosis should say about them.
"""

import copy
import importlib.resources
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax
import jinja2
import numpy as np

from jaxrl_sentinel.algorithms.state import Proposal, State
from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.envs.batch import EnvBatch
from jaxrl_sentinel.envs.checked import CheckedEnv
from jaxrl_sentinel.leaves import is_float, is_key
from jaxrl_sentinel.sentinel.locate import Diagnosis
from jaxrl_sentinel.sentinel.watch import Watched
from jaxrl_sentinel.suites.base import is_name
from jaxrl_sentinel.training.faults.incidents import Evidence, Incident
from jaxrl_sentinel.training.jobs.base import Job
from jaxrl_sentinel.training.storage import store


def of_step(
    job: Job, incident: Incident, diagnosis: Diagnosis, arrays: dict[str, np.ndarray], gradient: bool = False
) -> str:
    """For one step of the environment, or its gradient. With a "key" among the arrays, for a reset.

    Only an environment that a library has by name can be made on another machine. Any other may need the
    user's files, data or arguments, or this package, so its program goes with the script.
    """
    env, run = job.algorithm.envs.env, job.settings.run
    parts = ("gradient of state", "gradient of action") if gradient else ("state", "output")
    program, line = {}, _how_to_run(incident)
    if job.sources or not (job.loaded.source and is_name(job.settings.env)):
        try:
            program = _exported_step(env, arrays, parts, gradient)
        except Exception as error:  # a program with a callback cannot be exported, for one
            line = (
                f"To see the fault, run {incident.path / 'repro.py'}\nIt needs the environment's code and "
                f"whatever that imports, because JAX cannot export the step: {first_line(error)}"
            )
    _write(
        incident,
        "step",
        arrays | program,
        headline=diagnosis.finding,
        exported=bool(program),
        folders=_folders(job.sources, incident.path),
        make_env=job.loaded.source,
        adapter=env.as_source(),
        action_repeat=run.action_repeat,
        is_reset="key" in arrays,
        gradient=gradient,
        parts=parts,
        float64=job.settings.algorithm.dtype == "float64",
        precision=run.matmul_precision,
    )
    return line


def _exported_step(
    env: CheckedEnv, arrays: dict[str, np.ndarray], parts: tuple[str, str], gradient: bool
) -> dict[str, np.ndarray]:
    """What the script does with the environment's code, as a program that takes the `arrays`."""

    def total(state: PyTree, action: jax.Array) -> jax.typing.ArrayLike:
        return sum(x.sum() for x in jax.tree.leaves(env.step(state, action)) if is_float(x.dtype))

    def run(*values: jax.Array) -> dict[str, jax.Array]:
        given = dict(zip(arrays, values, strict=True))

        def stored(path: jax.tree_util.KeyPath, leaf: jax.Array) -> jax.Array:
            value = given.get(f"state{jax.tree_util.keystr(path)}")
            return leaf if value is None else jax.random.wrap_key_data(value) if is_key(leaf) else value

        if "key" in given:
            result = env.reset(jax.random.wrap_key_data(given["key"]))
        else:
            step = jax.grad(total, argnums=(0, 1), allow_int=True) if gradient else env.step
            result = step(jax.tree.map_with_path(stored, env.reset(jax.random.key(0))[0]), given["action"])
        return {
            name + jax.tree_util.keystr(path): x
            for name, tree in zip(parts, result, strict=True)
            for path, x in jax.tree.leaves_with_path(tree)
            if is_float(x.dtype)
        }

    return _exported(run, arrays.values()) | {"arguments": np.array(list(arrays))}


def of_gradient(job: Job, incident: Incident, diagnosis: Diagnosis, state: State) -> str | None:
    """For the first step of the update whose own gradient is not finite. None if there is none."""
    envs, watching = job.algorithm.envs, copy.copy(job)
    env = envs.env.batched_by(jax.vmap)
    env.step = watched = Watched(env.step, warns=False)
    watching.algorithm = copy.copy(job.algorithm)
    watching.algorithm.envs = EnvBatch(env, envs.episode_length)
    jax.block_until_ready(watching.inspector(lambda proposal: proposal.left_out)(state, None))
    caught = watched.arguments_of_bad_gradient()
    if caught is None:
        return None
    arrays = {path.replace("args[0]", "state").replace("args[1]", "action"): x for path, x in caught.items()}
    return of_step(job, incident, diagnosis, arrays, gradient=True)


def of_update(job: Job, incident: Incident, select: Callable[[Proposal], PyTree], evidence: Evidence) -> str:
    """For a fault in learning: the whole update as a program that `jax.export` wrote."""
    leaves, structure = jax.tree.flatten((evidence.state, evidence.batch))

    def update(*raw: jax.Array) -> dict[str, jax.Array]:
        keyed = (
            jax.random.wrap_key_data(x) if is_key(like) else x for x, like in zip(raw, leaves, strict=True)
        )
        stages = job.inspector(select)(*jax.tree.unflatten(structure, keyed))
        return {jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(stages)}

    raw = [jax.random.key_data(x) if is_key(x) else x for x in leaves]
    arrays = {f"argument {i}": x for i, x in enumerate(store.flatten(raw).values())}
    _write(
        incident,
        "update",
        arrays | _exported(update, raw),
        headline=incident.headline,
        diverged=incident.kind == "diverged",
        devices=job.mesh.size,
        float64=job.settings.algorithm.dtype == "float64",
    )
    return _how_to_run(incident)


def first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]


def _how_to_run(incident: Incident) -> str:
    return f"To see the fault without this package, run {incident.path / 'repro.py'}"


def _exported(
    function: Callable[..., dict[str, jax.Array]], arguments: Iterable[PyTree]
) -> dict[str, np.ndarray]:
    """The "program", for this kind of device and for a CPU, and the "names" of its results."""
    names: list[str] = []

    def program(*arguments: jax.Array) -> list[jax.Array]:
        results = function(*arguments)
        names[:] = results
        return list(results.values())

    in_lanes = jax.export.DisabledSafetyCheck.custom_call("LayoutConstraint")  # another JAX may not know it
    platforms = sorted({"cpu", jax.export.default_export_platform()})
    exported = jax.export.export(jax.jit(program), platforms=platforms, disabled_checks=[in_lanes])(
        *arguments
    )
    return {"program": np.frombuffer(exported.serialize(), np.uint8), "names": np.array(names)}


def _folders(files: Iterable[Path], start: Path) -> list[str]:
    """Those that hold the files or their packages, as paths from `start`."""
    folders = set()
    for file in files:
        folders |= {file.parent, next(x for x in file.parents if not (x / "__init__.py").exists())}
    return [Path(os.path.relpath(folder, start.resolve())).as_posix() for folder in sorted(folders)]


def _write(incident: Incident, template: str, arrays: dict[str, Any], **values: object) -> None:
    text = importlib.resources.files(__package__).joinpath(f"repro_{template}.py.jinja").read_text("utf-8")
    script = jinja2.Template(text, trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True)
    np.savez_compressed(incident.path / "repro.npz", **arrays)
    (incident.path / "repro.py").write_text(script.render(jax_version=jax.__version__, **values), "utf-8")
