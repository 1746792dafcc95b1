"""Translates a JAX function of one example into an ONNX model of a batch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import onnx
from jax.extend.core import JaxprEqn, Var

from jaxrl_sentinel.exporting.graph import OPSET, Graph, Value, element_type
from jaxrl_sentinel.exporting.operators import RULES
from jaxrl_sentinel.sentinel.replay import jaxprs


class Untranslatable(Exception):
    """The message says what the function does that ONNX cannot."""


def translate(
    fn: Callable[..., Sequence[Any]], inputs: Mapping[str, jax.ShapeDtypeStruct], outputs: Sequence[str]
) -> onnx.ModelProto:
    """`fn` takes the `inputs` in order, and returns an array for each of the `outputs`."""
    (batch,) = jax.export.symbolic_shape("batch")
    batched = {name: jax.ShapeDtypeStruct((batch, *x.shape), x.dtype) for name, x in inputs.items()}
    traced, graph = jax.make_jaxpr(jax.vmap(fn))(*batched.values()), Graph(batch, next(iter(inputs)))
    for name, value in zip(outputs, _call(graph, traced, list(inputs)), strict=True):
        graph.add("Identity", value, output=name)
    ends = _described(batched), _described(dict(zip(outputs, traced.out_avals, strict=True)))
    return onnx.helper.make_model_gen_version(  # which is the oldest that has this opset
        onnx.helper.make_graph(graph.nodes, "policy", *ends, graph.constants),
        opset_imports=[onnx.helper.make_opsetid("", OPSET)],
        producer_name="jaxrl-sentinel",
    )


def _described(arrays: Mapping[str, Any]) -> list[onnx.ValueInfoProto]:
    return [
        onnx.helper.make_tensor_value_info(name, element_type(x.dtype), ["batch", *x.shape[1:]])
        for name, x in arrays.items()
    ]


def _call(graph: Graph, closed: Any, operands: Sequence[Value]) -> list[Value]:
    jaxpr, consts = jaxprs.prune(closed)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *operands], strict=True))

    def read(variables: Sequence[Any]) -> list[Value]:
        return [values[x] if isinstance(x, Var) else np.asarray(x.val, x.aval.dtype) for x in variables]

    for eqn in jaxpr.eqns:
        values.update(zip(eqn.outvars, _apply(graph, eqn, read(eqn.invars)), strict=True))
    return read(jaxpr.outvars)


def _apply(graph: Graph, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
    name, results = eqn.primitive.name, jaxprs.shapes(eqn.outvars)
    if name in jaxprs.IDENTITIES or name == "probe":
        return operands
    if called := jaxprs.callee(eqn, operands):
        return _call(graph, *called)
    if narrow := [x.dtype for x in results if x.dtype in ("bfloat16", "float16")]:
        raise Untranslatable(f"it computes in {narrow[0]}, which no two runtimes round alike")
    is_constant = not any(isinstance(x, str) for x in operands)
    if is_constant and all(isinstance(size, int) for x in results for size in x.shape):
        found = eqn.primitive.bind(*operands, **eqn.params)
    elif name not in RULES:
        raise Untranslatable(f"it uses JAX's operation `{name}`, which has no translation to ONNX here")
    else:
        try:
            found = RULES[name](graph, eqn, *operands)
        except NotImplementedError as error:
            raise Untranslatable(
                f"it uses `{name}` {error}, which has no translation to ONNX here"
            ) from error
    return list(found) if eqn.primitive.multiple_results else [found]
