"""An agent whose network has a memory."""

import dataclasses
import functools
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxrl_sentinel.algorithms.rollout import Batch
from jaxrl_sentinel.algorithms.shared.agent import Agent
from jaxrl_sentinel.envs.rows import select_rows
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.networks import recurrent
from jaxrl_sentinel.rl.distributions import Distribution


def restarts(batch: Batch) -> Bool[Array, "T B"]:
    """The steps that do not follow from the one before, and so start from their recorded carry.

    A step that is not valid goes on from the one before. On the host it holds an episode's final
    observation, whose value needs the memory of that episode.
    """
    return (batch.valid & jnp.roll(batch.ended, 1, axis=0)).at[0].set(True)


@dataclasses.dataclass(frozen=True)
class RecurrentAgent(Agent):
    """Its `network` follows `networks.recurrent`."""

    def initial_carry(self) -> Any:
        return self.network.apply({}, method="initial_carry")

    def apply(self, params: Any, normalizer: Any, obs: Array) -> NoReturn:
        raise UsageError(
            "A recurrent network needs a carry beside the observation. In PPO.loss, call "
            "self.outputs(params, normalizer, samples); in VTrace.loss, self.policy_and_values."
        )

    def step(self, params: Any, normalizer: Any, carry: Any, obs: Array) -> tuple[Any, Distribution, Array]:
        """A single carry, such as the initial one, serves a whole batch of observations."""
        batch, inputs = self.inputs(normalizer, obs)

        def flattened(x: Array, one: Array) -> Array:
            return jnp.broadcast_to(x, batch + jnp.shape(one)).reshape(-1, *jnp.shape(one))

        carry = jax.tree.map(flattened, carry, self.initial_carry())
        carry, heads = self.network.apply({"params": params}, carry, inputs, method=recurrent.one_step)
        return _reshaped(carry, 1, batch), *self._outputs(heads, batch)

    def unroll(
        self, params: Any, normalizer: Any, obs: Array, recorded: Any, restart: Bool[Array, "T B"]
    ) -> tuple[Any, Distribution, Float[Array, "T B"]]:
        """`step` along `[T, B]` observations. The carries that it returns are those after each step."""
        call = functools.partial(self.network.apply, {"params": params})
        batch, inputs = self.inputs(normalizer, obs)

        def advance(carry: Any, step: tuple[Any, Any, Array]) -> tuple[Any, tuple[Any, Any]]:
            features, recorded, restart = step
            carry, memory = call(select_rows(restart, recorded, carry), features, method="remember")
            return carry, (carry, memory)

        features, first = call(inputs, method="encode"), jax.tree.map(lambda x: x[0], recorded)
        _, (carries, memory) = lax.scan(advance, first, (_reshaped(features, 1, batch), recorded, restart))
        heads = call(features, _reshaped(memory, 2, (restart.size,)), method="decode")
        return carries, *self._outputs(heads, batch)

    def _variables(self, key: PRNGKeyArray, inputs: Any) -> Any:
        return self.network.init(key, inputs, method=recurrent.two_steps)


def _reshaped(tree: Any, axes: int, batch: tuple[int, ...]) -> Any:
    """With `batch` in place of the first `axes` of each leaf."""
    return jax.tree.map(lambda x: x.reshape(batch + x.shape[axes:]), tree)
