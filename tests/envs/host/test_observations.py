"""Dictionary, tuple and discrete observations, from their spaces to a loaded policy."""

import contextlib
import ctypes.util
import json
import subprocess
import sys

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces
from PIL import Image

import jaxrl_sentinel as js
from jaxrl_sentinel.algorithms import ppo
from jaxrl_sentinel.cli.main import main
from jaxrl_sentinel.envs.host.spaces import read
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.suites.envpool import EnvPoolTask, library
from jaxrl_sentinel.suites.gymnasium.pool import GymnasiumTask
from tests import host_envs
from tests.runs import summary

pytestmark = pytest.mark.usefixtures("quick_compiles")

BOX, PANEL = spaces.Box(0, 1, (1,)), host_envs.Panel.observation_space
RAW = {"board": {"lamp": 1, "privileged_wear": [0.5]}, "dials": ([1, 0], [0, 1]), "heat": 7.0, "label": "a"}


def stored(space):
    """The spec as a run folder gives it back."""
    spec = json.loads(json.dumps(read("Env", space, spaces.Discrete(2))[0]._asdict()))
    return js.Spec(**spec | {"observation_shape": tuple(spec["observation_shape"])})


@pytest.mark.parametrize(
    ("space", "raw", "vector"),
    [
        (spaces.Discrete(3, start=5), 6, [0, 1, 0]),
        (spaces.MultiDiscrete([[2], [3]], start=[[0], [-1]]), np.array([[1], [-1]]), [0, 1, 1, 0, 0]),
        (spaces.MultiBinary(2), np.int8([1, 0]), [1, 0]),
        (spaces.Tuple([spaces.Discrete(2), BOX]), (True, [0.5]), [0, 1, 0.5]),
        (spaces.Dict(id=spaces.Discrete(10**6)), {"id": 77}, [77]),
        (PANEL, RAW, [0, 0, 1, 0.5, 0, 1, 1, 0, 0, 0, 1, 7]),
    ],
)
def test_an_observation_becomes_one_vector_and_packing_it_again_changes_nothing(space, raw, vector):
    spec = stored(space)
    assert spec.observation_shape == (len(vector),)
    assert spec.packed(raw).tolist() == spec.packed(spec.packed(raw)).tolist() == vector


def test_a_batch_of_integers_is_not_taken_for_a_one_hot_vector():
    packed = jax.jit(stored(spaces.Discrete(3)).packed)(np.array([0, 1, 0]))
    assert packed.tolist() == [[1, 0, 0], [0, 1, 0], [1, 0, 0]]


@pytest.mark.parametrize(
    ("space", "raw", "message"),
    [
        (spaces.Discrete(3), 3, "must be a whole number from 0 to 2, not 3"),
        (spaces.Discrete(3), 0.5, "must be a whole number"),
        (spaces.Discrete(3), {"a": 1}, "must be an array"),
        (spaces.Tuple([BOX, BOX]), ([0.5],), r"lacks \['1'\]"),
        (PANEL, RAW | {"board": {}}, r"lacks \['board.lamp'\]"),
        (PANEL, RAW | {"dials": ([1], [0, 1])}, r"'dials.0' must have the shape \(2,\)"),
    ],
)
def test_a_wrong_observation_is_named(space, raw, message):
    with pytest.raises(ValueError, match=message):
        stored(space).packed(raw)


@pytest.mark.parametrize(
    ("space", "message"),
    [
        (spaces.Dict(a=spaces.Text(3), b=spaces.Sequence(BOX)), "Sequence and Text observations"),
        (spaces.Dict(), "empty observations"),
        (spaces.Dict(privileged=BOX, a=spaces.Text(3)), "would see nothing"),
        (spaces.Dict({"a.b": BOX, "a": spaces.Dict(b=BOX)}), "both called 'a.b'"),
    ],
)
def test_a_space_that_cannot_be_used_is_refused(space, message):
    with pytest.raises(UsageError, match=message):
        stored(space)


def test_the_user_hears_of_entries_that_the_network_does_not_get_as_they_are():
    image = spaces.Box(0, 255, (40, 40, 3), np.uint8)
    space = spaces.Dict(a=image, b=spaces.Discrete(5000), c=spaces.Text(3), d=BOX)
    flattened, number, text = read("Env", space, spaces.Discrete(2))[1]
    assert "'a' is an image" in flattened and "'b' has 5,000 values" in number and "'c' is left out" in text
    assert stored(spaces.Dict(left=image, right=image)).observation_dtype == "uint8"


@pytest.mark.parametrize(
    ("keys", "inputs"),
    [({}, [11, 12]), ({"policy_obs_key": "board.lamp", "value_obs_key": "dials.0"}, [3, 5])],
)
def test_the_networks_read_the_entries_that_are_meant_for_them(keys, inputs):
    agent = ppo.Config(policy_hidden_sizes=(), value_hidden_sizes=(), **keys).agent(stored(PANEL))
    params, _ = jax.eval_shape(agent.init, jax.random.key(0))
    assert [params[name]["head"]["kernel"].shape[0] for name in ("policy", "value")] == inputs


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("WalkerWalk-v1", 14 + 1 + 9),
        ("FetchReach-v1", 10 + 3 + 3),
        ("MiniGrid-Empty-5x5-v0", 4 + 7 * 7 * 3),
        ("Maze-v0", 4 * 10 + 100 + 101 + 4),
        ("Taxi-v3", 500),
    ],
)
def test_envpool_trains_on_what_a_policy_makes_of_its_raw_observations(name, size):
    task = EnvPoolTask(name, None, None)
    raw, _ = library().make_gymnasium(name, num_envs=2, seed=3).reset()
    with contextlib.closing(task.open(2, 3, training=True)) as pool:
        first = pool.receive()
        pool.send(first.env_id, np.array([task.spec.low] * 2), np.array([False, True]))
        assert first.obs.shape == pool.receive().obs.shape == (2, size)
    np.testing.assert_array_equal(np.float32(first.obs), task.spec.packed(raw))
    assert ["'mission' is left out" in note for note in task.notes] == [True] * name.startswith("MiniGrid")


@pytest.mark.parametrize(("name", "size"), [("FrozenLake-v1", 16), ("Blackjack-v1", 32 + 11 + 2)])
def test_gymnasium_trains_on_what_a_policy_makes_of_its_raw_observations(name, size):
    task = GymnasiumTask(name, None, subprocesses=False)
    with contextlib.closing(task.open(2, 3, training=True)) as pool:
        obs = pool.receive().obs
    assert obs.shape == (2, size)
    np.testing.assert_array_equal(obs[1], task.spec.packed(gymnasium.make(name).reset(seed=4)[0]))


@pytest.mark.skipif(not ctypes.util.find_library("EGL_mesa"), reason="There is no OpenGL.")
def test_envpool_draws_a_mujoco_task(tmp_path):
    program = """
from jaxrl_sentinel.suites.envpool import EnvPoolTask
pool = EnvPoolTask("CartpoleBalance-v1", None, None).open_for_rendering(0)
pool.receive()
assert pool.frame().std() > 10
pool.close()
"""  # a failure would end the process
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_dictionary_is_learned_quarantined_drawn_and_acted_on_without_gymnasium(
    tmp_path, capsys, monkeypatch
):
    sizes = "--num-envs=8 --batch-size=8 --unroll-length=5 --policy-hidden-sizes=8 --value-hidden-sizes=8"
    flags = f"--algo=vtrace {sizes} --steps=2400 --discounting=0 --learning-rate=0.03 --reward-scaling=1"
    flags += " --num-evals=1 --num-eval-envs=8 --checkpoint-every=1M --env-config pay.right=2 overheats=0.02"
    assert (
        main(["train", "gymnasium", f"{host_envs.__file__}:Panel", f"--out={tmp_path}", *flags.split()]) == 0
    )
    assert "'label' is left out" in "".join(capsys.readouterr())
    facts = summary(tmp_path)
    assert facts["eval/episode_reward"] == 4 * 2 and facts["quarantined"] > 10 and facts["skipped"] == 0
    assert facts["env_config"] == {"pay": {"right": 2, "wrong": 0}, "overheats": 0.02, "render_mode": None}
    with Image.open(js.render(tmp_path, tmp_path / "film.gif")) as film:
        assert film.n_frames == 5

    monkeypatch.setitem(sys.modules, "gymnasium", None)
    policy = js.load_policy(tmp_path)
    assert [policy(RAW | {"board": {"lamp": lamp}}) for lamp in (-1, 0, 1)] == [0, 1, 2]
