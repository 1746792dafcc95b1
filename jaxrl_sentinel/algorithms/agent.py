"""From raw observations to an action distribution and a value, with or without a memory."""

import dataclasses
import functools
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxrl_sentinel import networks
from jaxrl_sentinel.algorithms.axis import AXIS
from jaxrl_sentinel.algorithms.policy import Policy
from jaxrl_sentinel.algorithms.rollout import Batch
from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.envs.actions import masked
from jaxrl_sentinel.envs.base import Spec
from jaxrl_sentinel.envs.rows import select_rows
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.rl.distributions import Distribution
from jaxrl_sentinel.rl.statistics import Normalizer
from jaxrl_sentinel.sentinel.probe import probe


class Learner(NamedTuple):
    params: PyTree
    opt_state: PyTree
    normalizer: Normalizer


class LearnerWithTarget(NamedTuple):
    params: PyTree
    opt_state: PyTree
    normalizer: Normalizer
    target: PyTree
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

    def init(self, key: PRNGKeyArray) -> tuple[PyTree, Normalizer]:
        shape = self.spec.observation_shape
        params = self._variables(key, self.spec.unpacked(jnp.zeros((1, *shape), self.dtype)))["params"]
        params = jax.tree.map(lambda x: x.astype(self.dtype), params)
        if not self.normalize_observations:
            return params, Normalizer.create((), self.dtype)
        return params, Normalizer.create(shape, self.dtype, with_tail=self.observation_clip is None)

    def initial_carry(self) -> PyTree:
        return ()

    def observe(self, normalizer: Normalizer, obs: Array, valid: Bool[Array, "*B"]) -> Normalizer:
        """Adds the valid observations of all devices to the running statistics."""
        if not self.normalize_observations:
            return normalizer
        return normalizer.observe(self.spec.split(obs)[0].astype(self.dtype), valid, AXIS)

    def apply(
        self, params: PyTree, normalizer: Normalizer, obs: Array
    ) -> tuple[Distribution, Float[Array, "*B"]]:
        """The action distribution and the value of raw observations, which may have any batch axes."""
        batch, inputs = self.inputs(normalizer, obs)
        return self._outputs(self.network.apply({"params": params}, inputs), batch, obs)

    def step(
        self, params: PyTree, normalizer: Normalizer, carry: PyTree, obs: Array
    ) -> tuple[PyTree, Distribution, Array]:
        """The next carry, and what `apply` gives."""
        return carry, *self.apply(params, normalizer, obs)

    def action(self, sample: Array) -> Array:
        """A sample as the environment takes it."""
        return self.spec.scaled(self.spec.actions.bounded(sample, self.squash))

    def inputs(self, normalizer: Normalizer, obs: Array) -> tuple[tuple[int, ...], PyTree]:
        """The batch shape of raw observations, and the `[N]` inputs that a network takes for them."""
        shape = self.spec.packed_shape
        batch = obs.shape[: obs.ndim - len(shape)]
        if obs.shape != batch + shape:
            raise ValueError(f"Expected observations of shape {shape}, or a batch of them, not {obs.shape}.")
        obs, mask = self.spec.split(obs)
        obs, shape = obs.astype(self.dtype), self.spec.observation_shape
        if self.normalize_observations and self.observation_clip is not None:
            obs = normalizer.clipped(obs, self.observation_clip)
        elif self.normalize_observations:
            obs = normalizer.normalize(obs)
        elif self.spec.observation_dtype == "uint8":
            obs *= 1 / 255
        inputs = obs.reshape(-1, *shape).astype(jnp.bfloat16 if self.bfloat16 else self.dtype)
        return batch, self.spec.unpacked(inputs, mask)

    def _variables(self, key: PRNGKeyArray, inputs: PyTree) -> PyTree:
        return self.network.init(key, inputs)

    def _outputs(
        self, heads: tuple[Array, Array], batch: tuple[int, ...], obs: Array
    ) -> tuple[Distribution, Array]:
        outputs, value = (x.astype(self.dtype) for x in heads)
        outputs, value = probe((outputs.reshape(*batch, -1), value.reshape(batch)), "policy")
        outputs = masked(outputs, self.spec.split(obs)[1])
        return self.spec.actions.distribution(outputs, self.squash, self.noise), value


@dataclasses.dataclass(frozen=True, eq=False)
class AgentPolicy(Policy):
    """Samples from an agent's distribution. It takes one observation or a batch."""

    agent: Agent
    params: PyTree = dataclasses.field(repr=False)
    normalizer: Normalizer = dataclasses.field(repr=False)

    def initial_carry(self) -> PyTree:
        return self.agent.initial_carry()

    def act(
        self, carry: PyTree, obs: PyTree, key: PRNGKeyArray | None = None, action_mask: PyTree = None
    ) -> tuple[PyTree, Array]:
        if action_mask is not None:
            obs = self.agent.spec.packed(obs, action_mask)
        return self.act_with_log_prob(carry, obs, key)[:2]

    def __call__(self, obs: PyTree, key: PRNGKeyArray | None = None, action_mask: PyTree = None) -> Array:
        return super().__call__(obs if action_mask is None else self.agent.spec.packed(obs, action_mask), key)

    def act_with_log_prob(
        self, carry: PyTree, obs: PyTree, key: PRNGKeyArray | None = None
    ) -> tuple[PyTree, Array, Array, Array]:
        # Outside `jax.enable_x64`, a float64 policy computes in float32.
        agent = dataclasses.replace(self.agent, dtype=jax.dtypes.canonicalize_dtype(self.agent.dtype).name)
        carry, distribution, _ = agent.step(self.params, self.normalizer, carry, agent.spec.packed(obs))
        sample = distribution.mode() if key is None else distribution.sample(key)
        return carry, agent.spec.scaled(distribution.action(sample)), sample, distribution.log_prob(sample)


def restarts(batch: Batch) -> Bool[Array, "T B"]:
    """The steps that do not follow from the one before, and so start from their recorded carry.

    A step that is not valid goes on from the one before. On the host it holds an episode's final
    observation, whose value needs the memory of that episode.
    """
    return (batch.valid & jnp.roll(batch.ended, 1, axis=0)).at[0].set(True)


@dataclasses.dataclass(frozen=True)
class RecurrentAgent(Agent):
    """Its `network` is recurrent, as `networks.py` describes."""

    def initial_carry(self) -> PyTree:
        return self.network.apply({}, method="initial_carry")

    def apply(self, params: PyTree, normalizer: Normalizer, obs: Array) -> NoReturn:
        raise UsageError(
            "A recurrent network needs a carry beside the observation. In PPO.loss, call "
            "self.outputs(params, normalizer, samples); in VTrace.loss, self.policy_and_values."
        )

    def step(
        self, params: PyTree, normalizer: Normalizer, carry: PyTree, obs: Array
    ) -> tuple[PyTree, Distribution, Array]:
        """A single carry, such as the initial one, serves a whole batch of observations."""
        batch, inputs = self.inputs(normalizer, obs)

        def flattened(x: Array, one: Array) -> Array:
            return jnp.broadcast_to(x, batch + jnp.shape(one)).reshape(-1, *jnp.shape(one))

        carry = jax.tree.map(flattened, carry, self.initial_carry())
        carry, heads = self.network.apply({"params": params}, carry, inputs, method=networks.one_step)
        return _reshaped(carry, 1, batch), *self._outputs(heads, batch, obs)

    def unroll(
        self,
        params: PyTree,
        normalizer: Normalizer,
        obs: Array,
        recorded: PyTree,
        restart: Bool[Array, "T B"],
    ) -> tuple[PyTree, Distribution, Float[Array, "T B"]]:
        """`step` along `[T, B]` observations. The carries that it returns are those after each step."""
        call = functools.partial(self.network.apply, {"params": params})
        batch, inputs = self.inputs(normalizer, obs)

        def advance(carry: PyTree, step: tuple[PyTree, PyTree, Array]) -> tuple[PyTree, PyTree]:
            features, recorded, restart = step
            carry, memory = call(select_rows(restart, recorded, carry), features, method="remember")
            return carry, (carry, memory)

        features, first = call(inputs, method="encode"), jax.tree.map(lambda x: x[0], recorded)
        _, (carries, memory) = lax.scan(advance, first, (_reshaped(features, 1, batch), recorded, restart))
        heads = call(features, _reshaped(memory, 2, (restart.size,)), method="decode")
        return carries, *self._outputs(heads, batch, obs)

    def _variables(self, key: PRNGKeyArray, inputs: PyTree) -> PyTree:
        return self.network.init(key, inputs, method=networks.two_steps)


def _reshaped(tree: PyTree, axes: int, batch: tuple[int, ...]) -> PyTree:
    """With `batch` in place of the first `axes` of each leaf."""
    return jax.tree.map(lambda x: x.reshape(batch + x.shape[axes:]), tree)
