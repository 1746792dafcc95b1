"""What PPO and V-trace share: the shape of a batch, the network, and the normalising of their inputs."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Collection
from typing import Any, Literal, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from jaxrl_sentinel.algorithms import signs
from jaxrl_sentinel.algorithms.agent import Agent, AgentPolicy, Learner, RecurrentAgent, restarts
from jaxrl_sentinel.algorithms.agent_config import NETWORKS, AgentConfig, own_network
from jaxrl_sentinel.algorithms.axis import AXIS
from jaxrl_sentinel.algorithms.base import Algorithm
from jaxrl_sentinel.algorithms.config import EPISODE_LENGTH, Layout, Preset, RolloutConfig, Scaling
from jaxrl_sentinel.algorithms.descent import Point, after_normalizer
from jaxrl_sentinel.algorithms.policy import Policy
from jaxrl_sentinel.algorithms.rollout import Batch, shifted
from jaxrl_sentinel.algorithms.state import Diagnostics
from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.envs.actions import Continuous
from jaxrl_sentinel.envs.base import Env, Spec
from jaxrl_sentinel.envs.packing import is_privileged
from jaxrl_sentinel.envs.rarely import rarely
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.networks import (
    CELLS,
    TORSOS,
    ActorCritic,
    NatureCNN,
    Recurrent,
    SharedTorso,
    is_recurrent,
    shortest_side,
)
from jaxrl_sentinel.rl.distributions import Distribution
from jaxrl_sentinel.rl.spikes import winsorized
from jaxrl_sentinel.rl.statistics import Normalizer, moments
from jaxrl_sentinel.schema import setting

_SMALLEST_IMAGE = 8


@dataclasses.dataclass(frozen=True)
class ModelFreeConfig(RolloutConfig, AgentConfig):
    network_settings = (*AgentConfig.network_settings, "distribution", "rnn_size")

    batch_size: int = setting(16, "Trajectories in one step of the optimiser; for SAC, transitions.")
    entropy_cost: float = setting(1e-3, "The weight of the entropy bonus.", zero=True)
    vf_coefficient: float = setting(0.5, "The weight of half the squared value error.", zero=True)
    bfloat16: bool = setting(False, "Compute the network in bfloat16. Its weights stay float32.")
    distribution: Literal["tanh_normal", "normal"] = setting(
        "tanh_normal", "Of continuous actions. normal is clipped, and its scale ignores the observation."
    )
    rnn_size: int = setting(64, "Units in the cell of a gru or lstm network.")
    normalize_rewards: bool = setting(False, "Divide rewards by the running spread of the discounted return.")

    @property
    @abc.abstractmethod
    def minibatches(self) -> int:
        """How many an update collects."""

    @property
    def descents_per_update(self) -> int:
        return self.minibatches

    @property
    def trajectories(self) -> int:
        return self.batch_size * self.minibatches

    @property
    def scaling(self) -> Scaling:
        return super().scaling._replace(normalize_rewards=self.normalize_rewards)

    def fit(self, layout: Layout, fixed: Collection[str]) -> Self:
        """`normalize_rewards` replaces a preset's scale."""
        fitted = super().fit(layout, fixed)
        if not self.normalize_rewards or "reward_scaling" in fixed:
            return fitted
        return dataclasses.replace(fitted, reward_scaling=1.0)

    def batch_memory(self, observation: float, environment: float) -> tuple[float, str]:
        orders = 4 * self.descents_per_update / self.minibatches  # each epoch shuffles the steps
        advice = "a batch: lower batch_size, unroll_length or the number of minibatches or epochs"
        return observation + 4 * max(self.policy_hidden_sizes, default=0) + orders, advice

    def agent(self, spec: Spec) -> Agent:
        if self.network in NETWORKS:
            torso = self._torso_for(spec)
            network = self._built_in(spec, torso)
        else:
            torso, network = "own", own_network(self.network, spec)
        normalize = self.normalize_observations and (torso == "mlp" or spec.observation_dtype != "uint8")
        kind = RecurrentAgent if is_recurrent(network) else Agent
        squash, clip = self.distribution != "normal", self.observation_clip
        return kind(spec, network, normalize, bfloat16=self.bfloat16, squash=squash, observation_clip=clip)

    @property
    def _torso_and_cell(self) -> tuple[str, Any]:
        """Of a built-in network. The cell is None unless it is recurrent."""
        name = str(self.network) if self.network in NETWORKS else "auto"
        torso, _, cell = name.rpartition("-")
        return (torso or "auto", cell) if cell in CELLS else (name, None)

    def _built_in(self, spec: Spec, torso: str) -> nn.Module:
        outputs, cell = spec.actions.policy_outputs, self._torso_and_cell[1]
        constant_scale = self.distribution == "normal" and isinstance(spec.actions, Continuous)
        options: dict[str, Any] = {"activation": self.activation, "constant_scale": constant_scale}
        if torso == "mlp":
            make = functools.partial(Recurrent, cell, self.rnn_size) if cell else ActorCritic
            sizes = self.policy_hidden_sizes, self.value_hidden_sizes
            return make(outputs, *sizes, obs_keys=self.obs_keys(spec), **options)
        if cell:
            return Recurrent(cell, self.rnn_size, outputs, make_torso=TORSOS[torso], **options)
        return SharedTorso(TORSOS[torso], outputs, **options)

    def _torso_for(self, spec: Spec) -> str:
        torso, shape = self._torso_and_cell[0], spec.observation_shape
        side = shortest_side(shape)
        if torso == "board" or (torso == "auto" and spec.boards):
            if not (any(self.obs_keys(spec)) or any(map(is_privileged, spec.parts or ()))):
                return "board"
            if torso == "board":
                raise UsageError("In the board network, the policy and the value must read the same entries.")
        if torso == "auto":
            image = side >= _SMALLEST_IMAGE and (len(shape) == 3 or spec.observation_dtype == "uint8")
            return "mlp" if not image else "nature" if side >= NatureCNN.SMALLEST_SIDE else "impala"
        needed = {"mlp": 0, "nature": NatureCNN.SMALLEST_SIDE, "impala": 1}[torso]
        if side < needed:
            images = f"images of at least {needed} × {needed}" if side else "images"
            raise UsageError(f"The {self.network} network needs {images}, not observations of shape {shape}.")
        return torso

    def _nearest_sizes(self, layout: Layout, fixed: Collection[str]) -> Preset:
        """Only `num_envs` and `batch_size` move."""
        devices = layout.devices

        def batch_size_for(shared_among: int) -> int:
            whole_unrolls = shared_among // math.gcd(shared_among, self.minibatches)
            # A recurrent network's trajectories cannot be cut into pieces.
            pieces = 1 if self._torso_and_cell[1] else self.unroll_length
            unit = math.lcm(whole_unrolls, devices // math.gcd(devices, pieces))
            return self.batch_size if "batch_size" in fixed else unit * max(1, round(self.batch_size / unit))

        def distance(num_envs: int) -> tuple[bool, float]:
            size = batch_size_for(num_envs)
            change = 2 * abs(math.log(size / self.batch_size)) + abs(math.log(num_envs / self.num_envs))
            return size * self.minibatches % num_envs != 0, change

        if layout.on_host:
            return {"batch_size": batch_size_for(devices)}
        options = range(devices, 2 * self.num_envs + devices, devices)
        num_envs = self.num_envs if "num_envs" in fixed else min(options, key=distance)
        return {"num_envs": num_envs, "batch_size": batch_size_for(num_envs)}

    def require_divisible(self, layout: Layout) -> None:
        devices, on_host = layout
        super().require_divisible(Layout(1) if on_host else layout)
        batch = f"batch_size ({self.batch_size})"
        if self.minibatches > 1:
            batch = f"batch_size × num_minibatches ({self.batch_size} × {self.minibatches})"
        if on_host and self.trajectories % devices:
            raise UsageError(f"{batch} must be divisible by the {devices} devices.")
        if not on_host and self.trajectories % self.num_envs:
            raise UsageError(
                f"{batch} must be divisible by num_envs ({self.num_envs}), so that all environments give the "
                "same number of trajectories."
            )
        if self.batch_size * self.unroll_length % devices:
            raise UsageError(
                f"A minibatch of batch_size × unroll_length ({self.batch_size} × {self.unroll_length}) steps "
                f"must be divisible by the {devices} devices."
            )


class Returns(NamedTuple):
    """The discounted sum of each episode's rewards so far."""

    in_batch: Float[Array, "*B T"]
    carried: Float[Array, "*B"]
    """Into the next batch."""

    @classmethod
    def zero(cls, length: int) -> Self:
        return cls(jnp.zeros(length, jnp.float32), jnp.float32(0))

    def after(self, batch: Batch, discount: float) -> "Returns":
        def advance(so_far: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
            reward, ended = step
            total = discount * so_far + reward.astype(so_far.dtype)
            return jnp.where(ended | ~jnp.isfinite(total), 0, total), total

        carried, totals = lax.scan(advance, self.carried, (batch.reward, batch.ended))
        return Returns(totals.T, carried)


def normalized_rewards(rewards: Array, returns: Normalizer) -> Array:
    """Unlike Stable-Baselines3, it clips nothing. Rewards that have never varied stay as they are."""
    return rewards / jnp.where(returns.variance > 0, jnp.sqrt(returns.variance), 1)


class LearnerWithReturns(NamedTuple):
    params: PyTree
    opt_state: PyTree
    normalizer: Normalizer
    returns: Normalizer
    """The running statistics that normalise rewards."""


class ModelFree(Algorithm):
    config: ModelFreeConfig

    def __init__(self, env: Env | Spec, config: Any = None, episode_length: int = EPISODE_LENGTH) -> None:
        super().__init__(env, config, episode_length)
        self.agent = self.config.agent(self.spec)
        self.optimizer = self.config.make_optimizer(self.config.descents_per_update, self.steps_per_update)

    @abc.abstractmethod
    def improve(
        self, start: Point, normalizer: Normalizer, batch: Batch, keys: PRNGKeyArray
    ) -> tuple[Point, Diagnostics]:
        """Takes the update's optimiser steps. `batch` is this device's `[T, B]` share; `keys` is `[B]`."""

    def init_learner(self, key: PRNGKeyArray) -> PyTree:
        params, normalizer = self.agent.init(key)
        learner = Learner(params, self.optimizer.init(params), normalizer)
        if self.config.normalize_rewards:
            return LearnerWithReturns(*learner, Normalizer.create(()))
        return learner

    def init_buffer(self) -> PyTree:
        return Returns.zero(self.batch_length) if self.config.normalize_rewards else ()

    def store(self, buffer: PyTree, batch: Batch) -> PyTree:
        if not self.config.normalize_rewards:
            return buffer
        for_statistics = batch._replace(reward=winsorized(batch.reward, batch.valid, AXIS))
        return buffer.after(for_statistics, self.config.discounting)

    def policy(self, learner: Learner) -> Policy:
        return AgentPolicy(self.agent, learner.params, learner.normalizer)

    def policy_state(self, learner: Learner) -> Learner:
        return learner._replace(opt_state=None)

    def learn(self, learner: PyTree, batch: Batch, keys: PRNGKeyArray) -> tuple[PyTree, Diagnostics]:
        policy = self.policy(learner)
        if type(policy).act_with_log_prob is Policy.act_with_log_prob:
            raise UsageError(
                f"{type(self).__name__} needs the log-probability of each action, so its policy "
                f"{type(policy).__name__} must define act_with_log_prob."
            )
        if self.config.normalize_rewards:
            returns = learner.returns.update(moments(batch.buffer.in_batch.T, batch.valid, AXIS))
            learner = learner._replace(returns=returns)
            batch = batch._replace(reward=normalized_rewards(batch.reward, returns))
        # The loss must see the inputs that the policy acted on, so the normaliser moves only afterwards.
        start = learner.params, learner.opt_state
        (params, opt_state), found = self.improve(start, learner.normalizer, batch, keys)
        normalizer = self.agent.observe(learner.normalizer, batch.obs, batch.valid)
        actions = signs.of_actions(self.agent.action(batch.sample), self.spec)
        found = after_normalizer(normalizer, found._replace(signs=found.signs | actions))
        return learner._replace(params=params, opt_state=opt_state, normalizer=normalizer), found

    def policy_and_values(
        self, params: PyTree, normalizer: Normalizer, batch: Batch
    ) -> tuple[Distribution, Array, Array]:
        """The action distribution and the value before each step, and the value after it.

        After a step that terminated, the value means nothing.
        """
        if isinstance(self.agent, RecurrentAgent):
            after, distribution, values = self.agent.unroll(
                params, normalizer, batch.obs, batch.carry, restarts(batch)
            )
            carries = jax.tree.map(lambda x: lax.stop_gradient(x[-len(batch.next_obs_tail) :]), after)
        else:
            carries, (distribution, values) = (), self.agent.apply(params, normalizer, batch.obs)

        def value_of(carry: PyTree, obs: Array) -> Array:
            return self.agent.step(lax.stop_gradient(params), normalizer, carry, obs)[2]

        return distribution, values, _next_values(value_of, values, carries, batch)


def _next_values(
    value_of: Callable[[PyTree, Array], Array], values: Array, carries: PyTree, batch: Batch
) -> Array:
    """Most are the next step's `values`. The network runs for the last step, and where a rollout was cut."""
    tail = carries, batch.next_obs_tail
    if len(batch.next_obs_tail) < len(values):
        return shifted(values, value_of(*tail))
    follows = shifted(batch.obs, batch.next_obs_tail[-1:]) == batch.next_obs_tail
    cut = (batch.truncated | ~follows.all(range(2, follows.ndim))) & ~batch.terminated
    first, envs = cut.argmax(0), jnp.arange(values.shape[1])
    at_cut, last = value_of(*jax.tree.map(lambda x: jnp.stack([x[first, envs], x[-1]]), tail))
    with_one_cut_each = jnp.where(cut, at_cut, shifted(lax.stop_gradient(values), last[None]))
    return rarely(cut.sum(0).max() > 1, lambda: value_of(*tail), with_one_cut_each)
