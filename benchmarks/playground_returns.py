"""Our PPO's final return on a Playground task, beside Brax's at the same settings, steps and seeds.

python benchmarks/playground_returns.py CartpoleBalance

The settings are our preset for this hardware, with a constant learning rate, since Brax's does not decay.
"""

import functools
import math
import tempfile
from typing import Any

import numpy as np
import tyro

import jaxrl_sentinel as js
from jaxrl_sentinel.suites import playground
from jaxrl_sentinel.training import resolving
from speed.brax_trainer import supply_device_put_replicated

SAME_NAMES = """action_repeat batch_size clipping_epsilon discounting entropy_cost episode_length gae_lambda
    learning_rate normalize_observations num_envs num_eval_envs num_minibatches num_updates_per_batch
    reward_scaling seed unroll_length"""


def ours(settings: dict[str, Any]) -> float:
    with tempfile.TemporaryDirectory() as out:
        return js.train(**settings, out=out).metrics["eval/episode_reward"]


def braxs(settings: dict[str, Any]) -> float:
    library = playground.library()
    from brax.training.agents.ppo import networks, train

    supply_device_put_replicated()
    *_, metrics = train.train(
        library.registry.load(settings["env"], config_overrides={"impl": "jax"}),
        num_timesteps=settings["steps"],
        num_resets_per_eval=settings["steps"] // (settings["reset_every"] * settings["num_envs"]),
        max_grad_norm=None if math.isinf(settings["max_grad_norm"]) else settings["max_grad_norm"],
        network_factory=functools.partial(
            networks.make_ppo_networks,
            policy_hidden_layer_sizes=settings["policy_hidden_sizes"],
            value_hidden_layer_sizes=settings["value_hidden_sizes"],
        ),
        wrap_env_fn=library.wrapper.wrap_for_brax_training,
        deterministic_eval=True,
        **{name: settings[name] for name in SAME_NAMES.split()},
    )
    return float(metrics["eval/episode_reward"])


def main(task: str, /, steps: int | None = None, seeds: tuple[int, ...] = (0, 1, 2)) -> None:
    given = {"library": "playground", "env": task, "steps": steps, "num_evals": 1, "num_eval_envs": 64}
    settings = resolving.resolve(given).to_dict() | {"decay_steps": 2**62}
    stretch = settings["reset_every"] * settings["num_envs"]
    settings["steps"] = math.ceil(settings["steps"] / stretch) * stretch  # so that neither rounds it
    means = {}
    for trainer in (ours, braxs):
        returns = [trainer(settings | {"seed": seed}) for seed in seeds]
        means[trainer] = np.mean(returns)
        print(f"{trainer.__name__}: {', '.join(f'{x:.0f}' for x in returns)}", flush=True)
    print(f"{task}, {settings['steps']:,} steps: ours / Brax's = {means[ours] / means[braxs]:.3f}")


if __name__ == "__main__":
    tyro.cli(main)
