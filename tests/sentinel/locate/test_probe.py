"""A probe changes neither values nor the compiled program, under any transformation."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, PartitionSpec

from jaxrl_sentinel import probe

X = np.linspace(0.5, 2.0, 12, dtype=np.float32).reshape(4, 3)


def sharded(f, check_vma):
    mesh, spec = Mesh(np.array(jax.devices()), ("i",)), PartitionSpec("i")
    return jax.shard_map(jax.grad(f), mesh=mesh, in_specs=spec, out_specs=spec, check_vma=check_vma)


def scanned(f):
    return jax.grad(lambda xs: lax.scan(lambda total, x: (total + f(x), None), 0.0, xs)[0])


TRANSFORMS = {
    "plain": lambda f: f,
    "vmap": jax.vmap,
    "grad": jax.grad,
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (x,))[1],
    "hessian": jax.hessian,
    "grad of grad": lambda f: jax.grad(lambda x: jax.grad(f)(x).sum()),
    "remat": lambda f: jax.grad(jax.checkpoint(f)),
    "scan": scanned,
    "pmap": lambda f: jax.pmap(jax.grad(f)),
    "shard_map": lambda f: sharded(f, check_vma=True),
    "unchecked shard_map": lambda f: sharded(f, check_vma=False),
}


def loss(mark):
    return lambda x: jnp.sum(jnp.sin(mark(x * x, "square")) * x)


def unmarked(x, _):
    return x


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_values_are_unchanged(transform):
    np.testing.assert_array_equal(transform(loss(probe))(X), transform(loss(unmarked))(X))


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_the_lowered_program_has_the_same_operations(transform):
    def operations(mark):
        return re.findall(r"stablehlo\.\w+", jax.jit(transform(loss(mark))).lower(X).as_text())

    assert operations(probe) == operations(unmarked)


def test_only_floating_point_leaves_are_marked():
    tree = {"x": X, "count": jnp.arange(3), "done": jnp.array([True]), "key": jax.random.key(0), "no": None}
    jaxpr = jax.make_jaxpr(lambda tree: probe(tree, "state"))(tree)
    assert [eqn.primitive.name for eqn in jaxpr.eqns] == ["probe"]
    assert probe({"label": "text", "x": X}, "state")["x"] is X


def test_swapped_arguments_are_refused():
    with pytest.raises(TypeError, match="must be a string"):
        probe("state", X)
