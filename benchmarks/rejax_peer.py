"""Rejax's PPO on a gymnax task, with each of a run's settings that it has. It imports nothing of ours.

As a script, it takes the settings as JSON and a number of seeds, and prints their final returns.
"""

import json
import sys
from typing import Any

import gymnax
import jax
import numpy as np
import optax
import rejax
from gymnax.wrappers.compat import LegacyStepAPIWrapper
from rejax.evaluate import evaluate

_SAME_NAMES = "num_envs num_minibatches gae_lambda max_grad_norm normalize_observations normalize_rewards"


class FiveValues(LegacyStepAPIWrapper):
    def __deepcopy__(self, memo: object) -> "FiveValues":  # Rejax copies it, and gymnax's would recurse
        return self


def ppo_with(settings: dict[str, Any]) -> rejax.PPO:
    batch = settings["num_envs"] * settings["unroll_length"]
    updates, rate = -(-settings["steps"] // batch), settings["learning_rate"]
    descents = updates * settings["num_updates_per_batch"] * settings["num_minibatches"]
    env, params = gymnax.make(settings["env"])
    return rejax.PPO.create(
        env=FiveValues(env),
        env_params=params,
        agent_kwargs={"hidden_layer_sizes": settings["policy_hidden_sizes"]},
        total_timesteps=updates * batch,
        eval_freq=-(-updates // max(settings["num_evals"] - 1, 1)) * batch,
        learning_rate=optax.linear_schedule(rate, rate / 10, descents),
        num_steps=settings["unroll_length"],
        num_epochs=settings["num_updates_per_batch"],
        gamma=settings["discounting"],
        clip_eps=settings["clipping_epsilon"],
        ent_coef=settings["entropy_cost"],
        vf_coef=settings["vf_coefficient"],
        **{name: settings[name] for name in _SAME_NAMES.split()},
    )


def final_returns(settings: dict[str, Any], seeds: int) -> list[float]:
    """All the seeds under one `vmap`. If JAX has several devices, they share the seeds."""

    def returns(ppo: rejax.PPO, state: Any, key: jax.Array) -> jax.Array:
        episodes, limit = settings["num_eval_envs"], ppo.env_params.max_steps_in_episode
        return evaluate(ppo.make_act(state), key, ppo.env, ppo.env_params, episodes, limit)[1].mean()

    ppo = ppo_with(settings).replace(eval_callback=returns)
    train = jax.vmap(lambda key: ppo.train(key)[1][-1])
    if jax.device_count() > 1:
        mesh, split = jax.sharding.Mesh(np.array(jax.devices()), ("seeds",)), jax.P("seeds")
        train = jax.shard_map(train, mesh=mesh, in_specs=split, out_specs=split, check_vma=False)
    return jax.jit(train)(jax.random.split(jax.random.PRNGKey(0), seeds)).tolist()


if __name__ == "__main__":
    print(json.dumps(final_returns(json.loads(sys.argv[1]), int(sys.argv[2]))))
