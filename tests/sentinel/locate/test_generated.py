"""Seeded, generated programs, whose answers are known by construction or from a plain Python model."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxrl_sentinel.sentinel.replay import executables, program
from tests.sentinel.locate.expect import expect

# Set LOCATE_SEEDS for a longer run.
SEEDS = range(int(os.environ.get("LOCATE_SEEDS", "24")))
LANES = 4


def root(x, poison):
    """Every planted fault, harmful or masked, is this one line. `poison` replaces x where it is not 1."""
    return jnp.sqrt(jnp.where(poison == 1, 2 + x, poison + 0 * x))  # origin


MASKS = [
    lambda x, y, hit: jnp.where(hit, x, y),
    lambda x, y, hit: y.at[hit.argmax()].set(0.5),
    lambda x, y, hit: jnp.nan_to_num(y),
    lambda x, y, hit: x + y[(hit.argmax() + 1) % LANES],
    lambda x, y, hit: lax.cond(hit.any(), lambda: x, lambda: y),
    lambda x, y, hit: jnp.concatenate([y, x])[LANES:] + jnp.where(hit, 0.0, y).sum(),
]
MIXES = [
    lambda x: x,
    lambda x: jnp.roll(x, 1),
    lambda x: x @ (0.2 + jnp.eye(LANES)),
    jnp.cumsum,
    lambda x: x - x.mean(),
    lambda x: x[jnp.array([2, 0, 3, 1])],
]


def generate(rng, lengths, depth, leaves, forward):
    """A function of (x, steps). Each leaf adds a table of poison, by step and lane, to `leaves`."""
    if depth == 0:
        masked = np.where(rng.random((*lengths, 1)) < 0.5, -1.0, 1.0)
        masked = np.where(np.arange(LANES) == rng.integers(LANES), masked, 1.0).astype(np.float32)
        mask, mix = MASKS[rng.integers(len(MASKS))], MIXES[rng.integers(len(MIXES))]
        harmful = np.ones_like(masked)
        leaves.append(harmful)

        def leaf(x, steps):
            poison = jnp.asarray(masked)[steps]
            decoy = mask(lax.stop_gradient(x), root(lax.stop_gradient(x), poison), poison != 1)
            return jnp.sin(mix(root(jnp.sin(x + decoy), jnp.asarray(harmful)[steps])))

        return leaf

    kind = rng.choice(["pair", "jit", "remat", "cond", "vmap", "scan", "reverse", "loop"])
    length = int(rng.integers(2, 7))
    inner = generate(
        rng, lengths + (length,) * (kind in ("scan", "reverse", "loop")), depth - 1, leaves, forward
    )
    if kind == "pair":
        second = generate(rng, lengths, depth - 1, leaves, forward)
        return lambda x, steps: second(inner(x, steps), steps)
    if kind in ("jit", "remat"):
        return (jax.jit if kind == "jit" else jax.checkpoint)(inner)
    if kind == "cond":
        return lambda x, steps: lax.cond(x[0] > 5, lambda x, _: jnp.log(-x), inner, x, steps)
    if kind == "vmap":
        return lambda x, steps: jax.vmap(inner, (0, None))(jnp.stack([x, -x]), steps)[1]
    if kind == "loop":
        # With a traced bound, this is a while loop. Those cannot be differentiated.
        def loop(x, steps):
            bound = jnp.asarray(length) + 0 if forward else length
            return lax.fori_loop(0, bound, lambda t, x: inner(x, (*steps, t)), x)

        return loop

    def scan(x, steps):
        def step(x, t):
            return inner(x, (*steps, t)), None

        return lax.scan(step, x, jnp.arange(length), reverse=bool(kind == "reverse"))[0]

    return scan


@pytest.mark.parametrize("seed", SEEDS)
def test_one_harmful_fault_among_masked_ones(seed):
    rng, leaves, forward = np.random.default_rng(seed), [], seed % 2 == 0
    generated = generate(rng, (), 3, leaves, forward)
    culprit = leaves[rng.integers(len(leaves))]
    steps, lane = tuple(int(rng.integers(n)) for n in culprit.shape[:-1]), int(rng.integers(LANES))
    # The masked faults are roots of -1. The harmful one is the root of -7, or the slope of the root at 0.
    culprit[(*steps, lane)] = -7.0 if forward else 0.0

    def total(x):
        return generated(x, ()).sum()

    fn = jax.jit(total if forward else jax.value_and_grad(total))
    origin = expect(
        fn, jnp.linspace(0, 1, LANES), phase="forward" if forward else "backward", steps=steps
    ).origin
    assert origin.operands[-1].value == (-7.0 if forward else 0.0)
    assert origin.index[-1] == lane


def history(faults, resets, sources, emits, kept):
    def step(x, given):
        fault, reset, source, emit = given
        x = jnp.tanh(jnp.where(reset, 0.0, x[source]) + jnp.sqrt(jnp.where(fault, -1.0, 1.0)))  # origin
        return x, jnp.where(emit, x, 0.0)

    final, emitted = lax.scan(step, jnp.zeros(LANES), (faults, resets, sources, emits))
    return jnp.where(kept, final, 0.0), emitted


def faults_that_reach(faults, resets, sources, emits, kept):
    """The same loop in Python, where each lane holds the set of faults it has taken in."""
    lanes, reached = [set()] * LANES, set()
    for t in range(len(faults)):
        lanes = [set() if resets[t, i] else lanes[sources[t, i]] for i in range(LANES)]
        lanes = [lane | {(t, i)} if faults[t, i] else lane for i, lane in enumerate(lanes)]
        reached.update(*(lane for i, lane in enumerate(lanes) if emits[t, i]))
    return reached.union(*(lane for i, lane in enumerate(lanes) if kept[i]))


def random_history(seed):
    rng, shape = np.random.default_rng(seed), (150, LANES)
    while True:
        faults, resets, moves = (rng.random(shape) < rng.choice([0.005, 0.02, 0.2]) for _ in range(3))
        sources = np.where(moves, rng.integers(LANES, size=shape), np.arange(LANES))
        emits = (rng.random(shape) < rng.choice([0, 0.01, 1])) & (np.arange(150) > rng.integers(150))[:, None]
        args = faults, resets, sources, emits, rng.random(LANES) < 0.6
        if reached := faults_that_reach(*args):
            return args, reached


@pytest.mark.parametrize("seed", SEEDS)
def test_resets_and_rerouting_in_a_long_loop(seed, monkeypatch):
    monkeypatch.setattr(executables, "CHUNK_STEPS", 32)
    args, reached = random_history(seed)
    step, lane = min(reached)
    expect(history, *args, steps=(step,), index=(lane,))


@pytest.mark.parametrize("seed", SEEDS)
def test_the_shortcut_for_large_loops_never_blames_a_masked_fault(seed, monkeypatch):
    monkeypatch.setattr(program, "LARGE", 0)
    args, reached = random_history(seed)
    origin = expect(history, *args).origin
    assert (*origin.steps, *origin.index) in reached
