"""Loads a trained policy without its environment."""

import os

import jax

from jaxrl_sentinel.algorithms.base import Policy
from jaxrl_sentinel.algorithms.ppo.learn import Learner
from jaxrl_sentinel.algorithms.ppo.step import make_agent
from jaxrl_sentinel.algorithms.state import State
from jaxrl_sentinel.training import store
from jaxrl_sentinel.training.observer import Observer
from jaxrl_sentinel.training.run_folder import RunFolder


def load_policy(run_dir: str | os.PathLike[str]) -> Policy:
    """The policy of the newest intact checkpoint, normaliser included. It can be jitted and vmapped.

    `policy(obs)` gives the likeliest action, and `policy(obs, key)` draws one.
    """
    folder = RunFolder.existing(run_dir)
    leaves = folder.checkpoints.require_newest(Observer().warn)
    agent = make_agent(folder.read_settings().algorithm, folder.read_spec())
    params, normalizer = jax.eval_shape(agent.init, jax.random.key(0))
    template = State(Learner(params, None, normalizer), None, None)  # type: ignore[arg-type]
    learner = store.rebuild(template, leaves).learner
    return agent.policy(learner.params, learner.normalizer)
