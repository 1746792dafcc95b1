"""The `Policy` protocol. Rollouts, evaluation, host inference and rendering all act through it."""

import abc
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray
from numpy.typing import ArrayLike

from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.envs.base import Spec
from jaxrl_sentinel.envs.rows import repeat_rows, select_rows
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.rl.statistics import Normalizer


class Policy(abc.ABC):
    """How to act in one environment. The trainer maps it over the environments with `jax.vmap`.

    A policy may remember things in its carry, which is any pytree of arrays. Each episode starts from
    `initial_carry()`. A subclass defines `act`, and `initial_carry` if it has a memory.

    Example:
        >>> import jax.numpy as jnp
        >>> import jaxrl_sentinel as js
        >>> class Integrator(js.Policy):
        ...     def initial_carry(self):
        ...         return jnp.zeros(1)
        ...
        ...     def act(self, carry, obs, key=None):
        ...         return carry + obs, -jnp.tanh(carry + obs)
        >>> policy = Integrator()
        >>> carry = policy.initial_carry()
        >>> for obs in jnp.ones((3, 1)):
        ...     carry, action = policy.act(carry, obs)
        >>> carry
        Array([3.], dtype=float32)
    """

    def initial_carry(self) -> PyTree:
        """The carry at the start of an episode.

        Returns:
            A pytree of arrays. By default the empty tuple, for a policy with no memory.
        """
        return ()

    @abc.abstractmethod
    def act(self, carry: PyTree, obs: Array, key: PRNGKeyArray | None = None) -> tuple[PyTree, Array]:
        """Chooses an action.

        Args:
            carry: from `initial_carry`, or from the last call in this episode.
            obs: one observation.
            key: a random key to explore with. With None, as in evaluation, take the likeliest action.

        Returns:
            The next carry, and the action as the environment takes it. `Spec.scaled` turns an action in
            [-1, 1] into one within the environment's bounds.
        """

    def act_with_log_prob(
        self, carry: PyTree, obs: Array, key: PRNGKeyArray | None = None
    ) -> tuple[PyTree, Array, Array, Array]:
        """As `act`, with what training records of the choice. Override it if your algorithm needs that.

        Args:
            carry: as for `act`.
            obs: as for `act`.
            key: as for `act`.

        Returns:
            The next carry, the action, and the two arrays that become `Batch.sample` and `Batch.log_prob`.
            By default those are the action itself and zero.
        """
        carry, action = self.act(carry, obs, key)
        return carry, action, action, jnp.zeros((), jnp.float32)

    def __call__(self, obs: PyTree, key: PRNGKeyArray | None = None) -> Array:
        """`policy(obs)` is short for `act` where there is no carry to pass on.

        Args:
            obs: as for `act`. The built-in policies also take a batch, or a dictionary.
            key: as for `act`.

        Returns:
            The action.
        """
        carry = self.initial_carry()
        if jax.tree.leaves(carry):
            raise TypeError(
                "This policy has a memory. Start each episode with `carry = policy.initial_carry()`, and "
                "then call `carry, action = policy.act(carry, obs)`."
            )
        return self.act(carry, obs, key)[1]


def require_sound(policy: Any, source: str) -> None:
    """Training calls `act_with_log_prob` and evaluation calls `act`, so neither may be left behind."""
    if not isinstance(policy, Policy):
        raise UsageError(f"{source} must return a js.Policy, not {policy!r}.")
    acts, trains = (
        next(base for base in type(policy).__mro__ if name in vars(base))
        for name in ("act", "act_with_log_prob")
    )
    if trains is not Policy and not issubclass(trains, acts):
        raise UsageError(
            f"{acts.__name__} overrides act, but training calls {trains.__name__}.act_with_log_prob, which "
            "would not use it. Override act_with_log_prob too."
        )


def along_episodes(
    policy: Policy, choose: Callable[[PyTree, Array], tuple], obs: Float[Array, "B T *observation"]
) -> list[Array]:
    """What `choose(carry, obs)` gives after the next carry, in `B` episodes that see these observations."""

    def episode(obs: Array) -> list[Array]:
        def advance(carry: PyTree, one: Array) -> tuple[PyTree, list[Array]]:
            carry, *choice = choose(carry, one)
            return carry, choice

        return jax.lax.scan(advance, policy.initial_carry(), obs)[1]

    return jax.vmap(episode)(obs)


def plausible_observations(
    policy: Policy, spec: Spec, random: np.random.Generator, batch: tuple[int, ...], spread: ArrayLike = 1
) -> np.ndarray:
    """Drawn from the policy's normaliser, if it has one of ours. `spread` widens each row's draw."""
    if spec.masked:
        obs = plausible_observations(policy, spec._replace(masked=False), random, batch, spread)
        # In each part, the choice with the largest draw is legal, and so are half of the others.
        draws = [random.random((*batch, count)) for count in spec.counts]
        masks = [(x > 0.5) | (x == x.max(-1, keepdims=True)) for x in draws]
        return np.concatenate([obs.reshape(*batch, -1), *masks], -1, dtype=obs.dtype)
    shape, seen = (*batch, *spec.observation_shape), getattr(policy, "normalizer", None)
    if spec.observation_dtype == "uint8":
        return random.integers(256, size=shape, dtype=np.uint8)
    mean, variance = (seen.mean, seen.variance) if isinstance(seen, Normalizer) else (0, 1)
    spread = np.reshape(spread, (-1,) + (1,) * (len(shape) - 1))
    return random.normal(mean, spread * np.sqrt(variance), shape).astype(np.float32)


def initial_carries(policy: Policy, count: int) -> PyTree:
    return repeat_rows(policy.initial_carry(), count)


def reset_carries(policy: Policy, carries: PyTree, ended: Bool[Array, "B"]) -> PyTree:
    """By selection, so that a NaN does not outlive its episode."""
    return select_rows(ended, initial_carries(policy, len(ended)), carries)
