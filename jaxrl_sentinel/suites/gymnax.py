"""gymnax as a suite. Its `step` resets by itself, so the trainer steps a copy that does not."""

import dataclasses
import os
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxrl_sentinel import tables, user_code
from jaxrl_sentinel.aliases import PyTree, UserObject
from jaxrl_sentinel.envs.base import Spec, TimeStep
from jaxrl_sentinel.envs.packing import WHOLE, joined
from jaxrl_sentinel.errors import UsageError, require_extra
from jaxrl_sentinel.suites import construction, frames, import_extra
from jaxrl_sentinel.suites.adapter import (
    AdaptedSuite,
    Adapter,
    copied,
    layers,
    require_no_bound_step,
    rewrapped,
    spec_for,
)
from jaxrl_sentinel.suites.base import Loaded, Request, inherits, is_factory, is_name
from jaxrl_sentinel.tables import Table

_WITH_A_HORIZON = (
    "bsuite.discounting_chain.DiscountingChain",
    "misc.bernoulli_bandit.BernoulliBandit",
    "misc.gaussian_bandit.GaussianBandit",
    "misc.meta_maze.MetaMaze",
    "misc.point_robot.PointRobot",
)
"""The agent sees the time in these, and is meant to plan for its end. So that end is a real one."""

_NOT_RESET = "jaxrl_sentinel_not_reset"
"""A key of `info`, which shows that a subclass's own `step` went through ours."""


class Gymnax(AdaptedSuite):
    title = "gymnax"

    @classmethod
    def recognizes(cls, kind: type) -> bool:
        """A tuple is what `gymnax.make` returns."""
        wrappers = inherits(kind, "gymnax.wrappers.purerl", "GymnaxWrapper")
        old = inherits(kind, "gymnax.wrappers.compat", "LegacyStepAPIWrapper")
        return kind is tuple or wrappers or old or _is_bare(kind)

    def names(self) -> Sequence[str]:
        return list(library().registered_envs)

    def is_game(self, env: str) -> bool:
        return env.endswith("-MinAtar") or env in ("Pong-misc", "Snake-misc")

    def make(self, env: UserObject, request: Request) -> Loaded:
        found = library().registration._registry[env] if is_name(env) else user_code.obtain("env", env)
        changes = dict(self.config.env_config or {})
        own = construction.parameters(found)[0] if is_factory(found) else {}
        arguments = Table({key: changes.pop(key) for key in list(changes) if key.partition(".")[0] in own})
        loaded = construction.construct(found, arguments)
        made, params = _pair(loaded.env, user_code.label(env))
        params, values = _changed(params, changes, own)
        adapted = GymnaxEnv(made, params, request)
        return Loaded(adapted, values | (loaded.config or {}), code=tuple(layers(made)))


def library() -> ModuleType:
    return import_extra("gymnax", "gymnax")


def _is_bare(kind: type) -> bool:
    return inherits(kind, "gymnax.environments.environment", "Environment")


def _pair(made: UserObject, label: str) -> tuple[UserObject, PyTree]:
    """The environment and its parameters."""
    env, params = made if type(made) is tuple and len(made) == 2 else (made, None)
    if not _is_bare(type(layers(env)[-1])):
        raise UsageError(
            f"{label} gives a {type(env).__name__}, not a gymnax Environment, a wrapper that has one as "
            "`_env`, or a pair (env, params)."
        )
    return env, env.default_params if params is None else params


def _changed(
    params: PyTree, changes: dict[str, Any], others: dict[str, Any]
) -> tuple[PyTree, dict[str, Any]]:
    """`params` with the `changes`, and its fields. `others` are the constructor's, for a misspelt key."""
    names = [field.name for field in dataclasses.fields(params)] if dataclasses.is_dataclass(params) else []
    values = {name: getattr(params, name) for name in names}
    plain = {name: x.tolist() if hasattr(x, "tolist") else x for name, x in values.items()}
    for name, x in tables.checked("env_config", changes, others | plain, closed=True).items():
        values[name] = jnp.asarray(x) if hasattr(values[name], "shape") else x
    return (dataclasses.replace(params, **values) if changes else params), values


def _without_resets(kind: type) -> type:
    """A subclass of `kind` in which gymnax's own `step` is replaced, even if it is reached by `super()`."""
    base = library().environments.environment.Environment

    class Plain(base):  # type: ignore[misc,valid-type]
        def reset(self, key: PRNGKeyArray, params: PyTree = None) -> tuple[PyTree, PyTree]:
            return self.reset_env(key, self.default_params if params is None else params)

        def step(self, key: PRNGKeyArray, state: PyTree, action: Array, params: PyTree = None) -> PyTree:
            params = self.default_params if params is None else params
            obs, state, reward, terminated, info = self.step_env(key, state, action, params)
            truncated = self.is_truncated(state, params)
            ends = {"terminated": terminated, "truncated": truncated, "final_observation": obs}
            return obs, state, reward, terminated, truncated, {**info, **ends, _NOT_RESET: ()}

    return type(kind.__name__, (kind, Plain), {"__module__": kind.__module__})


class GymnaxEnv(Adapter):
    def __init__(self, env: UserObject, params: PyTree, request: Request) -> None:
        *wrappers, inner = layers(env)
        base, kind = library().environments.environment.Environment, type(inner)
        if request.differentiable and inner.supports_transition_gradients:
            inner = inner.with_transition_gradients()
        elif request.differentiable and kind.__module__.startswith("gymnax."):
            raise UsageError(f"gymnax stops the gradient of {inner.name}, so {request.algo} cannot train it.")
        require_no_bound_step(layers(env))
        self.innermost, self.params = copied(inner, _without_resets(kind)), params
        self._has_own_step = kind.step is not base.step
        self._has_horizon = any(
            inherits(kind, *f"gymnax.environments.{name}".rsplit(".", 1)) for name in _WITH_A_HORIZON
        )
        if kind.is_truncated is base.is_truncated:
            self.time_limit = int(min(np.ceil(params.max_steps_in_episode), 2**31 - 1))
        super().__init__(rewrapped(wrappers, self.innermost), request.dtype, kind.__name__)

    def describe(self, obs: PyTree) -> Spec:
        spaces, env = library().environments.spaces, self.unwrapped
        try:
            ranges = dict(_ranges(env.observation_space(self.params), WHOLE))
        except NotImplementedError:
            ranges = {}
        space = env.action_space(self.params)
        if isinstance(space, spaces.Discrete):
            return spec_for(obs, ranges, action_size=int(space.n), discrete=True)
        if isinstance(space, spaces.Tuple) and all(isinstance(x, spaces.Discrete) for x in space.spaces):
            return spec_for(obs, ranges, action_size=tuple(int(x.n) for x in space.spaces), discrete=True)
        if not (isinstance(space, spaces.Box) and jnp.issubdtype(space.dtype, jnp.floating)):
            raise UsageError(
                f"{self._name} has the actions {space}. They must be Discrete, a Tuple of those, or a Box of "
                "floats."
            )
        low, high = (np.broadcast_to(x, space.shape or (1,)) for x in (space.low, space.high))
        return spec_for(obs, ranges, action_size=low.size, low=low, high=high)

    def start(self, key: PRNGKeyArray) -> tuple[PyTree, TimeStep]:
        obs, state = self.unwrapped.reset(key, self.params)
        return state, TimeStep(obs)

    def advance(self, key: PRNGKeyArray, state: PyTree, action: Array) -> tuple[PyTree, TimeStep, Array]:
        space = self.unwrapped.action_space(self.params)
        given = tuple(action) if hasattr(space, "spaces") else action.reshape(space.shape)
        result = self.unwrapped.step(key, state, given, self.params)
        obs, state, reward, *ends, info = result
        if len(ends) == 1 and "truncated" in info:  # the five values of gymnax 0.x
            ends = [ends[0] & (info["terminated"] | ~info["truncated"]), ends[0]]
        if len(ends) != 2:
            raise UsageError(
                f"{type(self.unwrapped).__name__}.step gives {len(result)} values, so a time limit cannot be "
                "told from a real end. It must give obs, state, reward, terminated, truncated and info."
            )
        if self._has_own_step and _NOT_RESET not in info:
            if "final_observation" not in info:
                raise UsageError(
                    f"{self._name} has its own step, which may reset, and gives no "
                    "info['final_observation']. Add that, or define step_env in its place."
                )
            obs = info["final_observation"]
        elif "final_observation" in info and _NOT_RESET not in info:
            raise UsageError(
                f"A wrapper of {self._name} does not step its `_env`, or leaves entries out of `info`. So "
                "the trainer cannot be sure that it sees an episode's last observation."
            )
        reward, terminated, truncated = map(jnp.squeeze, (reward, *ends))
        if self._has_horizon:
            terminated = jnp.logical_or(terminated, truncated)
        return state, TimeStep(obs, reward, terminated), truncated

    def frame(self, state: PyTree) -> np.ndarray:
        from gymnax.visualize import vis_gym

        env = self.innermost
        while hasattr(state, "env_state"):  # where a wrapper keeps it
            state = state.env_state
        if hasattr(env, "render"):
            return frames.plotted(lambda: env.render(state, self.params))
        if env.name in vis_gym.SUPPORTED_GYM_ENVS:
            require_extra("gymnax", "pygame")
            with mock.patch.dict(os.environ, SDL_VIDEODRIVER="dummy", SDL_AUDIODRIVER="dummy"):
                return vis_gym.render_gym_frame(env.name, state, self.params)
        shape = env.observation_space(self.params).shape
        if len(shape) not in (2, 3) or min(shape[:2]) < 2:
            raise UsageError(f"gymnax cannot draw {env.name}: it has no render(state, params), and no board.")
        return frames.of_board(env.observe(jax.random.key(0), state, None, self.params))


def _ranges(space: UserObject, key: str) -> Iterator[tuple[str, tuple[int, int]]]:
    """Of the Discrete spaces within `space`."""
    if hasattr(space, "n"):
        yield key, (0, int(space.n) - 1)
    inner = getattr(space, "spaces", ())
    for name, part in inner.items() if isinstance(inner, dict) else enumerate(inner):
        yield from _ranges(part, joined(key, name))
