"""Builds an ONNX graph whose arrays may have a batch axis of any size."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

OPSET = 18

Value = Any
"""The name of a value in the graph, or an array that is a constant."""


def element_type(dtype: Any) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class Graph:
    def __init__(self, batch: Any, batched_input: str) -> None:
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

    def integers(self, dimensions: Sequence[Any]) -> Value:
        """A vector of sizes or positions, each of which may be a multiple of the batch size."""
        pairs = [(0, x) if isinstance(x, int | np.integer) else divmod(x, self._batch) for x in dimensions]
        multiples, rest = np.array(pairs, np.int64).reshape(-1, 2).T
        return (
            self.add("Add", self.add("Mul", self._batch_size, multiples), rest) if multiples.any() else rest
        )

    def reshape(self, x: Value, shape: Sequence[Any]) -> Value:
        return self.add(
            "Reshape", x, self.integers([size if isinstance(size, int) else -1 for size in shape])
        )

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        if list(order) == sorted(order):
            return x
        return (
            self.add("Transpose", x, perm=list(map(int, order)))
            if isinstance(x, str)
            else np.transpose(x, order)
        )

    def _name(self, value: Value) -> str:
        if isinstance(value, str):
            return value
        self.constants.append(onnx.numpy_helper.from_array(np.asarray(value), name := next(self._names)))
        return name
