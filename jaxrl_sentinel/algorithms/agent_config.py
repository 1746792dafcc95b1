"""The settings of a network and its optimiser. A user's own are checked, so that a mistake is named."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Collection
from typing import Any, ClassVar, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxrl_sentinel import networks, user_code
from jaxrl_sentinel.algorithms.agent import Agent
from jaxrl_sentinel.algorithms.config import AlgorithmConfig, Layout, Scaling
from jaxrl_sentinel.aliases import UserObject
from jaxrl_sentinel.envs.base import Spec
from jaxrl_sentinel.envs.packing import is_privileged
from jaxrl_sentinel.errors import UsageError, unknown
from jaxrl_sentinel.networks import Activation, ActorCritic
from jaxrl_sentinel.schema import part, setting

_MEMORIES = (
    f"{torso}{cell}" for torso in ("", "mlp-", "nature-", "impala-", "board-") for cell in networks.CELLS
)
NETWORKS = ("auto", "mlp", "nature", "impala", "board", *_MEMORIES)


@dataclasses.dataclass(frozen=True)
class AgentConfig(AlgorithmConfig):
    network_settings: ClassVar[tuple[str, ...]] = (
        "network",
        "policy_hidden_sizes",
        "value_hidden_sizes",
        "activation",
        "normalize_observations",
        "observation_clip",
        "policy_obs_key",
        "value_obs_key",
    )

    learning_rate: float = setting(1e-3, "The optimiser's step size.", high=3e38, zero=True)
    decay_steps: int | None = setting(None, "Steps over which the rate falls to a tenth.", high=2**63 - 1)
    discounting: float = setting(0.99, "The discount, γ.", high=1, zero=True)
    reward_scaling: float = setting(1.0, "Multiplies rewards in the loss, not in reports.", high=3e38)
    max_grad_norm: float = setting(
        1.0,
        "Clips the gradient's norm: the policy's and the value's apart, if they share no weights.",
        high=math.inf,
    )
    normalize_observations: bool = setting(True, "Standardise observations with running statistics.")
    policy_hidden_sizes: tuple[int, ...] = setting((64, 64), "The policy's layers, as in 64,64.")
    value_hidden_sizes: tuple[int, ...] = setting((128, 128), "The value function's layers.")
    network: object = part(
        "auto", "By default, by observation shape. gru and lstm add a memory to that.", *NETWORKS
    )
    optimizer: object = part("adam", "RMSProp has IMPALA's constants.", "adam", "rmsprop", training_only=True)
    policy_obs_key: str | None = setting(None, "The one entry of a dictionary observation for the policy.")
    value_obs_key: str | None = setting(None, "Likewise, for the value function. By default it reads all.")
    activation: Activation = setting("auto", "Of the built-in networks. auto is swish, but ReLU for images.")
    observation_clip: float | None = setting(
        None, "Clip normalised observations at this size. By default large ones are only compressed."
    )

    @abc.abstractmethod
    def agent(self, spec: Spec) -> Agent: ...

    @property
    def scaling(self) -> Scaling:
        return Scaling(self.reward_scaling, normalize_observations=self.normalize_observations)

    def obs_keys(self, spec: Spec) -> tuple[str | None, str | None]:
        """As in Brax, the keys mean nothing if the observation is an array."""
        for name, key in (("policy_obs_key", self.policy_obs_key), ("value_obs_key", self.value_obs_key)):
            if spec.parts and key is not None and key not in spec.parts:
                raise unknown(name, key, spec.parts)
        return (self.policy_obs_key, self.value_obs_key) if spec.parts else (None, None)

    def separate_networks(self, spec: Spec, algorithm: str, value_sizes: tuple[int, ...] | None) -> nn.Module:
        """For an algorithm whose policy has no memory, and shares no layers with its critic."""
        if self.network in ("auto", "mlp"):
            sizes, keys = (self.policy_hidden_sizes, value_sizes), self.obs_keys(spec)
            return ActorCritic(spec.actions.policy_outputs, *sizes, self.dtype, keys, self.activation)
        own = None if self.network in NETWORKS else own_network(self.network, spec)
        if own is None or networks.is_recurrent(own):
            raise UsageError(
                f"{algorithm} cannot use the {user_code.label(self.network)} network: its policy can have no "
                "memory, and share no torso with the value function. Use PPO or V-trace."
            )
        return own

    def fit(self, layout: Layout, fixed: Collection[str]) -> Self:
        if is_ready_made(self.optimizer) and {"learning_rate", "decay_steps"} & set(fixed):
            raise UsageError(
                "A ready-made optimizer has its own learning rate. To set it here, pass a factory."
            )
        return super().fit(layout, fixed)

    def make_optimizer(self, descents: int, steps: int, **adam: Any) -> optax.GradientTransformation:
        """For an update that takes `descents` steps of the optimiser, and `steps` of the environments."""
        rate = self.schedule(descents, steps)
        if self.optimizer == "adam":
            return optax.adam(rate, **adam)
        if self.optimizer == "rmsprop":
            return optax.rmsprop(rate, decay=0.99, eps=0.01, initial_scale=1.0)
        return _own_optimizer(self.optimizer, rate)

    def schedule(self, descents: int, steps: int | None = None) -> optax.ScalarOrSchedule:
        """The learning rate. Decay stops short of zero, so that a run which is extended still learns."""
        if self.decay_steps is None:
            return self.learning_rate
        total = math.ceil(self.decay_steps / (steps or self.steps_per_update) * descents)
        return optax.linear_schedule(self.learning_rate, self.learning_rate / 10, min(total, 2**31 - 1))


def own_network(given: UserObject, spec: Spec) -> nn.Module:
    """`given` is a Linen module, or makes one from the number of the policy's outputs."""
    made = user_code.obtain("network", given)
    with user_code.blamed("Making the network"):
        module = made if isinstance(made, nn.Module) else made(spec.actions.policy_outputs)
        if not isinstance(module, nn.Module):
            raise UsageError(f"The network must be a flax.linen.Module, not a {type(module).__name__}.")
        method = networks.two_steps if networks.is_recurrent(module) else None
        obs = spec.unpacked(jnp.zeros((2, *spec.observation_shape)))
        variables = jax.eval_shape(functools.partial(module.init, method=method), jax.random.key(0), obs)
        if set(variables) != {"params"}:
            raise UsageError(
                f"The network must have params and no other variables, but has {list(variables)}."
            )
        outputs = jax.eval_shape(functools.partial(module.apply, method=method), variables, obs)
    shapes = jax.tree.map(jnp.shape, outputs)
    if shapes != ((2, spec.actions.policy_outputs), (2,)):
        raise UsageError(
            f"For 2 observations the network must return the policy's outputs and the values, of shapes "
            f"(2, {spec.actions.policy_outputs}) and (2,), but it returns {shapes}."
        )
    if any(leaf.dtype.itemsize < 4 for leaf in jax.tree.leaves(variables)):
        raise UsageError("The network's weights must be float32. It may compute in a narrower type.")
    if spec.parts and any(map(is_privileged, spec.parts)):
        _require_blind_policy(functools.partial(module.init_with_output, method=method), obs)
    return module


def _require_blind_policy(init_with_output: Callable[..., Any], obs: dict[str, jax.Array]) -> None:
    """A NaN shows whatever it reaches, even through a weight of zero."""
    marked = {key: jnp.full_like(x, jnp.nan if is_privileged(key) else 1) for key, x in obs.items()}
    with jax.debug_nans(False):
        outputs = jax.jit(lambda obs: init_with_output(jax.random.key(0), obs)[0][0])(marked)
    if np.isnan(outputs).any():
        raise UsageError("The network's policy reads privileged entries. Only its value function may.")


def _own_optimizer(given: UserObject, rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
    """`given` is an Optax optimiser, or makes one from the learning rate."""
    made = user_code.obtain("optimizer", given)
    with user_code.blamed("Making the optimizer"):
        made = made if is_ready_made(made) else made(rate)
    if not is_ready_made(made):
        raise UsageError(
            f"The optimizer must be an optax.GradientTransformation, not a {type(made).__name__}."
        )

    def update(*arguments: Any) -> Any:
        with user_code.blamed("The optimizer's update(gradients, state, params)"):
            return made.update(*arguments)

    return optax.GradientTransformation(made.init, update)


def is_ready_made(optimizer: UserObject) -> bool:
    return hasattr(optimizer, "init") and hasattr(optimizer, "update")
