"""APG's update: differentiate each environment, set the unsound ones aside, and average the rest."""

import functools
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Bool, PRNGKeyArray

from jaxrl_sentinel.algorithms import descent, rollout
from jaxrl_sentinel.algorithms.apg import critic, growth
from jaxrl_sentinel.algorithms.apg.config import Config
from jaxrl_sentinel.algorithms.apg.gradient import Gradients, Stretch, differentiate, reach
from jaxrl_sentinel.algorithms.base import Algorithm
from jaxrl_sentinel.algorithms.rollout import Local, split_each
from jaxrl_sentinel.algorithms.state import AXIS, Counters, Proposal, State
from jaxrl_sentinel.envs.base import Env
from jaxrl_sentinel.envs.batch import EnvBatch, finite_rows, only
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.rl.clipping import clip_by_global_norm
from jaxrl_sentinel.rl.counter import Counter
from jaxrl_sentinel.rl.distributions import Distribution
from jaxrl_sentinel.rl.statistics import Normalizer
from jaxrl_sentinel.sentinel.audit.fingerprint import fingerprint, nonfinite_sum


class Learner(NamedTuple):
    params: dict[str, Any]
    """Those of the "policy" and, with a terminal value, those of the "value"."""
    opt_state: dict[str, optax.OptState]
    normalizer: Normalizer


class APG(Algorithm):
    config: Config

    def __init__(self, env: Env, config: Config, episode_length: int = 1000) -> None:
        if env.spec.discrete:
            raise UsageError("APG needs continuous actions: a discrete choice has no derivative. Use PPO.")
        if config.float64 and not jax.config.values["jax_enable_x64"]:
            raise UsageError("float64 needs jax.enable_x64, from before the environment is made.")
        super().__init__(config, env.spec)
        self.envs = EnvBatch(env, episode_length)
        # A short memory, as in Xu et al., so that one large gradient is soon forgotten.
        self.optimizer = config.make_optimizer(b1=0.7, b2=0.95)
        self.value_optimizer = optax.adam(config.learning_rate)

    def init(self, key: PRNGKeyArray) -> State:
        agent_key, env_key = jax.random.split(key)
        params, normalizer = self.agent.init(agent_key)
        if set(params) != ({"policy", "value"} if self.config.terminal_value else {"policy"}):
            raise UsageError(
                'APG needs a network whose parameters are all in a submodule named "policy" and, with '
                f'terminal_value, one named "value". This one has {list(params)}.'
            )
        optimizers = {"policy": self.optimizer, "value": self.value_optimizer}
        learner = Learner(params, {part: optimizers[part].init(params[part]) for part in params}, normalizer)
        counters = Counters.zero()._replace(dropped=Counter.of())
        return State(learner, counters, Local.start(self.envs, env_key, self.config.num_envs))

    def gradients(self, learner: Learner, local: Local) -> tuple[Stretch, Gradients]:
        """Each environment's loss over the next stretch, and its gradient."""

        def policy(params: Any, obs: Array) -> Distribution:
            return self.agent.apply(learner.params | {"policy": params}, learner.normalizer, obs)[0]

        value = functools.partial(self._value, learner, learner.params.get("value"))
        terminal = value if self.config.terminal_value else None
        return differentiate(self.config, self.envs, policy, terminal, learner.params["policy"], *local)

    def propose(self, state: State, batch: Any = None) -> Proposal:
        self.config.require_divisible(lax.axis_size(AXIS))
        keys, stretch_keys, critic_keys = split_each(state.local.keys, 3)
        stretch, gradients = self.gradients(state.learner, Local(state.local.episodes, stretch_keys))
        experience = rollout.screen(stretch.obs, None, None, stretch.outcome, self.envs.episode_length)

        # A quarantined environment's gradient is left out, but it is not the gradient that was at fault.
        sound = ~stretch.outcome.broken.any(0)
        own = only(sound, gradients.of_params)
        finite = jnp.stack([finite_rows(leaf) for leaf in jax.tree.leaves(own)]).all(0)
        dropped = lax.psum((~finite).sum(dtype=jnp.uint32), AXIS)
        too_many = dropped > self.config.max_dropped_share * self.config.num_envs

        learner, evidence = self._improve_policy(state.learner, own, stretch.losses, sound & finite)
        learner = learner._replace(
            normalizer=self.agent.observe(learner.normalizer, experience.batch.obs, experience.batch.valid)
        )
        stages = OrderedDict(gradients=jax.tree.map(lambda x: jnp.where(too_many, x, 0), nonfinite_sum(own)))
        stages |= evidence.stages | nonfinite_sum({"normalizer": learner.normalizer})
        metrics = evidence.metrics | {"reward_range": _range(stretch.outcome.reward, sound)}
        metrics |= growth.metrics(growth.profile(gradients.of_actions, reach(stretch.outcome.ended), sound))
        trail = evidence.trail | {"normaliser": fingerprint(learner.normalizer)}
        if self.config.terminal_value:
            learner, evidence = self._improve_value(learner, experience.batch, critic_keys)
            stages["critic"], metrics["v_loss"] = evidence.stages, evidence.metrics["total_loss"]
            trail |= {f"the critic's {stage}": prints for stage, prints in evidence.trail.items()}
        return Proposal(
            learner=learner,
            local=Local(stretch.episodes, keys),
            metrics=metrics,
            tally=experience.tally._replace(dropped=dropped),
            stages=stages,
            environment=experience.residue,
            trail=trail,
            dropped={"gradients": nonfinite_sum(own)},
        )

    def warnings(self, metrics: Mapping[str, Any]) -> dict[str, str]:
        return growth.warnings(metrics, self.config.horizon_length)

    def _improve_policy(
        self, learner: Learner, own: Any, losses: Array, kept: Bool[Array, "B"]
    ) -> tuple[Learner, descent.Evidence]:
        """Each gradient is clipped by itself, so that no one environment can outweigh the rest."""
        clip = jax.vmap(lambda one: clip_by_global_norm(one, self.config.max_grad_norm))
        clipped, norms = clip(only(kept, own))
        count = lax.psum(kept.sum(dtype=losses.dtype), AXIS)
        share = lax.axis_size(AXIS) / jnp.maximum(count, 1)
        gradient, loss, norm = descent.average(
            jax.tree.map(lambda x: (share * x).sum(0), (clipped, only(kept, losses), norms))
        )
        start = (learner.params["policy"], learner.opt_state["policy"])
        end, evidence = descent.apply(self.optimizer, start, gradient)
        metrics = {
            "total_loss": loss,
            "grad_norm": norm,
            "grad_norm_max": lax.pmax(norms.max(), AXIS),
            "gradients_kept": count,
        }
        return _with(learner, "policy", *end), evidence._replace(metrics=metrics | evidence.metrics)

    def _improve_value(
        self, learner: Learner, batch: rollout.Batch, keys: PRNGKeyArray
    ) -> tuple[Learner, descent.Evidence]:
        start = (learner.params["value"], learner.opt_state["value"])
        value = functools.partial(self._value, learner)
        end, evidence = critic.fit(self.config, value, self.value_optimizer, start, batch, keys)
        return _with(learner, "value", *end), evidence

    def _value(self, learner: Learner, params: Any, obs: Array) -> Array:
        return self.agent.apply(learner.params | {"value": params}, learner.normalizer, obs)[1]


def _with(learner: Learner, part: str, params: Any, opt_state: optax.OptState) -> Learner:
    return learner._replace(
        params=learner.params | {part: params}, opt_state=learner.opt_state | {part: opt_state}
    )


def _range(rewards: Array, sound: Bool[Array, "B"]) -> Array:
    extremes = jnp.stack([rewards, -rewards]).max((1, 2), where=sound, initial=-jnp.inf)
    return jnp.maximum(lax.pmax(extremes, AXIS).sum(), 0)
