"""The protocol for environments that run on the device."""

import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol, cast

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.envs.actions import ActionSpace, Continuous, Discrete, Joint, MultiDiscrete
from jaxrl_sentinel.envs.packing import MASK, Choices, MaskPacker, Packer, is_privileged, members


def is_per_step(metric: str) -> bool:
    """Whether this metric is averaged over its episode, as in Brax, where the others are summed."""
    return metric.endswith("per_step")


class Spec(NamedTuple):
    """The shapes of an environment's observations and actions.

    Args:
        observation_shape: the shape of one observation. For a dictionary observation, give a dictionary
            of shapes; the trainer joins its entries into one vector.
        action_size: the length of a continuous action, or the number of discrete actions. For several
            discrete choices in one action, give a tuple with the number in each.
        discrete: whether the action is an integer below `action_size`, or an array with one for each choice.
        observation_dtype: "float32", or "uint8" for images, which stay bytes until the network reads them.
        low: the lower bound of a continuous action, as a number or an array. By default -1.
        high: its upper bound. By default 1.
        parts: the shapes of a dictionary observation by key, in the order in which they are joined.
            The trainer fills this in.
        choices: for the discrete entries of a library's observation, their `low` and `high` values by
            key. They become one-hot vectors. The trainer fills this in too.
        masked: whether the environment gives an `action_mask`. The trainer finds that out.
        joint: whether several discrete choices are drawn as one. The mask then has the shape `action_size`,
            with an entry for each combination.
        empty_masks: whether a part may have no legal choice in an episode that goes on, as at a dead end.
            The environment then gets any choice for it. Otherwise that is a fault.
        boards: whether the `[height, width, channels]` arrays in the observation are small boards, as in a
            game. The default network is then `board`.

    Example:
        >>> import jax.numpy as jnp
        >>> import jaxrl_sentinel as js
        >>> spec = js.Spec(observation_shape=(3,), action_size=1, low=[0.0], high=[10.0])
        >>> spec.scaled(jnp.zeros(1))  # from [-1, 1] to the environment's bounds
        Array([5.], dtype=float32)
    """

    observation_shape: PyTree
    action_size: Any
    discrete: bool = False
    observation_dtype: str = "float32"
    low: ArrayLike | None = None
    high: ArrayLike | None = None
    parts: dict[str, tuple[int, ...]] | None = None
    choices: Choices | None = None
    masked: bool = False
    joint: bool = False
    empty_masks: bool = False
    boards: bool = False

    @property
    def actions(self) -> ActionSpace:
        if self.discrete and np.ndim(self.action_size):
            sizes = tuple(map(int, np.ravel(self.action_size)))
            return (Joint if self.joint else MultiDiscrete)(sizes, self.low, self.high)
        return (Discrete if self.discrete else Continuous)(self.action_size, self.low, self.high)

    @property
    def counts(self) -> tuple[int, ...]:
        """The number of choices in each part of a discrete action that is drawn by itself."""
        sizes = tuple(map(int, np.ravel(self.action_size)))
        return (math.prod(sizes),) if self.joint else sizes

    @property
    def packed_shape(self) -> tuple[int, ...]:
        """Of an observation as the trainer carries it: if it has a mask, a vector that ends in that."""
        if self.masked:
            return (math.prod(self.observation_shape) + sum(self.counts),)
        return self.observation_shape

    def packer(self) -> Packer | MaskPacker | None:
        """What packs observations with NumPy. None if they need no packing."""
        pack = Packer(self.parts, self.choices) if self.parts or self.choices else None
        return MaskPacker(pack, self.observation_shape, self.counts) if self.masked else pack

    def split(self, obs: Array) -> tuple[Array, Bool[Array, "*B choices"] | None]:
        """Packed observations without their masks, and the masks, or None if there are none."""
        if not self.masked:
            return obs, None
        size = math.prod(self.observation_shape)
        return obs[..., :size].reshape(obs.shape[:-1] + self.observation_shape), obs[..., size:] != 0

    def has_no_choice(self, obs: PyTree) -> PyTree:
        """For packed observations with masks, whether a part lacks a legal choice that it needs."""
        parts = np.repeat(np.arange(len(self.counts)), self.counts) == np.arange(len(self.counts))[:, None]
        return ~(parts & (obs[..., None, -parts.shape[1] :] != 0)).any(-1).all(-1) & (not self.empty_masks)

    def made_legal(self, actions: np.ndarray, obs: PyTree) -> np.ndarray:
        """For a batch of packed observations, each action with the nearest legal choice in each part."""
        if not self.masked:
            return actions
        wanted = (actions - np.asarray(self.actions.idle())).reshape(len(obs), -1).T
        if self.joint:
            wanted = np.ravel_multi_index(tuple(wanted), self.action_size)[None]
        masks = np.split(obs[:, -sum(self.counts) :], np.cumsum(self.counts)[:-1], axis=1)
        legal = [
            np.where(mask, np.abs(np.arange(mask.shape[1]) - choice[:, None]), np.inf).argmin(1)
            for mask, choice in zip(masks, wanted, strict=True)
        ]
        samples = np.transpose(legal).reshape(len(obs), *self.actions.sample_shape).astype(np.int32)
        return np.asarray(self.scaled(cast(Array, samples)), actions.dtype).reshape(actions.shape)

    def packed(self, obs: PyTree, action_mask: PyTree = None) -> Array:
        """A dictionary, tuple or discrete observation as one vector. Privileged entries may be missing."""
        if self.masked and action_mask is None and getattr(obs, "shape", ())[-1:] == self.packed_shape:
            return jnp.asarray(obs)
        if action_mask is not None and not self.masked:
            raise ValueError(f"There is an {MASK}, but the policy was not made for one.")
        pack = (
            Packer(self.parts, self.choices) if (self.parts or self.choices) and self._is_raw(obs) else None
        )
        if pack is None and isinstance(obs, Mapping):
            raise ValueError("The observation must be an array.")
        if self.masked:
            return MaskPacker(pack, self.observation_shape, self.counts)(obs, jnp, action_mask)
        return pack(obs, jnp) if pack else jnp.asarray(obs)

    def _is_raw(self, obs: PyTree) -> bool:
        """False for a vector that has been packed already."""
        if self.parts:
            of_a_tuple = all(key.partition(".")[0].isdigit() for key in self.parts)
            return members(obs) is not None or (of_a_tuple and isinstance(obs, tuple | list))
        if isinstance(obs, Mapping):
            return False
        array = jnp.asarray(obs)
        return not (jnp.issubdtype(array.dtype, jnp.floating) and array.shape[-1:] == self.observation_shape)

    def unpacked(self, obs: Float[Array, "N *observation"], mask: Array | None = None) -> PyTree:
        """A batch of such vectors as a dictionary again. Any mask is one of its entries."""
        if self.parts is None:
            return obs
        ends = itertools.accumulate(map(math.prod, self.parts.values()))
        pieces = zip(self.parts.items(), jnp.split(obs, list(ends)[:-1], axis=-1), strict=True)
        entries = {key: piece.reshape(len(obs), *shape) for (key, shape), piece in pieces}
        if self.masked:
            mask = jnp.ones((len(obs), sum(self.counts))) if mask is None else mask
            entries[MASK] = mask.astype(obs.dtype).reshape(len(obs), -1)
        return entries

    def without_privileged(self, obs: Float[Array, "*B observation"]) -> Float[Array, "*B observation"]:
        """Such vectors with zeros for the privileged entries, which only a value function may read."""
        if not self.parts:
            return obs
        sizes = [math.prod(shape) for shape in self.parts.values()]
        hidden = np.repeat([is_privileged(key) for key in self.parts], sizes)
        return jnp.where(np.pad(hidden, (0, obs.shape[-1] - len(hidden))), 0, obs)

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
        action_mask: which discrete actions are legal in the next step. For several choices, give their masks
            end to end, or as a tuple. If `reset` gives one, `step` must too.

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
    action_mask: PyTree = None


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
            action: an integer if the spec is discrete, one for each choice if it has several, or else an
                array within the spec's bounds.

        Returns:
            The next state, which has the same structure and shapes, and a `TimeStep`.
        """
