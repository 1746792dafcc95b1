"""The `Suite` protocol: how the trainer finds, configures and draws the environments of one library."""

import abc
import contextlib
import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from jaxrl_sentinel import user_code
from jaxrl_sentinel.algorithms.config import Preset
from jaxrl_sentinel.algorithms.policy import Policy
from jaxrl_sentinel.aliases import UserObject
from jaxrl_sentinel.envs.base import Env
from jaxrl_sentinel.envs.host.pool import Task
from jaxrl_sentinel.schema import Schema
from jaxrl_sentinel.suites import frames, video


@dataclasses.dataclass(frozen=True)
class SuiteConfig(Schema):
    """The settings of one library. This class has none; a subclass adds them as fields."""

    def variant(self) -> str | None:
        """A word to print after the environment's name, such as its physics backend."""
        return None

    def speed_advice(self) -> dict[str, str]:
        """What to try when the "environments" or "inference" take most of a host run's time."""
        return {}


class Request(NamedTuple):
    """What the trainer tells `Suite.load` about the run."""

    episode_length: int | None = None
    """The trainer applies this limit on the device. On the host, the suite must."""
    num_envs: int = 1
    dtype: str = "float32"
    processes: int = 1
    algo: str = ""
    differentiable: bool = False
    preset: str | None = None
    resets: str = "fresh"
    action_repeat: int = 1
    unwraps: bool = False
    """For `check_env`: whether to take off the wrappers of the library's own trainer, and not refuse them."""
    action_masks: bool = True


class Loaded(NamedTuple):
    """What `Suite.load` may return in place of the bare environment."""

    env: UserObject
    config: dict[str, Any] | None = None
    """The environment's whole config, for the run to record."""
    settings: Preset = {}  # noqa: RUF012
    """Its own `episode_length` and `action_repeat`, for where the preset has None."""
    notes: tuple[str, ...] = ()
    """For the user, at the start of training: where the run departs from the library's own trainer."""
    source: str | None = None
    """Python that makes the environment as `env`, without this package, for an incident's `repro.py`."""
    code: tuple[UserObject, ...] = ()
    """What a name stood for, such as a registered class, so that an edit to its file is noticed."""


class Suite(abc.ABC):
    """A library of environments. A subclass defines `load`, and the rest is optional.

    To offer it under a name, declare an entry point in your package's `pyproject.toml`:

        [project.entry-points."jaxrl_sentinel.suites"]
        arcade = "arcade.suite:Arcade"

    Args:
        config: an instance of the class's `Config`. By default, one with every default.

    Attributes:
        Config: a frozen dataclass whose fields are the library's settings and flags. This one has none.
        on_host: whether the environments run outside JAX.
        render_suffixes: the kinds of file that `render` can write.
        config: the settings in use.

    Example:
        >>> import jaxrl_sentinel as js
        >>> from jaxrl_sentinel.envs import brax
        >>> class Quick(js.Suite):
        ...     def names(self):
        ...         return ["fast"]
        ...
        ...     def load(self, env, request):
        ...         return brax.load(env)
        ...
        ...     def preset(self, env, algo, accelerator):
        ...         return {"episode_length": 100}
        >>> Quick().names()  # to train: js.train("fast", library=Quick)
        ['fast']
    """

    Config: ClassVar[type[Any]] = SuiteConfig
    on_host: ClassVar[bool] = False
    render_suffixes: ClassVar[tuple[str, ...]] = video.SUFFIXES

    def __init__(self, config: Any = None) -> None:
        self.config = self.Config() if config is None else config

    @abc.abstractmethod
    def load(self, env: UserObject, request: Request) -> Env | Task | Loaded:
        """Makes an environment.

        Args:
            env: what the user gave: a name, `file.py:Name`, `module:Name`, or a Python object.
            request: has the run's `episode_length`, `num_envs`, `dtype`, number of `processes`, `preset` and
                `resets`; the `algo`'s name, and whether that needs a `differentiable` environment.

        Returns:
            A `js.Env` or, if the suite is `on_host`, a `Task` from `jaxrl_sentinel.envs.host.pool`. To have
            its config recorded too, put it in a `Loaded` from `jaxrl_sentinel.suites.base`.
        """

    def names(self) -> Sequence[str]:
        """The environments that `load` knows by name.

        Returns:
            The names, which `jaxrl-sentinel list LIBRARY` prints. By default none.
        """
        return ()

    def details(self, name: str) -> dict[str, Any]:
        """More columns for `jaxrl-sentinel list`.

        Args:
            name: one of `names`.

        Returns:
            Values that JSON can hold, by column. By default none.
        """
        return {}

    @classmethod
    def recognizes(cls, kind: type) -> bool:
        """Lets `js.train` work out the library from an environment object.

        Args:
            kind: the class of the object.

        Returns:
            Whether `load` takes such objects. By default false.
        """
        return False

    @classmethod
    def quietly(cls) -> contextlib.AbstractContextManager[object]:
        """Surrounds a user's code that may import the library or make one of its environments."""
        return contextlib.nullcontext()

    def preset(self, env: str, algo: str, accelerator: bool) -> Preset:
        """Adjusts the algorithm's general preset to an environment. The user's settings still come last.

        Args:
            env: the environment's name.
            algo: the algorithm's `name`, such as "ppo". It is empty for most algorithms of a user's own.
            accelerator: whether the run has GPUs or TPUs.

        Returns:
            Settings by name. By default none.
        """
        return {}

    def render(self, env: UserObject, policy: Policy, path: Path, seed: int, steps: int) -> None:
        """Draws one episode. By default from the environment's `render(state)` or a pool's frames.

        Args:
            env: on the host, the `Task` from `load`. Otherwise a `js.Env` that steps as the run does, and
                whose `unwrapped` is the environment from `load`.
            policy: the policy to act with.
            path: the file to write. It ends in one of `render_suffixes`.
            seed: fixes the start of the episode.
            steps: the most steps to draw.
        """
        video.save((frames.on_host if self.on_host else frames.on_device)(env, policy, seed, steps), path)


def is_name(env: object) -> bool:
    """False for an object, and for `file.py:Name` and `module:Name`."""
    return isinstance(env, str) and not user_code.names_code(env)


def is_factory(env: object) -> bool:
    """True for a class too."""
    return isinstance(env, type) or (callable(env) and not hasattr(env, "step"))


def inherits(kind: type, module: str, name: str) -> bool:
    """Whether `kind` is a subclass of `module.name`. If nobody has imported the module, it cannot be."""
    return issubclass(kind, getattr(sys.modules.get(module), name, ()))
