import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl_sentinel.algorithms.state import Local, State
from jaxrl_sentinel.envs.batch import Episodes, MetricSums
from jaxrl_sentinel.training.storage import store
from tests.toys import assert_close


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    tree = {
        "weights": np.random.default_rng(0).normal(size=(64, 64)).astype(np.float32),
        "half": jnp.array([1.5, -2], jnp.bfloat16),
        "odd": jnp.array([np.nan, -np.inf, -0.0]),
        "flag": jnp.bool(True),
        "empty": jnp.zeros((3, 0), jnp.int32),
        "keys": jax.random.split(jax.random.key(1), 3),
    }
    folder = tmp_path_factory.mktemp("store") / "layers [64,64] é"
    store.save(folder, store.flatten(tree))
    return tree, folder


def test_every_kind_of_leaf_comes_back(saved, monkeypatch):
    tree, folder = saved
    monkeypatch.chdir(folder.parent)
    restored = store.rebuild(jax.eval_shape(lambda: tree), store.load(folder.relative_to(folder.parent)))
    assert_close(restored, tree)
    assert jax.tree.map(lambda x: x.dtype, restored) == jax.tree.map(lambda x: x.dtype, tree)


def test_damage_is_never_loaded_silently(saved, tmp_path):
    tree, folder = saved
    rng, caught = np.random.default_rng(0), 0
    files = sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    for trial, name in enumerate(files * 2):
        copy = shutil.copytree(folder, tmp_path / str(trial))
        data = bytearray((copy / name).read_bytes())
        if trial < len(files):
            data[rng.integers(len(data))] ^= 1 << rng.integers(8)
        else:
            del data[len(data) // 2 :]
        (copy / name).write_bytes(data)
        try:  # some of Orbax's files are never read
            assert store.digest(store.load(copy)) == store.digest(store.flatten(tree))
        except store.DamagedError:
            caught += 1
    assert caught >= 4  # at least both kinds of damage, to the manifest and to the data


def test_a_wrong_type_is_refused_and_not_cast(saved):
    with pytest.raises(ValueError, match=r"\['half'\] should be float32\[2\], but bfloat16\[2\]"):
        store.rebuild({"half": jax.ShapeDtypeStruct((2,), np.float32)}, store.load(saved[1]))


def test_sums_of_metrics_start_as_unknown_if_the_environment_has_more_metrics_now():
    def state(metrics):
        sums = MetricSums(jnp.ones((4, metrics)), jnp.ones((4, metrics), bool))
        return State(None, None, Local(Episodes(*[None] * 5, metric_sums=sums), None))

    stored = store.flatten(state(2))
    same, more = (store.rebuild(state(n), stored).local.episodes.metric_sums for n in (2, 3))
    assert same.known.all() and more.known.shape == (4, 3) and not more.known.any()
