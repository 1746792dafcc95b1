import html.parser
import json
import re
import tarfile
import types
from pathlib import Path
from unittest import mock

import av
import numpy as np
import pytest
from PIL import Image
from scipy import stats

import jaxrl_sentinel as js
from jaxrl_sentinel.cli.main import main
from jaxrl_sentinel.suites import video
from jaxrl_sentinel.training.jobs import rendering
from jaxrl_sentinel.training.storage.run_folder import RunFolder
from jaxrl_sentinel.viewing import comparison
from tests import host_envs

pytestmark = pytest.mark.usefixtures("quick_compiles")


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.source, self.tags, self.text = path.read_text(), [], ""
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


def test_a_report_shows_curves_and_incidents_offline_and_escapes_the_users_text(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "fixtures" / "run-format-1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    run, nasty = (tmp_path / "format-1").rename(tmp_path / "<img src=x>"), "<script>alert(1)</script>"
    (tmp_path / "env.py").write_text(f"above = 1\nbad = '{nasty}'\nbelow = 2\n")
    frames = [
        {"file": str(tmp_path / "env.py"), "line": 2, "function": nasty, "code": f"bad = '{nasty}'"},
        {"file": str(tmp_path / "env.py"), "line": 1, "function": "moved", "code": "since_edited()"},
    ]
    path = run / "incidents" / "1" / "report.json"
    report = json.loads(path.read_text()) | {"locate": {"origin": {"frames": frames}}, "diagnosis": nasty}
    report["audit"]["leaves"] = [{"path": nasty, "replicas": [1], "nonfinite_replicas": []}]
    path.write_text(json.dumps(report))
    (run / "incidents" / "2").mkdir()

    assert main(["report", str(run)]) == 0
    page = Page(run / "report.html")
    assert not {"script", "img", "link"} & set(page.tags) and not re.search(
        r"https?:|url\((?!#)", page.source
    )
    assert page.tags.count("svg") >= 12 and page.text.count(nasty) == 4
    assert all(title in page.text for title in ("Gradient norm", "v_loss", "Entropy", "KL divergence"))
    assert all(part in page.text for part in ("3  below = 2", "1  since_edited()"))
    assert page.text.count("above = 1") == 1 and "Incident 2: unreadable" in page.text
    assert re.findall(r'<td class="(.*?)">', page.source) == ["ok", "differs"]


@pytest.mark.parametrize(
    ("library", "env", "frames"),
    [("envpool", "CartPole-v1", 6), ("gymnasium", f"{host_envs.__file__}:Side", 6)],
)
def test_a_host_run_gets_an_animation_and_a_time_breakdown(tmp_path, capsys, library, env, frames):
    sizes = {
        "num_envs": 2,
        "batch_size": 2,
        "unroll_length": 4,
        "steps": 16,
        "num_evals": 1,
        "network": "mlp",
    }
    js.train(env, "vtrace", library=library, out=tmp_path, episode_length=5, policy_hidden_sizes=4, **sizes)
    assert main(["eval", str(tmp_path), f"--render={tmp_path}/film.html"]) == 2
    assert "as in film.gif" in capsys.readouterr().err
    assert main(["eval", str(tmp_path), f"--render={tmp_path}/film.gif"]) == 0
    with Image.open(tmp_path / "film.gif") as gif:
        assert 1 < gif.n_frames <= frames
    assert 1 < len(decoded(js.render(tmp_path, tmp_path / "film.mp4"))) <= frames
    page = Page(js.report(tmp_path, tmp_path / "page.html"))
    assert page.tags.count("meter") == 5 and "Explained variance" in page.text


def decoded(path):
    with av.open(path) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]


def test_a_brax_system_is_filmed_with_no_display_where_its_bodies_are(tmp_path, monkeypatch):
    import mujoco

    monkeypatch.delenv("DISPLAY", raising=False)
    model = mujoco.MjModel.from_xml_string(
        """<mujoco><worldbody><camera pos="0 0 4"/>
        <body><freejoint/><geom size="0.2" pos="0.5 0 0" rgba="1 0 0 1"/></body></worldbody></mujoco>"""
    )
    turns = [[1, 0, 0, 0], [1, 0, 0, 0], [0, 0, 0, 1], [0, 0, 0, 1]]
    poses = [types.SimpleNamespace(pos=np.zeros((1, 3)), rot=[turn]) for turn in turns]
    video.film(model, 0.02, poses, tmp_path / "ball.mp4")
    right, left = (np.nonzero(frame[..., 0] > 50)[1].mean() for frame in decoded(tmp_path / "ball.mp4"))
    assert left < 200 < 280 < right
    monkeypatch.setenv("MUJOCO_GL", "crayon")
    with pytest.raises(ValueError, match=r"could not draw .*crayon.* needs EGL"):
        video.film(model, 0.02, poses, tmp_path / "ball.mp4")


@pytest.mark.parametrize(("length", "repeat", "actions"), [(1000, 8, 125), (10, 4, 3), (5000, None, 1000)])
def test_a_film_lasts_one_episode_however_long_an_action_is_held(length, repeat, actions, tmp_path):
    job = mock.Mock()
    job.settings.run.configure_mock(episode_length=length, action_repeat=repeat)
    job.settings.suite.render_suffixes = (".html",)
    job.settings.suite.render = lambda env, policy, path, seed, steps: path.write_text(str(steps))
    assert rendering.draw(job, None, tmp_path / "episode.html").read_text() == str(actions)


def test_the_interquartile_mean_ignores_outliers_and_its_interval_is_scipys():
    values = [-1e6, 1, 2, 3, 4, 8, 9, 1e9]
    assert comparison.interquartile_mean(values).middle == 4.25
    values = np.random.default_rng(0).normal(size=20)
    theirs = stats.bootstrap(
        [values], lambda x, axis: stats.trim_mean(x, 0.25, axis), method="percentile", rng=0
    )
    np.testing.assert_allclose(
        comparison.interquartile_mean(values)[1:], theirs.confidence_interval, atol=0.04
    )


def test_a_comparison_groups_seeds_and_lists_the_settings_that_differ(tmp_path, capsys):
    def run(name, seed, final, status="finished", **settings):
        (folder := RunFolder(tmp_path / name / f"seed-{seed}")).path.mkdir(parents=True)
        folder.begin({"env": "ant", "seed": seed, "num_envs": 8} | settings, {"eval/episode_reward": final})
        folder.update_summary(status, {})
        returns = [0, final] if status == "finished" else [0]
        rows = (
            {"env_steps": 10 * i, "eval/episode_reward": x, "episode/<b>": x} for i, x in enumerate(returns)
        )
        folder.metrics.write_text("".join(json.dumps(row) + "\n" for row in rows))

    for seed, final in enumerate([10, 20, 30, 9000]):
        run("slow", seed, final, learning_rate=0.001)
    run("slow", 4, 0, "fault", learning_rate=0.001)
    run("heavy", 0, 77, learning_rate=0.01, env_config={"mass": 2})

    page = Page(js.report(tmp_path / "slow", tmp_path / "heavy" / "seed-0"))
    text = " ".join(re.sub("<[^>]*>", " ", page.source).split())
    assert "Final return 25 77" in text and "Runs finished 4 of 5 1 of 1" in text
    assert "learning_rate 0.001 0.01 env_config.mass – 2" in text and "num_envs" not in text
    assert page.tags.count("svg") == 2 and "<b>" in page.text
    assert main(["report", str(tmp_path / "slow"), str(tmp_path / "typo")]) == 2
    assert "typo is not a run folder" in capsys.readouterr().err


@pytest.mark.parametrize(("joint", "expected"), [("<freejoint/>", "following"), ("<joint/>", "fixed")])
def test_the_camera_follows_a_body_that_can_walk_away(joint, expected):
    mujoco = pytest.importorskip("mujoco")
    body = (
        f'<body>{joint}<geom size="1"/><camera name="eye"/><camera name="following" mode="trackcom"/></body>'
    )
    model = mujoco.MjModel.from_xml_string(
        f'<mujoco><worldbody><camera name="fixed"/>{body}</worldbody></mujoco>'
    )
    assert model.camera(video.camera_of(model)).name == expected
