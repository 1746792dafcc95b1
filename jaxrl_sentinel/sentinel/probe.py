"""`probe`: an identity that gives a place in a program a name.

A probe is a primitive that lowers to nothing. It is therefore always in the jaxpr, even one that `jit` cached
long before `locate` asks for it, and never in the compiled program.
"""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Tree = TypeVar("Tree")

# `role` says what passes through: the "value", its "tangent", or its "cotangent".
probe_p = Primitive("probe")


def probe(x: Tree, name: str) -> Tree:
    """Names a place in a program, so that `locate` can say between which places a value went wrong.

    A probe leaves nothing in the compiled program, so it can stay in your code.

    Args:
        x: Any pytree. Its floating-point arrays are marked, in both the forward and the backward pass.
        name: The name to show in a diagnosis.

    Returns:
        `x`, unchanged.

    Raises:
        TypeError: `name` is not a string.

    Example:
        >>> import jax.numpy as jnp
        >>> import jaxrl_sentinel as js
        >>> def loss(x):
        ...     features = js.probe(x - 2, "features")
        ...     return js.probe(jnp.sqrt(features), "head").sum()
        >>> probes = js.locate(loss, jnp.ones(3)).probes
        >>> probes.before.name, probes.before.nonfinite
        ('features', 0)
        >>> probes.after.name, probes.after.nonfinite
        ('head', 3)
    """
    if not isinstance(name, str):
        raise TypeError(
            f"A probe's name must be a string, not {type(name).__name__}: write probe(x, 'name')."
        )

    def mark(leaf: object) -> object:
        # A concrete array is a constant of the program: no operation leads up to it.
        if isinstance(leaf, jax.core.Tracer) and jnp.issubdtype(leaf.dtype, jnp.inexact):
            return probe_p.bind(leaf, name=name, role="value")
        return leaf

    return jax.tree.map(mark, x)


def _tangent(tangent: jax.Array, _: jax.Array, *, name: str, role: str) -> jax.Array:
    return probe_p.bind(tangent, name=name, role="tangent")


def _transpose(
    cotangent: jax.Array | ad.Zero, _: object, *, name: str, role: str
) -> list[jax.Array | ad.Zero]:
    if isinstance(cotangent, ad.Zero):
        return [cotangent]
    return [probe_p.bind(cotangent, name=name, role="tangent" if role == "cotangent" else "cotangent")]


probe_p.def_impl(lambda x, **_: x)
probe_p.def_abstract_eval(lambda x, **_: x)
mlir.register_lowering(probe_p, lambda _, x, **__: [x])
batching.defvectorized(probe_p)
ad.defjvp(probe_p, _tangent)
ad.primitive_transposes[probe_p] = _transpose
