"""APG's update: differentiate each environment, set the unsound ones aside, and average the rest."""

import functools
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Bool, PRNGKeyArray

from jaxrl_sentinel.algorithms import rollout, signs
from jaxrl_sentinel.algorithms.apg import critic, growth, presets
from jaxrl_sentinel.algorithms.apg.config import Config as APGConfig
from jaxrl_sentinel.algorithms.apg.gradient import Gradients, Rollout, differentiate, remaining_horizon
from jaxrl_sentinel.algorithms.axis import AXIS, average
from jaxrl_sentinel.algorithms.base import Algorithm
from jaxrl_sentinel.algorithms.config import Preset
from jaxrl_sentinel.algorithms.policy import Policy
from jaxrl_sentinel.algorithms.rollout import split_each
from jaxrl_sentinel.algorithms.shared import descent
from jaxrl_sentinel.algorithms.shared.agent import AgentPolicy, Learner, LearnerWithTarget
from jaxrl_sentinel.algorithms.state import Diagnostics, Local, Proposal, State
from jaxrl_sentinel.envs.base import Env, Spec
from jaxrl_sentinel.envs.rows import finite_rows, keep_rows
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.rl.clipping import clip_by_global_norm
from jaxrl_sentinel.rl.counter import Counter
from jaxrl_sentinel.sentinel.audit.fingerprint import fingerprint, nonfinite_sum


class APG(Algorithm):
    """Analytic policy gradients: it differentiates the return through the simulator.

    Its learner's `params` and `opt_state` have an entry for the "policy" and, with a terminal value, another
    for the "value". The `target` critic, if there is one, is beside them.

    Args:
        env: a differentiable `js.Env` with continuous actions.
        config: a `js.APG.Config`. By default, one with every default.
        episode_length: the time limit of an episode.

    Example:
        >>> import jaxrl_sentinel as js
        >>> from jaxrl_sentinel.envs import brax
        >>> js.APG(brax.load("fast"), js.APG.Config(num_envs=8, horizon_length=16)).steps_per_update
        128
    """

    Config = APGConfig
    name, differentiates_env = "apg", True
    config: APGConfig

    def __init__(self, env: Env | Spec, config: Any = None, episode_length: int = 1000) -> None:
        if config is not None and config.float64 and not jax.config.values["jax_enable_x64"]:
            raise UsageError("float64 needs jax.enable_x64, from before the environment is made.")
        if getattr(getattr(env, "spec", env), "discrete", False):
            raise UsageError("APG needs continuous actions: a discrete choice has no derivative. Use PPO.")
        super().__init__(env, config, episode_length)
        self.agent = self.config.agent(self.spec)
        # A short memory, as in Xu et al., so that one large gradient is soon forgotten.
        self.optimizer = self.config.make_optimizer(1, self.steps_per_update, b1=0.7, b2=0.95)
        self.value_optimizer = optax.adam(self.config.critic_learning_rate or self.config.learning_rate)

    @classmethod
    def preset(cls, accelerator: bool, on_host: bool) -> Preset:
        return dict(presets.ON_ACCELERATOR if accelerator else presets.ON_CPU)

    def init_learner(self, key: PRNGKeyArray) -> Learner | LearnerWithTarget:
        params, normalizer = self.agent.init(key)
        if set(params) != ({"policy", "value"} if self.config.terminal_value else {"policy"}):
            raise UsageError(
                'APG needs a network whose parameters are all in a submodule named "policy" and, with '
                f'terminal_value, one named "value". This one has {list(params)}.'
            )
        optimizers = {"policy": self.optimizer, "value": self.value_optimizer}
        parts = params, {part: optimizers[part].init(params[part]) for part in params}, normalizer
        return LearnerWithTarget(*parts, params["value"]) if self.config.has_target else Learner(*parts)

    def init(self, key: PRNGKeyArray) -> State:
        state = super().init(key)
        return state._replace(counters=state.counters._replace(dropped=Counter.of()))

    def policy(self, learner: Learner) -> Policy:
        return AgentPolicy(self.agent, learner.params, learner.normalizer)

    def policy_state(self, learner: Learner) -> Learner:
        return learner._replace(opt_state=None)

    def gradients(self, learner: Learner, local: Local) -> tuple[Rollout, Gradients]:
        """Each environment's loss over the next `horizon_length` steps, and its gradient."""

        def policy_of(params: Any) -> Policy:
            return self.policy(learner._replace(params=learner.params | {"policy": params}))

        value = functools.partial(self._value, learner, _target(learner))
        terminal = value if self.config.terminal_value else None
        return differentiate(self.config, self.envs, policy_of, terminal, learner.params["policy"], local)

    def propose(self, state: State, batch: Any = None) -> Proposal:
        keys, rollout_keys, critic_keys = split_each(state.local.keys, 3)
        (local, steps, losses), gradients = self.gradients(
            state.learner, state.local._replace(keys=rollout_keys)
        )
        experience, outcome = rollout.as_experience(steps, self.envs.env.metric_names), steps.outcome
        batch = self.quarantined(experience, state.counters)

        # A quarantined environment's gradient is left out, but it is not the gradient that was at fault.
        sound = ~outcome.broken.any(0)
        own = keep_rows(sound, gradients.of_params)
        finite = jnp.stack([finite_rows(leaf) for leaf in jax.tree.leaves(own)]).all(0)
        dropped = lax.psum((~finite).sum(dtype=jnp.uint32), AXIS)
        too_many = dropped > self.config.max_dropped_share * self.config.num_envs

        learner, found = self._improve_policy(state.learner, own, losses, sound & finite)
        learner = learner._replace(normalizer=self.agent.observe(learner.normalizer, batch.obs, batch.valid))
        stages = OrderedDict(gradients=jax.tree.map(lambda x: jnp.where(too_many, x, 0), nonfinite_sum(own)))
        stages |= found.stages | nonfinite_sum({"normalizer": learner.normalizer})
        metrics = found.metrics | {"reward_range": _range(outcome.reward, sound)}
        metrics |= growth.metrics(
            growth.profile(gradients.of_actions, remaining_horizon(outcome.ended), sound)
        )
        seen = signs.of_experience(batch) | found.signs | signs.of_actions(steps.sample, self.spec)
        fingerprints = found.fingerprints | {"normaliser": fingerprint(learner.normalizer)}
        if self.config.terminal_value:
            learner, found = self._improve_value(learner, batch, critic_keys)
            stages["critic"], metrics["v_loss"] = found.stages, found.metrics["total_loss"]
            fingerprints |= {f"the critic's {stage}": prints for stage, prints in found.fingerprints.items()}
        return Proposal(
            learner=learner,
            local=local._replace(keys=keys),
            tally=experience.tally._replace(dropped=dropped),
            diagnostics=Diagnostics(metrics, stages, fingerprints, seen),
            environment=experience.nonfinite,
            dropped={"gradients": nonfinite_sum(own)},
        )

    def warnings(self, metrics: Mapping[str, Any]) -> dict[str, str]:
        return growth.warnings(metrics, self.config.horizon_length)

    def _improve_policy(
        self, learner: Learner, own: Any, losses: Array, kept: Bool[Array, "B"]
    ) -> tuple[Learner, Diagnostics]:
        """Each gradient is clipped by itself, so that no one environment can outweigh the rest."""
        clip = jax.vmap(lambda one: clip_by_global_norm(one, self.config.max_grad_norm))
        clipped, norms = clip(keep_rows(kept, own))
        count = lax.psum(kept.sum(dtype=losses.dtype), AXIS)
        share = lax.axis_size(AXIS) / jnp.maximum(count, 1)
        gradient, loss, norm = average(
            jax.tree.map(lambda x: (share * x).sum(0), (clipped, keep_rows(kept, losses), norms))
        )
        start = (learner.params["policy"], learner.opt_state["policy"])
        end, found = descent.apply(self.optimizer, start, gradient)
        metrics = {
            "total_loss": loss,
            "grad_norm": norm,
            "grad_norm_max": lax.pmax(norms.max(), AXIS),
            "gradients_kept": count,
        }
        found = found._replace(
            metrics=metrics | found.metrics, signs=signs.of_gradients({"policy": gradient})
        )
        return _with(learner, "policy", *end), found

    def _improve_value(
        self, learner: Learner, batch: rollout.Batch, keys: PRNGKeyArray
    ) -> tuple[Learner, Diagnostics]:
        start = (learner.params["value"], learner.opt_state["value"])
        value = functools.partial(self._value, learner)
        end, found = critic.fit(
            self.config, value, self.value_optimizer, start, _target(learner), batch, keys
        )
        if isinstance(learner, LearnerWithTarget):
            moved = optax.incremental_update(end[0], learner.target, 1 - self.config.target_retention)
            learner = learner._replace(target=moved)
        return _with(learner, "value", *end), found

    def _value(self, learner: Learner, params: Any, obs: Array) -> Array:
        return self.agent.apply(learner.params | {"value": params}, learner.normalizer, obs)[1]


def _target(learner: Learner | LearnerWithTarget) -> Any:
    """The parameters of the critic that is bootstrapped from."""
    return learner.target if isinstance(learner, LearnerWithTarget) else learner.params.get("value")


def _with(learner: Learner, part: str, params: Any, opt_state: optax.OptState) -> Learner:
    return learner._replace(
        params=learner.params | {part: params}, opt_state=learner.opt_state | {part: opt_state}
    )


def _range(rewards: Array, sound: Bool[Array, "B"]) -> Array:
    extremes = jnp.stack([rewards, -rewards]).max((1, 2), where=sound, initial=-jnp.inf)
    return jnp.maximum(lax.pmax(extremes, AXIS).sum(), 0)
