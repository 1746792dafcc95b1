"""A recording: a tape with the call's arguments and outputs. As a file, it is a zip of JSON and numbers."""

import contextlib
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
from jaxrl_sentinel.sentinel.replay.source import Frame
from jaxrl_sentinel.sentinel.versions import arguments
from jaxrl_sentinel.sentinel.versions.tape import (
    Entry,
    KeptLoop,
    Known,
    OldLoop,
    PlainRunner,
    Scope,
    Taper,
    operations_in,
)
from jaxrl_sentinel.sentinel.versions.version import Tape, Version

FORMAT_VERSION = 1
MOST_OPERATIONS, MOST_BYTES = 500_000, 128 << 20

_INDEX, _NUMBERS = "recording.json", "numbers.bin"
_ADVICE = "Record one step of the loop, or a smaller batch."


class RecordingError(ValueError):
    """A recording cannot be read, or is not of this call."""

    def __init__(self, problem: str, advice: str = "") -> None:
        super().__init__(f"{problem} {advice}".strip())
        self.problem = problem


class _Arrays:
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
                    f"A recording holds at most {MOST_BYTES >> 20} MB of values, and this call computes "
                    f"more. {_ADVICE}"
                )
        if (known.key, x.shape) not in self._known:
            self._known[known.key, x.shape] = len(self.table)
            self.table.append((x.dtype.name, x.shape, self._offsets[known.key]))
        return self._known[known.key, x.shape]


class _WholeTaper(Taper):
    """Keeps every step of every loop, within a recording's limits."""

    def __init__(self) -> None:
        super().__init__(PlainRunner())
        self.arrays, self._operations = _Arrays(), 0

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
                f"A recording holds at most {MOST_OPERATIONS:,} operations, counting each step of a loop, "
                f"and this call runs more. {_ADVICE}"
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
        self._names = [str(name) for name, _ in index["lines"]]
        self._frames = [_frames(frames) for _, frames in index["lines"]]
        self.versions = {str(name): str(version) for name, version in index["versions"].items()}
        self.given, self.outputs = self._by_path(index["given"]), self._by_path(index["outputs"])
        self.tape = Tape(self._scope(index["scope"]), float(index["epsilon"]))

    @classmethod
    def of(cls, version: Version) -> "Recording":
        taper = _WholeTaper()
        arrays, (scope, epsilon) = taper.arrays, version.tape(taper)
        lines: dict[tuple[str, tuple[Frame, ...]], int] = {}

        def listed(scope: Scope) -> dict[str, Any]:
            entries = [
                [
                    lines.setdefault((e.name, e.frames()), len(lines)),
                    *map(arrays.number, [e.result, *e.operands]),
                ]
                for e in scope.entries
            ]
            loops = [
                {
                    "is_while": loop.is_while,
                    "operands": list(map(arrays.number, loop.operands)),
                    "n_carry": loop.n_carry,
                    "position": loop.position,
                    "iterations": list(map(listed, loop.iterations())),
                }
                for loop in scope.loops
            ]
            ins, outs = (list(map(arrays.number, each)) for each in (scope.ins, scope.outs))
            return {"ins": ins, "entries": entries, "loops": loops, "outs": outs}

        index = {"format_version": FORMAT_VERSION, "versions": version.packages(), "epsilon": epsilon}
        index["call"], index["scope"] = arguments.as_data(version.arguments, arrays.store), listed(scope)
        for name, by_path in (("given", version.given), ("outputs", version.outputs)):
            index[name] = {path: arrays.store(x) for path, x in by_path.items()}
        index["lines"] = [[name, list(map(_portable, frames))] for name, frames in lines]
        return cls(index | {"arrays": arrays.table}, bytes(arrays.numbers))

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "Recording":
        file = Path(path).expanduser()
        try:
            contents = file.read_bytes()
        except OSError as error:
            raise RecordingError(f"Cannot read the recording {file}: {error.strerror}.") from error
        # A zip begins with its first member's name, so even a truncated one can be told from a foreign file.
        if not (contents.startswith(b"PK") and _INDEX.encode() in contents[:100]):
            what = "is not a recording" if len(contents) > 100 else "is truncated, or is not a recording"
            raise RecordingError(f"{file} {what}.", "`js.record(fn, *args).save(path)` makes one.")
        try:
            with zipfile.ZipFile(io.BytesIO(contents)) as archive:
                if max(member.file_size for member in archive.filelist) > 2 * MOST_BYTES:
                    raise ValueError("it is larger than any recording")
                index = json.loads(archive.read(_INDEX))
                if index["format_version"] == FORMAT_VERSION:
                    return cls(index, archive.read(_NUMBERS), str(path))
        except Exception as error:  # zipfile, lzma, json and NumPy each have their own
            raise RecordingError(f"The recording {file} is truncated or damaged ({error}).") from error
        raise RecordingError(
            f"{file} has format_version {index['format_version']}, and this release reads {FORMAT_VERSION}.",
            "Upgrade jaxrl-sentinel.",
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
        draft = file.with_name(f"{file.name}.{os.getpid()}.partial")
        members = {_INDEX: json.dumps(self._index, separators=(",", ":")).encode(), _NUMBERS: self._numbers}
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            with zipfile.ZipFile(draft, "w") as archive:
                for name, contents in members.items():
                    archive.writestr(zipfile.ZipInfo(name), contents, zipfile.ZIP_LZMA)
            draft.replace(file)
        except OSError as error:
            with contextlib.suppress(OSError):
                draft.unlink()
            raise ValueError(f"Cannot write {file}: {error.strerror}: {error.filename}.") from error
        return file

    def has_the_values_of(self, other: "Recording") -> bool:
        """Whether the two differ at most in their lines and versions."""
        paths = [(list(each.given), list(each.outputs)) for each in (self, other)]
        keys = [[(known.key, known.x.shape) for known in each._known] for each in (self, other)]
        return (
            paths[0] == paths[1] and keys[0] == keys[1] and self._index["outputs"] == other._index["outputs"]
        )

    def require_signature(self, args: tuple[PyTree, ...], kwargs: dict[str, PyTree]) -> None:
        (_, positional), (_, keys, _) = self._index["call"][1]
        then, now = (len(positional), sorted(key for _, key in keys)), (len(args), sorted(kwargs))
        if then != now:
            forms = (
                f"fn({', '.join(['_'] * count + [f'{key}=_' for key in keys])})"
                for count, keys in (then, now)
            )
            raise RecordingError(f"{self.name} is of a call {', and not '.join(forms)}.")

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

    def _scope(self, data: dict[str, Any]) -> Scope:
        def known(numbers: list[int]) -> list[Known]:
            return [self._known[number] for number in numbers]

        loops: list[OldLoop] = []
        entries = [
            Entry(self._names[line], self._frames[line], known(operands), self._known[result])
            for line, result, *operands in data["entries"]
        ]
        for loop in data["loops"]:
            scopes = [self._scope(each) for each in loop["iterations"]]
            loops.append(
                KeptLoop(
                    loop["is_while"],
                    len(scopes),
                    loop["n_carry"],
                    known(loop["operands"]),
                    loop["position"],
                    scopes,
                )
            )
        return Scope(known(data["ins"]), entries, loops, known(data["outs"]))


def _array(numbers: bytes, dtype: str, shape: list[int], offset: int) -> np.ndarray:
    return np.frombuffer(numbers, jnp.dtype(dtype), math.prod(shape), offset).reshape(shape)


def _frames(data: list[list[Any]]) -> Callable[[], tuple[Frame, ...]]:
    frames = tuple(
        Frame(str(file), int(line), str(function), str(code)) for file, line, function, code in data
    )
    return lambda: frames


def _portable(frame: Frame) -> tuple[str, int, str, str]:
    """Without the folders of this machine."""
    file = Path(frame.position.rpartition(":")[0])
    if frame.library_path:
        file = "site-packages" / frame.library_path
    return file.name if file.is_absolute() else file.as_posix(), frame.line, frame.function, frame.code
