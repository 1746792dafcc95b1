"""Soft actor-critic (Haarnoja et al., 2018), with a learned temperature and normalised critics.

An update stores its batch, and then takes many steps of the optimiser on draws from the replay buffer. The
critics have batch normalisation, as in CrossQ, and weights of a fixed length, as in SimbaV2 and FlashSAC.
Where Brax has the same setting, it has the same name and meaning.
"""

import dataclasses
import functools
import math
from collections import OrderedDict
from collections.abc import Collection
from typing import Any, NamedTuple, Self, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxrl_sentinel.algorithms import descent, signs
from jaxrl_sentinel.algorithms.agent import Agent, AgentPolicy, LearnerWithTarget
from jaxrl_sentinel.algorithms.agent_config import AgentConfig
from jaxrl_sentinel.algorithms.axis import AXIS
from jaxrl_sentinel.algorithms.base import Algorithm
from jaxrl_sentinel.algorithms.config import EPISODE_LENGTH, Derived, Layout, Preset, RolloutConfig
from jaxrl_sentinel.algorithms.policy import Policy
from jaxrl_sentinel.algorithms.rollout import Batch, split_each
from jaxrl_sentinel.algorithms.state import Diagnostics
from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.envs.actions import Continuous
from jaxrl_sentinel.envs.base import Env, Spec
from jaxrl_sentinel.envs.rows import keep_rows
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.networks import MLP, Activation, ObsKeys, dot_general, function_of, inputs
from jaxrl_sentinel.rl.spikes import tempered
from jaxrl_sentinel.rl.statistics import moments
from jaxrl_sentinel.schema import setting
from jaxrl_sentinel.sentinel.audit import nonfinite_sum
from jaxrl_sentinel.sentinel.probe import probe


@dataclasses.dataclass(frozen=True)
class Config(RolloutConfig, AgentConfig):
    """An update takes `unroll_length` steps in each environment, and then learns from the replay buffer."""

    network_settings = (*AgentConfig.network_settings, "q_network_batch_norm", "q_network_layer_norm")

    num_envs: int = 16
    max_grad_norm: float = math.inf
    activation: Activation = "relu"
    batch_size: int = setting(128, "Transitions in one step of the optimiser.")
    grad_updates_per_step: int = setting(4, "Steps of the optimiser each time that all environments step.")
    min_replay_size: int = setting(2048, "Steps to collect before learning begins.", zero=True)
    max_replay_size: int = setting(1_000_000, "Transitions that the replay buffer holds.")
    tau: float = setting(0.02, "How far the target critics move in a step of the optimiser.", high=1)
    q_network_batch_norm: bool = setting(
        True, "Normalise the critics' hidden units over the minibatch, and fix the length of their weights."
    )
    q_network_layer_norm: bool = setting(False, "Give the critics layer normalisation instead, as Brax does.")
    pessimism: float = setting(
        0.5, "Values an action at the two critics' mean if 0, and at the lower one if 1.", high=1, zero=True
    )
    entropy_per_action: float = setting(
        -1.0, "The entropy to aim at, for each entry of the action.", high=math.log(2), low=-100
    )

    @property
    def descents_per_update(self) -> int:
        return self.unroll_length * self.grad_updates_per_step

    @property
    def has_batch_norm(self) -> bool:
        return self.q_network_batch_norm and not self.q_network_layer_norm

    @property
    def replay_length(self) -> int:
        """Of each environment's part of the buffer. It holds a whole number of trajectories."""
        return math.ceil(self.max_replay_size / self.steps_per_update) * self.unroll_length

    def agent(self, spec: Spec) -> Agent:
        if not isinstance(spec.actions, Continuous):
            raise UsageError("SAC needs continuous actions. For discrete ones, use PPO or V-trace.")
        network = self.separate_networks(spec, "SAC", None)
        return Agent(spec, network, self.normalize_observations, observation_clip=self.observation_clip)

    def _nearest_sizes(self, layout: Layout, fixed: Collection[str]) -> Preset:
        sizes = {"num_envs": self.num_envs} | super()._nearest_sizes(layout, fixed)
        if "batch_size" not in fixed:
            sizes["batch_size"] = sizes["num_envs"] * max(1, round(self.batch_size / sizes["num_envs"]))
        elif "num_envs" not in fixed:
            even = range(layout.devices, sizes["num_envs"] + 1, layout.devices)
            options = (n for n in even if self.batch_size % n == 0)
            sizes["num_envs"] = max(options, default=sizes["num_envs"])
        return sizes

    def require_divisible(self, layout: Layout) -> None:
        super().require_divisible(layout)
        if self.min_replay_size > self.max_replay_size:
            raise UsageError(
                f"min_replay_size ({self.min_replay_size}) is above max_replay_size ({self.max_replay_size})."
            )
        if self.batch_size == 1 and self.has_batch_norm:
            raise UsageError("With q_network_batch_norm, batch_size must be above 1.")
        if self.batch_size % self.num_envs:
            raise UsageError(
                f"batch_size ({self.batch_size}) must be divisible by num_envs ({self.num_envs}), since each "
                "environment's part of the replay buffer gives the same share of a minibatch."
            )

    def speed_advice(self) -> dict[str, str]:
        return {"learning": "Lower --grad-updates-per-step, --batch-size or --value-hidden-sizes."}


def _decay_steps(settings: Preset) -> int | None:
    """Weights that grow slow their own learning. Those of a fixed length need the rate to fall."""
    is_fixed = settings["q_network_batch_norm"] and not settings["q_network_layer_norm"]
    return settings["steps"] if is_fixed else None


_BY_LENGTH: Preset = {
    # Every checkpoint copies the buffer, so a short run gets a smaller one.
    "max_replay_size": Derived(lambda settings: sorted([100_000, settings["steps"], 1_000_000])[1]),
    "decay_steps": Derived(_decay_steps),
}

_ON_CPU: Preset = _BY_LENGTH | {"steps": 100_000}

# Brax's network sizes, and Playground's batch shape.
_ON_ACCELERATOR: Preset = _BY_LENGTH | {
    "steps": 5_000_000,
    "num_evals": 11,
    "num_eval_envs": 128,
    "num_envs": 128,
    "batch_size": 512,
    "grad_updates_per_step": 8,
    "min_replay_size": 8192,
    "policy_hidden_sizes": (256, 256),
    "value_hidden_sizes": (256, 256),
}


_VARIANCE_FLOOR = 1e-5


class NormalizedCritic(nn.Module):
    """A perceptron with batch normalisation, which keeps no running averages.

    Given `valid`, it standardises each hidden unit over those rows on all devices, and writes the means and
    variances to the collection "moments". Otherwise it reads them, and no row depends on another.
    """

    hidden_sizes: tuple[int, ...]
    activation: Activation

    @nn.compact
    def __call__(self, x: Float[Array, "N features"], valid: Bool[Array, "N"] | None) -> Float[Array, "N 1"]:
        init = nn.initializers.lecun_uniform()
        dense = functools.partial(nn.Dense, kernel_init=init, dot_general=dot_general)
        for layer, size in enumerate(self.hidden_sizes):
            x = dense(size, use_bias=False, name=f"hidden_{layer}")(x)
            mean, variance = self._moments(f"layer_{layer}", x, valid)
            scale = self.param(f"scale_{layer}", nn.initializers.ones, (size,), jnp.float32)
            offset = self.param(f"offset_{layer}", nn.initializers.zeros, (size,), jnp.float32)
            x = (x - mean) * (scale * lax.rsqrt(variance + _VARIANCE_FLOOR)) + offset
            x = function_of(self.activation, auto="swish")(x)
        return dense(1, name="head")(x)

    def _moments(self, name: str, x: Array, valid: Array | None) -> tuple[Array, Array]:
        if self.is_initializing():
            return jnp.zeros(()), jnp.ones(())
        if valid is not None:
            self.put_variable("moments", name, moments(x, valid, AXIS)[1:])
        if not self.has_variable("moments", name):
            raise UsageError(
                "SAC's critics are normalised over a minibatch. In your loss, get their values from "
                "self.q_values, or else set q_network_layer_norm."
            )
        return self.get_variable("moments", name)


def with_unit_weights(critics: PyTree) -> PyTree:
    """The parameters of `NormalizedCritic`s, with each hidden unit's weights scaled to a length of 1.

    The values stay the same. Left alone the weights would grow, and each step would turn them less.
    """

    def scaled(path: jax.tree_util.KeyPath, x: Array) -> Array:
        is_hidden = "hidden_" in jax.tree_util.keystr(path)
        return x * lax.rsqrt(jnp.square(x).sum(0) + 1e-12) if is_hidden else x

    return jax.tree.map_with_path(scaled, critics)


class TwinQ(nn.Module):
    hidden_sizes: tuple[int, ...]
    obs_keys: ObsKeys
    activation: Activation
    batch_norm: bool
    layer_norm: bool

    @nn.compact
    def __call__(
        self, obs: PyTree, action: Float[Array, "N A"], valid: Bool[Array, "N"] | None = None
    ) -> Float[Array, "2 N"]:
        x, sizes = jnp.hstack([inputs(obs, self.obs_keys)[1], action]), self.hidden_sizes

        def critic(name: str) -> Float[Array, "N 1"]:
            if self.batch_norm:
                return NormalizedCritic(sizes, self.activation, name=name)(x, valid)
            return MLP(sizes, 1, activation=self.activation, layer_norm=self.layer_norm, name=name)(x)

        return jnp.stack([critic(name)[:, 0] for name in ("first", "second")])


class Transitions(NamedTuple):
    obs: Float[Array, "*N observation"]
    action: Float[Array, "*N A"]
    """In [-1, 1]."""
    reward: Float[Array, "*N"]
    next_obs: Float[Array, "*N observation"]
    terminated: Bool[Array, "*N"]
    valid: Bool[Array, "*N"]


class Replay(NamedTuple):
    """Every leaf has a row for each of `B` environments."""

    ring: Transitions
    position: Int[Array, "B"]
    """Where the next trajectory goes."""
    filled: Int[Array, "B"]

    @classmethod
    def empty(cls, spec: Spec, length: int) -> Self:
        """One environment's."""
        obs, flags = (
            jnp.zeros((length, *spec.observation_shape), spec.observation_dtype),
            jnp.zeros(length, bool),
        )
        action, reward = jnp.zeros((length, spec.action_size), jnp.float32), jnp.zeros(length, jnp.float32)
        return cls(Transitions(obs, action, reward, obs, flags, flags), *jnp.zeros(2, jnp.int32))

    def add(self, batch: Batch) -> "Replay":
        """The ring's length must be a multiple of the batch's."""
        new = Transitions(
            batch.obs, jnp.tanh(batch.sample), batch.reward, batch.next_obs, batch.terminated, batch.valid
        )
        # What is not finite would stay long after the update that it spoiled.
        new = keep_rows(batch.valid & jnp.isfinite(new.action).all(-1), new)
        return jax.vmap(Replay._add_one, in_axes=(0, 1))(self, new)

    def next_rows(self, count: int) -> Int[Array, "B count"]:
        """Where `add` will put a batch of `count` steps."""
        return self.position[:, None] + jnp.arange(count)

    def draw(self, keys: PRNGKeyArray, count: int) -> Transitions:
        """`count` transitions from each environment, as `[B × count]`."""

        def from_one(replay: Replay, key: PRNGKeyArray) -> Transitions:
            rows = jax.random.randint(key, (count,), 0, replay.filled)
            return jax.tree.map(lambda x: x[rows], replay.ring)

        return jax.tree.map(lambda x: lax.collapse(x, 0, 2), jax.vmap(from_one)(self, keys))

    def _add_one(self, new: Transitions) -> "Replay":
        length, steps = len(self.ring.valid), len(new.valid)

        def written(old: Array, rows: Array) -> Array:
            return lax.dynamic_update_slice_in_dim(old, rows.astype(old.dtype), self.position, 0)

        return Replay(
            ring=jax.tree.map(written, self.ring, new),
            position=(self.position + steps) % length,
            filled=jnp.minimum(self.filled + steps, length),
        )


_CRITIC_AND_TEMPERATURE = ("q", "log_temperature")
_FIRST_TEMPERATURE = 0.2


class SAC(Algorithm):
    """Soft actor-critic (Haarnoja et al., 2018), for continuous actions.

    Its learner's `params` hold the policy's network, the two critics as "q", and the "log_temperature". The
    replay buffer is in the per-device state, so checkpoints hold it too. To change the objective, override
    `loss`, which reads the critics through `q_values`.

    Args:
        env: a `js.Env`, or only a `js.Spec` if the environments run on the host.
        config: a `js.SAC.Config`. By default, one with every default.
        episode_length: the time limit of an episode.

    Example:
        >>> import jaxrl_sentinel as js
        >>> from jaxrl_sentinel.envs import brax
        >>> js.SAC(brax.load("fast"), js.SAC.Config(num_envs=4, unroll_length=8)).steps_per_update
        32
    """

    config: Config
    Config = Config
    name = "sac"

    def __init__(self, env: Env | Spec, config: Any = None, episode_length: int = EPISODE_LENGTH) -> None:
        super().__init__(env, config, episode_length)
        config = self.config
        self.agent = config.agent(self.spec)
        self.critics = TwinQ(
            config.value_hidden_sizes,
            config.obs_keys(self.spec),
            config.activation,
            config.has_batch_norm,
            config.q_network_layer_norm,
        )
        self.optimizer = config.make_optimizer(config.descents_per_update, self.steps_per_update)
        writers = ("init_buffer", "store", "propose", "step")  # a subclass's own may write anywhere
        if all(getattr(type(self), name) is getattr(SAC, name) for name in writers):
            self.rows_to_overwrite = functools.partial(Replay.next_rows, count=config.unroll_length)

    @classmethod
    def preset(cls, accelerator: bool, on_host: bool) -> Preset:
        return dict(_ON_ACCELERATOR if accelerator else _ON_CPU)

    def init_learner(self, key: PRNGKeyArray) -> LearnerWithTarget:
        policy_key, q_key = jax.random.split(key)
        (params, normalizer), spec = self.agent.init(policy_key), self.spec
        obs, action = spec.unpacked(jnp.zeros((1, *spec.observation_shape))), jnp.zeros((1, spec.action_size))
        q = self.critics.init(q_key, obs, action)["params"]
        if self.config.has_batch_norm:
            q = with_unit_weights(q)
        params = params | {"q": q, "log_temperature": jnp.float32(math.log(_FIRST_TEMPERATURE))}
        return LearnerWithTarget(params, self.optimizer.init(params), normalizer, target=q)

    def init_buffer(self) -> Replay:
        return Replay.empty(self.spec, self.config.replay_length)

    def store(self, buffer: Replay, batch: Batch) -> Replay:
        return buffer.add(batch)

    def policy(self, learner: LearnerWithTarget) -> Policy:
        return AgentPolicy(self.agent, learner.params, learner.normalizer)

    def policy_state(self, learner: LearnerWithTarget) -> LearnerWithTarget:
        params = {name: x for name, x in learner.params.items() if name not in _CRITIC_AND_TEMPERATURE}
        return LearnerWithTarget(params, None, learner.normalizer, None)

    def q_values(
        self, critics: PyTree, learner: LearnerWithTarget, steps: Transitions, obs: Array, action: Array
    ) -> Float[Array, "2 N"]:
        """What the two critics expect of each action, for use in `loss`.

        Args:
            critics: their parameters: `params["q"]` or `learner.target`.
            learner: for its `normalizer`.
            steps: the minibatch. Its valid observations and actions, on all devices, set the means and
                variances of the critics' hidden units.
            obs: `N` raw observations.
            action: an action in [-1, 1] for each.

        Returns:
            The values, of shape `[2, N]`.
        """
        seen, asked = (self.agent.inputs(learner.normalizer, x)[1] for x in (steps.obs, obs))
        variables = {"params": critics}
        if self.config.has_batch_norm:
            # Only actions that were taken set the moments. Were the policy's own included, moving them all
            # the same way would change no value.
            values, found = self.critics.apply(variables, seen, steps.action, steps.valid, mutable="moments")
            if obs is steps.obs and action is steps.action:
                return values
            variables |= found
        return cast(Array, self.critics.apply(variables, asked, action))

    def loss(
        self, params: PyTree, learner: LearnerWithTarget, steps: Transitions, noise: Float[Array, "2 N A"]
    ) -> tuple[Array, dict[str, Array]]:
        """The sum of the critics', the policy's and the temperature's losses, on one device.

        Args:
            params: with respect to which the total is differentiated.
            learner: for its `normalizer`, and the `target` critics' parameters.
            steps: `N` transitions, with the fields `obs`, `action`, `reward`, `next_obs`, `terminated` and
                `valid`. Actions are in [-1, 1].
            noise: standard normal draws, for an action in `obs` and one in `next_obs`.

        Returns:
            The total, and a dictionary of metrics. Each is averaged and logged as `training/NAME`.
        """
        config, fixed = self.config, lax.stop_gradient(params)
        temperature = jnp.exp(fixed["log_temperature"])
        weight = steps.valid / jnp.maximum(lax.pmean(steps.valid.mean(), AXIS), 1 / config.batch_size)

        def mean(x: Array) -> Array:
            return (weight * x).mean()

        def q(critics: PyTree, obs: Array, action: Array) -> Array:
            both = self.q_values(critics, learner, steps, obs, action)
            return config.pessimism * both.min(0) + (1 - config.pessimism) * both.mean(0)

        def act(params: PyTree, obs: Array, noise: Array) -> tuple[Array, Array]:
            distribution: Any = self.agent.apply(params, learner.normalizer, obs)[0]
            sample = distribution.loc + distribution.scale * noise
            return distribution.action(sample), distribution.log_prob(sample)

        next_action, next_log_prob = act(fixed, steps.next_obs, noise[1])
        next_value = q(learner.target, steps.next_obs, next_action) - temperature * next_log_prob
        target = steps.reward * config.reward_scaling + config.discounting * jnp.where(
            steps.terminated, 0, next_value
        )
        values = self.q_values(params["q"], learner, steps, steps.obs, steps.action)
        before = lax.stop_gradient(values)
        targets = before + tempered(target - before, jnp.stack([steps.valid] * 2), AXIS)
        q_loss = mean(0.5 * jnp.square(values - targets).sum(0))

        action, log_prob = act(params, steps.obs, noise[0])
        policy_loss = mean(temperature * log_prob - q(fixed["q"], steps.obs, action))
        excess = lax.stop_gradient(mean(-log_prob - config.entropy_per_action * self.spec.action_size))
        return probe(q_loss + policy_loss + params["log_temperature"] * excess, "loss"), {
            "q_loss": q_loss,
            "policy_loss": policy_loss,
            "entropy": mean(-log_prob),
            "temperature": temperature,
            "q_mean": mean(values.mean(0)),
        }

    def learn(
        self, learner: LearnerWithTarget, batch: Batch, keys: PRNGKeyArray
    ) -> tuple[LearnerWithTarget, Diagnostics]:
        config, replay = self.config, batch.buffer
        start = learner._replace(normalizer=self.agent.observe(learner.normalizer, batch.obs, batch.valid))
        descend = functools.partial(self._descend_once, replay)
        end, found = lax.scan(descend, start, split_each(keys, config.descents_per_update))
        is_ready = replay.filled[0] >= math.ceil(config.min_replay_size / config.num_envs)
        end, found = jax.tree.map(functools.partial(jnp.where, is_ready), end, start), descent.combined(found)
        actions = signs.of_actions(self.agent.action(batch.sample), self.spec)
        return end, descent.after_normalizer(start.normalizer, found._replace(signs=found.signs | actions))

    def _descend_once(
        self, replay: Replay, learner: LearnerWithTarget, keys: PRNGKeyArray
    ) -> tuple[LearnerWithTarget, Diagnostics]:
        config, (draw_keys, noise_keys) = self.config, split_each(keys, 2)
        count = config.batch_size // config.num_envs
        steps = replay.draw(draw_keys, count)
        steps = keep_rows(steps.valid, steps)
        noise = jax.vmap(lambda key: jax.random.normal(key, (2, count, self.spec.action_size)), out_axes=1)(
            noise_keys
        )

        def objective(params: PyTree, steps: Transitions) -> tuple[Array, dict[str, Array]]:
            return self.loss(params, learner, steps, lax.collapse(noise, 1, 3))

        start = learner.params, learner.opt_state
        (params, opt_state), found = descent.descend_once(
            objective, self.optimizer, config.max_grad_norm, start, steps
        )
        if config.has_batch_norm:
            params = params | {"q": with_unit_weights(params["q"])}
        target = optax.incremental_update(params["q"], learner.target, config.tau)
        stages = nonfinite_sum(OrderedDict(replay=steps)) | found.stages
        return LearnerWithTarget(params, opt_state, learner.normalizer, target), found._replace(stages=stages)
