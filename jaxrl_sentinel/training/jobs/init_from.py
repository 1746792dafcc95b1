"""Starts a new run from another's weights and normaliser."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr

from jaxrl_sentinel import jaxprs, tables
from jaxrl_sentinel.algorithms.base import Algorithm
from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.training.jobs.base import Job, blaming
from jaxrl_sentinel.training.sinks.base import Sink
from jaxrl_sentinel.training.storage import sources, store
from jaxrl_sentinel.training.storage.run_folder import RunFolder

_LEARNER, _OPTIMIZER = ".learner", "opt_state"


def attach(job: Job, sink: Sink) -> None:
    """Has `job` begin from the weights that its settings name. Raises `UsageError` if they do not fit."""
    source = job.settings.run.init_from
    if source is None or job.warm_starts:
        return
    folder = RunFolder.existing(source)
    leaves = folder.checkpoints.require_newest(sink).leaves
    stored = {path.removeprefix(_LEARNER): x for path, x in leaves.items() if path.startswith(_LEARNER)}
    taken, fresh = _match(job.algorithm, job.template.learner, stored, source)
    changes = _changes_of_meaning(job, folder)
    if changes:
        sink.warning(
            "init_from",
            f"The weights from {source} fit, but may mean something else here: {'; '.join(changes)}.",
        )

    def warm_start(learner: PyTree) -> PyTree:
        return jax.tree.map_with_path(lambda keys, x: taken.get(keystr(keys), x), learner)

    afresh = ", ".join(["the optimiser", *(f"learner{part}" for part in fresh)])
    note = f"The weights and the normaliser are from {source}. What starts afresh: {afresh}."
    job.warm_starts, job.loaded = (warm_start,), job.loaded._replace(notes=(*job.loaded.notes, note))


def _changes_of_meaning(job: Job, source: RunFolder) -> list[str]:
    """What no shape shows."""
    names = ("parts", "choices", "low", "high", "action_repeat", *job.settings.algorithm.network_settings)
    theirs = source.read_spec()._asdict() | source.stored_settings()
    ours = job.algorithm.spec._asdict() | job.settings.to_dict()
    for settings in (ours, theirs):
        settings["action_repeat"] = settings.get("action_repeat") or 1
    pairs = {name: tables.as_json([ours.get(name), theirs[name]]) for name in names if name in theirs}
    changes = [f"{name} is {new}, and was {old}" for name, (new, old) in pairs.items() if new != old]
    trained = {entry.absolute for entry in sources.read(source.path) or ()}
    edited = (file for file in sources.changed(source.path, job.sources) if str(file) in trained)
    return changes + [f"{file} has changed" for file in edited]


def _match(
    algorithm: Algorithm, learner: PyTree, stored: store.Leaves, source: str
) -> tuple[store.Leaves, list[str]]:
    """The stored leaves to use, and the parts that have none.

    A part is a subtree up to two levels down, such as `params['value']`. One that the policy does not read
    may be missing as a whole, so that APG's policy can start PPO, say.
    """

    def misfit(path: str, wanted: object, found: object) -> UsageError:
        return UsageError(
            f"init_from does not fit: learner{path} is {wanted} in this run, but {found} in {source}."
        )

    taken, taken_parts, fresh, left_out = {}, set(), set(), []
    read = _read_by_the_policy(algorithm, learner)
    for keys, leaf in jax.tree.leaves_with_path(learner, is_leaf=_is_from_optax):
        path, parts = keystr(keys), (keystr(keys[:1]), keystr(keys[:2]))
        missing = [part for part in parts if not any(other.startswith(part) for other in stored)]
        if (
            _is_from_optax(leaf)
            or _OPTIMIZER in path
            or jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        ):
            left_out.append(path)
        elif path in stored and stored[path].shape == leaf.shape:
            taken[path] = stored[path]
            taken_parts.add(parts[1])
        elif missing and path not in read:
            fresh.add(missing[0])
        else:
            raise misfit(path, leaf.shape, stored[path].shape if path in stored else "missing")
    for path in stored:
        is_weight = not (path.startswith(tuple(left_out)) or _OPTIMIZER in path)
        if is_weight and path not in taken and path.startswith(tuple(taken_parts)):
            raise misfit(path, "missing", stored[path].shape)
    return taken, sorted(fresh)


def _is_from_optax(node: object) -> bool:
    return type(node).__module__.startswith("optax")


def _read_by_the_policy(algorithm: Algorithm, learner: PyTree) -> set[str]:
    def act(learner: PyTree) -> PyTree:
        spec, policy = algorithm.spec, algorithm.policy(learner)
        obs = jnp.zeros(spec.packed_shape, spec.observation_dtype)
        return policy.act(policy.initial_carry(), obs, jax.random.key(0))

    with blaming(type(algorithm)):
        traced = jax.make_jaxpr(act)(jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), learner))
    paths = np.array([keystr(keys) for keys, _ in jax.tree.leaves_with_path(learner)])
    return set(paths[jaxprs.needed_inputs(traced, [True] * len(traced.out_avals))])
