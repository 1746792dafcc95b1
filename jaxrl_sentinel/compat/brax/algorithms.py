"""Our PPO and APG on Brax's own networks and normaliser, so that Brax can use the parameters as they are."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Literal

import jax
import jax.numpy as jnp
import optax
from brax.training import distribution as distributions
from brax.training.acme import running_statistics
from brax.training.acme.running_statistics import RunningStatisticsState
from brax.training.agents.apg.networks import make_apg_networks
from brax.training.agents.ppo.networks import make_ppo_networks
from jax import lax
from jaxtyping import Array, Bool, PRNGKeyArray

from jaxrl_sentinel import user_code
from jaxrl_sentinel.algorithms.agent import Agent
from jaxrl_sentinel.algorithms.apg import APG
from jaxrl_sentinel.algorithms.apg import Config as APGConfig
from jaxrl_sentinel.algorithms.axis import AXIS
from jaxrl_sentinel.algorithms.config import Preset
from jaxrl_sentinel.algorithms.descent import Point
from jaxrl_sentinel.algorithms.ppo import PPO
from jaxrl_sentinel.algorithms.ppo import Config as PPOConfig
from jaxrl_sentinel.algorithms.rollout import Batch
from jaxrl_sentinel.algorithms.state import Diagnostics
from jaxrl_sentinel.aliases import PyTree, UserObject
from jaxrl_sentinel.envs.actions import Continuous
from jaxrl_sentinel.envs.base import Spec
from jaxrl_sentinel.envs.rows import keep_rows
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.rl.distributions import Distribution, Gaussian, TanhGaussian
from jaxrl_sentinel.rl.spikes import ABSURD, winsorized
from jaxrl_sentinel.schema import part, setting
from jaxrl_sentinel.sentinel.probe import probe

_LARGEST_NORMALIZED = 1e3
_DISTRIBUTIONS: dict[type, type[Gaussian]] = {
    distributions.NormalTanhDistribution: TanhGaussian,
    distributions.NormalDistribution: Gaussian,
}


def observation_shapes(spec: Spec) -> PyTree:
    return {key: tuple(shape) for key, shape in spec.parts.items()} if spec.parts else spec.observation_shape


@dataclasses.dataclass(frozen=True)
class BraxAgent(Agent):
    """`network` is what a `network_factory` returned, and the normaliser is a `RunningStatisticsState`."""

    statistics: Mapping[str, object] = dataclasses.field(default_factory=dict)
    until_count: int | None = None

    @staticmethod
    def networks(factory: UserObject, observation_size: PyTree, spec: Spec, normalize: bool) -> UserObject:
        if not isinstance(spec.actions, Continuous):
            raise UsageError("Brax's networks have continuous actions. For discrete ones, use js.train.")
        preprocess = running_statistics.normalize if normalize else lambda obs, _: obs
        with user_code.blamed("network_factory"):
            made = factory(observation_size, spec.action_size, preprocess_observations_fn=preprocess)
            kind = type(made.parametric_action_distribution)
        if kind not in _DISTRIBUTIONS:
            known = " and ".join(one.__name__ for one in _DISTRIBUTIONS)
            raise UsageError(f"network_factory gives a {kind.__name__}, and only {known} are supported.")
        return made

    def init(self, key: PRNGKeyArray) -> tuple[PyTree, RunningStatisticsState]:
        parts = [name for name in ("policy", "value") if hasattr(self.network, f"{name}_network")]
        keys = jax.random.key_data(jax.random.split(key, len(parts)))
        params = {
            name: getattr(self.network, f"{name}_network").init(key)
            for name, key in zip(parts, keys, strict=True)
        }
        example = jax.tree.map(
            lambda x: x[0], self.spec.unpacked(jnp.zeros((1, *self.spec.observation_shape)))
        )
        normalizer = running_statistics.init_state(example, **self.statistics)
        return jax.tree.map(lambda x: x.astype(self.dtype), params), normalizer

    def observe(self, normalizer: RunningStatisticsState, obs: Array, valid: Array) -> RunningStatisticsState:
        # Brax's networks compress nothing, so a large value is readable only if the statistics take it in.
        obs = winsorized(obs.astype(self.dtype), valid, AXIS, least=ABSURD)
        obs, valid = self.spec.unpacked(lax.collapse(obs, 0, valid.ndim)), valid.ravel()
        # Brax's "ema" mode ignores the weights, so a quarantined step is made as harmless as it can be.
        obs = jax.tree.map(lambda x, mean: jnp.where(valid, x.T, mean.T[..., None]).T, obs, normalizer.mean)
        updated = running_statistics.update(
            normalizer, obs, weights=valid.astype("int32"), pmap_axis_name=AXIS, until_count=self.until_count
        )
        seen = lax.psum(valid.sum(), AXIS) > 0
        return jax.tree.map(lambda new, old: jnp.where(seen, new, old), updated, normalizer)

    def can_read(self, normalizer: RunningStatisticsState, obs: Array) -> Bool[Array, "T B"]:
        """Whether a network's inputs are small enough for their gradient not to drown all the others."""
        inputs, limit = self.spec.unpacked(lax.collapse(obs, 0, 2).astype(self.dtype)), ABSURD
        if self.normalize_observations:
            inputs, limit = running_statistics.normalize(inputs, normalizer), _LARGEST_NORMALIZED
        within = [(jnp.abs(x) < limit).all(range(1, x.ndim)) for x in jax.tree.leaves(inputs)]
        return jnp.stack(within).all(0).reshape(obs.shape[:2])

    def apply(
        self, params: PyTree, normalizer: RunningStatisticsState, obs: Array
    ) -> tuple[Distribution, Array]:
        shape, actions = self.spec.observation_shape, self.network.parametric_action_distribution
        batch = obs.shape[: obs.ndim - len(shape)]
        inputs = self.spec.unpacked(obs.astype(self.dtype).reshape(-1, *shape))
        normal = actions.create_dist(self.network.policy_network.apply(normalizer, params["policy"], inputs))
        value = jnp.zeros(math.prod(batch))
        if "value" in params:
            value = self.network.value_network.apply(normalizer, params["value"], inputs)
        loc, scale = (x.reshape(*batch, -1) for x in jnp.broadcast_arrays(normal.loc, normal.scale))
        loc, scale, value = probe((loc, scale, value.reshape(batch)), "policy")
        return _DISTRIBUTIONS[type(actions)](loc, scale), value


class BraxPPO(PPO):
    @dataclasses.dataclass(frozen=True)
    class Config(PPOConfig):
        network_settings = (
            "network_factory",
            "normalize_observations",
            "normalize_observations_std_eps",
            "normalize_observations_mode",
        )

        network_factory: object = part(None, "As for Brax's ppo.train.")
        normalize_observations_std_eps: float = setting(0.0, "Added to the variance of each observation.")
        normalize_observations_mode: Literal["welford", "ema"] = setting("welford", "Of the statistics.")
        normalize_until_count: int | None = setting(None, "When the statistics freeze.", high=2**63 - 1)

        def agent(self, spec: Spec) -> Agent:
            factory, normalize = self.network_factory or make_ppo_networks, self.normalize_observations
            networks = BraxAgent.networks(factory, observation_shapes(spec), spec, normalize)
            statistics = {
                "std_eps": self.normalize_observations_std_eps,
                "mode": self.normalize_observations_mode,
            }
            return BraxAgent(
                spec, networks, normalize, statistics=statistics, until_count=self.normalize_until_count
            )

    name, title = "brax_ppo", "PPO"
    agent: BraxAgent

    def improve(
        self, start: Point, normalizer: RunningStatisticsState, batch: Batch, keys: PRNGKeyArray
    ) -> tuple[Point, Diagnostics]:
        """It leaves out the steps from or to an observation that Brax's networks cannot read."""
        before, after = (self.agent.can_read(normalizer, obs) for obs in (batch.obs, batch.next_obs))
        return super().improve(start, normalizer, keep_rows(before & after, batch._replace(buffer=())), keys)

    @classmethod
    def preset(cls, accelerator: bool, on_host: bool) -> Preset:
        return {}


class BraxAPG(APG):
    @dataclasses.dataclass(frozen=True)
    class Config(APGConfig):
        network_settings = ("network_factory", "normalize_observations")

        network_factory: object = part(None, "As for Brax's apg.train.")
        adam_b: tuple[float, ...] = setting((0.7, 0.95), "Adam's two decay rates.", high=1, zero=True)
        schedule_decay: float = setting(0.997, "Multiplies the learning rate after each update.")

        def agent(self, spec: Spec) -> Agent:
            factory, normalize = self.network_factory or make_apg_networks, self.normalize_observations
            size = observation_shapes(spec) if spec.parts else spec.observation_shape[-1]
            return BraxAgent(spec, BraxAgent.networks(factory, size, spec, normalize), normalize, self.dtype)

        def make_optimizer(self, descents: int, steps: int, **adam: object) -> optax.GradientTransformation:
            rate = optax.exponential_decay(self.learning_rate, 1, self.schedule_decay)
            return optax.chain(optax.clip(1.0), optax.adam(rate, *self.adam_b))

    name, title = "brax_apg", "APG"

    @classmethod
    def preset(cls, accelerator: bool, on_host: bool) -> Preset:
        return {}
