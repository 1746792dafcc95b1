"""Brax's environments, outside the trainer."""

from jaxrl_sentinel.aliases import UserObject
from jaxrl_sentinel.suites.brax.adapter import BraxEnv, Options
from jaxrl_sentinel.suites.brax.suite import configured


def load(env: UserObject, backend: str | None = None, options: Options | None = None) -> BraxEnv:
    """Makes a Brax environment as a `js.Env`, for a training loop of your own.

    Args:
        env: a Brax name, `module:attr`, `file.py:attr`, or an instance, class or factory.
        backend: "generalized", "mjx", "positional" or "spring". By default the environment's own.
        options: changes to the physics, as the settings `solver_iterations` and `randomization_fn` make.

    Returns:
        A `js.Env`. Its `unwrapped` is Brax's environment.

    Example:
        >>> from jaxrl_sentinel.envs import brax
        >>> brax.load("fast").spec.observation_shape
        (2,)
    """
    return configured(env, backend, options or Options(), None).env
