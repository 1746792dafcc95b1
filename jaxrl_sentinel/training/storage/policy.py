"""Loads a trained policy without its environment."""

from collections.abc import Mapping
from typing import Any

import jax

from jaxrl_sentinel import user_code, user_files
from jaxrl_sentinel.algorithms import registry
from jaxrl_sentinel.algorithms.base import Algorithm
from jaxrl_sentinel.algorithms.policy import Policy
from jaxrl_sentinel.algorithms.state import State
from jaxrl_sentinel.schema import parts_of, settings_of
from jaxrl_sentinel.training.settings.config import RunConfig
from jaxrl_sentinel.training.sinks.base import Caller, Sink
from jaxrl_sentinel.training.storage import sources, store
from jaxrl_sentinel.training.storage.run_folder import PathLike, RunFolder
from jaxrl_sentinel.training.storage.witness import Witness


def load_policy(
    run_dir: PathLike, network: object = None, *, algo: object = None, **own_code: object
) -> Policy:
    """Loads the policy of a run's newest intact checkpoint. It needs neither the environment nor its library.

    Args:
        run_dir: the run folder.
        network: the run's network, if it was a Python object or its file has moved.
        algo: the run's algorithm, likewise.
        **own_code: any other setting of the algorithm that held code of your own, likewise.

    Returns:
        A `js.Policy` with the normaliser inside, which can be jitted and vmapped. `policy(obs)` gives the
        likeliest action, and `policy(obs, key)` draws one. If the policy has a memory, call
        `policy.act(carry, obs)` in place of those.

    Raises:
        ValueError: the folder is not a run, or has no intact checkpoint; its code has changed, so that the
            policy is not the one that was trained; or it names code that may have come with the folder.

    Example:
        >>> import jax.numpy as jnp
        >>> import jaxrl_sentinel as js
        >>> policy = js.load_policy("runs/fast")  # from js.train("fast", out="runs/fast")
        >>> policy(jnp.zeros(2)).shape
        (1,)
    """
    folder = RunFolder.existing(run_dir)
    return load(folder, folder.read_settings(own_code | {"network": network, "algo": algo}), Caller())


@user_code.importing()
def load(folder: RunFolder, values: Mapping[str, Any], sink: Sink, **changes: Any) -> Policy:
    """`changes` to the settings are made after the policy has been checked, since they may alter it."""
    checkpoint, leaves = folder.checkpoints.require_newest(sink)
    run = RunConfig.pick(values)
    kind = registry.find(run.algo)
    needed = {
        name: values[name]
        for name, x in settings_of(kind.Config).items()
        if name in values and not x.training_only
    }

    def make(settings: Mapping[str, Any]) -> Algorithm:
        config = kind.Config.pick(settings).with_own_code()
        return kind(folder.read_spec(), config, run.time_limit)

    with kind.Config.pick(needed).precision():
        algorithm = make(needed)
        shapes = jax.eval_shape(
            lambda key: algorithm.policy_state(algorithm.init_learner(key)), jax.random.key(0)
        )
        learner = jax.device_get(store.rebuild(State(shapes, None, None), leaves).learner)  # type: ignore[arg-type]
        files = user_files.behind([run.algo, *map(needed.get, parts_of(kind.Config))])
        Witness(algorithm).require_same(learner, checkpoint, files, sink)
        sources.warn_of_changes(folder.path, files, sink)
        return (make(needed | changes) if changes else algorithm).policy(learner)
