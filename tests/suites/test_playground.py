"""Playground's tasks get their own settings, and a user's own gets its config."""

import importlib
import inspect
import tomllib
from unittest import mock

import jax
import numpy as np
import pytest

import jaxrl_sentinel as js
from jaxrl_sentinel import jaxprs
from jaxrl_sentinel.algorithms.config import Layout
from jaxrl_sentinel.cli.main import main
from jaxrl_sentinel.suites import playground
from jaxrl_sentinel.suites.base import Request
from jaxrl_sentinel.suites.brax import setup
from jaxrl_sentinel.training import runs
from tests.runs import preset, summary
from tests.user_algorithms import Reinforce

pytestmark = pytest.mark.usefixtures("quick_compiles")

BRAX_NAMES = {
    "num_timesteps": "steps",
    "vf_loss_coefficient": "vf_coefficient",
    "policy_hidden_layer_sizes": "policy_hidden_sizes",
    "value_hidden_layer_sizes": "value_hidden_sizes",
}


class Traced(Exception):
    """Ends a run just before it would compile."""


def published():
    """For each task, what Brax's trainer and network factory would end up with."""
    library = playground.library()
    from brax.training.agents.ppo import networks, train

    def defaults(function, names):
        return {name: inspect.signature(function).parameters[name].default for name in names.split()}

    brax = defaults(
        train.train, "clipping_epsilon gae_lambda vf_loss_coefficient num_eval_envs max_grad_norm"
    )
    brax |= defaults(networks.make_ppo_networks, "policy_hidden_layer_sizes value_hidden_layer_sizes")
    for family in ("dm_control_suite", "locomotion", "manipulation"):
        module = importlib.import_module(f"mujoco_playground.config.{family}_params")
        for task in getattr(library, family).ALL_ENVS:
            config = module.brax_ppo_config(task).to_dict()
            theirs = brax | config.pop("network_factory", {}) | config
            yield task, {BRAX_NAMES.get(name, name): value for name, value in theirs.items()}


def test_all_54_presets_are_playgrounds_own_and_scale_down_for_a_cpu():
    tasks = dict(published())
    assert len(tasks) == 54
    for task, theirs in tasks.items():
        whole, small = (preset({"library": "playground", "env": task}, x) for x in (True, False))
        ours, resets = whole.to_dict(), theirs.pop("num_resets_per_eval")
        theirs["max_grad_norm"] = theirs["max_grad_norm"] or np.inf
        assert {name: ours[name] for name in theirs} == theirs, task
        stretches = (theirs["num_evals"] - 1) * resets
        assert (
            0 <= ours["reset_every"] * ours["num_envs"] - ours["steps"] / stretches < whole.steps_per_update
        )

        small.algorithm.require_divisible(Layout(2))
        assert small.run.steps <= 3e6 and small.algorithm.num_envs <= 128
        same = {"episode_length", "action_repeat", "discounting", "policy_obs_key", "value_obs_key"} & set(
            theirs
        )
        assert {name: small.to_dict()[name] for name in same} == {name: theirs[name] for name in same}


def test_the_interval_between_resets_follows_the_users_steps():
    given = {"library": "playground", "env": "CartpoleBalance"}
    assert [preset(given | {"steps": x}, True).run.reset_every for x in ("60M", "300M")] == [480, 1920]


def test_reacher_loads_although_playground_misreads_mujocos_version():
    assert playground.load("ReacherEasy", None, Request()).env.action_size == 2
    assert not hasattr(importlib.import_module("mujoco").MjSpec, "find_body")


def test_a_dry_run_loads_no_robot_and_follows_env_config(monkeypatch, capsys):
    monkeypatch.setattr(playground.library().registry, "load", None)
    command = ["train", "playground", "Go1JoystickFlatTerrain", "--preset=accelerator", "--dry-run"]
    assert main([*command, "--env-config", "episode_length=500"]) == 0
    settings = tomllib.loads(capsys.readouterr().out)
    names = "policy_hidden_sizes learning_rate discounting reward_scaling num_updates_per_batch steps".split()
    assert [settings[name] for name in names] == [[512, 256, 128], 3e-4, 0.97, 1, 4, 200_000_000]
    assert (settings["value_obs_key"], settings["episode_length"]) == ("privileged_state", 500)

    assert main([*command, "--env-config", "reward_config.scales.torque=0"]) == 2
    assert "Did you mean 'reward_config.scales.torques'" in capsys.readouterr().err


def test_warp_is_refused_where_it_cannot_run():
    with pytest.raises(ValueError, match="impl=warp cannot be used, because MuJoCo Warp needs an NVIDIA GPU"):
        js.train("CartpoleBalance", library="playground", env_config={"impl": "warp"})
    with pytest.raises(ValueError, match="has no derivative"):
        js.train("CartpoleBalance", "apg", library="playground", env_config={"impl": "warp"})


@pytest.mark.long
def test_a_brax_script_traces_a_whole_training_step_on_warp(monkeypatch, tmp_path):
    from jaxrl_sentinel.compat.brax import ppo

    monkeypatch.setattr(playground, "_has_nvidia_gpu", lambda: True)
    monkeypatch.setattr(runs, "train_new", lambda folder, job, sinks: mock.Mock(side_effect=Traced(job))())
    env = playground.library().registry.load("CartpoleBalance", config_overrides={"impl": "warp"})
    sizes = {"num_envs": 6, "batch_size": 3, "num_minibatches": 2, "max_devices_per_host": 1}
    with pytest.raises(Traced) as traced:
        ppo.train(env, 100, episode_length=10, out=tmp_path, **sizes)
    (job,) = traced.value.args
    assert "traced only to the call of Warp" in job.loaded.notes[0] and len(job.code_digest) == 64
    assert "ffi_call" in {eqn.primitive.name for eqn in jaxprs.equations(jaxprs.split(job.trace().jaxpr)[0])}
    episodes = job.trace().out_info[0].local.episodes
    assert episodes.state.data.impl.value == "warp"
    assert {len(leaf) for leaf in jax.tree.leaves(episodes)} == {6}


def test_overrides_of_a_class_do_not_leak_into_its_default_config():
    kind = playground.library().dm_control_suite.pendulum.SwingUp
    changed, plain = (playground.load(kind, changes, Request()) for changes in ({"episode_length": 7}, None))
    assert (changed.settings["episode_length"], plain.settings["episode_length"]) == (7, 1000)
    assert changed.config["impl"] == "jax" and not changed.notes


@pytest.mark.slow
@pytest.mark.long
def test_an_own_factory_on_the_default_impl_trains_with_its_own_config(tmp_path, capsys):
    def make():
        changes = {"episode_length": 6, "action_repeat": 2}
        return playground.library().registry.load("PendulumSwingup", config_overrides=changes)

    last = js.train(make, algo=Reinforce, out=tmp_path, devices=2, steps=2048, num_evals=1).metrics
    assert (last["eval/avg_episode_length"], last["env_steps"], last["updates"]) == (6, 2048, 1)
    assert "It runs with impl=jax" in capsys.readouterr().err
    assert 'library = "playground"' in (tmp_path / "config.toml").read_text()
    assert summary(tmp_path)["env_config"]["ctrl_dt"] == 0.02


def test_a_task_that_calls_clip_by_its_former_keyword():
    task = playground.library().manipulation.leap_cube_reorient.CubeReorient
    turned = mock.Mock(get_cube_orientation=lambda _: np.array([np.cos(0.2), np.sin(0.2), 0, 0]))
    turned.get_cube_goal_orientation = lambda _: np.array([1.0, 0, 0, 0])
    with setup.patched():
        assert task._cube_orientation_error(turned, None) == pytest.approx(0.4, abs=1e-5)
    assert playground.library().manipulation.leap_cube_reorient.jp is jax.numpy
