"""Our APG and Brax's on reacher, with the same steps, environments, horizon and devices.

Brax's runs at each of several learning rates. One evaluator scores every policy, on the same start states.
"""

import functools
import json
import tempfile
from typing import Any

import jax
import tyro

import jaxrl_sentinel as js
from jaxrl_sentinel.envs import brax
from jaxrl_sentinel.envs.batch import EnvBatch
from jaxrl_sentinel.training import caller_state, evaluation
from jaxrl_sentinel.training.settings.presets import resolve
from jaxrl_sentinel.training.settings.run import Settings
from speed.brax_trainer import supply_device_put_replicated

EPISODES = 32


class BraxPolicy(js.Policy):
    def __init__(self, inference_fn: Any) -> None:
        self._inference_fn = inference_fn

    def act(self, carry: Any, obs: jax.Array, key: jax.Array | None = None) -> tuple[Any, jax.Array]:
        return carry, self._inference_fn(obs, jax.random.key(0))[0]


def train_brax(env: brax.BraxEnv, settings: Settings, seed: int, rate: float) -> Any:
    from brax.training.agents.apg import train

    supply_device_put_replicated()
    config = settings.to_dict()
    make_policy, params, _ = train.train(
        env.unwrapped,
        episode_length=config["episode_length"],
        policy_updates=settings.total_updates,
        horizon_length=config["horizon_length"],
        num_envs=config["num_envs"] // config["devices"],  # Brax gives each device this many
        num_eval_envs=1,
        learning_rate=rate,
        normalize_observations=True,
        seed=seed,
    )
    return BraxPolicy(make_policy(jax.device_get(params), deterministic=True))


def main(seeds: tuple[int, ...] = (0, 1, 2), brax_rates: tuple[float, ...] = (1e-3, 3e-3)) -> None:
    settings = resolve({"env": "reacher", "algo": "apg"})
    env = brax.load("reacher")
    envs = EnvBatch(env, settings.run.episode_length)

    def score(policy: Any, seed: int) -> float:
        keys = jax.random.split(jax.random.key(1000 + seed), EPISODES)
        scores = jax.jit(functools.partial(evaluation.play, envs, policy))(keys)
        return round(evaluation.summarize(jax.device_get(scores))["eval/episode_reward"], 1)

    def ours(seed: int, **changes: Any) -> float:
        with tempfile.TemporaryDirectory() as out:
            run = js.train("reacher", "apg", out=out, seed=seed, num_evals=1, num_eval_envs=2, **changes)
        return score(run.policy, seed)

    for seed in seeds:
        apg = js.APG(env, settings.algorithm)
        row = {"seed": seed, "steps": settings.run.steps}
        row |= {
            "untrained": score(apg.policy(apg.init_learner(jax.random.key(seed))), seed),
            "ours": ours(seed),
        }
        for rate in brax_rates:
            row[f"brax at {rate:g}"] = score(train_brax(env, settings, seed, rate), seed)
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    with caller_state.borrowed():
        tyro.cli(main)
