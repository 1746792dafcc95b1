import re
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np

import jaxrl_sentinel as js
from jaxrl_sentinel.sentinel import endless

ENDLESS = """
import jax, jaxrl_sentinel as js
js.locate(lambda x: jax.lax.while_loop(lambda x: x < 5, jax.numpy.cos, x), jax.numpy.ones(()))  # the loop
"""


def test_an_endless_loop_is_named_as_a_stall_and_the_process_ends(tmp_path, monkeypatch):
    monkeypatch.setenv(endless.PATIENCE, "0.3")
    (tmp_path / "mine.py").write_text(ENDLESS)
    done = subprocess.run([sys.executable, tmp_path / "mine.py"], capture_output=True, text=True, timeout=300)
    assert re.search(r"(?s)TimeoutError: locate has stalled.*mine.py:3: .*# the loop", done.stderr), (
        done.stderr
    )


def test_a_function_that_is_only_slow_is_waited_for(monkeypatch):
    monkeypatch.setenv(endless.PATIENCE, "0.1")

    def slow(x):
        return jax.pure_callback(lambda x: time.sleep(0.8) or x, x, x)

    assert js.locate(slow, jnp.ones(())).verdict == "clean"


def test_the_function_runs_in_the_callers_contexts():
    seen, mesh = [], jax.make_mesh((2,), ("x",))

    def note(x):
        seen.append(
            (
                jnp.zeros(()).dtype,
                jax.config.values["jax_numpy_rank_promotion"],
                jax.sharding.get_abstract_mesh().shape,
            )
        )
        return x

    with jax.enable_x64(True), jax.numpy_rank_promotion("raise"), jax.set_mesh(mesh):
        js.locate(note, jnp.ones(2))
    assert seen[0] == (np.float64, "raise", {"x": 2})
