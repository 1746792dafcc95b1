"""A trained policy as an ONNX model: its jaxpr is translated, and the result is checked in onnxruntime."""

import json
import math
from pathlib import Path
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from jaxrl_sentinel import user_code
from jaxrl_sentinel.algorithms.policy import Policy, plausible_observations
from jaxrl_sentinel.envs.base import Spec
from jaxrl_sentinel.envs.packing import MASK, is_privileged
from jaxrl_sentinel.errors import UsageError, require_extra
from jaxrl_sentinel.training import caller_state
from jaxrl_sentinel.training.sinks.base import Caller, Sink
from jaxrl_sentinel.training.storage import policy
from jaxrl_sentinel.training.storage.run_folder import PathLike, RunFolder, output_file, write_output


class Interface:
    """A policy as a robot calls it: one array of observations, and one vector for any carry."""

    def __init__(self, policy: Policy, spec: Spec, obs_key: str | None, action_repeat: int = 1) -> None:
        """Of a dictionary, the input has the entry `obs_key`, or else those that are not privileged."""
        self.policy, self.spec, self._action_repeat = policy, spec, action_repeat
        self.initial_carry, self._unravel = ravel_pytree(policy.initial_carry())
        self._sizes = {key: math.prod(shape) for key, shape in (spec.parts or {}).items()}
        self._read = [key for key in self._sizes if (key == obs_key if obs_key else not is_privileged(key))]
        shape = (sum(self._sizes[key] for key in self._read),) if spec.parts else spec.observation_shape
        self.inputs, self.outputs = {"obs": jax.ShapeDtypeStruct(shape, spec.observation_dtype)}, ["action"]
        if spec.masked:
            self.inputs[MASK] = jax.ShapeDtypeStruct((sum(spec.counts),), bool)
        if self.initial_carry.size:
            self.inputs["carry"] = jax.ShapeDtypeStruct(self.initial_carry.shape, jnp.float32)
            self.outputs.append("next_carry")

    def __call__(self, obs: Array, *rest: Array) -> list[Array]:
        """The `outputs` from the `inputs`."""
        if self._sizes:
            cuts = np.cumsum([self._sizes[key] for key in self._read])[:-1]
            given = dict(zip(self._read, jnp.split(obs, cuts), strict=True))
            obs = jnp.concatenate([given.get(key, jnp.zeros(size)) for key, size in self._sizes.items()])
        if self.spec.masked:
            obs, rest = jnp.concatenate([obs.ravel(), rest[0].astype(obs.dtype)]), rest[1:]
        return self.from_whole(obs, *rest)

    def from_whole(self, obs: Array, *carry: Array) -> list[Array]:
        """Likewise, from the observation as training had it."""
        if not carry:
            return [self.policy.act(self.policy.initial_carry(), obs)[1]]
        after, action = self.policy.act(self._unravel(carry[0].astype(self.initial_carry.dtype)), obs)
        return [action, ravel_pytree(after)[0].astype(jnp.float32)]

    def as_inputs(self, whole: np.ndarray) -> list[np.ndarray]:
        """What the model takes of a batch of observations, and their masks if they have any."""
        obs, mask = jax.device_get(self.spec.split(cast(Array, whole)))
        if self._sizes:
            obs = obs[:, np.repeat([key in self._read for key in self._sizes], list(self._sizes.values()))]
        return [obs] if mask is None else [obs, mask]

    def metadata(self) -> dict[str, str]:
        """What a caller needs to know beyond the shapes, as JSON."""
        facts: dict[str, object] = {
            "obs_entries": {key: self._sizes[key] for key in self._read},
            "one_hot": self.spec.choices,
            "initial_carry": self.initial_carry.tolist(),
            "action_repeat": self._action_repeat if self._action_repeat > 1 else None,
        }
        return {name: json.dumps(value) for name, value in facts.items() if value}


_IN_FLOAT32 = (
    "The policy was trained in bfloat16, and is exported in float32, so its actions differ by that rounding."
)


class Exported(NamedTuple):
    path: Path
    interface: Interface
    difference: float


def export(run_dir: PathLike, out: PathLike | None = None, **own_code: object) -> Path:
    """Writes the policy of a run's newest checkpoint as an ONNX model, after checking it in onnxruntime.

    The model takes `obs`, a batch of any size, and gives the likeliest `action`. The normaliser and the
    action's bounds are inside. If the environment has masks, it also takes `action_mask`. A recurrent policy
    also takes `carry`, and gives `next_carry`.

    Args:
        run_dir: the run folder.
        out: the file to write. By default `policy.onnx` in the run folder.
        **own_code: `network`, `algo` or other code of your own, as for `js.load_policy`.

    Returns:
        The file's path.

    Raises:
        ValueError: the network cannot be exported, or the model differs from it by more than 1e-5.

    Example:
        >>> import numpy as np
        >>> import onnxruntime
        >>> import jaxrl_sentinel as js
        >>> path = js.export("runs/fast")  # from js.train("fast", out="runs/fast")
        >>> model = onnxruntime.InferenceSession(path)
        >>> model.run(["action"], {"obs": np.zeros((5, 2), np.float32)})[0].shape
        (5, 1)
    """
    return write(run_dir, out, own_code, Caller()).path


@caller_state.borrowed()
def write(run_dir: PathLike, out: PathLike | None, own_code: dict[str, object], sink: Sink) -> Exported:
    require_extra("onnx", "onnx", "onnxruntime")
    import onnx

    from jaxrl_sentinel import to_onnx

    folder = RunFolder.existing(run_dir)
    path, values = output_file(out, folder.path / "policy.onnx"), folder.read_settings(own_code)
    if values.get("bfloat16"):
        sink.warning("export", _IN_FLOAT32)
    trained = policy.load(folder, values, sink, bfloat16=False)
    repeat = values.get("action_repeat") or 1
    interface = Interface(trained, folder.read_spec(), values.get("policy_obs_key"), repeat)
    network, algo = (user_code.label(values.get(name, "auto")) for name in ("network", "algo"))
    subject = f"policy of {algo}" if network == "auto" else f"network {network}"
    with user_code.blamed(f"Exporting the {subject}"):
        try:
            model = to_onnx.translate(interface, interface.inputs, interface.outputs)
        except to_onnx.Untranslatable as error:
            raise UsageError(f"The {subject} cannot be exported: {error}.") from error
        onnx.helper.set_model_props(model, interface.metadata())
        contents = model.SerializeToString()
        difference = _largest_difference(contents, interface)
    if not difference <= _TOLERANCE:
        raise UsageError(
            f"The {subject} was not exported: in onnxruntime it differs by {difference:.2g}, and the limit "
            f"is {_TOLERANCE:g}. `js.compare` finds the operation that loses digits."
        )
    write_output(path, contents)
    return Exported(path, interface, difference)


_TOLERANCE = 1e-5
_STEPS, _BATCH = 8, 16
_TIES = 0.01
"""The share of discrete actions that may differ, because rounding decides between two equal logits."""


def _largest_difference(model: bytes, interface: Interface) -> float:
    """Between the model in onnxruntime and its policy, over a few steps.

    It is absolute for values up to 1, and for larger ones relative to their range.
    """
    import onnxruntime

    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    act, random, spec = jax.jit(jax.vmap(interface.from_whole)), np.random.default_rng(0), interface.spec
    carry = [np.tile(np.float32(interface.initial_carry), (_BATCH, 1))] if "carry" in interface.inputs else []
    expected, found = [], []
    for step in range(_STEPS):
        obs, rows = plausible_observations(interface.policy, spec, random, (_BATCH,)), _BATCH if step else 1
        given = [x[:rows] for x in (*interface.as_inputs(obs), *carry)]
        found.append(session.run(interface.outputs, dict(zip(interface.inputs, given, strict=True))))
        with jax.default_matmul_precision("highest"):
            action, *carry = jax.device_get(act(obs, *carry))
        expected.append([x[:rows] for x in (action, *carry)])
    bound = 0 if spec.low is None else np.abs(np.array([spec.low, spec.high])).max(0)
    ours, theirs = (map(np.concatenate, zip(*steps, strict=True)) for steps in (expected, found))
    return float(np.max([_difference(*each) for each in zip(ours, theirs, (bound, 0), strict=False)]))


def _difference(expected: np.ndarray, found: np.ndarray, bound: np.ndarray | float) -> float:
    if expected.dtype.kind != "f":
        return float(np.mean(expected != found) > _TIES)
    return float(np.max(np.abs(expected - found) / np.maximum(np.abs(expected), np.maximum(bound, 1))))
