"""Brax's four backends. `benchmarks/every_environment.py` trains all of the environments on each."""

import numpy as np
import pytest

import jaxrl_sentinel as js
from tests.runs import TINY, summary
from tests.toys import STEPS


@pytest.mark.usefixtures("quick_compiles")
@pytest.mark.long
@pytest.mark.parametrize("backend", ["spring", "positional", "mjx"])
def test_a_backend_trains_resets_and_resumes(backend, tmp_path):
    # The test of inverted_pendulum's return covers `generalized`.
    settings = TINY | {"steps": 2 * STEPS, "episode_length": 2, "num_evals": 1}
    js.train("inverted_pendulum", backend=backend, out=tmp_path, **settings)
    result = js.resume(tmp_path)
    assert (summary(tmp_path)["status"], summary(tmp_path)["quarantined"]) == ("finished", 0)
    assert result.metrics["eval/episode_reward"] == result.metrics["episode/sum_reward"] == 2
    assert len(np.unique(np.asarray(result.state.local.episodes.obs)[:, 0])) == TINY["num_envs"]
