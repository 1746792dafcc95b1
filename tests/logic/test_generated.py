"""Environments made of random stages, each under a random transformation, with one mistake or none."""

import os
import random
import runpy
import textwrap

import pytest

import jaxrl_sentinel as js

pytestmark = pytest.mark.usefixtures("quick_compiles")

SEEDS = range(int(os.getenv("GENERATED_SEEDS", "4")))
MARK = "  # here"

STAGES = [
    "v = 0.9 * v + 0.01 * random.normal(key, (N,))",
    "v = v.at[I].multiply(0.5)",
    "v = v.at[I].add(0.01 * random.uniform(key))",
    "v = jnp.roll(v, 1) - 0.1 * jnp.sin(v)",
    "a, b = random.split(key)\nv = v + 0.01 * random.normal(a) * random.bernoulli(b)",
    "v = v + 0.01 * jnp.where(v[I] > 0, random.normal(key), random.uniform(key))",
    "v = v - 0.01 * v[-1] * v[I]",
]
PLANTED_STAGES = {
    "key_reused": f"v = v + 0.01 * random.uniform(key)\nv = v + 0.01 * random.normal(key, (N,)){MARK}",
    "dropped_update": f"w = v.at[I].set(0.0){MARK}\nw = v.at[0].multiply(0.5)\nv = w",
    "dead_randomization": f"w = random.normal(key, (N,)){MARK}\nv = jnp.concatenate([w, v])[N:]",
    "out_of_bounds": f"v = v - 0.01 * v[N + I]{MARK}",
    "impure": f"v = v + 0.01 * np.random.normal(){MARK}",
}
TRANSFORMATIONS = [
    "stage(v, key)",
    "jax.jit(stage)(v, key)",
    "jax.checkpoint(stage)(v, key)",
    "lax.scan(lambda v, key: (stage(v, key), None), v, random.split(key, 3))[0]",
    "lax.cond(v[0] > -9, stage, lambda v, key: v, v, key)",
    "lax.while_loop(lambda c: c[0] < 2, "
    "lambda c: (c[0] + 1, stage(c[1], random.fold_in(key, c[0]))), (0, v))[1]",
    "jax.vmap(stage, (None, 0))(v, random.split(key, 2)).mean(0)",
]
ENVIRONMENT = """
import jax, jax.numpy as jnp, numpy as np
from jax import lax, random
import jaxrl_sentinel as js

N = {size}
{stages}

class Env(js.Env):
    spec = js.Spec(observation_shape=(2 * N,), action_size=N)

    def reset(self, key):
        key, here, mine = random.split(key, 3)
        x, v = random.uniform(here, (N,)), {at_reset}(jnp.full(N, 0.1), mine)
        return (x, v, {store}(key)), js.TimeStep(jnp.concatenate([x, v]))

    def step(self, state, action):
        x, v, key = state
        key, *keys = random.split(key, 9)
        v = v + 0.1 * {applied}
        for stage, mine in zip([{in_step}], keys):
            v = stage(v, mine)
        x = x + 0.1 * v
        obs = {observed}
        fell = jnp.abs(x).max() > 9
        fell |= {ended}
        return (x, v, key), js.TimeStep(obs, -x @ x - 0.1 * jnp.square(action).sum(), fell)
"""
KINDS = [*PLANTED_STAGES, "dead_action", "stale_observation", "ends_at_once"]


def source(seed, kind):
    choose = random.Random(f"{seed} {kind}")
    size, count = choose.randint(2, 4), choose.randint(2, 4)
    bodies = [choose.choice(STAGES) for _ in range(count)]
    if kind in PLANTED_STAGES:
        bodies[choose.randrange(count)] = PLANTED_STAGES[kind]
    stages = ""
    for number, body in enumerate(bodies):
        stage = textwrap.indent(body.replace("I", str(choose.randrange(size))) + "\nreturn v", " " * 8)
        stages += f"\ndef stage_{number}(v, key):\n    def stage(v, key):\n{stage}\n"
        stages += f"    return {choose.choice(TRANSFORMATIONS)}\n"
    entry = choose.randrange(size)
    wiring = [(i + (i == entry)) % size for i in range(size)]
    lines = {
        "applied": ("dead_action", "action", f"action[np.array({wiring})]"),
        "observed": ("stale_observation", "jnp.concatenate([x, v])", "jnp.concatenate(state[:2])"),
        "ended": ("ends_at_once", f"x[{entry}] < -8", f"x[{entry}] < 8"),
    }
    text = ENVIRONMENT.format(
        size=size,
        stages=stages,
        at_reset="stage_0",
        in_step=", ".join(f"stage_{number}" for number in range(1, count)),
        store=choose.choice(["random.key_data", ""]),
        **{name: wrong + MARK if kind == its else right for name, (its, right, wrong) in lines.items()},
    )
    return text, entry


@pytest.mark.parametrize("kind", [*KINDS, None, None])
@pytest.mark.parametrize("seed", SEEDS)
def test_a_planted_mistake_is_found_at_its_line_and_nothing_else_is(seed, kind, tmp_path, request):
    text, entry = source(request.node.name, kind)
    (tmp_path / "generated.py").write_text(text)
    report = js.check_env(runpy.run_path(str(tmp_path / "generated.py"))["Env"]())
    planted = [(kind, number) for number, line in enumerate(text.split("\n"), 1) if line.endswith(MARK)]
    assert [(x.kind, x.origin.frames[0].line) for x in report.findings] == planted, f"{text}\n{report}"
    assert kind != "dead_action" or report.findings[0].message.startswith(f"Entry {entry} ")
