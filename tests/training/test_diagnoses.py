"""A quarantine is explained unasked, from the very step that made the NaN, and comes with a script."""

import shutil
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxrl_sentinel as js
from jaxrl_sentinel.algorithms.state import Local, State
from jaxrl_sentinel.cli.main import main
from jaxrl_sentinel.envs.batch import EnvBatch
from jaxrl_sentinel.envs.checked import CheckedEnv, Rules
from jaxrl_sentinel.training import launch
from jaxrl_sentinel.training.faults import env_steps
from jaxrl_sentinel.training.faults import repro as scripts
from jaxrl_sentinel.training.processes.group import Processes
from jaxrl_sentinel.training.resolving import resolve
from tests.runs import USER_ENVS, incident, repro, summary
from tests.user_algorithms import Reinforce

pytestmark = pytest.mark.usefixtures("quick_compiles")

BRIEF = {"algo": Reinforce, "devices": 2, "num_envs": 8, "unroll_length": 4, "episode_length": 20}
BRIEF |= {"num_evals": 1, "run_evals": False, "checkpoint_every": "1M", "max_quarantine_rate": 1}


def test_a_nan_from_an_earlier_update_is_named_unasked_and_has_a_script(tmp_path, monkeypatch):
    with pytest.warns(UserWarning) as warned:
        js.train(f"{USER_ENVS}:Latent", env_config={"born": 2}, steps=32 * 6, out=tmp_path, **BRIEF)
    report, printed = incident(tmp_path), "\n".join(str(warning.message) for warning in warned)
    origin = report["locate"]["origin"]
    assert (report["update"], origin["steps"], origin["replica"]) == (4, [1], 1)
    assert "# the latent NaN" in printed and "broke 13 steps later" in printed
    assert "state.info['wear'] is not finite: nan" in repro(tmp_path)
    monkeypatch.setattr(sys, "argv", ["repro.py", "--code"])
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert "state.info['wear'] is not finite: nan" in repro(tmp_path)


OWN_FILE = """
from pathlib import Path

import jax
import jax.numpy as jnp

import jaxrl_sentinel as js


class Slider(js.Env):
    spec = js.Spec(observation_shape=(1,), action_size=1)

    def __init__(self, prints=False):
        self.prints, self.edge = prints, float(Path(__file__).with_name("edge.txt").read_text())

    def reset(self, key):
        return {"x": jnp.zeros(()), "key": key}, js.TimeStep(jnp.zeros(1))

    def step(self, state, action):
        if self.prints:
            jax.debug.callback(lambda x: None, action)
        x = state["x"] + 1 + 0.1 * jax.random.uniform(state["key"]) * action[0]
        return state | {"x": x}, js.TimeStep(x[None], jnp.sqrt(self.edge - x))
"""


@pytest.mark.parametrize("prints", [False, True], ids=["exported", "with a callback"])
def test_the_script_of_a_js_env_runs_on_another_machine(prints, tmp_path, monkeypatch):
    project, elsewhere = tmp_path / "project", tmp_path / "elsewhere"
    project.mkdir()
    (project / "my-slider.py").write_text(OWN_FILE)
    (project / "edge.txt").write_text("2.5")
    monkeypatch.setattr(jax.export, "default_export_platform", lambda: "cuda")  # and the other has only a CPU
    with pytest.warns(UserWarning):
        env, out = f"{project}/my-slider.py:Slider", project / "run"
        js.train(env, env_config={"prints": prints}, steps=32, out=out, **BRIEF)
    said, attached = incident(out)["diagnosis"], elsewhere / "incidents/1"
    assert ("without this package" in said, "needs the environment's code" in said) == (not prints, prints)

    attached.mkdir(parents=True)
    for name in ("repro.py", "repro.npz"):
        shutil.copy(out / "incidents/1" / name, attached)
    project = project.rename(tmp_path / "gone")
    if prints:
        monkeypatch.setattr(sys, "path", list(sys.path))
        with pytest.raises(SystemExit, match=r"Put my-slider\.py beside"):
            repro(elsewhere)
        for name in ("my-slider.py", "edge.txt"):
            shutil.copy(project / name, attached)
        assert repro(elsewhere) == "output.reward is not finite: nan\n"
    else:
        (attached / "jaxrl_sentinel.py").write_text("raise ImportError")
        ran = subprocess.run([sys.executable, "repro.py"], cwd=attached, capture_output=True, text=True)
        assert ran.stdout == "output.reward is not finite: nan\n", ran.stderr


def test_the_script_of_a_librarys_own_environment_is_plain_python(tmp_path):
    found = types.SimpleNamespace(path=tmp_path / "incidents/1", finding="")
    found.path.mkdir(parents=True)
    arrays = {"state.pipeline_state.xd.vel": np.full(1, np.nan, "float32"), "action": np.ones(1, "float32")}
    with launch.create(resolve({"env": "fast"}), Processes(), js.Sink()) as job:
        assert "without this package" in scripts.of_step(job, found, found, arrays)
    assert "state.reward is not finite" in repro(tmp_path)
    assert set(np.load(found.path / "repro.npz")) == set(arrays)


class TwoFaults(js.Env):
    """Its episodes break at their fifth step: a quarter of them on one line, and the rest on another."""

    spec = js.Spec(observation_shape=(1,), action_size=1)

    def reset(self, key):
        return (0, jax.random.bernoulli(key, 0.25)), js.TimeStep(jnp.zeros(1))

    def step(self, state, action):
        time, rare = state[0] + 1, state[1]
        reward = jnp.sqrt(jnp.where(rare & (time == 5), -1.0, 1.0))  # the rare one
        reward += jnp.log(jnp.where(~rare & (time == 5), -1.0, 1.0))  # the common one
        return (time, rare), js.TimeStep(jnp.zeros(1), reward)


def test_recurring_faults_are_counted_by_line_in_the_output_and_the_report(tmp_path):
    with pytest.warns(UserWarning) as warned:
        js.train(TwoFaults, steps=32 * 8, out=tmp_path, **BRIEF)
    counts = {line["code"].partition("# ")[2]: line["episodes"] for line in summary(tmp_path)["fault_lines"]}
    assert sum(counts.values()) == summary(tmp_path)["quarantined"]
    assert counts["the common one"] > counts["the rare one"] > 0
    _, common, rare = str(warned[-1].message).splitlines()
    assert int(common.split()[0]) == counts["the common one"] and rare.endswith("# the rare one")
    assert f"<td>{counts['the rare one']}</td>" in js.report(tmp_path).read_text()


def test_the_flag_turns_it_off_and_explain_still_names_the_line(tmp_path, capsys):
    with pytest.warns(UserWarning, match="jaxrl-sentinel explain"):
        js.train(TwoFaults, steps=32 * 2, out=tmp_path, diagnose=False, **BRIEF)
    assert incident(tmp_path)["locate"] is None and "fault_lines" not in summary(tmp_path)
    assert main(["explain", str(tmp_path), f"--env={__file__}:TwoFaults"]) == 0
    assert " one\n" in capsys.readouterr().out and (tmp_path / "incidents/1/repro.py").exists()


class BlowUp(TwoFaults):
    def reset(self, key):
        return jnp.ones(1), js.TimeStep(jnp.zeros(1))

    def step(self, x, action):
        return 1e4 * x, js.TimeStep(jnp.zeros(1), x[0])


def test_a_blow_up_over_many_steps_still_gets_its_rate(tmp_path):
    with pytest.warns(UserWarning):
        js.train(BlowUp, steps=8 * 16, out=tmp_path, **BRIEF | {"unroll_length": 16})
    assert incident(tmp_path)["locate"]["growth"]["per_step"] == pytest.approx(1e4, rel=0.01)


class Carrier(js.Env):
    """`x` goes bad in some way, is copied to `y` at step 5, and reaches the reward at step 8."""

    spec = js.Spec(observation_shape=(1,), action_size=1)

    def __init__(self, change=lambda t: 0.0, start=lambda key: 0.0, harmless=False):
        self.change, self.start, self.harmless = change, start, harmless

    def reset(self, key):
        state = {"t": 0, "x": jnp.float32(self.start(key)), "y": jnp.float16(0), "limit": jnp.float32(9)}
        return state | {
            "unused": jnp.float32(0),
            "key": key,
            "on": True,
            "idle": jnp.float32(0),
        }, js.TimeStep(jnp.zeros(1))

    def step(self, state, action):
        t = state["t"] + 1
        y = jnp.where((t == 5) & state["on"], state["x"].astype("float16"), state["y"])
        limit = jnp.where(t == 4, jnp.inf, state["limit"])  # on purpose
        reward = jnp.minimum(
            jnp.where(t == 8, state["x"] if self.harmless else y, 0), limit
        ) + jax.random.uniform(state["key"])
        new = {"t": t, "x": state["x"] + self.change(t), "y": y, "limit": limit, "unused": action[0] / 0}
        new["idle"] = jnp.log(1.0 - 2 * (t >= 1) * self.harmless)
        reward += jnp.nan_to_num(state["idle"])
        return state | new, js.TimeStep(jnp.zeros(1), reward)


@pytest.mark.parametrize(
    ("env", "resets", "primitive", "steps"),
    [
        (Carrier(lambda t: jnp.sqrt(jnp.abs(t - 2) - 0.5)), "fresh", "sqrt", (1,)),
        (Carrier(lambda t: -jnp.exp(100.0 * (t == 3))), "cached", "exp", (2,)),
        (Carrier(lambda t: jnp.arccos(2.0 * (t == 4))), "fresh", "acos", (3,)),
        (
            Carrier(
                lambda t: jnp.sqrt(jnp.abs(t - 6) - 0.5),
                harmless=True,
            ),
            "fresh",
            "sqrt",
            (5,),
        ),
        (Carrier(start=lambda key: jnp.log(jax.random.uniform(key) - 0.3)), "ahead", "log", ()),
    ],
    ids=[
        "a NaN that spreads",
        "an overflow",
        "beside a deliberate infinity",
        "after a harmless NaN",
        "from a reset",
    ],
)
def test_the_kept_steps_lead_to_the_line(env, resets, primitive, steps):
    envs = EnvBatch(CheckedEnv(env).under(Rules(resets=resets, keeps_steps=True)), 9)
    keys = jax.random.split(jax.random.key(0), (19, 6))

    def play(episodes, keys):
        return lax.scan(lambda e, key: (envs.step(e, jnp.zeros((6, 1)), key)[0], None), episodes, keys)[0]

    before = jax.jit(lambda: play(envs.reset(keys[0]), keys[1:10]))()
    states = [State(None, None, Local(x, None)) for x in (before, jax.jit(play)(before, keys[10:]))]
    algorithm = types.SimpleNamespace(envs=envs, config=types.SimpleNamespace(num_envs=6))
    replay = env_steps.StepReplay(types.SimpleNamespace(algorithm=algorithm, mesh=np.zeros(1)))
    origins = [replay.explain(broke).diagnosis.origin for broke in env_steps.local_breaks(*states, 6)]
    assert {(origin.primitive, origin.steps) for origin in origins} == {(primitive, steps)}
