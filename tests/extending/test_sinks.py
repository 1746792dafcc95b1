"""A user's own logger hears everything, and cannot harm the run."""

import pytest

import jaxrl_sentinel as js
from tests.runs import incident, rows, summary
from tests.user_algorithms import FlakyTarget, Reinforce, Target

pytestmark = pytest.mark.usefixtures("quick_compiles")

BRIEF = {"algo": Reinforce, "devices": 2, "steps": 4096, "episode_length": 10, "checkpoint_every": "1M"}


class Listener(js.Sink):
    def __init__(self):
        self.heard = []

    def start(self, run):
        self.heard.append(("start", run.run_dir, run.env_steps, run.total_steps))

    def incident(self, path, report):
        self.heard.append(("incident", path, report["kind"]))

    def warning(self, topic, message):
        self.heard.append(("warning", topic))

    def close(self):
        self.heard.append(("close",))


def test_every_row_arrives_whatever_the_other_sinks_do(tmp_path):
    def vandal(env_steps, row):
        row.clear()
        raise ConnectionError("the server is down")

    got, listener = [], Listener()
    sinks = [vandal, lambda *arguments: got.append(arguments), listener]
    with pytest.warns() as caught:
        js.train(FlakyTarget, out=tmp_path, sinks=sinks, **BRIEF)
    assert summary(tmp_path)["status"] == "finished"
    assert got == [(row["env_steps"], row) for row in rows(tmp_path)] and len(got) > 3
    (failure,) = (str(x.message) for x in caught if "sink" in str(x.message))
    assert "vandal failed: ConnectionError: the server is down" in failure and __file__ in failure

    first, *middle, last = listener.heard
    assert (first, last) == (("start", tmp_path, 0, 4096), ("close",))
    assert ("incident", tmp_path / "incidents" / "1", incident(tmp_path)["kind"]) in middle
    assert ("warning", "sink") in middle

    got.clear()
    with pytest.warns():
        js.resume(tmp_path, env=FlakyTarget, steps=5120, sinks=sinks)
    assert ("start", tmp_path, 4096, 5120) in listener.heard and [steps for steps, _ in got] == [5120]


@pytest.mark.parametrize(("sink", "message"), [(Listener, r"Pass Listener\(\)"), ("wandb", "not 'wandb'")])
def test_what_is_not_a_sink_is_refused_before_training(sink, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        js.train(Target, out=tmp_path / "run", sinks=[sink], **BRIEF)
    assert not list(tmp_path.iterdir())
