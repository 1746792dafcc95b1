import copy
import gc
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxrl_sentinel as js
from jaxrl_sentinel.algorithms.axis import call_mapped
from jaxrl_sentinel.algorithms.sac import Replay, Transitions
from jaxrl_sentinel.envs.rows import repeat_rows
from jaxrl_sentinel.rl.statistics import Normalizer
from jaxrl_sentinel.training import launch, runs
from jaxrl_sentinel.training.faults import replays
from jaxrl_sentinel.training.faults.incidents import Incident
from jaxrl_sentinel.training.jobs import buffers
from jaxrl_sentinel.training.processes.group import Processes
from jaxrl_sentinel.training.resolving import resolve
from jaxrl_sentinel.training.sinks.base import Sink
from jaxrl_sentinel.training.sinks.broadcast import Broadcast
from jaxrl_sentinel.training.storage import store
from jaxrl_sentinel.training.storage.run_folder import RunFolder
from tests import host_envs
from tests.runs import rows, summary
from tests.toys import Point, assert_close, flipping, train_steps
from tests.user_algorithms import FlakyTarget, Target

pytestmark = pytest.mark.usefixtures("quick_compiles")

SMALL = {"num_envs": 4, "unroll_length": 8, "batch_size": 32, "grad_updates_per_step": 2}
SMALL |= {"policy_hidden_sizes": 16, "value_hidden_sizes": 16, "min_replay_size": 64, "max_replay_size": 500}
RUN = SMALL | {"algo": "sac", "learning_rate": 0.01, "num_evals": 1, "checkpoint_every": "1M"}


def test_the_loss_is_the_papers_and_each_term_moves_only_its_own_part():
    config = js.SAC.Config(**SMALL, reward_scaling=2, q_network_layer_norm=True, pessimism=1)
    sac, rng = js.SAC(Point.spec, config), np.random.default_rng(0)
    learner = sac.init_learner(jax.random.key(0))
    learner = learner._replace(target=sac.init_learner(jax.random.key(1)).target)
    obs, next_obs, noise = rng.normal(size=(9, 2)), rng.normal(size=(9, 2)), rng.normal(size=(2, 9, 1))
    flags = rng.random((2, 9)) < [[0.3], [0.8]]
    steps = Transitions(obs, rng.uniform(-1, 1, (9, 1)), rng.normal(size=9), next_obs, *flags)

    def q(params, obs, action):
        return sac.critics.apply({"params": params}, obs, action)

    def drawn(params, obs, noise):
        loc, scale = sac.agent.apply(params, learner.normalizer, jnp.asarray(obs))[0]
        action = jnp.tanh(loc + scale * noise)
        return action, (stats.norm.logpdf(noise) - jnp.log(scale * (1 - action**2)))[:, 0]

    def critics_loss(params):
        action, log_prob = drawn(learner.params, next_obs, noise[1])
        soft_value = q(learner.target, next_obs, action).min(0) - 0.2 * log_prob
        target = 2 * steps.reward + 0.99 * ~steps.terminated * soft_value
        return 0.5 * ((q(params, obs, steps.action) - target) ** 2).sum(0)[steps.valid].mean()

    def policys_loss(params):
        action, log_prob = drawn({"policy": params}, obs, noise[0])
        return (0.2 * log_prob - q(learner.params["q"], obs, action).min(0))[steps.valid].mean()

    expected = {
        "q": jax.jit(jax.grad(critics_loss))(learner.params["q"]),
        "policy": jax.jit(jax.grad(policys_loss))(learner.params["policy"]),
        "log_temperature": 1 - drawn(learner.params, obs, noise[0])[1][steps.valid].mean(),
    }
    gradient = jax.jit(jax.grad(lambda *arguments: call_mapped(sac.loss, *arguments)[0]))
    assert_close(gradient(learner.params, learner, steps, noise), expected, 1e-4)


def naive_values(critics, seen, asked):
    """In float64. The rows of `seen` give each hidden unit its mean and variance."""
    values = []
    for critic in (critics["first"], critics["second"]):
        x = np.vstack([seen, asked])
        for layer in range(2):
            x = x @ critic[f"hidden_{layer}"]["kernel"]
            x = (x - x[: len(seen)].mean(0)) / np.sqrt(x[: len(seen)].var(0) + 1e-5)
            x = np.maximum(x * critic[f"scale_{layer}"] + critic[f"offset_{layer}"], 0)
        values.append((x @ critic["head"]["kernel"] + critic["head"]["bias"])[len(seen) :, 0])
    return np.stack(values)


def test_with_batch_norm_the_gradient_is_the_slope_of_a_naive_loss_of_all_devices_valid_rows():
    config = js.SAC.Config(**SMALL | {"policy_hidden_sizes": (), "value_hidden_sizes": (3, 3)})
    sac, rng = js.SAC(Point.spec, config), np.random.default_rng(0)
    shapes = jax.eval_shape(sac.init_learner, jax.random.key(0))
    params, target = jax.tree.map(lambda x: rng.normal(0.3, 0.6, x.shape), (shapes.params, shapes.target))
    learner = shapes._replace(params=None, opt_state=None, normalizer=Normalizer.create((2,)), target=target)
    obs, next_obs = rng.uniform(-2, 2, (2, 12, 2))
    action, reward, noise = rng.uniform(-1, 1, (12, 1)), rng.normal(size=12), rng.normal(size=(2, 12, 1))
    ended, valid = rng.random(12) < 0.3, np.bool_([1, 1, 1, 1, 1, 0, 1, 1, 0, 0, 0, 0])  # 4 for each device
    seen, temperature = np.hstack([obs, action])[valid], np.exp(params["log_temperature"])

    def soft_value(policy, critics, obs, noise):
        loc, raw = np.split(obs @ policy["head"]["kernel"] + policy["head"]["bias"], 2, 1)
        scale = np.logaddexp(raw, 0) + 1e-3
        drawn = np.tanh(loc + scale * noise)
        log_prob = (stats.norm.logpdf(noise) - np.log(scale * (1 - drawn**2)))[:, 0]
        low, high = np.sort(naive_values(critics, seen, np.hstack([obs, drawn])), 0)
        return (0.75 * low + 0.25 * high - temperature * log_prob)[valid]

    goal = reward[valid] + 0.99 * ~ended[valid] * soft_value(params["policy"], target, next_obs, noise[1])
    losses = {
        "q": lambda q: 0.5 * np.square(naive_values(q, seen, seen) - goal).sum(0).mean(),
        "policy": lambda policy: -soft_value(policy, params["q"], obs, noise[0]).mean(),
    }

    def on_one_device(steps, noise):
        gradient = jax.grad(lambda params: sac.loss(params, learner, steps, noise)[0])(params)
        return jax.lax.pmean(gradient, js.AXIS)

    steps = Transitions(obs, action, reward, next_obs, ended, valid)
    shares = jax.tree.map(lambda x: x.reshape(3, 4, *x.shape[1:]), steps), noise.reshape(2, 3, 4, 1)
    found = jax.jit(jax.vmap(on_one_device, (0, 1), None, axis_name=js.AXIS))(*shares)
    for part, loss in losses.items():
        for x, gradient in zip(jax.tree.leaves(params[part]), jax.tree.leaves(found[part]), strict=True):
            slope = np.zeros(x.shape)
            for entry in np.ndindex(x.shape):
                for sign in (1, -1):
                    x[entry] += sign * 1e-6
                    slope[entry] += sign * loss(params[part]) / 2e-6
                    x[entry] -= sign * 1e-6
            assert slope.any()
            np.testing.assert_allclose(gradient, slope, rtol=1e-3, atol=1e-3)

    with pytest.raises(ValueError, match=r"get their values from self\.q_values"):
        jax.eval_shape(sac.critics.apply, {"params": target}, obs, action)


def test_the_buffer_holds_the_newest_steps_less_those_that_are_not_valid():
    rng, length, steps = np.random.default_rng(0), 12, 3
    replay, add = repeat_rows(Replay.empty(js.Spec((1,), 1), length), 8), jax.jit(Replay.add)
    ends, lost = rng.random((2, 30, 8)) < [[[0.15]], [[0.2]]]
    for now in range(steps, 31, steps):
        valid = ~lost[:now]
        time, new = np.tile(np.arange(now, dtype=np.float32)[:, None] + 1, 8), slice(now - steps, now)
        obs = time[new, :, None]
        replay = add(
            replay, js.Batch(obs, 0 * obs, None, time[new], obs + 1, ends[new], ends[new], valid[new])
        )
        for env in range(8):
            held = replay.ring.reward[env][replay.ring.valid[env]]
            assert sorted(held.tolist()) == time[-length:, env][valid[-length:, env]].tolist()
    drawn = replay.draw(jax.random.split(jax.random.key(0), 8), 200)
    assert set(drawn.reward[drawn.valid].tolist()) == set(range(19, 31))
    np.testing.assert_array_equal(drawn.next_obs[drawn.valid, 0], drawn.reward[drawn.valid] + 1)


def test_four_devices_equal_one_and_learning_waits_for_the_buffer():
    sac = js.SAC(Point(), js.SAC.Config(**SMALL), 10)
    one, four = (train_steps(sac, 3, count) for count in (1, 4))
    assert_close(four, one, 1e-4)
    assert one.learner.opt_state[0].count == 2 * sac.config.descents_per_update
    for critic in one.learner.params["q"].values():
        np.testing.assert_allclose(np.linalg.norm(critic["hidden_0"]["kernel"], axis=0), 1, rtol=1e-5)
        assert np.linalg.norm(critic["head"]["kernel"]) != pytest.approx(1, rel=1e-3)


def test_it_learns_on_the_device_and_resumes_exactly_with_its_buffer(tmp_path):
    settings = RUN | {"devices": 2, "episode_length": 20, "discounting": 0.5, "decay_steps": 1600}
    whole = js.train(Target(), out=tmp_path / "whole", steps=1600, **settings)
    assert whole.policy(jnp.zeros(1)) == pytest.approx(0.5, abs=0.1)
    js.train(Target(), out=tmp_path / "halves", steps=800, **settings)
    assert_close(js.resume(tmp_path / "halves", Target(), steps=1600).state, whole.state)
    np.testing.assert_array_equal(js.load_policy(tmp_path / "halves")([0.0]), whole.policy([0.0]))


@pytest.mark.long
def test_it_learns_on_the_host_through_quarantined_episodes_and_resumes_with_its_buffer(tmp_path):
    with pytest.warns(UserWarning, match="went non-finite"):
        js.train(
            host_envs.Flaky,
            out=tmp_path,
            steps=1920,
            diagnose=False,
            **RUN | {"num_evals": 2, "max_replay_size": 4000},
        )
    first, last = (row["eval/episode_reward"] for row in rows(tmp_path) if "eval/episodes" in row)
    assert last > first / 4 and summary(tmp_path)["skipped"] == 0
    assert js.resume(tmp_path, host_envs.Flaky, steps=1952).state.local.buffer.filled.tolist() == [488] * 4


@pytest.fixture(scope="module")
def job():
    """Its buffer holds three updates, so every update soon overwrites rows that the last could draw."""
    given = RUN | {
        "env": FlakyTarget(),
        "devices": 2,
        "max_replay_size": 96,
        "steps": 32 * 40,
        "run_evals": False,
    }
    settings = resolve(given | {"on_fault": "skip", "max_quarantine_rate": 1, "episode_length": 20})
    with launch.create(settings, Processes(), Sink()) as made:
        yield made


@pytest.fixture(scope="module")
def states(job):
    """After each update, from steps that are given copies."""
    found = [job.begin()]
    for _ in range(40):
        found.append(jax.block_until_ready(job.step(found[-1], None)[0]))
    return [store.flatten(state) for state in found]


def run(job, folder, console=None, **changes):
    job = copy.copy(job)
    job.settings = job.settings.with_run(**changes)
    return runs.train_in(RunFolder(folder), job, None, Broadcast(console or Sink()))


def test_one_buffer_is_live_through_checkpoints_and_an_incident_whose_replay_is_exact(job, states, tmp_path):
    ring = job.template.local.buffer.ring.obs

    def addresses():
        live = (x for x in jax.live_arrays() if x.shape == ring.shape and not x.is_deleted())
        return {x.addressable_shards[0].data.unsafe_buffer_pointer() for x in live}

    class Counting(Sink):
        def write(self, env_steps, row):
            seen.append(addresses() - others)

    gc.collect()
    seen, others = [], addresses()
    result = run(job, tmp_path, Counting(), diagnose=False, checkpoint_every=32 * 25)
    assert len(seen) == 40 and all(now == seen[0] for now in seen)
    assert len(seen[0]) == 3  # the observations, the next ones and the actions
    assert_close(store.flatten(result.state), states[40])
    assert_close(store.load(tmp_path / "checkpoints" / str(32 * 25)), states[25])

    found = Incident.read(tmp_path / "incidents" / "1")
    assert found.kind == "quarantine" and 3 < found.update < 40
    assert_close(store.load(found.path / "state"), states[found.update - 1])
    replay = replays.run(job, found, found.load_evidence(job.template, None))
    assert replay.exact and replay.recurs


def test_a_rollback_and_an_interruption_undo_what_later_updates_wrote(job, states, tmp_path):
    def interrupt(env_steps, row):
        if row["updates"] == 9:
            raise KeyboardInterrupt

    flipped, console = copy.copy(job), Sink()
    console.write = interrupt
    with pytest.raises(KeyboardInterrupt):
        run(flipping(flipped, after_update=5), tmp_path, console, diagnose=False)
    kinds = {found.kind: found for found in map(Incident.read, (tmp_path / "incidents").iterdir())}
    assert_close(store.load(kinds["diverged"].path / "state"), states[4])
    assert_close(store.load(tmp_path / "checkpoints" / str(32 * 9)), states[9])


def test_an_update_that_fails_with_the_buffer_raises_its_own_error_and_keeps_the_checkpoint(job, tmp_path):
    def failing(state, batch):
        if int(state.counters.updates) == 3:
            buffers.of(state).held.ring.obs.delete()
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 9 bytes.")
        return job.step(state, batch)

    broken = copy.copy(job)
    broken.step = failing
    with pytest.raises(jax.errors.JaxRuntimeError, match="9 bytes"):
        run(broken, tmp_path, checkpoint_every=64, diagnose=False)
    assert (summary(tmp_path)["status"], summary(tmp_path)["env_steps"]) == ("interrupted", 64)


class Wide(Target):
    spec = js.Spec(observation_shape=(100_000,), action_size=1)

    def reset(self, key):
        return key, js.TimeStep(jnp.zeros(100_000))

    def step(self, key, action):
        return self.reset(key)


class OwnStore(js.SAC):
    def store(self, buffer, batch):
        return buffer.add(batch)


@pytest.mark.parametrize(("algo", "copies"), [(js.SAC, 1), (OwnStore, 3)])
def test_the_estimate_counts_the_copies_of_the_buffer(algo, copies, tmp_path):
    with pytest.raises(ValueError, match="lower max_replay_size") as refusal:
        js.train(Wide(), out=tmp_path, **RUN | {"algo": algo, "max_replay_size": "1B"})
    needed = re.search(r"at least ([\d,.]+) GB", str(refusal.value))[1].replace(",", "")
    assert float(needed) == pytest.approx(copies * 2 * 4 * 100_000, rel=1e-3)


@pytest.mark.parametrize(
    ("changes", "setting"),
    [
        ({"max_replay_size": "10M"}, "max_replay_size"),
        ({"algo": "ppo", "value_hidden_sizes": (999, 999)}, "their hidden sizes"),
    ],
)
def test_running_out_of_memory_names_the_setting(changes, setting):
    settings = resolve({"env": Target(), "algo": "sac", "devices": 2} | changes)
    message = rf"(?s)ran out of memory. Most of [^.]* lower {setting}\..*RESOURCE_EXHAUSTED"
    with pytest.raises(ValueError, match=message), launch.create(settings, Processes(), Sink()):
        jnp.zeros((2**25, 2**25)).block_until_ready()  # more than any address space


def test_running_out_of_memory_in_evaluation_names_its_setting(job, monkeypatch):
    monkeypatch.setattr(
        job.programs, "compile", lambda *_, **__: jnp.zeros((2**25, 2**25)).block_until_ready()
    )
    with pytest.raises(ValueError, match="needed for evaluation: lower num_eval_envs"):
        job.evaluate(job.template)


def test_a_nan_in_the_buffer_is_named_and_not_learned_from():
    sac = js.SAC(Point(), js.SAC.Config(**SMALL), 10)
    state, step = jax.jit(sac.init)(jax.random.key(0)), jax.jit(sac.step)
    state, _ = step(state)
    ring = state.local.buffer.ring
    buffer = state.local.buffer._replace(ring=ring._replace(reward=ring.reward.at[1, :8].set(jnp.nan)))
    after, update = step(state._replace(local=state.local._replace(buffer=buffer)))
    assert update.after.report().leaves[0].path == "['replay'].reward"
    assert_close(after.learner, state.learner)


def test_the_rate_decays_over_the_run_only_if_the_weights_have_a_fixed_length():
    given = {"env": Target(), "algo": "sac", "steps": "5k"}
    assert resolve(given).algorithm.decay_steps == 5000
    for other in ({"q_network_layer_norm": True}, {"q_network_batch_norm": False}):
        assert resolve(given | other).algorithm.decay_steps is None


def test_the_sizes_are_fitted_or_refused():
    config = resolve({"env": "fast", "algo": "sac", "batch_size": 100, "devices": 4, "steps": "5k"}).algorithm
    assert (config.num_envs, config.max_replay_size) == (4, 100_000)
    with pytest.raises(ValueError, match=r"batch_size \(100\) must be divisible by num_envs \(16\)"):
        resolve({"env": "fast", "algo": "sac", "batch_size": 100, "num_envs": 16})
    with pytest.raises(ValueError, match="batch_size must be above 1"):
        resolve({"env": "fast", "algo": "sac", "batch_size": 1, "devices": 1})
    with pytest.raises(ValueError, match="SAC needs continuous actions"):
        js.SAC(js.Spec((2,), 3, discrete=True))
