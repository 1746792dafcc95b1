"""From raw observations to an action distribution and a value."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxrl_sentinel.algorithms.axis import AXIS
from jaxrl_sentinel.algorithms.policy import Policy
from jaxrl_sentinel.envs.base import Spec
from jaxrl_sentinel.rl.distributions import Categorical, ClippedGaussian, Distribution, TanhGaussian
from jaxrl_sentinel.rl.statistics import Normalizer
from jaxrl_sentinel.sentinel.probe import probe


class Learner(NamedTuple):
    params: Any
    opt_state: Any
    normalizer: Normalizer


class LearnerWithTarget(NamedTuple):
    params: Any
    opt_state: Any
    normalizer: Normalizer
    target: Any
    """A moving average of the critic's parameters."""


@dataclasses.dataclass(frozen=True)
class Agent:
    spec: Spec
    network: Any
    """Has `init` and `apply`, and maps `[N, *observation]` to `[N, policy_outputs]` and a value `[N]`."""
    normalize_observations: bool
    dtype: str = "float32"
    noise: float = 1.0
    """Multiplies the spread of continuous actions."""
    bfloat16: bool = False
    squash: bool = True
    """Whether tanh brings a continuous action within its bounds. If not, it is clipped."""
    observation_clip: float | None = None

    def init(self, key: PRNGKeyArray) -> tuple[Any, Normalizer]:
        shape = self.spec.observation_shape
        params = self._variables(key, self.spec.unpacked(jnp.zeros((1, *shape), self.dtype)))["params"]
        params = jax.tree.map(lambda x: x.astype(self.dtype), params)
        if not self.normalize_observations:
            return params, Normalizer.create((), self.dtype)
        return params, Normalizer.create(shape, self.dtype, with_tail=self.observation_clip is None)

    def initial_carry(self) -> Any:
        return ()

    def observe(self, normalizer: Normalizer, obs: Array, valid: Bool[Array, "*B"]) -> Normalizer:
        """Adds the valid observations of all devices to the running statistics."""
        if not self.normalize_observations:
            return normalizer
        return normalizer.observe(obs.astype(self.dtype), valid, AXIS)

    def apply(
        self, params: Any, normalizer: Normalizer, obs: Array
    ) -> tuple[Distribution, Float[Array, "*B"]]:
        """The action distribution and the value of raw observations, which may have any batch axes."""
        batch, inputs = self.inputs(normalizer, obs)
        return self._outputs(self.network.apply({"params": params}, inputs), batch)

    def step(self, params: Any, normalizer: Any, carry: Any, obs: Array) -> tuple[Any, Distribution, Array]:
        """The next carry, and what `apply` gives."""
        return carry, *self.apply(params, normalizer, obs)

    def action(self, sample: Float[Array, "*B A"]) -> Array:
        """A continuous sample as the environment takes it."""
        return self.spec.scaled(jnp.tanh(sample) if self.squash else jnp.clip(sample, -1, 1))

    def inputs(self, normalizer: Normalizer, obs: Array) -> tuple[tuple[int, ...], Any]:
        """The batch shape of raw observations, and the `[N]` inputs that a network takes for them."""
        shape = self.spec.observation_shape
        batch = obs.shape[: obs.ndim - len(shape)]
        if obs.shape != batch + shape:
            raise ValueError(f"Expected observations of shape {shape}, or a batch of them, not {obs.shape}.")
        obs = obs.astype(self.dtype)
        if self.normalize_observations and self.observation_clip is not None:
            obs = normalizer.clipped(obs, self.observation_clip)
        elif self.normalize_observations:
            obs = normalizer.normalize(obs)
        elif self.spec.observation_dtype == "uint8":
            obs *= 1 / 255
        inputs = obs.reshape(-1, *shape).astype(jnp.bfloat16 if self.bfloat16 else self.dtype)
        return batch, self.spec.unpacked(inputs)

    def _variables(self, key: PRNGKeyArray, inputs: Any) -> Any:
        return self.network.init(key, inputs)

    def _outputs(self, heads: tuple[Array, Array], batch: tuple[int, ...]) -> tuple[Distribution, Array]:
        outputs, value = (x.astype(self.dtype) for x in heads)
        outputs, value = probe((outputs.reshape(*batch, -1), value.reshape(batch)), "policy")
        if self.spec.discrete:
            return Categorical(outputs), value
        if self.squash:
            return TanhGaussian.from_outputs(outputs, self.noise), value
        return ClippedGaussian.from_outputs(outputs), value


@dataclasses.dataclass(frozen=True, eq=False)
class AgentPolicy(Policy):
    """Samples from an agent's distribution. It takes one observation or a batch."""

    agent: Agent
    params: Any = dataclasses.field(repr=False)
    normalizer: Normalizer = dataclasses.field(repr=False)

    def initial_carry(self) -> Any:
        return self.agent.initial_carry()

    def act(self, carry: Any, obs: Any, key: PRNGKeyArray | None = None) -> tuple[Any, Array]:
        return self.act_with_log_prob(carry, obs, key)[:2]

    def act_with_log_prob(
        self, carry: Any, obs: Any, key: PRNGKeyArray | None = None
    ) -> tuple[Any, Array, Array, Array]:
        # Outside `jax.enable_x64`, a float64 policy computes in float32.
        agent = dataclasses.replace(self.agent, dtype=jax.dtypes.canonicalize_dtype(self.agent.dtype).name)
        carry, distribution, _ = agent.step(self.params, self.normalizer, carry, agent.spec.packed(obs))
        sample = distribution.mode() if key is None else distribution.sample(key)
        return carry, agent.spec.scaled(distribution.action(sample)), sample, distribution.log_prob(sample)
