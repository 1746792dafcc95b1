import html.parser
import json
import re
import tarfile
from pathlib import Path

import pytest
from PIL import Image

import jaxrl_sentinel as js
from jaxrl_sentinel.cli.main import main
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
    assert page.tags.count("svg") == 4 and page.text.count(nasty) == 4
    assert all(part in page.text for part in ("Gradient and update", "3  below = 2", "1  since_edited()"))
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
    with Image.open(tmp_path / "film.gif") as film:
        assert 1 < film.n_frames <= frames
    assert main(["report", str(tmp_path), f"--out={tmp_path}/page.html"]) == 0
    assert Page(tmp_path / "page.html").tags.count("meter") == 5
