"""The protocol for environments that run on the device."""

import itertools
import math
from collections.abc import Mapping
from typing import NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray

from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.envs.actions import ActionSpace, Continuous, Discrete
from jaxrl_sentinel.envs.packing import Choices, Packer, is_privileged


def is_per_step(metric: str) -> bool:
    """Whether this metric is averaged over its episode, as in Brax, where the others are summed."""
    return metric.endswith("per_step")


class Spec(NamedTuple):
    """The shapes of an environment's observations and actions.

    Args:
        observation_shape: the shape of one observation. For a dictionary observation, give a dictionary
            of shapes; the trainer joins its entries into one vector.
        action_size: the length of a continuous action, or the number of discrete actions.
        discrete: whether the action is an integer below `action_size`.
        observation_dtype: "float32", or "uint8" for images, which stay bytes until the network reads them.
        low: the lower bound of a continuous action, as a number or an array. By default -1.
        high: its upper bound. By default 1.
        parts: the shapes of a dictionary observation by key, in the order in which they are joined.
            The trainer fills this in.
        choices: for the discrete entries of an observation on the host, their `low` and `high` values by
            key. They become one-hot vectors. The trainer fills this in too.

    Example:
        >>> import jax.numpy as jnp
        >>> import jaxrl_sentinel as js
        >>> spec = js.Spec(observation_shape=(3,), action_size=1, low=[0.0], high=[10.0])
        >>> spec.scaled(jnp.zeros(1))  # from [-1, 1] to the environment's bounds
        Array([5.], dtype=float32)
    """

    observation_shape: PyTree
    action_size: int
    discrete: bool = False
    observation_dtype: str = "float32"
    low: ArrayLike | None = None
    high: ArrayLike | None = None
    parts: dict[str, tuple[int, ...]] | None = None
    choices: Choices | None = None

    @property
    def actions(self) -> ActionSpace:
        return (Discrete if self.discrete else Continuous)(self.action_size, self.low, self.high)

    def packer(self) -> Packer | None:
        """What packs observations with NumPy. None if they are arrays already."""
        return Packer(self.parts, self.choices) if self.parts or self.choices else None

    def packed(self, obs: PyTree) -> Array:
        """A dictionary, tuple or discrete observation as one vector. Privileged entries may be missing."""
        pack = self.packer()
        if pack and self._is_raw(obs):
            return pack(obs, jnp)
        if isinstance(obs, Mapping):
            raise ValueError("The observation must be an array.")
        return jnp.asarray(obs)

    def _is_raw(self, obs: PyTree) -> bool:
        """False for a vector that has been packed already."""
        if self.parts:
            of_a_tuple = all(key.partition(".")[0].isdigit() for key in self.parts)
            return isinstance(obs, Mapping) or (of_a_tuple and isinstance(obs, tuple | list))
        if isinstance(obs, Mapping):
            return False
        array = jnp.asarray(obs)
        return not (jnp.issubdtype(array.dtype, jnp.floating) and array.shape[-1:] == self.observation_shape)

    def unpacked(self, obs: Float[Array, "N *observation"]) -> PyTree:
        """A batch of such vectors as a dictionary again."""
        if self.parts is None:
            return obs
        ends = itertools.accumulate(map(math.prod, self.parts.values()))
        pieces = zip(self.parts.items(), jnp.split(obs, list(ends)[:-1], axis=-1), strict=True)
        return {key: piece.reshape(len(obs), *shape) for (key, shape), piece in pieces}

    def without_privileged(self, obs: Float[Array, "*B observation"]) -> Float[Array, "*B observation"]:
        """Such vectors with zeros for the privileged entries, which only a value function may read."""
        if not self.parts:
            return obs
        sizes = [math.prod(shape) for shape in self.parts.values()]
        return jnp.where(np.repeat([is_privileged(key) for key in self.parts], sizes), 0, obs)

    def scaled(self, action: Array) -> Array:
        """An action in [-1, 1], or a choice counted from 0, as the environment takes it."""
        return self.actions.scaled(action)


class TimeStep(NamedTuple):
    """What an environment's `reset` or `step` gives beside its state.

    Args:
        obs: the observation, with the shape that the `Spec` declares.
        reward: the reward for the step. That of `reset` is ignored.
        terminated: whether the episode has ended by itself. Leave time limits to the trainer.
        metrics: more scalars by name. Each is summed over the episode, or averaged if its name ends in
            "per_step", and logged as `episode/NAME` in training and `eval/episode_NAME` in evaluation.

    Example:
        >>> import jax.numpy as jnp
        >>> import jaxrl_sentinel as js
        >>> js.TimeStep(jnp.zeros(3), reward=1.0, metrics={"height": 0.2}).terminated
        False
    """

    obs: PyTree
    reward: ArrayLike = 0.0
    terminated: ArrayLike = False
    metrics: dict[str, ArrayLike] = {}  # noqa: RUF012


class Env(Protocol):
    """One environment as two pure JAX functions. The trainer batches it, limits its episodes and resets it.

    Any object with these three members is an `Env`; it need not inherit from this class. Its state is any
    pytree of arrays. If it has a `vmap` attribute, the trainer batches it with that in place of `jax.vmap`.
    If it has `render(state)`, which returns a `[height, width, 3]` uint8 image, `js.render` films it.

    Attributes:
        spec: a `js.Spec`.

    Example:
        >>> import jax
        >>> import jaxrl_sentinel as js
        >>> class Slider(js.Env):
        ...     spec = js.Spec(observation_shape=(1,), action_size=1)
        ...
        ...     def reset(self, key):
        ...         x = jax.random.uniform(key, (1,), minval=-1)
        ...         return x, js.TimeStep(x)
        ...
        ...     def step(self, x, action):
        ...         x = x + 0.1 * action
        ...         return x, js.TimeStep(x, reward=-abs(x[0]))
        >>> ppo = js.PPO(Slider(), episode_length=50)  # or js.train(Slider(), episode_length=50)
    """

    spec: Spec

    def reset(self, key: PRNGKeyArray) -> tuple[PyTree, TimeStep]:
        """Starts an episode.

        Args:
            key: a random key. To have random steps, keep a key in the state.

        Returns:
            The first state, and a `TimeStep` with the first observation.
        """

    def step(self, state: PyTree, action: Array) -> tuple[PyTree, TimeStep]:
        """Takes one step.

        Args:
            state: as `reset` or the last `step` returned it.
            action: an integer if the spec is discrete, or else an array within the spec's bounds.

        Returns:
            The next state, which has the same structure and shapes, and a `TimeStep`.
        """
