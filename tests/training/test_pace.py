"""What keeps the loop quick. These count events; `benchmarks/versus_brax.py` does the timing."""

import collections
import gc

import jax
import pytest

import jaxrl_sentinel as js
from jaxrl_sentinel.training.jobs.base import Job
from tests import user_envs
from tests.runs import TINY
from tests.toys import STEPS, Point, on_devices, small_ppo

pytestmark = pytest.mark.usefixtures("quick_compiles")

COMMON = {name: TINY[name] for name in ("devices", "episode_length", "num_eval_envs", "policy_hidden_sizes")}


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (user_envs.Reach, TINY),
        (
            user_envs.Reach,
            COMMON | {"algo": "apg", "horizon_length": 6, "num_envs": 16, "check_gradient": False},
        ),
        (
            "CartPole-v1",
            COMMON | {"algo": "vtrace", "library": "envpool", "batch_size": 16, "unroll_length": 6},
        ),
    ],
    ids=["ppo", "apg", "vtrace on the host"],
)
def test_each_program_compiles_once_and_none_after_the_first_update(env, settings, tmp_path):
    compiled, by_update = [], {}

    def listen(event, seconds, fun_name=None, **_):
        if event.endswith("backend_compile_duration"):
            compiled.append(fun_name)

    def count(env_steps, row):
        by_update[row["updates"]] = len(compiled)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        longer = {"steps": 12 * STEPS, "num_evals": 4, "checkpoint_every": 5 * STEPS, "out": tmp_path}
        js.train(env, sinks=[count], **settings | longer)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    counts = collections.Counter(compiled)
    assert counts["jit(step)"] == counts["jit(init)"] == 1
    assert counts["jit(play)"] == ("library" not in settings)
    assert by_update[12] == by_update[1]


def test_the_host_waits_only_for_what_it_sent_for_and_only_while_a_later_update_runs(tmp_path, monkeypatch):
    array = type(jax.numpy.zeros(()))
    step, value, send = Job.step, array._value, array.copy_to_host_async
    results, made_by, asked_early, waits = [], {}, set(), []

    def spied_step(job, state, batch):
        results.append(step(job, state, batch))  # kept, so that no id is used twice
        made_by.update({id(leaf): len(results) for leaf in jax.tree.leaves(results[-1])})
        return results[-1]

    def spied(wait):
        def waiting(tree):
            for x in jax.tree.leaves(tree) if 0 < len(results) < 12 else ():
                waits.append((len(results) - made_by[id(x)], id(x) in asked_early))
            return wait(tree)

        return waiting

    def spied_send(x):
        if made_by.get(id(x)) == len(results):
            asked_early.add(id(x))
        send(x)

    monkeypatch.setattr(Job, "step", spied_step)
    monkeypatch.setattr(array, "_value", property(spied(value.fget)))
    for owner in (array, jax):
        monkeypatch.setattr(owner, "block_until_ready", spied(owner.block_until_ready))
    monkeypatch.setattr(array, "copy_to_host_async", spied_send)
    js.train(
        user_envs.Reach,
        out=tmp_path,
        **TINY | {"steps": 12 * STEPS, "checkpoint_every": 12 * STEPS, "num_evals": 1},
    )
    assert len(waits) > 10 and set(waits) == {(1, True)}


def test_all_of_an_updates_checks_share_one_collective():
    algorithm = small_ppo(Point())
    traced = on_devices(algorithm.step, 2).trace(jax.eval_shape(algorithm.init, jax.random.key(0)))
    tables = [line for line in str(traced.jaxpr).splitlines() if "psum" in line and ":u32[2," in line]
    assert len(tables) == 1


def test_a_sweep_frees_the_programs_of_its_earlier_runs(tmp_path):
    client = jax.devices()[0].client
    results, alive = [], []
    gc.disable()  # a sweep must not depend on when the collector runs
    try:
        for seed in range(3):
            results.append(js.train(user_envs.Reach, out=tmp_path / str(seed), **TINY | {"seed": seed}))
            alive.append(len(client.live_executables()))
    finally:
        gc.enable()
    assert alive[2] - alive[1] <= 1  # the witness's, which is small
