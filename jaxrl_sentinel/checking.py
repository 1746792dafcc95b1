"""`check_env`: loads an environment as the trainer would, and looks for mistakes in its logic."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxrl_sentinel import user_code
from jaxrl_sentinel.aliases import UserObject
from jaxrl_sentinel.envs.checked import CheckedEnv
from jaxrl_sentinel.envs.host import probing
from jaxrl_sentinel.sentinel.logic import LeakedTracer, LogicReport, Memory, all_but
from jaxrl_sentinel.suites.base import Loaded
from jaxrl_sentinel.training import caller_state, launch
from jaxrl_sentinel.training.jobs.base import load_environment
from jaxrl_sentinel.training.processes import joining
from jaxrl_sentinel.training.resolving import over_their_file, resolve
from jaxrl_sentinel.training.sinks.base import Caller, Sink


def check_env(env: UserObject, **settings: Any) -> LogicReport:
    """Finds mistakes in an environment that leave every number finite, and names their lines.

    These are a reused key, a dropped `.at[...]` update, a randomisation that is never used, an action that
    moves nothing, a stale observation, episodes that end at once, an index out of bounds, and Python state
    that `jit` freezes. It compiles `reset` and `step`, to play the start of a few episodes.

    Args:
        env: as for `js.train`. It may also be inside the training wrappers of Brax or Playground.
        **settings: those of `js.train` that make the environment, such as `library`, `env_config`, `backend`
            and `randomization_fn`.

    Returns:
        A report whose `verdict` is "clean" or "found". Each of its `findings` has a `kind`, a `message`, an
        `origin` and a `remedy`. `unchecked` has the kinds that could not be looked for.

    Raises:
        ValueError: the environment cannot be made or traced. The message names the cause.

    Example:
        >>> import jax.numpy as jnp
        >>> import jaxrl_sentinel as js
        >>> class Rover(js.Env):
        ...     spec = js.Spec(observation_shape=(2,), action_size=2)
        ...
        ...     def reset(self, key):
        ...         return jnp.zeros(2), js.TimeStep(jnp.zeros(2))
        ...
        ...     def step(self, x, action):
        ...         x = x + 0.1 * action[0]
        ...         return x, js.TimeStep(x, reward=x.sum())
        >>> print(js.check_env(Rover()).findings[0].message)
        Entry 1 of the action moves nothing in any later observation. ...
    """
    return examine(env, settings, Caller())


@caller_state.borrowed()
def examine(env: UserObject, given: Mapping[str, Any], sink: Sink) -> LogicReport:
    memory = Memory(env)
    settings = resolve(over_their_file(given) | {"env": env}, sink)
    try:
        with launch.jax_options(settings):
            sink.phase("loading the environment")
            loaded = load_environment(settings, settings.env, joining.current(), unwraps=True)
            sink.phase("checking the environment")
            if settings.suite.on_host:
                with user_code.blamed(f"Stepping {user_code.label(env)}"):
                    return probing.check(loaded.env, next(iter(loaded.code), None))
            return _on_device(loaded, settings.algorithm.dtype)
    except LeakedTracer as error:
        return LogicReport.of([error.finding], all_but("impure"), "It cannot be traced until this is mended.")
    finally:
        if not settings.suite.on_host:
            memory.restore()


def _on_device(loaded: Loaded, dtype: str) -> LogicReport:
    env = CheckedEnv.of(loaded.env, dtype)
    report = env.check_logic(plays=True)
    return dataclasses.replace(report, note=report.note or env.left_unchecked)
