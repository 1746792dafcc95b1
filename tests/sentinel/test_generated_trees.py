"""The audit of random pytrees, against a comparison of their bytes."""

import collections

import jax
import numpy as np
import pytest

import jaxrl_sentinel as js
from jaxrl_sentinel.sentinel.audit import comparing
from jaxrl_sentinel.testing.numerics import Numerics

Pair = collections.namedtuple("Pair", "left right")
DTYPES = ["bool", "int8", "uint32", "int64", "float16", jax.numpy.bfloat16, "float32", "float64", "complex64"]
REPLICAS = 4


def random_tree(rng, depth=3):
    if depth and rng.random() < 0.8:
        children = [random_tree(rng, depth - 1) for _ in range(rng.integers(1, 4))]
        return [children, dict(zip("abc", children, strict=False)), Pair(children, None)][rng.integers(3)]
    shape, dtype = tuple(rng.integers(6, size=rng.integers(4))), np.dtype(DTYPES[rng.integers(len(DTYPES))])
    scale = 100 if dtype.kind in "biu" or dtype == "float16" else 10.0 ** rng.uniform(-8, 12)
    stacked = np.stack([np.asarray(scale * rng.random(shape)).astype(dtype)] * REPLICAS)
    return np.asfortranarray(stacked) if rng.random() < 0.3 else stacked


@pytest.mark.parametrize("seed", range(40))
def test_every_changed_element_is_counted_and_the_first_is_named(seed, monkeypatch, tmp_path):
    monkeypatch.setattr(comparing, "_HOST_PIECE", 7)
    rng, expected = np.random.default_rng(seed), {}
    tree = random_tree(rng)
    assert js.audit(tree, stacked=True).verdict == "healthy"
    Numerics(tmp_path, "tree", update=True).check(tree)
    Numerics(tmp_path, "tree", update=False).check(tree)

    for keys, leaf in jax.tree.leaves_with_path(tree):
        if (
            wrong := rng.random(leaf.shape)
            < 0.1 * (np.arange(REPLICAS) == 2).reshape(-1, *[1] * (leaf.ndim - 1))
        ).any():
            leaf[wrong] = leaf[wrong] == 0
            first = tuple(map(int, np.argwhere(wrong)[0][1:]))
            expected[jax.tree_util.keystr(keys)] = (2,), int(wrong.sum()), first
    found = js.audit(tree, stacked=True).leaves
    assert {leaf.path: (leaf.replicas, leaf.count, leaf.first_index) for leaf in found} == expected
    if expected:
        with pytest.raises(AssertionError, match="moved by"):
            Numerics(tmp_path, "tree", update=False).check(tree)
