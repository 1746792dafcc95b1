"""`apg.train`, in place of `brax.training.agents.apg.train.train`."""

import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from brax.training.agents.apg import networks
from brax.training.types import Policy as BraxPolicy

from jaxrl_sentinel.algorithms.agent import AgentPolicy
from jaxrl_sentinel.aliases import PyTree, UserObject
from jaxrl_sentinel.compat.brax import arguments
from jaxrl_sentinel.compat.brax.algorithms import BraxAPG
from jaxrl_sentinel.compat.brax.arguments import Callbacks
from jaxrl_sentinel.training import runs
from jaxrl_sentinel.training.sinks.base import Row
from jaxrl_sentinel.training.sinks.broadcast import Broadcast, Sinks

_DIFFERENCES = "It clips each environment's gradient by itself, and drops those that are not finite."

_SAME_NAME = """episode_length action_repeat num_eval_envs learning_rate adam_b seed normalize_observations
deterministic_eval eval_env""".split()  # noqa: SIM905


def train(
    environment: UserObject,
    episode_length: int,
    policy_updates: int,
    wrap_env: bool = True,
    wrap_env_fn: Callable[..., object] | None = None,
    horizon_length: int = 32,
    num_envs: int = 1,
    num_evals: int = 1,
    action_repeat: int = 1,
    max_devices_per_host: int | None = None,
    num_eval_envs: int = 128,
    learning_rate: float = 1e-4,
    adam_b: tuple[float, float] = (0.7, 0.95),
    use_schedule: bool = True,
    use_float64: bool = False,
    schedule_decay: float = 0.997,
    seed: int = 0,
    max_gradient_norm: float = 1e9,
    normalize_observations: bool = False,
    deterministic_eval: bool = False,
    network_factory: Callable[..., object] = networks.make_apg_networks,
    progress_fn: Callable[..., object] = lambda *_: None,
    eval_env: UserObject = None,
    randomization_fn: Callable[..., object] | None = None,
    *,
    sinks: Sinks | None = None,
    **settings: object,
) -> tuple[Callable[..., BraxPolicy], tuple[PyTree, ...], Row]:
    """Trains with analytic policy gradients. Every argument before `sinks` is Brax's, with Brax's default.

    As in Brax, each device has `num_envs` environments, and `progress_fn` counts evaluations and not steps.

    Args:
        environment: a differentiable Brax or Playground environment, without the training wrappers.
        policy_updates: rounded to a whole number between evaluations, as in Brax.
        sinks: as for `js.train`.
        **settings: those of `js.train` that Brax lacks, such as `out` and `on_fault`.

    Returns:
        `(make_policy, params, metrics)`, where `params` is Brax's `(normalizer, policy)`.

    Raises:
        ValueError: an argument cannot be honoured, or is bad. The message names it.
        TrainingFault: as for `js.train`.

    Example:
        >>> from jaxrl_sentinel.compat.brax import apg
        >>> def final_return(env):
        ...     make_policy, params, metrics = apg.train(env, episode_length=100, policy_updates=500)
        ...     return metrics["eval/episode_reward"]
    """
    given = locals()
    stretches, devices = max(num_evals - 1, 1), arguments.device_count(max_devices_per_host)
    updates, horizon = round(policy_updates / stretches) * stretches, horizon_length // max(action_repeat, 1)
    arguments.refuse(
        policy_updates=updates < 1 and "there would be no update between two evaluations",
        horizon_length=horizon < 1 and "it is shorter than action_repeat",
    )
    ours = {name: given[name] for name in _SAME_NAME}
    ours |= arguments.wrapping(wrap_env, wrap_env_fn, randomization_fn)
    ours |= {
        "algo": BraxAPG,
        "network_factory": None if network_factory is networks.make_apg_networks else network_factory,
        "devices": devices,
        "num_envs": num_envs * devices,
        "horizon_length": horizon,
        "steps": updates * num_envs * devices * horizon * action_repeat,
        "num_evals": max(num_evals, 1),
        "discounting": 1,
        "max_grad_norm": max_gradient_norm,
        "schedule_decay": schedule_decay if use_schedule else 1,
        "float64": use_float64,
    }
    evaluations = itertools.count(0 if num_evals > 1 else 1)
    callbacks = Callbacks(lambda _, metrics: progress_fn(next(evaluations), metrics), _DIFFERENCES)
    policy = runs.start(environment, ours | settings, Broadcast(callbacks, sinks)).policy
    assert isinstance(policy, AgentPolicy)
    params = jax.tree.map(jnp.asarray, (policy.normalizer, policy.params["policy"]))
    return networks.make_inference_fn(policy.agent.network), params, callbacks.metrics
