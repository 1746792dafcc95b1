"""Translates a JAX function of one example into an ONNX model of a batch, with a rule for each primitive."""

import itertools
import math
import string
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, cast

import jax
import numpy as np
import onnx
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var
from numpy.typing import ArrayLike, DTypeLike

from jaxrl_sentinel import jaxprs

OPSET = 18

Value = ArrayLike
"""The name of a value in the graph, or an array that is a constant."""

Size: TypeAlias = Any
"""An integer, or one of JAX's symbolic dimensions, whose class is private."""


def element_type(dtype: DTypeLike) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class Graph:
    """An ONNX graph under construction, whose arrays may have a batch axis of any size."""

    def __init__(self, batch: Size, batched_input: str) -> None:
        """`batch` is JAX's symbol for the batch size, which is the first dimension of `batched_input`."""
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self._names = map("value_{}".format, itertools.count())
        self._batch, self._batch_size = batch, self.add("Shape", batched_input, end=1)

    def add(self, operator: str, *inputs: Value, output: str | None = None, **attributes: Any) -> str:
        output = output or next(self._names)
        self.nodes.append(
            onnx.helper.make_node(operator, list(map(self._name, inputs)), [output], **attributes)
        )
        return output

    def integers(self, dimensions: Sequence[Size]) -> Value:
        """A vector of sizes or positions, each of which may be a multiple of the batch size."""
        pairs = [(0, x) if isinstance(x, int | np.integer) else divmod(x, self._batch) for x in dimensions]
        multiples, rest = np.array(pairs, np.int64).reshape(-1, 2).T
        if not multiples.any():
            return rest
        return self.add("Add", self.add("Mul", self._batch_size, multiples), rest)

    def reshape(self, x: Value, shape: Sequence[Size]) -> Value:
        return self.add(
            "Reshape", x, self.integers([size if isinstance(size, int) else -1 for size in shape])
        )

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        if list(order) == sorted(order):
            return x
        if isinstance(x, str):
            return self.add("Transpose", x, perm=list(map(int, order)))
        return np.transpose(x, order)

    def _name(self, value: Value) -> str:
        if isinstance(value, str):
            return value
        name = next(self._names)
        self.constants.append(onnx.numpy_helper.from_array(np.asarray(value), name))
        return name


class Untranslatable(Exception):
    """The message says what the function does that ONNX cannot."""


def translate(
    fn: Callable[..., Sequence[jax.Array]], inputs: Mapping[str, jax.ShapeDtypeStruct], outputs: Sequence[str]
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


def _described(arrays: Mapping[str, jax.ShapeDtypeStruct | ShapedArray]) -> list[onnx.ValueInfoProto]:
    return [
        onnx.helper.make_tensor_value_info(name, element_type(x.dtype), ["batch", *x.shape[1:]])
        for name, x in arrays.items()
    ]


def _call(graph: Graph, closed: ClosedJaxpr, operands: Sequence[Value]) -> list[Value]:
    jaxpr, consts = jaxprs.prune(closed)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *operands], strict=True))

    def read(variables: Sequence[Var | Literal]) -> list[Value]:
        return [values[x] if isinstance(x, Var) else np.asarray(x.val, _aval(x).dtype) for x in variables]

    for eqn in jaxpr.eqns:
        values.update(zip(eqn.outvars, _apply(graph, eqn, read(eqn.invars)), strict=True))
    return read(jaxpr.outvars)


def _apply(graph: Graph, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
    name, results = eqn.primitive.name, jaxprs.shapes(eqn.outvars)
    if name in jaxprs.IDENTITIES or name == "probe":
        return operands
    called = jaxprs.callee(eqn, operands)
    if called:
        return _call(graph, *called)
    narrow = [x.dtype for x in results if x.dtype in ("bfloat16", "float16")]
    if narrow:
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


Rule = Callable[..., Value | list[Value]]
"""Adds ONNX's operators for one of JAX's primitives. It takes the graph, the equation and its operands."""

_SAME_NAME = "abs add and ceil cos div erf exp floor log max min mul neg not or pow sign sin sqrt sub tanh"
_SAME = {name: name.capitalize() for name in _SAME_NAME.split()} | {
    "eq": "Equal",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "le": "LessOrEqual",
    "logistic": "Sigmoid",
    "lt": "Less",
}


def _aval(var: Var | Literal) -> ShapedArray:
    return cast(ShapedArray, var.aval)


def _result(eqn: JaxprEqn) -> ShapedArray:
    return _aval(eqn.outvars[0])


def _operand(eqn: JaxprEqn, position: int = 0) -> ShapedArray:
    return _aval(eqn.invars[position])


def _number(eqn: JaxprEqn, value: float) -> np.ndarray:
    return np.asarray(value, _result(eqn).dtype)


def _same(graph: Graph, eqn: JaxprEqn, *operands: Value) -> Value:
    return graph.add(_SAME[eqn.primitive.name], *operands)


def _reshape(graph: Graph, eqn: JaxprEqn, x: Value) -> Value:
    order = eqn.params["dimensions"] if eqn.primitive.name == "reshape" else None
    return graph.reshape(graph.transpose(x, order or ()), _result(eqn).shape)


def _broadcast(graph: Graph, eqn: JaxprEqn, x: Value) -> Value:
    sizes = dict(zip(eqn.params["broadcast_dimensions"], _operand(eqn).shape, strict=True))
    shape = _result(eqn).shape
    narrow = tuple(sizes.get(axis, 1) for axis in range(len(shape)))
    x = graph.reshape(x, narrow)
    return x if narrow == shape else graph.add("Expand", x, graph.integers(shape))


def _slice(graph: Graph, eqn: JaxprEqn, x: Value) -> Value:
    starts, ends, strides = (eqn.params[name] for name in ("start_indices", "limit_indices", "strides"))
    bounds = starts, ends, range(len(starts)), strides or [1] * len(starts)
    return graph.add("Slice", x, *map(graph.integers, bounds))


def _split(graph: Graph, eqn: JaxprEqn, x: Value) -> list[Value]:
    cuts, axis = itertools.accumulate(eqn.params["sizes"], initial=0), eqn.params["axis"]
    return [
        graph.add("Slice", x, *(graph.integers([each]) for each in (start, end, axis)))
        for start, end in itertools.pairwise(cuts)
    ]


def _pad(graph: Graph, eqn: JaxprEqn, x: Value, filling: Value) -> Value:
    before, after, between = zip(*eqn.params["padding_config"], strict=True)
    if any(between):
        raise NotImplementedError("between elements")
    return graph.add("Pad", x, graph.integers(before + after), filling)


def _stack(graph: Graph, eqn: JaxprEqn, *parts: Value) -> Value:
    axis = eqn.params["axis"]
    return graph.add("Concat", *(graph.add("Unsqueeze", x, graph.integers([axis])) for x in parts), axis=axis)


def _unstack(graph: Graph, eqn: JaxprEqn, x: Value) -> list[Value]:
    return [graph.add("Gather", x, np.int64(i), axis=eqn.params["axis"]) for i in range(len(eqn.outvars))]


def _select(graph: Graph, eqn: JaxprEqn, condition: Value, *cases: Value) -> Value:
    if _operand(eqn).dtype != bool:
        raise NotImplementedError("by an integer")
    return graph.add("Where", condition, cases[1], cases[0])


def _reduce(operator: str) -> Rule:
    return lambda graph, eqn, x: graph.add(
        operator, x, graph.integers(eqn.params["axes"]), keepdims=0, noop_with_empty_axes=1
    )


def _argmax(graph: Graph, eqn: JaxprEqn, x: Value) -> Value:
    return _cast(graph, eqn, graph.add("ArgMax", x, axis=eqn.params["axes"][0], keepdims=0))


def _cast(graph: Graph, eqn: JaxprEqn, x: Value) -> Value:
    return graph.add("Cast", x, to=element_type(_result(eqn).dtype))


def _dot(graph: Graph, eqn: JaxprEqn, a: Value, b: Value) -> Value:
    (summed, batched), rank = eqn.params["dimension_numbers"], _operand(eqn).ndim
    if (summed, batched) == (((rank - 1,), (0,)), ((), ())) and _operand(eqn, 1).ndim == 2:
        return graph.add("MatMul", a, b)  # which every runtime has
    left = string.ascii_lowercase[:rank]
    shared = {j: left[i] for pairs in (summed, batched) for i, j in zip(*pairs, strict=True)}
    right = "".join(shared.get(j, string.ascii_lowercase[rank + j]) for j in range(_operand(eqn, 1).ndim))
    kept = [left[i] for i in batched[0]] + [
        letter for letter in left + right if letter not in shared.values()
    ]
    return graph.add("Einsum", a, b, equation=f"{left},{right}->{''.join(kept)}")


def _convolve(graph: Graph, eqn: JaxprEqn, x: Value, kernel: Value) -> Value:
    params, layout = eqn.params, eqn.params["dimension_numbers"]
    if set(params["lhs_dilation"]) != {1} or params["batch_group_count"] != 1:
        raise NotImplementedError("with a dilated input, or a kernel for each observation")
    result = graph.add(
        "Conv",
        graph.transpose(x, layout.lhs_spec),
        graph.transpose(kernel, layout.rhs_spec),
        strides=params["window_strides"],
        pads=np.transpose(params["padding"]).ravel().tolist(),
        dilations=params["rhs_dilation"],
        group=params["feature_group_count"],
    )
    return graph.transpose(result, np.argsort(layout.out_spec).tolist())


def _pool(graph: Graph, eqn: JaxprEqn, x: Value) -> Value:
    window, strides, padding = (
        eqn.params[name] for name in ("window_dimensions", "window_strides", "padding")
    )
    if set(eqn.params["base_dilation"] + eqn.params["window_dilation"]) != {1}:
        raise NotImplementedError("with dilation")
    spatial = [
        axis for axis, size in enumerate(window) if (size, strides[axis], *padding[axis]) != (1, 1, 0, 0)
    ]
    order = [axis for axis in range(len(window)) if axis not in spatial] + spatial
    planes = graph.reshape(
        graph.transpose(x, order), (-1, 1, *(_operand(eqn).shape[axis] for axis in spatial))
    )
    sizes: dict[str, Any] = {
        "kernel_shape": [window[axis] for axis in spatial],
        "strides": [strides[axis] for axis in spatial],
        "pads": [int(padding[axis][side]) for side in (0, 1) for axis in spatial],
    }
    if eqn.primitive.name == "reduce_window_max":
        pooled = graph.add("MaxPool", planes, **sizes)
    else:
        mean = graph.add("AveragePool", planes, count_include_pad=1, **sizes)
        pooled = graph.add("Mul", mean, _number(eqn, math.prod(window)))
    shaped = graph.reshape(pooled, [_result(eqn).shape[axis] for axis in order])
    return graph.transpose(shaped, np.argsort(order).tolist())


RULES: dict[str, Rule] = dict.fromkeys(_SAME, _same) | {
    "argmax": _argmax,
    "broadcast_in_dim": _broadcast,
    "clamp": lambda graph, eqn, low, x, high: graph.add("Min", graph.add("Max", x, low), high),
    "concatenate": lambda graph, eqn, *parts: graph.add("Concat", *parts, axis=eqn.params["dimension"]),
    "conv_general_dilated": _convolve,
    "convert_element_type": _cast,
    "dot_general": _dot,
    "erfc": lambda graph, eqn, x: graph.add("Sub", _number(eqn, 1), graph.add("Erf", x)),
    "expm1": lambda graph, eqn, x: graph.add("Sub", graph.add("Exp", x), _number(eqn, 1)),
    "integer_pow": lambda graph, eqn, x: graph.add("Pow", x, _number(eqn, eqn.params["y"])),
    "log1p": lambda graph, eqn, x: graph.add("Log", graph.add("Add", x, _number(eqn, 1))),
    "ne": lambda graph, eqn, a, b: graph.add("Not", graph.add("Equal", a, b)),
    "pad": _pad,
    "reduce_max": _reduce("ReduceMax"),
    "reduce_min": _reduce("ReduceMin"),
    "reduce_sum": _reduce("ReduceSum"),
    "reduce_window_max": _pool,
    "reduce_window_sum": _pool,
    "reshape": _reshape,
    "rsqrt": lambda graph, eqn, x: graph.add("Reciprocal", graph.add("Sqrt", x)),
    "select_n": _select,
    "slice": _slice,
    "split": _split,
    "square": lambda graph, eqn, x: graph.add("Mul", x, x),
    "squeeze": _reshape,
    "stack": _stack,
    "transpose": lambda graph, eqn, x: graph.transpose(x, eqn.params["permutation"]),
    "unstack": _unstack,
}
