"""The protocol for environments that run on the device."""

from typing import Any, NamedTuple, Protocol

from jaxtyping import Array, Bool, Float, PRNGKeyArray


class Spec(NamedTuple):
    observation_shape: tuple[int, ...]
    action_size: int
    """The length of a continuous action in [-1, 1], or the number of discrete actions."""
    discrete: bool = False

    @property
    def policy_outputs(self) -> int:
        """A logit for each choice, or a mean and a scale for each dimension."""
        return self.action_size * (1 if self.discrete else 2)


class TimeStep(NamedTuple):
    obs: Float[Array, "*observation"]
    reward: Float[Array, ""]
    terminated: Bool[Array, ""]
    metrics: dict[str, Float[Array, ""]]
    """Extra quantities, which evaluation sums over each episode."""


class Env(Protocol):
    """One environment as two pure functions. Batching, time limits and resets are the caller's job."""

    @property
    def spec(self) -> Spec: ...

    def reset(self, key: PRNGKeyArray) -> tuple[Any, TimeStep]: ...

    def step(self, state: Any, action: Array) -> tuple[Any, TimeStep]: ...
