"""Sweeps of seeds: in one program, in turn, and resumed."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_sentinel as js
from jaxrl_sentinel.cli.main import main
from jaxrl_sentinel.envs.rarely import SEEDS, rarely
from jaxrl_sentinel.training import loop, seeds
from jaxrl_sentinel.training.jobs import memory
from jaxrl_sentinel.training.jobs.stacked import StackedJob
from jaxrl_sentinel.training.storage import store
from tests import host_envs
from tests.runs import TINY, USER_ENVS, flags, incident, rows, summary
from tests.toys import SMALL, STEPS, Point, assert_close, flip_bit
from tests.user_algorithms import FlakyTarget

pytestmark = pytest.mark.usefixtures("quick_compiles")

SHORT = TINY | {"steps": 4 * STEPS, "checkpoint_every": 2 * STEPS}


class Averager(js.Algorithm):
    """It compiles far sooner than PPO. Its learner follows the rewards, and its keys."""

    class Noisy(js.Policy):
        def __init__(self, mean, spec):
            self.mean, self.spec = mean, spec

        def act(self, carry, obs, key=None):
            noise = 0 if key is None else jax.random.normal(key, (1,))
            return carry, self.spec.scaled(jnp.tanh(self.mean + noise))

    def init_learner(self, key):
        return jax.random.uniform(key, (1,))

    def policy(self, mean):
        return self.Noisy(mean, self.spec)

    def learn(self, mean, batch, keys):
        return mean + 0.1 * jax.lax.pmean(batch.reward.mean(), js.AXIS), {}


QUICK = {name: x for name, x in SHORT.items() if name not in SMALL}
QUICK |= {"algo": Averager, "num_envs": 16, "unroll_length": 6}


def digests(folder):
    return {path.name: summary(path)["state_digest"] for path in sorted(folder.glob("seed-*"))}


def untimed(run_dir):
    return [row | {"training/sps": None, "training/walltime": None} for row in rows(run_dir)]


class Diary(js.Sink):
    def __init__(self):
        self.events = []

    def start(self, run):
        self.events.append(run.run_dir.name)

    def write(self, env_steps, row):
        self.events.append(row["updates"])

    def close(self):
        self.events.append("close")


def test_seeds_at_once_learn_what_each_would_alone_and_sinks_hear_of_one_after_another(tmp_path):
    diary, evaluated = Diary(), []
    results = js.train_seeds(
        Point, "3,7", None, lambda _, row: evaluated.append(row), out=tmp_path, sinks=[diary], **SHORT
    )
    assert diary.events == ["seed-3", 0, 1, 2, 3, 4, "close", "seed-7", 0, 1, 2, 3, 4, "close"]
    assert evaluated[1::2] == [results[3].metrics, results[7].metrics]
    alone = js.train(Point, seed=7, out=tmp_path / "alone", **SHORT)
    assert_close(results[7].state, alone.state, 1e-4)
    assert not np.allclose(results[3].policy(np.ones(2)), alone.policy(np.ones(2)), atol=1e-3)

    ours, its = summary(tmp_path / "seed-7"), summary(alone.run_dir)
    assert ours["sweep"]["at_once"] == 2 and ours["code_digests"] == its["code_digests"]
    assert (tmp_path / "seed-7/config.toml").read_text() == (alone.run_dir / "config.toml").read_text()
    with pytest.raises(ValueError, match="seed-7 already holds a run"):
        js.train_seeds(Point, [6, 7], out=tmp_path, **SHORT)
    assert not (tmp_path / "seed-6").exists()


@pytest.fixture
def lowerings():
    """Grows by one each time that JAX lowers a program."""
    seen = []

    def listen(event, seconds, **_):
        seen.extend([event] * event.endswith("jaxpr_to_mlir_module_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.parametrize("env", [Point, host_envs.Aim], ids=["device", "host"])
def test_in_turn_each_seed_is_the_run_that_it_is_alone_and_only_the_first_compiles(env, tmp_path, lowerings):
    class Counter(js.Sink):
        counts = ()

        def close(self):
            self.counts += (len(lowerings),)

    counter, most = Counter(), 1 if env is Point else None
    results = js.train_seeds(env, "3,7", out=tmp_path, sinks=[counter], seeds_at_once=most, **QUICK)
    assert counter.counts[0] == counter.counts[1] > 0
    alone = js.train(env, seed=7, out=tmp_path / "alone", **QUICK)
    assert alone.metrics["eval/episode_reward"] == results[7].metrics["eval/episode_reward"]
    assert (
        digests(tmp_path)["seed-3"] != digests(tmp_path)["seed-7"] == summary(alone.run_dir)["state_digest"]
    )


class Cursed(Averager):
    """Its third update is NaN if it began above 0.8, as seed 2 does and seeds 0 and 1 do not."""

    def init_learner(self, key):
        start = super().init_learner(key)
        return {"mean": start, "luck": 0.8 - start, "updates": jnp.int32(0)}

    def policy(self, learner):
        return self.Noisy(learner["mean"], self.spec)

    def learn(self, learner, batch, keys):
        mean, _ = super().learn(learner["mean"], batch, keys)
        mean += jnp.sqrt(jnp.where(learner["updates"] == 2, learner["luck"], 1))  # the NaN
        return learner | {"mean": mean, "updates": learner["updates"] + 1}, {}


def test_one_seeds_nan_is_explained_in_its_folder_and_changes_no_bit_of_another(tmp_path):
    settings = QUICK | {"algo": Cursed, "devices": 1}
    with pytest.warns(UserWarning, match=r"(?s)Seed 2 did not finish. Update 3 was not finite.*# the NaN"):
        assert list(js.train_seeds(Point, [2, 0], out=tmp_path / "with", **settings)) == [0]
    failed = tmp_path / "with/seed-2"
    assert (summary(failed)["status"], summary(failed)["updates"]) == ("fault", 2)
    assert incident(failed)["replay"]["exact"] and not (tmp_path / "with/seed-0/incidents").exists()
    js.train_seeds(Point, [1, 0], out=tmp_path / "without", **settings)
    assert digests(tmp_path / "with")["seed-0"] == digests(tmp_path / "without")["seed-0"]
    assert untimed(tmp_path / "with/seed-0") == untimed(tmp_path / "without/seed-0")


@pytest.mark.long
def test_the_command_names_the_seed_and_line_of_a_quarantine_and_exits_with_3(tmp_path, capsys):
    given = flags(steps=3 * STEPS, num_evals=1, max_quarantine_rate=0)
    command = ["train", "brax", f"{USER_ENVS}:Flaky", *given, "--seeds=1,0", f"--out={tmp_path}", "--json"]
    assert main(command) == 3
    printed = capsys.readouterr()
    assert [each["status"] for each in json.loads(printed.out)] == ["fault", "finished"]
    assert "2 seeds at once" in printed.err and "Seed 1: " in printed.err and "# the NaN" in printed.err
    assert main(["resume", str(tmp_path), "--max-quarantine-rate=1"]) == 0
    assert [summary(tmp_path / f"seed-{seed}")["status"] for seed in (1, 0)] == ["finished"] * 2
    assert main(["eval", str(tmp_path)]) == 2 and "Name one of its seeds" in capsys.readouterr().err


FIVE = QUICK | {"seeds_at_once": 3}  # two groups, of which each seed spans both devices


@pytest.fixture(scope="module")
def whole(tmp_path_factory, quick_compiles):
    out = tmp_path_factory.mktemp("whole")
    js.train_seeds(Point, range(5), out=out, **FIVE)
    return out


def test_resume_finishes_a_killed_sweep_bit_for_bit(whole, tmp_path):
    killed = shutil.copytree(whole, tmp_path / "killed")
    # Seed 0 has finished, seed 1 had only its first checkpoint, seed 2 had none, and the rest never began.
    shutil.rmtree(killed / f"seed-1/checkpoints/{4 * STEPS}")
    for lost in ("seed-2/checkpoints", "seed-3", "seed-4"):
        shutil.rmtree(killed / lost)
    (killed / "seed-2/summary.json").write_text(json.dumps(summary(killed / "seed-2") | {"env_steps": 0}))
    assert list(js.resume(killed, Point, algo=Averager)) == [0, 1, 2, 3, 4]
    assert digests(killed) == digests(whole) and len(set(digests(whole).values())) == 5
    for seed in digests(whole):
        assert untimed(killed / seed) == untimed(whole / seed)


def test_a_new_length_reaches_seeds_that_its_resume_did_not_and_a_damaged_one_stops_no_other(whole, tmp_path):
    def stop(env_steps, row):
        raise KeyboardInterrupt

    sweep = shutil.copytree(whole, tmp_path / "sweep")
    with pytest.raises(KeyboardInterrupt):
        js.resume(sweep, Point, stop, algo=Averager, steps=5 * STEPS)
    assert summary(sweep / "seed-4")["updates"] == 4
    shutil.rmtree(sweep / "seed-0/checkpoints")
    with pytest.warns(UserWarning, match="Seed 0 did not finish. The run's checkpoints are missing"):
        results = js.resume(sweep, Point, algo=Averager)
    assert {seed: x.metrics["updates"] for seed, x in results.items()} == dict.fromkeys([1, 2, 3, 4], 5)


class Hoarder(Averager):
    """It keeps each update's mean reward in a ring, which the trainer lends it to overwrite."""

    def init_buffer(self):
        return {"ring": jnp.zeros(8), "at": jnp.int32(0)}

    def rows_to_overwrite(self, buffer):
        return buffer["at"][:, None]

    def store(self, buffer, batch):
        ring = jax.vmap(lambda ring, at, x: ring.at[at].set(x))(buffer["ring"], buffer["at"], batch.reward[0])
        return {"ring": ring, "at": buffer["at"] + 1}


def test_a_lent_buffer_is_saved_as_it_was_though_the_next_update_has_overwritten_it(tmp_path):
    class Stop(js.Sink):
        def write(self, env_steps, row):
            if row["updates"] == 1:
                raise KeyboardInterrupt

    settings = QUICK | {"algo": Hoarder, "run_evals": False, "out": tmp_path}
    with pytest.raises(KeyboardInterrupt):
        js.train_seeds(Point, range(3), sinks=[Stop()], **settings | {"checkpoint_every": "1M"})
    early = store.load(tmp_path / f"seed-2/checkpoints/{STEPS}")
    ring = early[".local.buffer['ring']"]
    assert early[".local.buffer['at']"].tolist() == [1] * 16 and ring[:, 0].all() and not ring[:, 1:].any()
    late = js.resume(tmp_path, Point, algo=Hoarder)[2].state.local.buffer["ring"]
    assert np.array_equal(late[:, 0], ring[:, 0]) and late[:, :4].all() and not late[:, 4:].any()


def test_a_flipped_bit_rolls_back_only_the_seed_that_had_it(whole, tmp_path, monkeypatch):
    step, pending = StackedJob.step_all, [1]

    def faulty(job, stack, batch):
        result, update = step(job, stack, batch)
        if np.asarray(result.counters.updates.low)[0] in pending:
            pending.clear()
            result = result._replace(learner=flip_bit(result.learner, replica=1, element=2))
        return result, update

    monkeypatch.setattr(StackedJob, "step_all", faulty)
    with pytest.warns(UserWarning) as said:
        js.train_seeds(Point, range(3), out=tmp_path, on_fault="skip", **FIVE)
    assert "Seed 2: Replicas had diverged before update 2" in str(said[0].message)
    assert [path.parent.name for path in tmp_path.glob("*/incidents")] == ["seed-2"]
    assert incident(tmp_path / "seed-2")["replay"]["replicas"] == [1]
    assert digests(tmp_path).items() <= digests(whole).items()


def test_an_error_in_progress_fn_saves_every_seed(whole, tmp_path):
    def stop(env_steps, row):
        if env_steps:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        js.train_seeds(Point, range(5), progress_fn=stop, out=tmp_path, **FIVE | {"num_evals": 5})
    kept = [store.load(path)[".counters.updates.low"] for path in tmp_path.glob("seed-*/checkpoints/*")]
    assert kept == [1, 1, 1]


def test_by_default_a_checkpoint_is_left_out_if_saving_would_take_too_long(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "_MOST_TIME_SAVING", 1e-9)
    js.train_seeds(Point, range(3), out=tmp_path, **FIVE | {"checkpoint_every": None})
    assert {int(path.name) for path in tmp_path.glob("seed-*/checkpoints/*")} == {STEPS, 4 * STEPS}


@pytest.mark.long
def test_each_seeds_quarantines_are_counted_and_explained_in_its_own_folder(tmp_path):
    with pytest.warns(UserWarning, match=r"Seed \d: .*went non-finite"):
        settings = QUICK | {"algo": Hoarder, "steps": 8 * STEPS, "max_quarantine_rate": 1}
        results = js.train_seeds(FlakyTarget, range(2), out=tmp_path, **settings)
    for result in results.values():
        assert result.metrics["quarantined"] > 0
        assert "the unlucky log" in summary(result.run_dir)["fault_lines"][0]["code"]


def test_seeds_that_do_not_fit_in_memory_train_in_turn(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(memory, "room_for_seeds", lambda mesh: 1000)
    js.train_seeds(Point, range(3), out=tmp_path, **QUICK)
    assert summary(tmp_path / "seed-2")["sweep"]["at_once"] == 1
    assert capsys.readouterr().err.count("because two would not fit in memory") == 1


class Unbatchable(Averager):
    def learn(self, mean, batch, keys):
        return jax.pure_callback(np.negative, mean, mean), {}


class Wrong(Averager):
    def learn(self, mean, batch, keys):
        return mean[0], {}


def test_an_update_that_vmap_refuses_trains_in_turn_and_a_wrong_one_writes_nothing(tmp_path, capsys):
    settings = QUICK | {"out": tmp_path, "steps": 1, "devices": 1, "run_evals": False}
    with pytest.raises(ValueError, match="must keep the learner's structure"):
        js.train_seeds(Point, range(2), **settings | {"algo": Wrong})
    assert not list(tmp_path.iterdir())
    assert len(js.train_seeds(Point, range(2), **settings | {"algo": Unbatchable})) == 2
    assert "one after another, because vmap fails on the update" in capsys.readouterr().err


@pytest.mark.long
@pytest.mark.parametrize(
    "settings",
    [
        {"algo": "apg", "horizon_length": 4, "check_gradient": False},
        {"algo": "sac", "batch_size": 8, "unroll_length": 4, "min_replay_size": 16, "max_replay_size": 64},
        {"algo": "vtrace", "batch_size": 4, "unroll_length": 4, "network": "gru", "resets": "ahead"},
    ],
    ids=lambda settings: settings["algo"],
)
def test_every_algorithm_learns_at_once_what_it_does_alone(settings, tmp_path):
    sizes = {"policy_hidden_sizes": (8,), "value_hidden_sizes": (8,), "num_envs": 4, "episode_length": 6}
    settings = settings | sizes | {"steps": 64, "devices": 2, "num_evals": 1, "checkpoint_every": "1M"}
    together = js.train_seeds(Point, range(2), out=tmp_path, **settings)[1]
    assert summary(together.run_dir)["sweep"]["at_once"] == 2
    assert_close(together.state, js.train(Point, seed=1, out=tmp_path / "alone", **settings).state, 1e-3)


def test_rare_work_is_skipped_unless_some_seed_needs_it():
    calls = []

    def doubled(x):
        return rarely(x > 0, lambda: jax.pure_callback(count, x, x, vmap_method="expand_dims"), x)

    def count(x):
        calls.append(1)
        return 2 * np.asarray(x)

    each = jax.jit(jax.vmap(doubled, axis_name=SEEDS))
    assert each(jnp.array([-1.0, -2.0])).tolist() == [-1, -2] and not calls
    assert each(jnp.array([-1.0, 3.0])).tolist() == [-1, 6] and calls == [1]


def test_seeds_are_read_as_people_write_them():
    assert seeds.parse("0-2, 7,10–11") == [0, 1, 2, 7, 10, 11] and seeds.parse(np.arange(2)) == [0, 1]
    for bad in ("4-0", "", "1,1", "-1", "a", "0-99999999999", [2**32], [], 3, [0.5]):
        with pytest.raises(ValueError, match="seed"):
            seeds.parse(bad)
    with pytest.raises(ValueError, match="seeds_at_once"):
        js.train_seeds(Point, "0-1", seeds_at_once=0)
