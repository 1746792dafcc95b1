"""Loads a trained policy without its environment."""

import os
from typing import Any, NamedTuple

import jax

from jaxrl_sentinel.algorithms.agent import Policy
from jaxrl_sentinel.algorithms.state import State
from jaxrl_sentinel.rl.statistics import Normalizer
from jaxrl_sentinel.training import launch, store
from jaxrl_sentinel.training.observer import Observer
from jaxrl_sentinel.training.run_folder import RunFolder


class _Acting(NamedTuple):
    """The part of any algorithm's learner that a policy needs."""

    params: Any
    normalizer: Normalizer


def load_policy(run_dir: str | os.PathLike[str], network: Any = None) -> Policy:
    """The policy of the newest intact checkpoint, normaliser included. It can be jitted and vmapped.

    `policy(obs)` gives the likeliest action, and `policy(obs, key)` draws one. `network` is needed only if
    `train` was given one as a Python object.
    """
    folder = RunFolder.existing(run_dir)
    leaves = folder.checkpoints.require_newest(Observer().warn)
    settings = folder.read_settings(network=network)
    agent = settings.algorithm.agent(folder.read_spec())
    with launch.precision(settings):
        template = State(_Acting(*jax.eval_shape(agent.init, jax.random.key(0))), None, None)  # type: ignore[arg-type]
        return agent.policy(*jax.device_get(store.rebuild(template, leaves).learner))
