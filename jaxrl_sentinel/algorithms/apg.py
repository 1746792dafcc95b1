"""Analytic policy gradients, with an optional learned terminal value (Xu et al., 2022).

An update differentiates each environment, sets the unsound ones aside, and averages the rest. The backward
pass through the simulator gives the gradient with respect to every action. One more pass, through the policy
alone, turns that into a gradient of the parameters for each environment. Nothing is summed over environments
on the way, so a NaN stays with the environment that made it.
"""

import dataclasses
import functools
import math
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxrl_sentinel.algorithms import descent, rollout, signs
from jaxrl_sentinel.algorithms.agent import Agent, AgentPolicy, Learner, LearnerWithTarget
from jaxrl_sentinel.algorithms.agent_config import AgentConfig
from jaxrl_sentinel.algorithms.axis import AXIS, as_varying, average
from jaxrl_sentinel.algorithms.base import Algorithm
from jaxrl_sentinel.algorithms.config import EPISODE_LENGTH, WHOLE_RUN, Preset
from jaxrl_sentinel.algorithms.descent import Point, descend, shuffled_epochs
from jaxrl_sentinel.algorithms.policy import Policy, reset_carries
from jaxrl_sentinel.algorithms.rollout import Batch, Steps, split_each
from jaxrl_sentinel.algorithms.state import Diagnostics, Local, Proposal, State, Tolerance
from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.envs.actions import Continuous
from jaxrl_sentinel.envs.base import Env, Spec
from jaxrl_sentinel.envs.batch import EnvBatch, Outcome
from jaxrl_sentinel.envs.host.trajectories import Trajectories
from jaxrl_sentinel.envs.rows import finite_rows, keep_rows
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.rl.gradients import clip_by_global_norm
from jaxrl_sentinel.rl.returns import gae
from jaxrl_sentinel.rl.spikes import tempered
from jaxrl_sentinel.schema import setting
from jaxrl_sentinel.sentinel.audit import fingerprint, nonfinite_sum
from jaxrl_sentinel.sentinel.probe import probe


@dataclasses.dataclass(frozen=True)
class Config(AgentConfig):
    """An update takes `num_envs × horizon_length` steps."""

    num_envs: int = 32
    learning_rate: float = 3e-3
    horizon_length: int = setting(32, "Steps that the gradient goes back through.")
    action_noise: float = setting(0.1, "Multiplies the learned spread of the actions.", zero=True)
    terminal_value: bool = setting(False, "Learn the value of what lies beyond the horizon.")
    max_dropped_share: float = setting(
        0.25, "Reject an update if more of its environments' gradients are not finite.", high=1, zero=True
    )
    float64: bool = setting(False, "Simulate and learn in double precision.")
    target_retention: float = setting(
        0.0, "The share of the target critic that an update keeps. At 0 there is no target critic.", high=1
    )
    critic_epochs: int = setting(4, "Passes of the critic over the steps of an update.")
    critic_learning_rate: float | None = setting(None, "By default learning_rate, with no decay.")

    @property
    def steps_per_update(self) -> int:
        return self.num_envs * self.horizon_length

    @property
    def dtype(self) -> str:
        return "float64" if self.float64 else "float32"

    @property
    def has_target(self) -> bool:
        return self.terminal_value and self.target_retention > 0

    def agent(self, spec: Spec) -> Agent:
        value_sizes = self.value_hidden_sizes if self.terminal_value else None
        network = self.separate_networks(spec, "APG", value_sizes)
        normalize, clip = self.normalize_observations, self.observation_clip
        return Agent(spec, network, normalize, self.dtype, self.action_noise, observation_clip=clip)

    def batch_memory(self, observation: float, environment: float) -> tuple[float, str]:
        step = observation + 4 * max(self.policy_hidden_sizes, default=0) + environment
        return step, "the stored states: lower horizon_length or num_envs"


# The critic is trained as in Xu et al., 2022.
_ON_CPU: Preset = {"steps": 200_000, "decay_steps": WHOLE_RUN, "target_retention": 0.2, "critic_epochs": 16}

_ON_ACCELERATOR: Preset = _ON_CPU | {"steps": 10_000_000, "num_envs": 512, "num_eval_envs": 128}


_LOOP = (
    "APG cannot differentiate this environment, because its step has a while loop. In MJX that is the "
    'constraint solver: pass --solver-iterations 1, or set <option iterations="1"/> in the model '
    "(opt.iterations). In your own code, use lax.scan, or lax.fori_loop with fixed bounds."
)


class Rollout(NamedTuple):
    """`horizon_length` steps of each environment."""

    local: Local
    """After the last step."""
    steps: Steps
    losses: Float[Array, "B"]


class Gradients(NamedTuple):
    of_params: PyTree
    """`[B]` first."""
    of_actions: Float[Array, "T B A"]
    """Of the discounted return from that step on."""


def _gradients_were(count: int) -> str:
    return "One environment's gradient was" if count == 1 else f"{count:,} environments' gradients were"


_DROPPED = Tolerance(
    subject=_gradients_were,
    handling="Such gradients are dropped: left out of the average, and counted.",
    limit="max_dropped_share",
    stage="gradients",
)


class APG(Algorithm):
    """Analytic policy gradients: it differentiates the return through the simulator.

    Its learner's `params` and `opt_state` have an entry for the "policy" and, with a terminal value, another
    for the "value". The `target` critic, if there is one, is beside them.

    Args:
        env: a differentiable `js.Env` with continuous actions.
        config: a `js.APG.Config`. By default, one with every default.
        episode_length: the time limit of an episode.

    Example:
        >>> import jaxrl_sentinel as js
        >>> from jaxrl_sentinel.envs import brax
        >>> js.APG(brax.load("fast"), js.APG.Config(num_envs=8, horizon_length=16)).steps_per_update
        128
    """

    config: Config
    Config = Config
    name, differentiates_env = "apg", True
    tolerates: ClassVar[Mapping[str, Tolerance]] = {"dropped": _DROPPED}

    def __init__(self, env: Env | Spec, config: Any = None, episode_length: int = EPISODE_LENGTH) -> None:
        if config is not None and config.float64 and not jax.config.values["jax_enable_x64"]:
            raise UsageError("float64 needs jax.enable_x64, from before the environment is made.")
        spec = getattr(env, "spec", env)
        if isinstance(spec, Spec) and not isinstance(spec.actions, Continuous):
            raise UsageError("APG needs continuous actions: a discrete choice has no derivative. Use PPO.")
        super().__init__(env, config, episode_length)
        self.agent = self.config.agent(self.spec)
        # A short memory, as in Xu et al., so that one large gradient is soon forgotten.
        self.optimizer = self.config.make_optimizer(1, self.steps_per_update, b1=0.7, b2=0.95)
        self.value_optimizer = optax.adam(self.config.critic_learning_rate or self.config.learning_rate)

    @classmethod
    def preset(cls, accelerator: bool, on_host: bool) -> Preset:
        return dict(_ON_ACCELERATOR if accelerator else _ON_CPU)

    def init_learner(self, key: PRNGKeyArray) -> Learner | LearnerWithTarget:
        params, normalizer = self.agent.init(key)
        if set(params) != ({"policy", "value"} if self.config.terminal_value else {"policy"}):
            raise UsageError(
                'APG needs a network whose parameters are all in a submodule named "policy" and, with '
                f'terminal_value, one named "value". This one has {list(params)}.'
            )
        optimizers = {"policy": self.optimizer, "value": self.value_optimizer}
        parts = params, {part: optimizers[part].init(params[part]) for part in params}, normalizer
        return LearnerWithTarget(*parts, params["value"]) if self.config.has_target else Learner(*parts)

    def policy(self, learner: Learner) -> Policy:
        return AgentPolicy(self.agent, learner.params, learner.normalizer)

    def policy_state(self, learner: Learner) -> Learner:
        return learner._replace(opt_state=None)

    def gradients(self, learner: Learner, local: Local) -> tuple[Rollout, Gradients]:
        """Each environment's loss over the next `horizon_length` steps, and its gradient."""

        def policy_of(params: PyTree) -> Policy:
            return self.policy(learner._replace(params=learner.params | {"policy": params}))

        value = functools.partial(self._value, learner, _target(learner))
        terminal = value if self.config.terminal_value else None
        return differentiate(self.config, self.envs, policy_of, terminal, learner.params["policy"], local)

    def propose(self, state: State, batch: Trajectories | None = None) -> Proposal:
        keys, rollout_keys, critic_keys = split_each(state.local.keys, 3)
        (local, steps, losses), gradients = self.gradients(
            state.learner, state.local._replace(keys=rollout_keys)
        )
        experience, outcome = rollout.as_experience(steps, self.envs.env.metric_names), steps.outcome
        taken = self.quarantined(experience, state.counters)

        # A quarantined environment's gradient is left out, but it is not the gradient that was at fault.
        sound = ~outcome.broken.any(0)
        own = keep_rows(sound, gradients.of_params)
        finite = jnp.stack([finite_rows(leaf) for leaf in jax.tree.leaves(own)]).all(0)
        dropped = lax.psum((~finite).sum(dtype=jnp.uint32), AXIS)
        too_many = dropped > self.config.max_dropped_share * self.config.num_envs

        learner, found = self._improve_policy(state.learner, own, losses, sound & finite)
        learner = learner._replace(normalizer=self.agent.observe(learner.normalizer, taken.obs, taken.valid))
        stages = OrderedDict(gradients=jax.tree.map(lambda x: jnp.where(too_many, x, 0), nonfinite_sum(own)))
        stages |= found.stages | nonfinite_sum({"normalizer": learner.normalizer})
        metrics = found.metrics | {"reward_range": _range(outcome.reward, sound)}
        metrics |= growth_metrics(
            growth_profile(gradients.of_actions, remaining_horizon(outcome.ended), sound)
        )
        seen = signs.of_experience(taken) | found.signs | signs.of_actions(steps.sample, self.spec)
        fingerprints = found.fingerprints | {"normaliser": fingerprint(learner.normalizer)}
        if self.config.terminal_value:
            learner, found = self._improve_value(learner, taken, critic_keys)
            stages["critic"], metrics["v_loss"] = found.stages, found.metrics["total_loss"]
            fingerprints |= {f"the critic's {stage}": prints for stage, prints in found.fingerprints.items()}
        return Proposal(
            learner=learner,
            local=local._replace(keys=keys),
            tally=experience.tally._replace(left_out={"dropped": dropped}),
            diagnostics=Diagnostics(metrics, stages, fingerprints, seen),
            environment=experience.nonfinite,
            left_out={"dropped": {"gradients": nonfinite_sum(own)}},
        )

    def warnings(self, metrics: Mapping[str, Array]) -> dict[str, str]:
        return growth_warnings(metrics, self.config.horizon_length)

    def _improve_policy(
        self, learner: Learner, own: PyTree, losses: Array, kept: Bool[Array, "B"]
    ) -> tuple[Learner, Diagnostics]:
        """Each gradient is clipped by itself, so that no one environment can outweigh the rest."""
        clip = jax.vmap(lambda one: clip_by_global_norm(one, self.config.max_grad_norm))
        clipped, norms = clip(keep_rows(kept, own))
        count = lax.psum(kept.sum(dtype=losses.dtype), AXIS)
        share = lax.axis_size(AXIS) / jnp.maximum(count, 1)
        gradient, loss, norm = average(
            jax.tree.map(lambda x: (share * x).sum(0), (clipped, keep_rows(kept, losses), norms))
        )
        start = (learner.params["policy"], learner.opt_state["policy"])
        end, found = descent.apply(self.optimizer, start, gradient)
        metrics = {
            "total_loss": loss,
            "grad_norm": norm,
            "grad_norm_max": lax.pmax(norms.max(), AXIS),
            "gradients_kept": count,
        }
        found = found._replace(
            metrics=metrics | found.metrics, signs=signs.of_gradients({"policy": gradient})
        )
        return _with(learner, "policy", *end), found

    def _improve_value(
        self, learner: Learner, batch: rollout.Batch, keys: PRNGKeyArray
    ) -> tuple[Learner, Diagnostics]:
        start = (learner.params["value"], learner.opt_state["value"])
        value = functools.partial(self._value, learner)
        end, found = _fit_critic(
            self.config, value, self.value_optimizer, start, _target(learner), batch, keys
        )
        if isinstance(learner, LearnerWithTarget):
            moved = optax.incremental_update(end[0], learner.target, 1 - self.config.target_retention)
            learner = learner._replace(target=moved)
        return _with(learner, "value", *end), found

    def _value(self, learner: Learner, params: PyTree, obs: Array) -> Array:
        return self.agent.apply(learner.params | {"value": params}, learner.normalizer, obs)[1]


def _target(learner: Learner | LearnerWithTarget) -> PyTree:
    """The parameters of the critic that is bootstrapped from."""
    return learner.target if isinstance(learner, LearnerWithTarget) else learner.params.get("value")


def _with(learner: Learner, part: str, params: PyTree, opt_state: optax.OptState) -> Learner:
    return learner._replace(
        params=learner.params | {part: params}, opt_state=learner.opt_state | {part: opt_state}
    )


def _range(rewards: Array, sound: Bool[Array, "B"]) -> Array:
    extremes = jnp.stack([rewards, -rewards]).max((1, 2), where=sound, initial=-jnp.inf)
    return jnp.maximum(lax.pmax(extremes, AXIS).sum(), 0)


def differentiate(
    config: Config,
    envs: EnvBatch,
    policy_of: Callable[[PyTree], Policy],
    value: Callable[[Array], Array] | None,
    params: PyTree,
    start: Local,
) -> tuple[Rollout, Gradients]:
    """`policy_of(params)` is what is differentiated. `value(obs)` stands for the rewards beyond a cut."""
    action_keys, reset_keys = (split_each(each, config.horizon_length) for each in split_each(start.keys, 2))
    policy = policy_of(params)
    start = start._replace(episodes=envs.prepare(start.episodes, config.horizon_length))

    def advance(local: Local, inputs: tuple[Array, ...]) -> tuple[Local, Steps]:
        (perturbation, action_keys, reset_keys), obs = inputs, local.episodes.obs
        carry, action = jax.vmap(policy.act)(local.carry, obs, action_keys)
        # A reset replaces the whole state by selection, which lets no gradient through, not even a NaN.
        episodes, outcome = envs.step(local.episodes, action + perturbation, reset_keys)
        after = local._replace(episodes=episodes, carry=reset_carries(policy, carry, outcome.ended))
        return after, Steps(obs, action, None, (), outcome)

    def total_loss(perturbations: Array) -> tuple[Array, Rollout]:
        # Only each step's input is stored. The backward pass computes the rest again.
        body = jax.checkpoint(advance, prevent_cse=False)
        end, steps = lax.scan(body, start, (perturbations, action_keys, reset_keys))
        losses = probe(_losses(config, steps.outcome, value), "loss")
        return losses.sum(), Rollout(end, steps, losses)

    # The gradient with respect to a zero that is added to an action is the gradient of that action.
    _, actions = jax.eval_shape(jax.vmap(policy.act), start.carry, start.episodes.obs, start.keys)
    zeros = jnp.zeros((config.horizon_length, *actions.shape), actions.dtype)
    try:
        cotangents, rollout = jax.grad(total_loss, has_aux=True)(as_varying(zeros))
    except ValueError as error:
        if "while_loop" in str(error):
            raise UsageError(_LOOP) from error
        if "JVP" in str(error):
            raise UsageError(f"APG cannot differentiate this environment: {error}") from error
        raise

    def through_the_policy(carry: PyTree, inputs: tuple[Array, ...], cotangents: Array) -> PyTree:
        _, vjp = jax.vjp(lambda params: _act_again(policy_of(params), carry, *inputs), as_varying(params))
        return vjp(cotangents)[0]

    outcome = rollout.steps.outcome
    inputs = rollout.steps.obs, jax.random.clone(action_keys), outcome.ended  # the same noise again
    of_params = jax.vmap(through_the_policy, (0, 1, 1))(start.carry, inputs, cotangents)
    weights = _weights(config, outcome).reshape(outcome.reward.shape + (1,) * (cotangents.ndim - 2))
    of_actions = jnp.where(weights > 0, -cotangents / weights, 0)
    return rollout, Gradients(of_params, of_actions.reshape(*outcome.reward.shape, -1))


def _act_again(
    policy: Policy, carry: PyTree, obs: Array, keys: PRNGKeyArray, ended: Bool[Array, "T"]
) -> Array:
    """One environment's actions from its `[T]` observations. With no carry, all are computed at once."""
    if not jax.tree.leaves(carry):
        return jax.vmap(policy.act)(carry, obs, keys)[1]

    def advance(carry: PyTree, step: tuple[Array, ...]) -> tuple[PyTree, Array]:
        obs, key, ended = step
        carry, action = policy.act(carry, obs, key)
        return jax.tree.map(
            lambda first, x: jnp.where(ended, first, x), policy.initial_carry(), carry
        ), action

    return lax.scan(advance, carry, (obs, keys, ended))[1]


def remaining_horizon(ended: Bool[Array, "T B"]) -> Int[Array, "T B"]:
    """How many rewards each action can affect: those up to the end of its episode, or of the rollout."""
    time = jnp.arange(len(ended))[:, None]
    return lax.cummin(jnp.where(ended, time, len(ended) - 1), reverse=True) - time + 1


def _losses(config: Config, outcome: Outcome, value: Callable[[Array], Array] | None) -> Float[Array, "B"]:
    gains = outcome.reward * config.reward_scaling
    if value is not None:
        cut = outcome.truncated.at[-1].set(~outcome.terminated[-1])
        gains += jnp.where(cut, config.discounting * value(outcome.obs), 0)
    return -(_weights(config, outcome) * gains).sum(0)


def _weights(config: Config, outcome: Outcome) -> Float[Array, "T B"]:
    """The discount, which starts again with each episode, over the number of steps."""
    time = jnp.arange(config.horizon_length)[:, None]
    starts = jnp.roll(outcome.ended, 1, axis=0)
    age = time - lax.cummax(jnp.where(starts, time, 0))
    return jnp.asarray(config.discounting, outcome.reward.dtype) ** age / config.horizon_length


_LAMBDA, _MINIBATCHES = 0.95, 4


def _fit_critic(
    config: Config,
    value: Callable[[PyTree, Array], Array],
    optimizer: optax.GradientTransformation,
    start: Point,
    target: PyTree,
    batch: Batch,
    keys: PRNGKeyArray,
) -> tuple[Point, Diagnostics]:
    """`value(params, obs)` is what is fitted. The λ-returns bootstrap from the `target` parameters."""
    values, next_values = value(target, batch.obs), value(target, batch.next_obs)
    rewards, cut = batch.reward * config.reward_scaling, batch.truncated | ~batch.valid
    errors = gae(rewards, values, next_values, batch.terminated, cut, config.discounting, _LAMBDA)
    targets = values + tempered(errors, batch.valid, AXIS)
    samples = jax.tree.map(lambda x: lax.collapse(x, 0, 2), (batch.obs, targets, batch.valid))

    def loss(params: PyTree, minibatch: tuple[Array, Array, Array]) -> tuple[Array, dict[str, Array]]:
        obs, target, valid = minibatch
        return 0.5 * jnp.square(jnp.where(valid, value(params, obs) - target, 0)).mean(), {}

    indices = shuffled_epochs(keys, len(values), math.gcd(len(values), _MINIBATCHES), config.critic_epochs)
    return descend(loss, optimizer, config.max_grad_norm, start, samples, indices)


_STEEP = 10.0
"""Growth over a quarter of a horizon. Smooth dynamics give a low power of the horizon, so 2 or 3."""


def growth_profile(
    gradients: Float[Array, "T B A"], horizon: Int[Array, "T B"], sound: Bool[Array, "B"]
) -> Float[Array, "T"]:
    """Entry `h - 1` is the typical size of an action's gradient when it can affect up to `h` rewards.

    That is the geometric mean over all devices, of the gradients that are finite and not zero. Growth
    shows in the steps before an overflow, and a NaN derivative says nothing about growth.
    """
    size = jnp.where(jnp.isfinite(gradients).all(-1), jnp.abs(gradients).max(-1), 0)
    counted = sound & (size > 0)
    logs = jnp.stack([jnp.log(jnp.where(counted, size, 1)), counted], axis=-1)
    total, count = lax.psum(jax.ops.segment_sum(logs.reshape(-1, 2), horizon.ravel() - 1, len(size)), AXIS).T
    return lax.cummax(jnp.where(count > 0, jnp.exp(total / jnp.maximum(count, 1)), 0))


def growth_metrics(sizes: Float[Array, "T"]) -> dict[str, Array]:
    """The profile at powers of two, and the horizon up to which it grows gently.

    Growth is exponential if it is steep in two quarters running. A contact makes only a single jump.
    """
    horizons = np.arange(1, len(sizes) + 1)
    half, three_quarters = (sizes[np.ceil(share * horizons).astype(int) - 1] for share in (0.5, 0.75))
    explodes = (half > 0) & (three_quarters / _STEEP > half) & (sizes / _STEEP > three_quarters)
    safe = jnp.where(explodes.any(), (explodes.argmax() + 1) // 2, len(sizes))
    shown = {2**power for power in range(len(sizes).bit_length())} | {len(sizes)}
    return {f"grad_at_horizon_{h}": sizes[h - 1] for h in shown} | {"safe_horizon": jnp.float32(safe)}


def growth_warnings(metrics: Mapping[str, Array], horizon: int) -> dict[str, str]:
    longest = metrics[f"grad_at_horizon_{horizon}"]
    safe = int(metrics["safe_horizon"])
    if safe < horizon:
        near = 2 ** (safe.bit_length() - 1)
        return {
            "explodes": "The gradient grows exponentially with the horizon: it is typically "
            f"{metrics[f'grad_at_horizon_{near}']:.2g} at {near} steps and {longest:.2g} at {horizon}. Such "
            f"gradients are mostly noise, and may overflow. A safer setting is --horizon-length {safe}; "
            "--terminal-value makes up for a short one."
        }
    if metrics["grad_norm_max"] > 0 or metrics["gradients_kept"] == 0:
        return {}
    if longest > 0:
        why = "every action is saturated at ±1, where the policy has no slope. Lower --learning-rate"
    elif metrics["reward_range"] == 0:
        why = "the reward is constant, and an episode's end has no derivative. Use --algo ppo"
    else:
        why = (
            f"the reward varies, but has no derivative with respect to the last {horizon} actions. Look for "
            "a comparison, a rounding or a stop_gradient between them, or use --algo ppo"
        )
    return {"zero": f"The gradient is exactly zero, so this update learns nothing: {why}."}
