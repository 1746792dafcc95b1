"""Writes `repro.py`, which shows an incident's fault without this package, and `repro.npz`, its arrays."""

import copy
import importlib.resources
from collections.abc import Callable
from typing import Any

import jax
import jinja2
import numpy as np

from jaxrl_sentinel.algorithms.state import Proposal, State
from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.envs.batch import EnvBatch
from jaxrl_sentinel.leaves import is_key
from jaxrl_sentinel.sentinel.locate import Diagnosis
from jaxrl_sentinel.sentinel.watch import Watched
from jaxrl_sentinel.training.faults.incidents import Evidence, Incident
from jaxrl_sentinel.training.jobs.base import Job
from jaxrl_sentinel.training.storage import store


def of_step(
    job: Job, incident: Incident, diagnosis: Diagnosis, arrays: dict[str, np.ndarray], gradient: bool = False
) -> None:
    """For one step of the environment, or its gradient. With a "key" among the arrays, for a reset."""
    env, run = job.algorithm.envs.env, job.settings.run
    _write(
        incident,
        "step",
        arrays,
        headline=diagnosis.finding,
        make_env=job.loaded.source,
        adapter=env.as_source(),
        action_repeat=run.action_repeat,
        is_reset="key" in arrays,
        gradient=gradient,
        float64=job.settings.algorithm.dtype == "float64",
        precision=run.matmul_precision,
    )


def of_gradient(job: Job, incident: Incident, diagnosis: Diagnosis, state: State) -> bool:
    """For the first step of the update whose own gradient is not finite. False if there is none."""
    envs, job = job.algorithm.envs, copy.copy(job)
    env = envs.env.batched_by(jax.vmap)
    env.step = watched = Watched(env.step, warns=False)
    job.algorithm = copy.copy(job.algorithm)
    job.algorithm.envs = EnvBatch(env, envs.episode_length)
    jax.block_until_ready(job.inspector(lambda proposal: proposal.left_out)(state, None))
    caught = watched.arguments_of_bad_gradient()
    if caught is None:
        return False
    arrays = {path.replace("args[0]", "state").replace("args[1]", "action"): x for path, x in caught.items()}
    of_step(job, incident, diagnosis, arrays, gradient=True)
    return True


def of_update(job: Job, incident: Incident, select: Callable[[Proposal], PyTree], evidence: Evidence) -> None:
    """For a fault in learning: the whole update as a program that `jax.export` wrote."""
    leaves, structure = jax.tree.flatten((evidence.state, evidence.batch))
    names: list[str] = []

    def update(*raw: jax.Array) -> list[jax.Array]:
        keyed = (
            jax.random.wrap_key_data(x) if is_key(like) else x for x, like in zip(raw, leaves, strict=True)
        )
        stages = job.inspector(select)(*jax.tree.unflatten(structure, keyed))
        names[:] = (jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(stages))
        return jax.tree.leaves(stages)

    raw = [jax.random.key_data(x) if is_key(x) else x for x in leaves]
    in_lanes = jax.export.DisabledSafetyCheck.custom_call("LayoutConstraint")  # another JAX may not know it
    program = jax.export.export(jax.jit(update), disabled_checks=[in_lanes])(*raw).serialize()
    arrays = {f"argument {i}": x for i, x in enumerate(store.flatten(raw).values())}
    arrays |= {"program": np.frombuffer(program, np.uint8), "names": np.array(names)}
    _write(
        incident,
        "update",
        arrays,
        headline=incident.headline,
        diverged=incident.kind == "diverged",
        devices=job.mesh.size,
        float64=job.settings.algorithm.dtype == "float64",
    )


def _write(incident: Incident, template: str, arrays: dict[str, Any], **values: object) -> None:
    text = importlib.resources.files(__package__).joinpath(f"repro_{template}.py.jinja").read_text("utf-8")
    script = jinja2.Template(text, trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True)
    np.savez_compressed(incident.path / "repro.npz", **arrays)
    (incident.path / "repro.py").write_text(script.render(jax_version=jax.__version__, **values), "utf-8")
