import collections
import dataclasses
import enum
import json
import pickle
import zipfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxrl_sentinel as js
from jaxrl_sentinel.sentinel.versions import Recording, recording
from jaxrl_sentinel.testing.numerics import Numerics

pytestmark = pytest.mark.usefixtures("quick_compiles")

X = np.array([0.3, -0.4, 0.7], np.float32)
STORED = Path(__file__).parents[2] / "fixtures" / "recording-format-1.rec"


def rollout(key, x, gain=3.9):
    """`STORED` is its recording under jax 0.10.2, with `jax.random.key(0)` and `X`."""

    def step(x, key):
        x = gain * x * (1 - x) * (1 - 0.01 * jax.random.uniform(key))
        return lax.cond(x[0] > 0.5, jnp.tanh, lambda x: x, x), jax.nn.logsumexp(x)

    return lax.scan(step, jnp.abs(x), jax.random.split(key, 60))


def test_a_stored_recording_opens_and_agrees_and_names_a_change():
    def rewritten(key, x):
        return rollout(key, jnp.exp(jnp.log(jnp.abs(x) / 3)) * 3)

    assert js.compare(rollout, against=STORED).verdict == "agrees"
    assert js.compare(rewritten, against=STORED).verdict == "agrees"
    report = js.compare(lambda key, x: rollout(key, x, 3.89), against=str(STORED))
    assert report.origin.frames[0].code == report.old.frames[0].code
    assert report.old.value == pytest.approx(3.9 * 0.3)
    assert ("jax" in report.versions) == (jax.__version__ != "0.10.2")


@pytest.fixture
def saved(tmp_path):
    return js.record(lambda x: jnp.tanh(x) * 3, X).save(tmp_path / "new folder" / "märz.rec")


def test_a_recording_holds_only_json_and_numbers_and_no_folder_of_this_machine(saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with zipfile.ZipFile(js.record(lambda x: jnp.tanh(x) * 3, X).save("here.rec")) as archive:
        assert archive.namelist() == ["recording.json", "numbers.bin"]
        index = json.loads(archive.read("recording.json"))
    assert {frame[0] for _, frames in index["lines"] for frame in frames} == {"test_recordings.py"}
    assert list(saved.parent.iterdir()) == [saved]


def test_a_file_cut_or_changed_anywhere_is_refused_or_still_right(saved):
    whole = saved.read_bytes()
    for length in range(0, len(whole), 7):
        saved.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="truncated"):
            Recording.open(saved)
    for position in range(50, len(whole), 7):
        saved.write_bytes(whole[:position] + bytes([whole[position] ^ 4]) + whole[position + 1 :])
        try:
            np.testing.assert_allclose(Recording.open(saved).outputs["output"], 3 * np.tanh(X), rtol=1e-6)
        except ValueError as error:
            assert "damaged" in str(error)


def test_a_foreign_newer_or_missing_file_is_named_so(tmp_path):
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(list(range(100))))
    np.savez(tmp_path / "b.npz", x=X)
    with zipfile.ZipFile(tmp_path / "c.rec", "w") as archive:
        archive.writestr("recording.json", json.dumps({"format_version": 2}))
    said = {
        "a.pkl": "not a recording",
        "b.npz": "not a recording",
        "c.rec": "Upgrade",
        "d.rec": "No such file",
    }
    for name, message in (said | {".": "Is a directory"}).items():
        with pytest.raises(ValueError, match=message):
            js.compare(jnp.tanh, against=tmp_path / name)
    with pytest.raises(ValueError, match="against must be"):
        js.compare(jnp.tanh, X, against="float32")


def test_other_arguments_than_the_recorded_ones_are_refused(saved):
    assert js.compare(lambda x: 3 * jnp.tanh(x), np.nextafter(X, 1), against=saved).verdict == "agrees"
    with pytest.raises(ValueError, match=r"args\[0\] is not what .* was made with"):
        js.compare(jnp.tanh, 2 * X, against=saved)
    with pytest.raises(ValueError, match=r"is of a call fn\(_\), and not fn\(x=_\)"):
        js.compare(lambda x: x, x=X, against=saved)
    with pytest.raises(ValueError, match=r"args\[1\] is not what"):
        js.compare(lambda x, _: x, X, "mean", against=js.record(lambda x, _: x, X, "sum"))


Pair = collections.namedtuple("Pair", "left right")
Mode = enum.Enum("Mode", "FAST SLOW")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class State:
    position: object
    mode: Mode = dataclasses.field(metadata={"static": True})
    made = 0

    def __post_init__(self):
        State.made += 1


def test_the_arguments_come_back_as_they_were_and_no_constructor_runs(tmp_path):
    arrays = [jnp.ones(2, jnp.bfloat16), jnp.asarray(2.0), np.float64(0.1), np.arange(3), jnp.zeros((0, 2))]
    args = State(Pair(jnp.asarray(X), None), Mode.SLOW), {1: arrays, 2: ("text", True, float("inf"), 2**70)}
    kwargs = {"key": jax.random.key(3, impl="rbg"), "more": collections.OrderedDict(b=1, a=2)}
    path = js.record(lambda state, _, key, more: state.position.left, *args, **kwargs).save(
        tmp_path / "a.rec"
    )
    made, again = State.made, Recording.open(path).arguments()
    assert State.made == made
    assert repr(again) == repr((args, kwargs))


def test_arguments_that_cannot_be_made_again_can_be_passed():
    def apply(function, x):
        return function(x)

    recorded = js.record(apply, jnp.tanh, X)
    with pytest.raises(TypeError, match="Pass the arguments"):
        js.compare(apply, against=recorded)
    assert js.compare(apply, jnp.sin, X, against=recorded).origin.primitive == "sin"


def test_a_call_past_a_limit_is_refused(monkeypatch):
    with pytest.raises(ValueError, match="at most 500,000 operations"):
        js.record(lambda x: lax.fori_loop(0, 10**6, lambda _, x: jnp.cos(x), x), X)
    monkeypatch.setattr(recording, "MOST_OPERATIONS", 100)
    with pytest.raises(ValueError, match="at most 100 operations"):
        js.record(lambda n: lax.while_loop(lambda n: n < 1000, lambda n: n + 1, n), jnp.int32(0))
    monkeypatch.setattr(recording, "MOST_BYTES", 1 << 20)
    with pytest.raises(ValueError, match="at most 1 MB"):
        js.record(lambda x: (x * jnp.arange(1e5)[:, None]).sum(), X)


def test_check_call_is_a_golden_that_names_the_line(tmp_path):
    def check(fn, x=X, update=False):
        Numerics(tmp_path, "test_step", update).check_call(fn, x)

    def changed(x):
        hidden = jnp.tanh(x * 1.01)
        return hidden / 3

    with pytest.raises(AssertionError, match=r"no golden file.*--numerics-update"):
        check(changed)
    with pytest.raises(AssertionError, match="holds a NaN"):
        check(jnp.log, update=True)
    check(lambda x: jnp.tanh(x) / 3, update=True)
    written = (tmp_path / "test_step.rec").read_bytes()
    check(lambda x: jnp.tanh(x) / 3, update=True)  # from another line
    assert (tmp_path / "test_step.rec").read_bytes() == written
    check(lambda x: jnp.tanh(x) * (1 / 3))
    with pytest.raises(AssertionError, match=r"(?s)hidden = jnp.tanh\(x \* 1.01\).*--numerics-update"):
        check(changed)
    with pytest.raises(AssertionError, match=r"is not what .* --numerics-update"):
        check(changed, 2 * X)
    with pytest.raises(AssertionError, match=r"is of a call fn\(_\), and not fn\(\)"):
        Numerics(tmp_path, "test_step", False).check_call(lambda x=2 * X: jnp.tanh(x) / 3)
    (tmp_path / "test_step.rec").write_bytes(written[:200])
    with pytest.raises(AssertionError, match=r"truncated.*--numerics-update"):
        check(changed)
    check(changed, update=True)
    check(changed)
