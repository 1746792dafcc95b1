"""Holds an exported model against its policy, in onnxruntime."""

import jax
import numpy as np
import onnxruntime

from jaxrl_sentinel.algorithms.policy import plausible_observations
from jaxrl_sentinel.exporting.interface import Interface

TOLERANCE = 1e-5
_STEPS, _BATCH = 8, 16
_TIES = 0.01
"""The share of discrete actions that may differ, because rounding decides between two equal logits."""


def largest_difference(model: bytes, interface: Interface) -> float:
    """Over a few steps. It is absolute for values up to 1, and for larger ones relative to their range."""
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    act, random, spec = jax.jit(jax.vmap(interface.from_whole)), np.random.default_rng(0), interface.spec
    carry = [np.tile(np.float32(interface.initial_carry), (_BATCH, 1))] * ("carry" in interface.inputs)
    expected, found = [], []
    for step in range(_STEPS):
        obs, rows = plausible_observations(interface.policy, spec, random, (_BATCH,)), _BATCH if step else 1
        given = [x[:rows] for x in (interface.as_input(obs), *carry)]
        found.append(session.run(interface.outputs, dict(zip(interface.inputs, given, strict=True))))
        with jax.default_matmul_precision("highest"):
            action, *carry = jax.device_get(act(obs, *carry))
        expected.append([x[:rows] for x in (action, *carry)])
    bound = 0 if spec.low is None else np.maximum(np.abs(spec.low), np.abs(spec.high))
    ours, theirs = (map(np.concatenate, zip(*steps, strict=True)) for steps in (expected, found))
    return float(np.max([_difference(*each) for each in zip(ours, theirs, (bound, 0), strict=False)]))


def _difference(expected: np.ndarray, found: np.ndarray, bound: float) -> float:
    if expected.dtype.kind != "f":
        return float(np.mean(expected != found) > _TIES)
    return float(np.max(np.abs(expected - found) / np.maximum(np.abs(expected), np.maximum(bound, 1))))
