"""Whether a model that nobody has compared with `jax.vmap` is batched in lanes: if it gains, and agrees."""

import functools
import sys
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_sentinel import jaxprs
from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.background import Background
from jaxrl_sentinel.envs import lanes
from jaxrl_sentinel.envs.base import Env
from jaxrl_sentinel.envs.lanes import rules
from jaxrl_sentinel.upstream import quick_options

_LEAST_SHARE = 0.8
_ENVIRONMENTS, _STEPS_TO_LAND, _STEPS = 8, 20, 2
_TOLERANCE = 1e-3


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


def agrees_with_vmap(env: Env) -> bool:
    """Random actions bring the bodies into contact, and then both ways take a few steps from one state.

    A contact can magnify rounding, so it is enough that most of the environments agree.
    """
    keys = jax.random.split(jax.random.key(0), _ENVIRONMENTS)
    state, first = jax.eval_shape(jax.vmap(env.reset), keys)
    idle = env.spec.actions.idle(dtype=first.reward.dtype)
    shape = (_STEPS_TO_LAND + _STEPS, _ENVIRONMENTS, *([idle.size] if idle.shape else []))
    draws = np.random.default_rng(0).uniform(-1, 1, shape)
    actions = env.spec.actions.spanning(draws).astype(idle.dtype)

    def compiling(fn: Callable[..., PyTree], *args: PyTree) -> Background[jax.stages.Compiled]:
        lowered = jax.jit(fn).lower(*args)
        return Background("the check of lanes", functools.partial(lowered.compile, quick_options()))

    work = [compiling(vmap(env.step), state, actions[0]) for vmap in (jax.vmap, lanes.vmap)]
    reset, plain, in_lanes = (each.result() for each in [compiling(jax.vmap(env.reset), keys), *work])

    def play(step: jax.stages.Compiled, state: PyTree, actions: np.ndarray) -> tuple[PyTree, Array]:
        for action in actions:
            state, last = step(state, action)
        return state, jnp.column_stack([last.obs.reshape(_ENVIRONMENTS, -1), last.reward])

    landed, _ = play(plain, reset(keys)[0], actions[:_STEPS_TO_LAND])
    expected, actual = (np.asarray(play(step, landed, actions[-_STEPS:])[1]) for step in (plain, in_lanes))
    is_close = np.isclose(actual, expected, _TOLERANCE, _TOLERANCE, equal_nan=True)
    return bool(is_close.all(1).mean() >= 0.5)
