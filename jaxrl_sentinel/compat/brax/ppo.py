"""`ppo.train`, in place of `brax.training.agents.ppo.train.train`."""

import math
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
from brax.training.acme import specs
from brax.training.agents.ppo import checkpoint, networks
from brax.training.types import Policy as BraxPolicy

from jaxrl_sentinel import user_code
from jaxrl_sentinel.algorithms.agent import Agent, AgentPolicy, Learner
from jaxrl_sentinel.algorithms.policy import Policy
from jaxrl_sentinel.aliases import PyTree, UserObject
from jaxrl_sentinel.compat.brax import arguments
from jaxrl_sentinel.compat.brax.algorithms import BraxPPO
from jaxrl_sentinel.compat.brax.arguments import Callbacks
from jaxrl_sentinel.envs.base import Spec
from jaxrl_sentinel.envs.checked import normal_form
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.training import runs
from jaxrl_sentinel.training.sinks.base import Row, Sink
from jaxrl_sentinel.training.sinks.broadcast import Broadcast, Sinks
from jaxrl_sentinel.training.storage.run_folder import PathLike

_DIFFERENCES = (
    "It computes advantages once for each update, bootstraps them at a time limit, updates the normaliser "
    "after it has learned from a batch, and pulls stray probability ratios back."
)
_SAMPLED_KL = " It estimates the KL divergence from the sampled actions, where Brax has a formula."
_TIME_OUT = (
    " With bootstrap_on_timeout, it takes the value of the observation after the last step, where Brax adds "
    "that of the one before to the reward."
)

_SAME_NAME = """episode_length action_repeat num_envs learning_rate entropy_cost discounting unroll_length
batch_size num_minibatches num_updates_per_batch normalize_observations normalize_observations_std_eps
normalize_observations_mode normalize_until_count reward_scaling clipping_epsilon clipping_epsilon_value
gae_lambda normalize_advantage bootstrap_on_timeout seed eval_env num_eval_envs deterministic_eval""".split()  # noqa: SIM905


def train(
    environment: UserObject,
    num_timesteps: int,
    max_devices_per_host: int | None = None,
    wrap_env: bool = True,
    vision: bool = False,
    augment_pixels: bool = False,
    num_envs: int = 1,
    episode_length: int | None = None,
    action_repeat: int = 1,
    wrap_env_fn: Callable[..., object] | None = None,
    randomization_fn: Callable[..., object] | None = None,
    learning_rate: float = 1e-4,
    entropy_cost: float = 1e-4,
    discounting: float = 0.9,
    unroll_length: int = 10,
    batch_size: int = 32,
    num_minibatches: int = 16,
    num_updates_per_batch: int = 2,
    num_resets_per_eval: int = 0,
    normalize_observations: bool = False,
    normalize_observations_std_eps: float = 0.0,
    normalize_observations_mode: str = "welford",
    normalize_until_count: int | None = None,
    reward_scaling: float = 1.0,
    clipping_epsilon: float = 0.3,
    clipping_epsilon_value: float | None = None,
    gae_lambda: float = 0.95,
    max_grad_norm: float | None = None,
    normalize_advantage: bool = True,
    vf_loss_coefficient: float = 0.5,
    bootstrap_on_timeout: bool = False,
    use_distributional_critic: bool = False,
    desired_kl: float = 0.01,
    learning_rate_schedule: object = None,
    learning_rate_schedule_min_lr: float = 1e-5,
    learning_rate_schedule_max_lr: float = 1e-2,
    network_factory: Callable[..., object] = networks.make_ppo_networks,
    seed: int = 0,
    use_pmap_on_reset: bool = True,
    num_evals: int = 1,
    eval_env: UserObject = None,
    num_eval_envs: int = 128,
    deterministic_eval: bool = False,
    log_training_metrics: bool = False,
    training_metrics_steps: int | None = None,
    progress_fn: Callable[..., object] = lambda *_: None,
    policy_params_fn: Callable[..., object] = lambda *_: None,
    save_checkpoint_path: PathLike | None = None,
    restore_checkpoint_path: PathLike | None = None,
    restore_params: PyTree = None,
    restore_value_fn: bool = True,
    run_evals: bool = True,
    *,
    sinks: Sinks | None = None,
    **settings: object,
) -> tuple[Callable[..., BraxPolicy], tuple[PyTree, ...], Row]:
    """Trains with PPO. Every argument before `sinks` is Brax's, with Brax's default.

    Args:
        environment: a Brax or Playground environment, without the training wrappers.
        num_timesteps: environment steps, rounded up as Brax rounds them.
        sinks: as for `js.train`.
        **settings: those of `js.train` that Brax lacks, such as `out` and `on_fault`.

    Returns:
        `(make_policy, params, metrics)`, where `params` is Brax's `(normalizer, policy, value)`.

    Raises:
        ValueError: an argument cannot be honoured, or is bad. The message names it.
        TrainingFault: as for `js.train`.

    Example:
        >>> from brax import envs
        >>> from jaxrl_sentinel.compat.brax import ppo
        >>> env = envs.get_environment("fast")
        >>> make_policy, params, metrics = ppo.train(env, num_timesteps=0, episode_length=100)
        >>> policy = make_policy(params, deterministic=True)
    """
    given = locals()
    schedule = getattr(learning_rate_schedule, "value", learning_rate_schedule)
    arguments.refuse(
        vision=vision and "there is no batched renderer",
        augment_pixels=augment_pixels and "there is no batched renderer",
        use_distributional_critic=use_distributional_critic and "the value function is one number",
        learning_rate_schedule=schedule not in (None, "NONE", "ADAPTIVE_KL") and "Brax has no such schedule",
    )
    ours = {name: given[name] for name in _SAME_NAME}
    ours |= arguments.wrapping(wrap_env, wrap_env_fn, randomization_fn)
    ours["network_factory"] = None if network_factory is networks.make_ppo_networks else network_factory
    ours["max_grad_norm"] = math.inf if max_grad_norm is None else max_grad_norm
    ours["vf_coefficient"] = vf_loss_coefficient
    if schedule == "ADAPTIVE_KL":
        ours["desired_kl"] = desired_kl
        ours["min_learning_rate"] = learning_rate_schedule_min_lr
        ours["max_learning_rate"] = learning_rate_schedule_max_lr
    config = BraxPPO.Config.pick(ours)
    warm_start = _warm_start(restore_params, restore_checkpoint_path, restore_value_fn)

    def inference(agent: Agent) -> Callable[..., BraxPolicy]:
        compute_value = bootstrap_on_timeout or clipping_epsilon_value is not None
        return networks.make_inference_fn(agent.network, compute_value=compute_value)

    if num_timesteps == 0:
        runs.dry_run(environment, {"algo": BraxPPO} | settings, Sink())  # which refuses an unknown setting
        spec = normal_form(Spec(environment.observation_size, environment.action_size), "The environment")
        untrained = BraxPPO(spec, config)
        learner = warm_start(untrained.init_learner(jax.random.key(seed)))
        return inference(untrained.agent), _as_brax(learner), {}

    def on_policy(env_steps: int, policy: Policy) -> None:
        assert isinstance(policy, AgentPolicy)
        params = _as_brax(policy)
        policy_params_fn(env_steps, inference(policy.agent), params)
        if save_checkpoint_path is not None and env_steps:
            shapes = jax.tree.map(lambda x: specs.Array(x.shape, x.dtype), params[0].mean)
            size = policy.agent.spec.action_size
            described = checkpoint.network_config(shapes, size, normalize_observations, network_factory)
            checkpoint.save(_absolute(save_checkpoint_path), env_steps, params, described)

    update, resets = config.steps_per_update * action_repeat, max(num_resets_per_eval, 1)
    stretches = max(num_evals - 1, 1) * resets
    stretch = math.ceil(num_timesteps / (stretches * update)) * update
    ours |= {"algo": BraxPPO, "steps": stretches * stretch, "num_evals": max(num_evals, 1)}
    ours |= {
        "devices": arguments.device_count(max_devices_per_host),
        "run_evals": run_evals and num_evals > 0,
    }
    if num_resets_per_eval > 0 and ours["resets"] == "cached":
        ours["reset_every"] = stretch // num_envs
    every = (training_metrics_steps or update) if log_training_metrics else None
    differences = _DIFFERENCES
    if schedule == "ADAPTIVE_KL":
        differences += _SAMPLED_KL
    if bootstrap_on_timeout:
        differences += _TIME_OUT
    callbacks = Callbacks(progress_fn, differences, on_policy, every, evaluations=num_evals > 0)
    policy = runs.start(environment, ours | settings, Broadcast(callbacks, sinks), warm_start).policy
    assert isinstance(policy, AgentPolicy)
    return inference(policy.agent), _as_brax(policy), callbacks.metrics


def _as_brax(holder: Learner | AgentPolicy) -> tuple[PyTree, ...]:
    return jax.tree.map(jnp.asarray, (holder.normalizer, holder.params["policy"], holder.params["value"]))


def _warm_start(params: PyTree, path: PathLike | None, with_value: bool) -> Callable[[Learner], Learner]:
    """As in Brax, the optimiser and the count of steps start afresh."""
    source = "restore_params" if params is not None else "restore_checkpoint_path"
    if params is None and path is not None:
        with user_code.blamed("Loading restore_checkpoint_path"):
            params = checkpoint.load(_absolute(path))

    def restored(learner: Learner) -> Learner:
        if params is None:
            return learner
        if len(params) < 2 + with_value:
            raise UsageError(f"{source} must hold the normaliser, the policy and the value function.")
        value = params[2] if with_value else learner.params["value"]
        found = learner._replace(params={"policy": params[1], "value": value}, normalizer=params[0])
        return _in_the_shape_of(learner, found, source)

    return restored


def _in_the_shape_of(wanted: Learner, found: Learner, source: str) -> Learner:
    """By path, since a checkpoint forgets the types of its containers, and the normaliser's mode."""
    leaves = {jax.tree_util.keystr(keys): leaf for keys, leaf in jax.tree.leaves_with_path(found)}

    def take(keys: jax.tree_util.KeyPath, leaf: jax.Array) -> jax.Array:
        path = jax.tree_util.keystr(keys)
        shape = jnp.shape(leaves[path]) if path in leaves else "missing"
        if shape != jnp.shape(leaf):
            raise UsageError(f"{source} does not fit: {path} should be {jnp.shape(leaf)}, but is {shape}.")
        return leaves.pop(path)

    fitted = jax.tree.map_with_path(take, wanted)
    if leaves:
        raise UsageError(f"{source} does not fit: the networks have no {next(iter(leaves))}.")
    return fitted


def _absolute(path: PathLike) -> PathLike:
    """Orbax refuses a relative path."""
    return path if "://" in str(path) else Path(path).expanduser().resolve()
