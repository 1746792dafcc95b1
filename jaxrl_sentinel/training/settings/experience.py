"""The two sources of experience, as far as a run's settings depend on them. Each has a job in `jobs`."""

import abc
from typing import ClassVar

import jax

from jaxrl_sentinel import user_code
from jaxrl_sentinel.algorithms import registry
from jaxrl_sentinel.algorithms.base import Algorithm
from jaxrl_sentinel.algorithms.config import EPISODE_LENGTH, Derived, Layout, Preset, RolloutConfig
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.suites.base import Suite
from jaxrl_sentinel.training import devices

_ON_DEVICE_ONLY = {
    "lanes": False,
    "action_repeat": 1,
    "resets": "fresh",
    "reset_every": None,
    "eval_env": None,
    "deterministic_eval": True,
}
"""Settings that environments on the host do not have, with the value that holds for them."""


class Source(abc.ABC):
    on_host: ClassVar[bool]

    @staticmethod
    def of(suite: Suite | type[Suite]) -> "Source":
        return OnHost() if suite.on_host else OnDevice()

    @abc.abstractmethod
    def defaults(self, algorithm: type[Algorithm], accelerator: bool) -> Preset:
        """What holds unless the algorithm's preset, the suite's or the user says otherwise."""

    @abc.abstractmethod
    def require_support(self, algorithm: type[Algorithm], run: Preset) -> None:
        """Raises `UsageError` if the algorithm or one of the run's settings needs the other source."""

    def choose_devices(self, count: int | None) -> list[jax.Device]:
        return devices.choose(count, leave_one=self.on_host)

    def layout(self, count: int) -> Layout:
        return Layout(count, self.on_host)


class OnDevice(Source):
    """The environments are JAX functions, and part of the compiled step."""

    on_host = False

    def defaults(self, algorithm: type[Algorithm], accelerator: bool) -> Preset:
        return {
            "episode_length": EPISODE_LENGTH,
            "action_repeat": 1,
            "matmul_precision": "highest",
            "num_eval_envs": Derived(_episodes_to_evaluate),
            # An algorithm that differentiates would store the spare starts again at every step.
            "resets": "ahead" if accelerator and not algorithm.differentiates_env else "fresh",
        }

    def require_support(self, algorithm: type[Algorithm], run: Preset) -> None:
        """Everything works here."""


class OnHost(Source):
    """The environments run outside JAX. An actor steps them, and gives each step a batch."""

    on_host = True

    def defaults(self, algorithm: type[Algorithm], accelerator: bool) -> Preset:
        return {"stall_timeout": 300, "matmul_precision": "default"}

    def require_support(self, algorithm: type[Algorithm], run: Preset) -> None:
        if algorithm.differentiates_env:
            others = (f"--algo {name}" for name, x in registry.shipped().items() if not x.differentiates_env)
            raise UsageError(
                f"{algorithm.__name__} differentiates the simulator, and {user_code.label(run['library'])} "
                f"environments are not differentiable: they run outside JAX. Use {' or '.join(others)}."
            )
        if not issubclass(algorithm.Config, RolloutConfig):
            raise UsageError(f"To run on the host, {algorithm.__name__} needs an unroll_length.")
        for name, holds in _ON_DEVICE_ONLY.items():
            if run[name] not in (None, holds):
                raise UsageError(
                    f"{name} is a setting of environments that run in JAX, and these run on the host."
                )


def _episodes_to_evaluate(settings: Preset) -> int:
    """Short episodes are cheap, and the mean of a few says little if the reward comes from a rare event."""
    return min(max(16, 16_000 // settings.get("episode_length", EPISODE_LENGTH)), 128)
