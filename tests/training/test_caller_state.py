"""A script's process is as it was after `js.train`, and Ctrl-C is an ordinary KeyboardInterrupt."""

import os
import signal
import subprocess
import sys
from pathlib import Path

from jaxrl_sentinel.envs import brax

SCRIPT = """
import os, signal, sys, threading, time
import jax
import jaxrl_sentinel as js
from tests.runs import TINY

def train(out, **settings):
    return js.train("project/env.py:Env", out=out, **TINY | settings)

def note_the_cache(*_):
    global cache
    cache = jax.config.jax_compilation_cache_dir, jax.config.jax_compilation_cache_max_size

js.train
before = list(sys.path), dict(jax.config.values)
train("a", progress_fn=note_the_cache)
js.load_policy("a")
assert sys.path == before[0]
assert not [name for name, value in before[1].items() if jax.config.values[name] != value]
assert cache[0].startswith(os.environ["XDG_CACHE_HOME"]) and cache[1] > 0
entries = set(os.listdir(cache[0]))
assert any(name.endswith("-cache") for name in entries) and "stale-cache" not in entries
jax.jit(lambda x: x * 3)(1.0)
assert set(os.listdir(cache[0])) == entries
print("as it was", flush=True)

def interrupt():
    while not any(thread.name == "the compiler" for thread in threading.enumerate()):
        time.sleep(0.01)
    os.kill(os.getpid(), signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would ignore it
threading.Thread(target=interrupt, daemon=True).start()
train("b", learning_rate=0.5)
"""
ENV = """
from tests.toys import Point

class Env(Point):
    def step(self, state, action):
        import neighbour  # long after this file was loaded
        return super().step(state, action * neighbour.GAIN)
"""


def test_a_script_is_left_as_it_was_and_can_be_interrupted_in_a_compile(tmp_path):
    for name, text in [("project/env.py", ENV), ("project/neighbour.py", "GAIN = 1"), ("script.py", SCRIPT)]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    (cache := tmp_path / "cache" / "jaxrl-sentinel").mkdir(parents=True)
    (cache / "stale-cache").touch()
    env = {
        name: x
        for name, x in os.environ.items()
        if name not in ("JAX_COMPILATION_CACHE_DIR", "JAX_NUM_CPU_DEVICES")
    }
    env |= {"XDG_CACHE_HOME": str(cache.parent), "PYTHONPATH": str(Path(__file__).parents[2])}
    env |= {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0", "JAX_DISABLE_MOST_OPTIMIZATIONS": "true"}
    done = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert done.stdout == "as it was\n", done.stderr
    assert done.returncode == -signal.SIGINT and "KeyboardInterrupt\nXLA cannot stop" in done.stderr


def test_a_library_is_patched_only_while_its_environment_is_traced():
    import jax.numpy as jnp

    assert brax.load("swimmer").spec.action_size == 2
    assert sys.modules["brax.fluid"].jp is jnp
