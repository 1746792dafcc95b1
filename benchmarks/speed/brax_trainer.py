"""The installed Brax trainers as contestants. They are given our settings, and report their own speed."""

import functools
import math
from typing import Any
from unittest import mock

import jax
import numpy as np
from brax import envs

import robots
from speed.settings import steps_per_update
from speed.turns import Report

_SAME_NAMES = """action_repeat episode_length learning_rate normalize_observations num_eval_envs seed"""
_SAME_IN_PPO = """batch_size clipping_epsilon discounting entropy_cost gae_lambda num_envs
    num_minibatches num_updates_per_batch reward_scaling unroll_length"""
_TURNS = 1000


def supply_device_put_replicated() -> None:
    """Brax calls it, and JAX has removed it."""

    def replicated(tree: Any, devices: list[Any]) -> Any:
        split = jax.NamedSharding(jax.sharding.Mesh(np.array(devices), ("i",)), jax.P("i"))
        return jax.tree.map(lambda x: jax.device_put(np.stack([x] * len(devices)), split), tree)

    jax.device_put_replicated = replicated


def ppo_arguments(settings: dict[str, Any]) -> dict[str, Any]:
    """Those of our settings that Brax's PPO takes in another form."""
    from brax.training.agents.ppo import networks

    keys = {name: settings[name] for name in ("policy_obs_key", "value_obs_key") if settings.get(name)}
    return {
        "max_grad_norm": settings["max_grad_norm"] if math.isfinite(settings["max_grad_norm"]) else None,
        "network_factory": functools.partial(
            networks.make_ppo_networks,
            policy_hidden_layer_sizes=settings["policy_hidden_sizes"],
            value_hidden_layer_sizes=settings["value_hidden_sizes"],
            **keys,
        ),
    }


def ppo(report: Report, settings: dict[str, Any], updates: int) -> None:
    from brax.training.agents.ppo import train

    def progress(steps: int, row: dict[str, Any]) -> None:
        report(rate=float(row["training/sps"]))

    train.train(
        **_shared(settings, _SAME_IN_PPO),
        **ppo_arguments(settings),
        num_timesteps=_TURNS * updates * steps_per_update(settings),
        run_evals=False,
        progress_fn=progress,
    )


def apg(report: Report, settings: dict[str, Any], updates: int) -> None:
    from brax.training import acting
    from brax.training.agents.apg import networks, train

    def progress(turn: int, row: dict[str, Any]) -> None:
        if turn:  # Brax counts one device's environments
            report(rate=float(row["training/sps"]) * settings["devices"])

    no_evaluation = mock.Mock(run_evaluation=lambda _, training_metrics: training_metrics)
    with mock.patch.object(acting, "Evaluator", return_value=no_evaluation):
        train.train(
            **_shared(settings, "horizon_length"),
            policy_updates=_TURNS * updates,
            num_envs=settings["num_envs"] // settings["devices"],
            max_gradient_norm=settings["max_grad_norm"],
            network_factory=functools.partial(
                networks.make_apg_networks,
                hidden_layer_sizes=settings["policy_hidden_sizes"],
                activation=jax.nn.swish,
                layer_norm=False,
            ),
            progress_fn=progress,
        )


def _shared(settings: dict[str, Any], more_names: str) -> dict[str, Any]:
    supply_device_put_replicated()
    jax.config.update("jax_default_matmul_precision", settings["matmul_precision"])
    return {name: settings[name] for name in f"{_SAME_NAMES} {more_names}".split()} | {
        **_environment(settings),
        "max_devices_per_host": settings["devices"],
        "num_evals": _TURNS + 1,
        "deterministic_eval": True,
    }


def playground_env(task: str) -> Any:
    with robots.offline():
        from mujoco_playground import registry

        return registry.load(task, config_overrides={"impl": "jax"})


def _environment(settings: dict[str, Any]) -> dict[str, Any]:
    if settings["library"] == "brax":
        backend = {"backend": settings["backend"]} if settings.get("backend") else {}
        return {"environment": envs.get_environment(settings["env"], **backend)}
    env = playground_env(settings["env"])
    from mujoco_playground import wrapper

    if iterations := settings.get("solver_iterations"):
        env._mjx_model = env.mjx_model.tree_replace({"opt.iterations": iterations})
    return {"environment": env, "wrap_env_fn": wrapper.wrap_for_brax_training}
