"""Pgx as a suite: its games for one player."""

from collections.abc import Sequence
from types import ModuleType
from typing import get_args

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxrl_sentinel import user_code
from jaxrl_sentinel.algorithms.config import Preset
from jaxrl_sentinel.aliases import PyTree, UserObject
from jaxrl_sentinel.envs.base import Spec, TimeStep
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.suites import construction, frames, import_extra
from jaxrl_sentinel.suites.adapter import AdaptedSuite, Adapter, spec_for
from jaxrl_sentinel.suites.base import Loaded, Request, inherits, is_name


class Pgx(AdaptedSuite):
    title = "Pgx"

    @classmethod
    def recognizes(cls, kind: type) -> bool:
        return inherits(kind, "pgx.core", "Env")

    def names(self) -> Sequence[str]:
        return [name for name in library().available_envs() if name == "2048" or name.startswith("minatar-")]

    def require_known(self, env: UserObject) -> None:
        if is_name(env) and env not in self.names() and env in get_args(library().EnvId):
            raise self._refusal(env)
        super().require_known(env)

    def preset(self, env: str, algo: str, accelerator: bool) -> Preset:
        # MinAtar has no time limit, and a player who stays at the surface in Seaquest never loses.
        limit = {"episode_length": 10_000} if env.startswith("minatar-") else {}
        return super().preset(env, algo, accelerator) | limit

    def make(self, env: UserObject, request: Request) -> Loaded:
        label = user_code.label(env)
        loaded = construction.construct(
            type(library().make(env)) if is_name(env) else env, self.config.env_config
        )
        if not self.recognizes(type(loaded.env)):
            raise UsageError(f"{label} gives a {type(loaded.env).__name__}, not a pgx.Env.")
        if loaded.env.num_players != 1:
            raise self._refusal(label)
        return loaded._replace(env=PgxEnv(loaded.env, request.dtype))

    def _refusal(self, label: str) -> UsageError:
        return UsageError(
            f"{label} is a game for two players or more, which needs self-play or an opponent. Only games "
            f"for one player are supported: {', '.join(self.names())}."
        )


def library() -> ModuleType:
    return import_extra("pgx", "pgx")


class PgxEnv(Adapter):
    def describe(self, obs: PyTree) -> Spec:
        mask = jax.eval_shape(self.unwrapped.init, jax.random.key(0)).legal_action_mask
        return spec_for(obs, {}, action_size=len(mask), discrete=True)

    def start(self, key: PRNGKeyArray) -> tuple[PyTree, TimeStep]:
        state = self.unwrapped.init(key)
        return state, TimeStep(state.observation, action_mask=state.legal_action_mask)

    def advance(self, key: PRNGKeyArray, state: PyTree, action: Array) -> tuple[PyTree, TimeStep, Array]:
        state = self.unwrapped.step(state, action, key)
        terminated, is_up = state.terminated, state.truncated
        if inherits(type(self.unwrapped), "pgx.minatar.freeway", "MinAtarFreeway"):
            is_up |= state._terminate_timer < 0  # a clock that the agent does not see
            terminated &= ~is_up
        step = TimeStep(state.observation, jnp.squeeze(state.rewards), terminated)
        return state, step._replace(action_mask=state.legal_action_mask), is_up

    def frame(self, state: PyTree) -> np.ndarray:
        if jnp.ndim(state.observation) not in (2, 3):
            raise UsageError(f"{self._name} cannot be drawn, because its observation is not a board.")
        return frames.of_board(state.observation)
