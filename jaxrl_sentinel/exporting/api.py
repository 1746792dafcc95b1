"""`js.export`."""

from pathlib import Path
from typing import Any, NamedTuple

from jaxrl_sentinel import user_code
from jaxrl_sentinel.errors import UsageError, require_extra
from jaxrl_sentinel.exporting.interface import Interface
from jaxrl_sentinel.training import caller_state
from jaxrl_sentinel.training.sinks.base import Sink
from jaxrl_sentinel.training.sinks.caller import Caller
from jaxrl_sentinel.training.storage import policy
from jaxrl_sentinel.training.storage.run_folder import PathLike, RunFolder, output_file, write_output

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
    action's bounds are inside. A recurrent policy also takes `carry`, and gives `next_carry`.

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
def write(run_dir: PathLike, out: PathLike | None, own_code: dict[str, Any], sink: Sink) -> Exported:
    require_extra("onnx", "onnx", "onnxruntime")
    import onnx

    from jaxrl_sentinel.exporting import check, translation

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
            model = translation.translate(interface, interface.inputs, interface.outputs)
        except translation.Untranslatable as error:
            raise UsageError(f"The {subject} cannot be exported: {error}.") from error
        onnx.helper.set_model_props(model, interface.metadata())
        difference = check.largest_difference(contents := model.SerializeToString(), interface)
    if not difference <= check.TOLERANCE:
        raise UsageError(
            f"The {subject} was not exported: in onnxruntime it differs by {difference:.2g}, and the limit "
            f"is {check.TOLERANCE:g}. `js.compare` finds the operation that loses digits."
        )
    write_output(path, contents)
    return Exported(path, interface, difference)
