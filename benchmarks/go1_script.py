"""A script in the shape of Playground's locomotion example, with our `ppo` imported in place of Brax's.

It trains Go1 with domain randomisation, saves the parameters, and acts from them with Brax's code alone.
The sizes are for a CPU; `--published` keeps Playground's.
"""

import functools
import tempfile

import jax
import numpy as np
import tyro
from brax.io import model
from brax.training.acme import running_statistics
from brax.training.agents.ppo import networks as ppo_networks
from mujoco_playground import registry, wrapper
from mujoco_playground.config import locomotion_params

import jaxrl_sentinel as js
import robots
from jaxrl_sentinel.compat.brax import ppo

TASK = "Go1JoystickFlatTerrain"
FOR_A_CPU = {"num_envs": 128, "batch_size": 16, "num_minibatches": 8, "num_eval_envs": 16, "num_evals": 4}


def progress(steps: int, metrics: dict[str, float]) -> None:
    score, length = metrics["eval/episode_reward"], metrics["eval/avg_episode_length"]
    print(f"step {steps:,}: return {score:.3f} in {length:.0f} steps", flush=True)


def main(steps: int = 300_000, published: bool = False) -> None:
    jax.config.update("jax_num_cpu_devices", 2)
    env, arguments = registry.load(TASK), dict(locomotion_params.brax_ppo_config(TASK))
    factory = functools.partial(ppo_networks.make_ppo_networks, **arguments.pop("network_factory"))
    if not published:
        arguments |= FOR_A_CPU | {"num_timesteps": steps, "num_resets_per_eval": 1}
    with tempfile.TemporaryDirectory() as folder:
        _, params, _ = ppo.train(
            environment=env,
            eval_env=registry.load(TASK),
            wrap_env_fn=wrapper.wrap_for_brax_training,
            randomization_fn=registry.get_domain_randomizer(TASK),
            network_factory=factory,
            progress_fn=progress,
            out=f"{folder}/run",
            **arguments,
        )
        model.save_params(f"{folder}/params", params)
        saved, ours = (
            model.load_params(f"{folder}/params"),
            js.load_policy(f"{folder}/run", network_factory=factory),
        )

    sizes = jax.tree.map(np.shape, saved[0].mean)
    make_policy = ppo_networks.make_inference_fn(
        factory(sizes, env.action_size, running_statistics.normalize)
    )
    noise = np.random.default_rng(0)
    obs = jax.tree.map(
        lambda mean, std: noise.normal(mean, std, (100, len(mean))), saved[0].mean, saved[0].std
    )
    theirs, _ = make_policy(saved, deterministic=True)(obs, jax.random.PRNGKey(0))
    print(f"Brax's actions differ from ours by at most {np.abs(theirs - ours(obs)).max():.1e}")


if __name__ == "__main__":
    with robots.offline():
        tyro.cli(main)
