"""A recording: a tape with the call's arguments and outputs. As a file, it is a zip of JSON and numbers."""

import dataclasses
import functools
import io
import json
import math
import os
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.sentinel.replay.arrays import Arrays
from jaxrl_sentinel.sentinel.replay.program import Loop, Op
from jaxrl_sentinel.sentinel.replay.runner import Runner
from jaxrl_sentinel.sentinel.replay.source import Frame
from jaxrl_sentinel.sentinel.versions import arguments
from jaxrl_sentinel.sentinel.versions.tape import Entry, KeptLoop, Known, Scope, Taper, operations_in

FORMAT_VERSION = 1
MOST_OPERATIONS, MOST_BYTES = 500_000, 128 << 20

_INDEX, _NUMBERS = "recording.json", "numbers.bin"
_ADVICE = "Record one step of the loop, or a smaller batch."


@dataclasses.dataclass(frozen=True, eq=False)
class Past:
    """What a comparison needs of the old version."""

    outputs: dict[str, np.ndarray]  # as the function gave them, by path
    tape: Callable[[], tuple[Scope, float]]  # with the epsilon of its narrowest float


class Arrayed:
    """Numbers the arrays of a recording. Equal elements are stored once."""

    def __init__(self) -> None:
        self.table: list[tuple[str, tuple[int, ...], int]] = []  # dtype, shape and offset
        self.numbers = bytearray()
        self._offsets: dict[int, int] = {}
        self._known: dict[tuple[int, tuple[int, ...]], int] = {}

    def store(self, x: np.ndarray) -> int:
        return self.number(Known.of(x))

    def number(self, known: Known) -> int:
        x = known.x
        if known.key not in self._offsets:
            self._offsets[known.key] = len(self.numbers)
            self.numbers += x.tobytes()
            if len(self.numbers) > MOST_BYTES:
                raise ValueError(
                    f"A recording holds at most {MOST_BYTES >> 20} MB of values, and this call computes more. "
                    + _ADVICE
                )
        if (known.key, x.shape) not in self._known:
            self._known[known.key, x.shape] = len(self.table)
            self.table.append((x.dtype.name, x.shape, self._offsets[known.key]))
        return self._known[known.key, x.shape]


class WholeTaper(Taper):
    """Keeps every step of every loop, within a recording's limits."""

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner)
        self.arrays, self._operations = Arrayed(), 0

    def most_kept(self, loop: Loop) -> float:
        self._require_room(loop.length * operations_in(loop.body))
        return math.inf

    def results(self, op: Op, ins: Arrays) -> list[Known]:
        self._operations += 1
        self._require_room(0)
        results = super().results(op, ins)
        for known in results:
            self.arrays.number(known)
        return results

    def _require_room(self, operations: int) -> None:
        if self._operations + operations > MOST_OPERATIONS:
            raise ValueError(
                f"A recording holds at most {MOST_OPERATIONS:,} operations, counting each step of a loop, and "
                f"this call runs more. {_ADVICE}"
            )


class Recording:
    """Every value that a call computed, with its source line. `js.record` makes one.

    Example:
        >>> import jax.numpy as jnp
        >>> import jaxrl_sentinel as js
        >>> recording = js.record(jnp.tanh, jnp.arange(3.0))
        >>> js.compare(jnp.tanh, against=recording).verdict
        'agrees'
    """

    def __init__(self, index: dict[str, Any], numbers: bytes, name: str = "the recording") -> None:
        self._index, self._numbers, self.name = index, numbers, name
        self._known = [Known.of(_array(numbers, *row)) for row in index["arrays"]]
        self._lines = [(name, _frames(frames)) for name, frames in index["lines"]]
        self.versions = {str(name): str(version) for name, version in index["versions"].items()}
        self.given = self._by_path(index["given"])
        tape = self._scope(index["scope"], ()), float(index["epsilon"])
        self.past = Past(self._by_path(index["outputs"]), lambda: tape)

    @classmethod
    def of(
        cls,
        arrays: Arrayed,
        scope: Scope,
        call: tuple[PyTree, PyTree],
        given: dict[str, np.ndarray],
        outputs: dict[str, np.ndarray],
        facts: dict[str, Any],
    ) -> "Recording":
        lines: dict[tuple[str, tuple[Frame, ...]], int] = {}

        @functools.cache
        def line(name: str, frames: Callable[[], tuple[Frame, ...]]) -> int:
            return lines.setdefault((name, _portable(frames())), len(lines))

        def described(scope: Scope) -> dict[str, Any]:
            entries = [
                [line(e.name, e.frames), *map(arrays.number, [e.result, *e.operands])] for e in scope.entries
            ]
            loops = [
                {
                    "is_while": loop.is_while,
                    "operands": list(map(arrays.number, loop.operands)),
                    "position": loop.position,
                    "iterations": list(map(described, loop.iterations())),
                }
                for loop in scope.loops
            ]
            ins, outs = (list(map(arrays.number, each)) for each in (scope.ins, scope.outs))
            step = scope.entries[0].steps[-1:] if scope.entries else ()
            return {"step": step, "ins": ins, "entries": entries, "loops": loops, "outs": outs}

        index = {"format_version": FORMAT_VERSION, **facts, "scope": described(scope)}
        index["call"] = arguments.described(call, arrays.store)
        for name, by_path in (("given", given), ("outputs", outputs)):
            index[name] = {path: arrays.store(x) for path, x in by_path.items()}
        index["lines"] = [[name, list(map(dataclasses.astuple, frames))] for name, frames in lines]
        return cls(index | {"arrays": arrays.table}, bytes(arrays.numbers))

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "Recording":
        file = Path(path).expanduser()
        try:
            contents = file.read_bytes()
        except OSError as error:
            raise ValueError(f"Cannot read the recording {file}: {error.strerror}.") from error
        # A zip begins with its first member's name, so even a truncated one can be told from a foreign file.
        if not (contents.startswith(b"PK") and _INDEX.encode() in contents[:100]):
            what = "is not a recording" if len(contents) > 100 else "is truncated, or is not a recording"
            raise ValueError(f"{file} {what}. `js.record(fn, *args).save(path)` makes one.")
        try:
            with zipfile.ZipFile(io.BytesIO(contents)) as archive:
                if max(member.file_size for member in archive.filelist) > 2 * MOST_BYTES:
                    raise ValueError("it is larger than any recording")
                index = json.loads(archive.read(_INDEX))
                if index["format_version"] == FORMAT_VERSION:
                    return cls(index, archive.read(_NUMBERS), str(path))
        except Exception as error:  # zipfile, lzma, json and NumPy each have their own
            raise ValueError(f"The recording {file} is truncated or damaged ({error}).") from error
        raise ValueError(
            f"{file} has format_version {index['format_version']}, and this release reads {FORMAT_VERSION}. "
            "Upgrade jaxrl-sentinel."
        )

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Writes the recording to a file, for `js.compare(fn, against=path)`.

        Args:
            path: The file. It is replaced whole or not at all.

        Returns:
            Its path.

        Example:
            >>> import jax.numpy as jnp
            >>> import jaxrl_sentinel as js
            >>> js.record(jnp.tanh, jnp.arange(3.0)).save("tanh.rec").name
            'tanh.rec'
        """
        file = Path(path).expanduser()
        if file.is_dir():
            raise ValueError(f"{file} is a folder. Name a file, as in {file / 'step.rec'}.")
        file.parent.mkdir(parents=True, exist_ok=True)
        draft = file.with_name(f"{file.name}.{os.getpid()}.partial")
        members = {_INDEX: json.dumps(self._index, separators=(",", ":")).encode(), _NUMBERS: self._numbers}
        try:
            with zipfile.ZipFile(draft, "w") as archive:
                for name, contents in members.items():
                    archive.writestr(zipfile.ZipInfo(name), contents, zipfile.ZIP_LZMA)
            draft.replace(file)
        finally:
            draft.unlink(missing_ok=True)
        return file

    def arguments(self) -> tuple[tuple[PyTree, ...], dict[str, PyTree]]:
        """The recorded call's positional and keyword arguments."""
        try:
            args, kwargs = arguments.restored(self._index["call"], lambda number: self._known[number].x)
        except arguments.NotRestorable as error:
            raise TypeError(
                f"The arguments in {self.name} include a {error}, which cannot be made again: it is no "
                "dataclass or named tuple, or is not imported, or has other fields now. Pass the arguments: "
                "compare(fn, *args, against=...)."
            ) from None
        return args, kwargs

    def _by_path(self, numbers: dict[str, int]) -> dict[str, np.ndarray]:
        return {path: self._known[number].x for path, number in numbers.items()}

    def _scope(self, data: dict[str, Any], outer: tuple[int, ...]) -> Scope:
        def known(numbers: list[int]) -> list[Known]:
            return [self._known[number] for number in numbers]

        steps, loops = (*outer, *data["step"]), []
        entries = [
            Entry(*self._lines[line], steps, known(operands), self._known[result])
            for line, result, *operands in data["entries"]
        ]
        for loop in data["loops"]:
            scopes = [self._scope(each, steps) for each in loop["iterations"]]
            loops.append(KeptLoop(loop["is_while"], len(scopes), known(loop["operands"]), loop["position"], scopes))
        return Scope(known(data["ins"]), entries, list(loops), known(data["outs"]))


def _array(numbers: bytes, dtype: str, shape: list[int], offset: int) -> np.ndarray:
    return np.frombuffer(numbers, jnp.dtype(dtype), math.prod(shape), offset).reshape(shape)


def _frames(data: list[list[Any]]) -> Callable[[], tuple[Frame, ...]]:
    frames = tuple(
        Frame(str(file), int(line), str(function), str(code)) for file, line, function, code in data
    )
    return lambda: frames


def _portable(frames: tuple[Frame, ...]) -> tuple[Frame, ...]:
    """The innermost frame, without the folders of this machine."""

    def shortened(frame: Frame) -> Frame:
        if frame.library_path:
            return dataclasses.replace(frame, file=f"site-packages/{frame.library_path.as_posix()}")
        file = Path(frame.position.rpartition(":")[0])
        return dataclasses.replace(frame, file=file.name if file.is_absolute() else file.as_posix())

    return tuple(map(shortened, frames[:1]))
