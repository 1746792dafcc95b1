"""A script for Brax's trainers runs with one import changed, and Brax can use what it returns."""

import functools
import inspect
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from brax.io import model
from brax.training.acme import running_statistics
from brax.training.agents.apg import networks as apg_networks
from brax.training.agents.apg import train as brax_apg
from brax.training.agents.ppo import checkpoint, networks
from brax.training.agents.ppo import train as brax_ppo
from brax.training.logger import EpisodeMetricsLogger

import jaxrl_sentinel as js
from jaxrl_sentinel.compat.brax import apg, ppo
from jaxrl_sentinel.compat.brax.arguments import Callbacks
from tests import user_envs
from tests.runs import rows
from tests.toys import assert_close

pytestmark = pytest.mark.usefixtures("quick_compiles")

FACTORY = functools.partial(
    networks.make_ppo_networks,
    policy_hidden_layer_sizes=(8,),
    value_hidden_layer_sizes=(8,),
    value_obs_key="privileged_state",
)
SHARED = {"episode_length": 10, "max_devices_per_host": 2, "num_eval_envs": 8, "checkpoint_every": "1M"}
SMALL = SHARED | {"num_envs": 16, "batch_size": 8, "num_minibatches": 2, "network_factory": FACTORY}
FINISHED = "training/finished_episodes"
OBS = {"state": jnp.array([[-0.5], [0.5]]), "privileged_state": jnp.zeros((2, 1))}


class Private(user_envs.Levels):
    def reset(self, rng):
        return self.split(super().reset(rng))

    def step(self, state, action):
        state = super().step(state.replace(obs=state.obs["state"]), action)
        return self.split(state.replace(metrics=state.metrics | {"distance": state.info["level"]}))

    def split(self, state):
        return state.replace(obs={"state": state.obs, "privileged_state": 5 * state.obs})

    observation_size = {"state": (1,), "privileged_state": (1,)}  # noqa: RUF012


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(("ours", "theirs"), [(ppo, brax_ppo), (apg, brax_apg)], ids=["ppo", "apg"])
def test_the_arguments_and_their_defaults_are_braxs(ours, theirs):
    def arguments(train):
        listed = inspect.signature(train).parameters.values()
        return [
            (p.name, p.default) for p in listed if p.kind is p.POSITIONAL_OR_KEYWORD and "_fn" not in p.name
        ]

    assert arguments(ours.train) == arguments(theirs.train)
    assert list(inspect.signature(ours.train).parameters)[:-2] == list(
        inspect.signature(theirs.train).parameters
    )


def test_ppo_learns_calls_back_saves_and_restores(tmp_path, capsys):
    progress, offered = [], []
    make_policy, params, metrics = ppo.train(
        Private(),
        num_timesteps=9000,
        num_evals=3,
        learning_rate=1e-2,
        normalize_observations=True,
        action_repeat=2,
        eval_env=Private(scales={"distance": 1.0, "effort": 100.0}),
        progress_fn=lambda *arguments: progress.append(arguments),
        policy_params_fn=lambda *arguments: offered.append(arguments),
        save_checkpoint_path="saved",
        out="run",
        **SMALL,
    )
    assert [call[0] for call in progress] == [call[0] for call in offered] == [0, 4800, 9600]
    assert metrics == progress[-1][1] and {"training/sps", "eval/walltime", "eval/sps"} <= set(metrics)
    assert -303 < progress[0][1]["eval/episode_reward"] < metrics["eval/episode_reward"] < -300
    assert "Unlike Brax" in capsys.readouterr().err
    assert_close(offered[-1][2], params)

    actions = make_policy(params, deterministic=True)(OBS, None)[0]
    assert actions[0, 0] > 0.3 and actions[1, 0] < -0.3
    np.testing.assert_allclose(js.load_policy("run", network_factory=FACTORY)(OBS), actions, atol=1e-6)
    model.save_params("params", params)
    theirs = networks.make_inference_fn(FACTORY(Private.observation_size, 1, running_statistics.normalize))
    for stored in (model.load_params("params"), checkpoint.load(tmp_path / "saved" / f"{9600:012d}")):
        np.testing.assert_allclose(theirs(stored, deterministic=True)(OBS, None)[0], actions, atol=1e-6)

    again = SMALL | {"normalize_observations": True, "restore_checkpoint_path": f"saved/{9600:012d}"}
    assert_close(ppo.train(Private(), num_timesteps=0, **again)[1], params)
    without_value = ppo.train(Private(), num_timesteps=0, restore_value_fn=False, **again)[1]
    assert not np.allclose(*(p[2]["params"]["hidden_0"]["kernel"] for p in (without_value, params)))
    wider = functools.partial(FACTORY, policy_hidden_layer_sizes=(9,))
    with pytest.raises(ValueError, match=r"restore_checkpoint_path does not fit.*\(9,\), but is \(8,\)"):
        ppo.train(Private(), num_timesteps=0, **again | {"network_factory": wider})


class Detailed(Private):
    def split(self, state):
        more = {"joints": jnp.array([1.0, 2.0, 6.0]), "feet": {"left": jnp.float32(2)}, "none": jnp.zeros(0)}
        return super().split(state.replace(metrics=state.metrics | more))


def test_restored_params_are_trained_on_info_is_kept_and_training_metrics_are_reported(capsys):
    factory = functools.partial(FACTORY, distribution_type="normal")
    settings = SMALL | {
        "network_factory": factory,
        "clipping_epsilon_value": 0.2,
        "normalize_advantage": False,
    }
    first, progress = ppo.train(Private(), num_timesteps=0, seed=5, **settings)[1], []
    _, params, metrics = ppo.train(
        Detailed(),
        num_timesteps=480,
        bootstrap_on_timeout=True,
        out="run",
        restore_params=first,
        learning_rate=0,
        run_evals=False,
        log_training_metrics=True,
        progress_fn=lambda *arguments: progress.append(arguments),
        **settings,
    )
    assert_close(params[1:], first[1:])
    assert "eval/episode_reward" not in metrics
    assert "With bootstrap_on_timeout" in capsys.readouterr().err
    logged = rows(Path("run"))
    levels, counts = ([row[name] for row in logged] for name in ("episode/distance", FINISHED))
    assert len(levels) == 3 and levels[0] < levels[1] < levels[2] and levels[2] > 60
    last = [row for _, row in progress if "episode/distance" in row][-1]
    assert last["episode/distance"] == pytest.approx(np.repeat(levels, counts)[-100:].mean())
    assert (last["episode/joints"], last["episode/feet/left"]) == pytest.approx((3 * 3, 3 * 2))


def test_training_metrics_stay_between_episodes_and_are_those_of_braxs_logger():
    ours, theirs = [], []
    callbacks = Callbacks(lambda _, row: ours.append(row), "", training_rows_every=256)
    logger = EpisodeMetricsLogger(steps_between_logging=256, progress_fn=lambda _, row: theirs.append(row))
    for update, count in enumerate([0, 0, 3, 0, 0, 0, 60, 30, 0, 40, 128, 0, 0, 1], start=1):
        episodes = {"sum_reward": np.full(128, update**2.0), "length": np.full(128, 10.0)}
        logger.update_episode_metrics(episodes, np.arange(128) < count, {})
        row = {f"episode/{name}": x[0] for name, x in episodes.items()} | {FINISHED: count}
        callbacks.write(128 * update, row if count else {})
    assert len(ours) == 7 and ["episode/sum_reward" in row for row in ours] == [False] + [True] * 6
    for row, expected in zip(ours, theirs, strict=True):
        assert row == pytest.approx({name: x for name, x in expected.items() if name != "episode/sps"})


def test_the_sentinel_is_on():
    factory = functools.partial(FACTORY, value_obs_key="state")
    with pytest.raises(js.TrainingFault, match="# the NaN"):
        ppo.train(user_envs.Broken(), num_timesteps=1000, **SMALL | {"network_factory": factory})


def test_apg_learns_and_brax_acts_with_its_params():
    factory, progress = functools.partial(apg_networks.make_apg_networks, hidden_layer_sizes=(8,)), []
    _, params, metrics = apg.train(
        user_envs.Reach(),
        policy_updates=41,
        horizon_length=5,
        num_envs=4,
        num_evals=3,
        learning_rate=3e-2,
        normalize_observations=True,
        network_factory=factory,
        progress_fn=lambda *arguments: progress.append(arguments),
        **SHARED,
    )
    assert [call[0] for call in progress] == [0, 1, 2] and metrics["env_steps"] == 40 * 5 * 4 * 2
    assert metrics["eval/episode_reward"] > progress[0][1]["eval/episode_reward"] / 2
    theirs = apg_networks.make_inference_fn(factory(1, 1, running_statistics.normalize))
    actions = theirs(params, deterministic=True)(OBS["state"], jax.random.PRNGKey(0))[0]
    assert actions[0, 0] > 0.3 and actions[1, 0] < -0.3


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("vision", True),
        ("augment_pixels", True),
        ("wrap_env", False),
        ("wrap_env_fn", lambda env, **_: env),
        ("use_distributional_critic", True),
        ("learning_rate_schedule", "COSINE"),
        ("num_timestep", 5),
    ],
)
def test_an_argument_that_cannot_be_honoured_is_refused_by_name(name, value, tmp_path):
    with pytest.raises(ValueError, match=rf"\b{name}\b"):
        ppo.train(Private(), num_timesteps=100, **SMALL, **{name: value})
    assert not list(tmp_path.iterdir())
