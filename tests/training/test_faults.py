"""Faults are planted in the real step and run through the real loop."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_sentinel as js
from jaxrl_sentinel.algorithms import descent, ppo, rollout
from jaxrl_sentinel.suites.base import Loaded
from jaxrl_sentinel.training import runs
from jaxrl_sentinel.training.jobs.on_device import DeviceJob
from jaxrl_sentinel.training.processes.group import Processes
from jaxrl_sentinel.training.resolving import resolve
from jaxrl_sentinel.training.sinks.base import Caller
from jaxrl_sentinel.training.sinks.broadcast import Broadcast
from jaxrl_sentinel.training.storage import store
from jaxrl_sentinel.training.storage.run_folder import RunFolder
from tests.runs import TINY, incident, repro, rows, summary
from tests.toys import STEPS, Point, assert_close, flipping, on_replica

pytestmark = pytest.mark.usefixtures("quick_compiles")

KERNEL = ".learner.params['policy']['hidden_0']['kernel']"


class Planted(ppo.PPO):
    """While it traces, `plant(patch, number)` may swap parts of the step. Updates count from 1."""

    plant = None

    def propose(self, state, batch=None):
        with pytest.MonkeyPatch.context() as patch:
            if self.plant is not None:
                self.plant(patch, state.counters.updates.low + 1)
            return super().propose(state, batch)


def make_job(plant=None, **changes):
    settings = resolve(TINY | {"env": Point(), "devices": 4, "num_evals": 1} | changes)
    algorithm = Planted(Point(), settings.algorithm, settings.run.episode_length)
    algorithm.plant = plant
    return DeviceJob(settings, Loaded(Point()), algorithm, Processes(), algorithm.envs.env)


def run(job, folder):
    return runs.train_in(RunFolder(folder), job, None, Broadcast(Caller()))


def halt(job, folder):
    with pytest.raises(js.TrainingFault) as caught:
        run(job, folder)
    assert summary(folder)["status"] == "fault"
    return str(caught.value)


def assert_stopped_before(folder, update):
    """The incident, the checkpoint and the summary all hold the state that a sound run had then."""
    kept = store.load(folder / "incidents" / "1" / "state")
    assert_close(kept, sound_state(update - 1), 1e-5)
    assert_close(store.load(folder / "checkpoints" / str((update - 1) * STEPS)), kept)
    assert summary(folder)["env_steps"] == (update - 1) * STEPS


@functools.cache
def sound_state(updates):
    job = make_job()
    state = job.begin()
    for _ in range(updates):
        state, _ = job.step(state, None)
    return store.flatten(state)


def missing_pmean(patch, number):
    average = descent.average

    def sometimes(gradients):
        return jax.tree.map(functools.partial(jnp.where, number >= 3), gradients, average(gradients))

    patch.setattr(descent, "average", sometimes)


def nan_reward(patch, number, updates=(3,)):
    collect = rollout.collect

    def spoiled(*arguments):
        local, experience = collect(*arguments)
        now = jnp.isin(number, jnp.array(updates, jnp.uint32)) & on_replica(2)
        poison, batch = jnp.log(jnp.where(now, -1.0, 1.0)), experience.batch
        return local, experience._replace(batch=batch._replace(reward=batch.reward + poison))

    patch.setattr(rollout, "collect", spoiled)


def infinite_update(patch, number):
    def overflow(updates, name):
        return jax.tree.map(lambda x: x * jnp.exp(jnp.where(number == 3, 100.0, 0.0)), updates)

    patch.setattr(descent, "probe", overflow)


def nan_gradient(patch, number):
    loss = ppo.clipped_objective

    def kinked(config, distribution, value, samples):
        total, metrics = loss(config, distribution, value, samples)
        gap = jnp.where((number == 3) & on_replica(1), 0.0, 1.0)
        root = jnp.sqrt(gap + 0 * value.sum())
        return total + (root - gap), metrics

    patch.setattr(ppo, "clipped_objective", kinked)


@pytest.mark.long
def test_a_missing_pmean_is_a_divergence_that_recurs(tmp_path):
    message = halt(make_job(missing_pmean), tmp_path)
    report = incident(tmp_path)
    assert (report["update"], report["audit"]["verdict"]) == (3, "diverged")
    leaf = next(leaf for leaf in report["audit"]["leaves"] if leaf["path"] == KERNEL)
    assert leaf["replicas"] == [0, 1, 2, 3] and leaf["max_difference"] > 0
    assert (report["replay"]["recurs"], report["replay"]["stage"]) == (True, "averaged gradients")
    assert "suspect the program" in message and "optimizer.update(gradients" in message
    assert "['averaged gradients'] differs between the devices" in repro(tmp_path)
    assert_stopped_before(tmp_path, 3)


@pytest.mark.parametrize(
    ("devices", "checkpoint_every", "outvoted"),
    [(4, "1M", [1]), (4, STEPS, [1]), (2, "1M", [0, 1])],
    ids=["at the next update", "before a checkpoint", "with no majority"],
)
def test_a_flipped_bit_is_traced_to_its_leaf_and_device(tmp_path, devices, checkpoint_every, outvoted):
    job = make_job(devices=devices, checkpoint_every=checkpoint_every)
    message = halt(flipping(job, after_update=3), tmp_path)
    report = incident(tmp_path)
    (leaf,) = report["audit"]["leaves"]
    assert (report["update"], leaf["verdict"], leaf["path"]) == (4, "diverged", KERNEL)
    assert (leaf["replicas"], leaf["count"], leaf["first_index"]) == (outvoted, 1, [1, 3])
    assert (report["replay"]["recurs"], report["replay"]["replicas"]) == (False, [1])
    assert f"suspect the machine: replica 1 ({jax.devices()[1]})" in message
    assert not (tmp_path / "checkpoints" / str(3 * STEPS)).exists()
    assert_stopped_before(tmp_path, 3)


@pytest.mark.parametrize("checkpoint_every", ["1M", STEPS], ids=["at the next update", "before a checkpoint"])
def test_skip_rolls_a_flipped_bit_back_and_ends_as_a_sound_run_does(tmp_path, checkpoint_every):
    job = make_job(on_fault="skip", checkpoint_every=checkpoint_every, diagnose=False)
    with pytest.warns(UserWarning, match="Rolled back"):
        result = run(flipping(job, after_update=3), tmp_path)
    assert_close(store.flatten(result.state), sound_state(8))
    assert (incident(tmp_path)["update"], incident(tmp_path)["halted"]) == (4, False)
    assert [row["updates"] for row in rows(tmp_path)] == list(range(1, 9))


@pytest.mark.long
def test_skip_halts_at_a_divergence_that_recurs(tmp_path):
    with pytest.warns(UserWarning, match="Rolled back"):
        assert "recurs after the rollback at update 3" in halt(
            make_job(missing_pmean, on_fault="skip"), tmp_path
        )
    assert incident(tmp_path, 2)["replay"]["stage"] == "averaged gradients"


@pytest.mark.parametrize(
    ("plant", "stage", "replicas", "primitive", "phase"),
    [
        pytest.param(nan_reward, "['batch'].reward", [2], "jnp.log", "forward", marks=pytest.mark.long),
        (nan_gradient, "['gradients']['value']", [1], "jnp.sqrt", "backward"),
        pytest.param(
            infinite_update, "['updates']", [0, 1, 2, 3], "jnp.exp", "forward", marks=pytest.mark.long
        ),
    ],
)
def test_a_nonfinite_update_is_traced_to_its_stage_and_line(
    tmp_path, plant, stage, replicas, primitive, phase
):
    message = halt(make_job(plant), tmp_path)
    report = incident(tmp_path)
    first = report["audit"]["leaves"][0]
    assert (report["update"], report["audit"]["verdict"], first["replicas"]) == (3, "nonfinite", replicas)
    assert first["path"].startswith(stage) and f"Update 3 was not finite, first in {stage}" in message
    origin = report["locate"]["origin"]
    assert (origin["frames"][0]["file"], origin["phase"], origin["replica"]) == (__file__, phase, replicas[0])
    assert primitive in origin["frames"][0]["code"] and origin["frames"][0]["code"] in message
    assert stage in repro(tmp_path)
    assert_stopped_before(tmp_path, 3)


@pytest.mark.long
def test_an_update_with_physics_in_lanes_has_a_script(tmp_path):
    class Swaying(Point):
        def step(self, state, action):
            return super().step(state, jnp.sin(action))

    class Spoiled(js.PPO):
        def loss(self, params, normalizer, samples):
            return jnp.log(-1 - super().loss(params, normalizer, samples)[0] ** 2), {}

    with pytest.raises(js.TrainingFault, match=r"jnp\.log"):
        js.train(Swaying(), algo=Spoiled, lanes=True, on_fault="halt", out=tmp_path, **TINY | {"devices": 4})
    assert "['loss']" in repro(tmp_path)


@pytest.fixture(scope="module")
def stumbling():
    return functools.partial(make_job, functools.partial(nan_reward, updates=(3, 5, 6)), on_fault="skip")


def test_skip_drops_and_counts_bad_updates(tmp_path, stumbling):
    with pytest.warns(UserWarning, match="Update 3 was not finite") as warned:
        result = run(stumbling(steps=6 * STEPS, max_consecutive_skips=3, checkpoint_every=STEPS), tmp_path)
    assert len(list((tmp_path / "incidents").iterdir())) == 1
    assert len(warned) == 2 and "poison, batch = jnp.log" in str(warned[1].message)
    assert (summary(tmp_path)["status"], summary(tmp_path)["skipped"]) == ("finished", 3)
    assert [row["skipped"] for row in rows(tmp_path)] == [0, 0, 1, 1, 2, 3]
    assert ["training/total_loss" in row for row in rows(tmp_path)] == [True, True, False, True, False, False]
    before, after = store.load(tmp_path / "checkpoints" / str(4 * STEPS)), store.flatten(result.state)
    assert all(np.array_equal(before[path], after[path]) for path in before if path.startswith(".learner"))
    assert not np.array_equal(before[".local.episodes.obs"], after[".local.episodes.obs"])


def test_skip_stops_after_the_stated_number_in_a_row(tmp_path, stumbling):
    with pytest.warns(UserWarning, match="Update 3"):
        assert "2 in a row" in halt(stumbling(max_consecutive_skips=2, diagnose=False), tmp_path)
    assert incident(tmp_path, 2)["update"] == 6


def test_a_state_that_starts_bad_is_reported_and_not_saved(tmp_path):
    job = make_job()
    state = job.begin()
    head = state.learner.params["value"]["head"]
    head["bias"] = head["bias"] * jnp.nan
    with pytest.raises(js.TrainingFault, match=r"(?s)before update 1.*\['head'\]\['bias'\].*no good state"):
        runs.train_in(RunFolder(tmp_path), job, state, Broadcast(Caller()))
    assert not (tmp_path / "checkpoints").exists()
