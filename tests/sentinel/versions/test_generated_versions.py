"""One line of a generated program is mutated, and the rest are rewritten harmlessly."""

import linecache
import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_sentinel as js

pytestmark = pytest.mark.usefixtures("quick_compiles")

# A statement, the same written otherwise, and mutations of it. Each reads both `a` and `b`.
STATEMENTS = [
    ("0.3 * a + 0.6 * b", "(a + 2 * b) * 0.3", ["0.3 * a - 0.6 * b", "0.3 * a + 0.61 * b"]),
    ("a * b + 0.2 * a", "(b + 0.2) * a", ["a * b + 0.2 * b", "(a + b) + 0.2 * a"]),
    ("jnp.tanh(a - b / 3)", "-jnp.tanh(b * (1 / 3) - a)", ["jnp.sin(a - b / 3)", "jnp.tanh(a - b / 3.01)"]),
    ("a / (1 + b * b)", "a * (1 / (jnp.square(b) + 1))", ["a * (1 + b * b)", "a / (1.001 + b * b)"]),
    ("jnp.maximum(a, b / 7)", "jnp.where(7 * a > b, a, b / 7)", ["jnp.minimum(a, b / 7)"]),
    ("a - b.mean()", "a - (b / len(b)).sum()", ["a - b.sum()", "a - b.max()"]),
    ("jnp.sin(W @ a) * b", "b * jnp.sin((W * a).sum(1))", ["jnp.sin(W.T @ a) * b", "jnp.cos(W @ a) * b"]),
    ("jnp.roll(a, 1) - b / 5", "-(0.2 * b - a[jnp.arange(-1, 4)])", ["jnp.roll(a, 2) - b / 5"]),
    ("jax.nn.sigmoid(a) * b", "b / (1 + jnp.exp(-a))", ["jax.nn.sigmoid(-a) * b"]),
    ("jnp.cumsum(a) / 5 + b", "b + jnp.tril(jnp.ones((5, 5))) @ a * 0.2", ["jnp.cumsum(a[::-1]) / 5 + b"]),
]
WRAPPERS = {
    "plain": lambda f: f,
    "scan": lambda f: lambda x, y: jax.lax.scan(lambda x, _: (jnp.tanh(f(x, y)),) * 2, x, length=4)[1],
    "vmap": lambda f: lambda x, y: jax.vmap(f)(jnp.stack([x, 0.7 * y]), jnp.stack([y, 0.9 * x])),
    "jit": jax.jit,
}
W = np.random.default_rng(0).normal(size=(5, 5)).astype(np.float32) / 2


def compiled(name, lines):
    source = "\n    ".join(["def f(v0, v1):", *lines]) + "\n"
    linecache.cache[name] = len(source), None, source.splitlines(True), name
    names = {"jax": jax, "jnp": jnp, "W": W}
    exec(compile(source, name, "exec"), names)
    return names["f"]


def versions(seed):
    """The old program, its harmless rewrite, that with one mutation, and the mutation's line."""
    rng = random.Random(seed)
    count, old, new, mutants = rng.randint(4, 9), [], [], []
    for number in range(2, 2 + count):
        usual, rewritten, mutations = rng.choice(STATEMENTS)
        a, b = rng.sample([number - 1, rng.randrange(number - 1)], 2)
        for lines, text in ((old, usual), (new, rng.choice([rewritten, rewritten, usual]))):
            lines.append(f"a, b = v{a}, v{b}; v{number} = {text}")
        mutants.append(f"a, b = v{a}, v{b}; v{number} = {rng.choice(mutations)}")
    at, total = rng.randrange(count), "return " + " + ".join(f"v{n} / {n + 1}" for n in range(2, 2 + count))
    wrap = WRAPPERS[rng.choice(list(WRAPPERS))]
    texts = {"old": old, "new": new, "mutant": [*new[:at], mutants[at], *new[at + 1 :]]}
    return *(wrap(compiled(f"<{name} {seed}>", [*lines, total])) for name, lines in texts.items()), at + 2


@pytest.mark.parametrize("seed", range(int(os.getenv("GENERATED_SEEDS", "12"))))
def test_the_mutated_line_is_named_and_the_rewrite_is_not(seed):
    old, new, mutant, line = versions(seed)
    args = jnp.asarray(np.random.default_rng(seed).normal(size=(2, 5)), jnp.float32)
    against = js.record(old, *args) if seed % 2 else old
    assert js.compare(new, *args, against=against).verdict == "agrees"
    report = js.compare(mutant, *args, against=against)
    assert report.verdict == "differs"
    assert (report.origin.frames[0].file, report.origin.frames[0].line) == (f"<mutant {seed}>", line), report
