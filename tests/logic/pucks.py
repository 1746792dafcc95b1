"""A healthy environment to plant mistakes in, and the test of what a check says about one."""

import inspect

import jax.numpy as jnp
from jax import random

import jaxrl_sentinel as js


class Puck(js.Env):
    """Push a puck of random mass to a random goal, through noise."""

    spec = js.Spec(observation_shape=(4,), action_size=2)

    def start(self, key):
        here, there, weigh, key = random.split(key, 4)
        return {
            "x": random.uniform(here, (2,), minval=-1),
            "v": jnp.zeros(2),
            "goal": random.uniform(there, (2,), minval=-1),
            "mass": random.uniform(weigh, minval=0.5, maxval=2.0),
            "t": 0,
            "key": key,
        }

    def move(self, s, action):
        key, gust = random.split(s["key"])
        v = 0.9 * s["v"] + 0.1 * action / s["mass"] + 0.01 * random.normal(gust, (2,))
        return s | {"x": s["x"] + 0.1 * v, "v": v, "t": s["t"] + 1, "key": key}

    def observe(self, s):
        return jnp.concatenate([s["goal"] - s["x"], s["v"]])

    def reward(self, s, action):
        return -jnp.square(s["goal"] - s["x"]).sum() - 0.01 * action @ action

    def fell(self, s):
        return jnp.abs(s["x"]).max() > 3

    def reset(self, key):
        s = self.start(key)
        return s, js.TimeStep(self.observe(s))

    def step(self, s, action):
        s = self.move(s, action)
        return s, js.TimeStep(self.observe(s), self.reward(s, action), self.fell(s))


def marks(code):
    """For each line that ends in a comment such as `# dead_action: Entry 1`: the kind, line and words."""
    lines, first = inspect.getsourcelines(code)
    comments = ((number, line.partition("  # ")[2].strip()) for number, line in enumerate(lines, first))
    return sorted((x.partition(": ")[0], number, x.partition(": ")[2]) for number, x in comments if x)


def assert_as_marked(report, code):
    """Each marked line has its finding, and there is no other."""
    expected = marks(code)
    assert sorted(finding.kind for finding in report.findings) == [kind for kind, _, _ in expected], report
    assert report.verdict == ("found" if expected else "clean")
    for kind, line, words in expected:
        assert any(
            (finding.kind, inspect.getfile(code), line) == (kind, frame.file, frame.line)
            and words in finding.message
            for finding in report.findings
            for frame in finding.origin.frames
        ), report
