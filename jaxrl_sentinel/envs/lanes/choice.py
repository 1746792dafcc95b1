"""Whether a model that nobody has compared with `jax.vmap` is batched in lanes: if it gains, and agrees."""

import functools
import sys
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl_sentinel import jaxprs
from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.envs import lanes
from jaxrl_sentinel.envs.lanes import rules
from jaxrl_sentinel.upstream import quick_options

if TYPE_CHECKING:
    from jaxrl_sentinel.envs.checked import CheckedEnv

_LEAST_SHARE = 0.8
_ENVIRONMENTS, _STEPS = 8, 20
_TOLERANCE, _LEAST_AGREEMENT = 1e-3, 0.75


def suits(step: jaxprs.Closed) -> bool:
    """Whether it runs MJX on a CPU, and most of its numbers come from operations that have a rule."""
    forward = getattr(sys.modules.get("mujoco.mjx._src.forward"), "__file__", None)
    if forward is None or jax.default_backend() != "cpu":
        return False
    eqns = [eqn for eqn in jaxprs.equations(jaxprs.split(step)[0]) if not any(jaxprs.inner_jaxprs(eqn))]
    if not any(code.co_filename == forward for eqn in eqns for code, _ in jaxprs.call_stack(eqn)):
        return False
    sizes = [sum(getattr(var.aval, "size", 0) for var in eqn.outvars) for eqn in eqns]
    return bool(np.average(list(map(rules.covers, eqns)), weights=sizes) >= _LEAST_SHARE)


def agrees_with_vmap(env: "CheckedEnv") -> bool:
    """Random actions bring the bodies into contact, and each step is taken in both ways from one state.

    A contact can magnify rounding, so it is enough that nearly all of the steps agree.
    """
    shape = (_STEPS, _ENVIRONMENTS, *env.step_arguments[1].shape)
    actions = env.actions_from(np.random.default_rng(0).uniform(-1, 1, shape))

    def both(state: PyTree, actions: Array) -> tuple[PyTree, list[Array]]:
        results = [vmap(env.step)(state, actions) for vmap in (jax.vmap, lanes.vmap)]
        seen = [jnp.column_stack([step.obs.reshape(_ENVIRONMENTS, -1), step.reward]) for _, step in results]
        return results[0][0], seen

    @functools.partial(jax.jit, compiler_options=quick_options())
    def play(key: Array, actions: Array) -> list[Array]:
        return lax.scan(both, jax.vmap(env.reset)(jax.random.split(key, _ENVIRONMENTS))[0], actions)[1]

    expected, actual = jax.device_get(play(jax.random.key(0), actions))
    is_close = np.isclose(actual, expected, _TOLERANCE, _TOLERANCE, equal_nan=True)
    return bool(is_close.all(-1).mean() >= _LEAST_AGREEMENT)
