"""Finds the lines of source that traced an equation."""

import ast
import contextlib
import dataclasses
import itertools
import linecache
import os
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import CodeType

import jax
from jax.extend.core import Jaxpr, JaxprEqn

from jaxrl_sentinel import background, jaxprs, upstream

_JAX, _SENTINEL = (f"{folder}{os.sep}" for folder in (Path(jax.__file__).parent, Path(__file__).parents[1]))
_HIDDEN = (
    _JAX,
    _SENTINEL,
    contextlib.__file__,
    threading.__file__,
    background.__file__,
    jaxprs.__file__,
    upstream.__file__,
)
_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}


@dataclasses.dataclass(frozen=True)
class Frame:
    """One line of a call stack."""

    file: str
    line: int
    function: str
    code: str

    @classmethod
    def at(cls, code: CodeType, line: int) -> "Frame":
        return cls(code.co_filename, line, code.co_name, linecache.getline(code.co_filename, line).strip())

    @property
    def library_path(self) -> Path | None:
        """The path within its installed package, if the file is in one."""
        parts = Path(self.file).parts
        return next((Path(*parts[i + 1 :]) for i, part in enumerate(parts) if part in _PACKAGE_FOLDERS), None)

    @property
    def position(self) -> str:
        """As in "file.py:12", with the path as short as it can be."""
        path = Path(self.file)
        nearby = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
        return f"{self.library_path or nearby}:{self.line}"


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Site:
    """Where an operation comes from: its equation, and the equations that enclose it."""

    eqn: JaxprEqn
    parent: "Site | None"
    backward: bool  # whether it belongs to a backward pass
    call: "Site | None" = None  # in a custom derivative rule, the call that the rule belongs to

    @classmethod
    def of(cls, eqn: JaxprEqn, parent: "Site | None") -> "Site":
        return cls(eqn, parent, jaxprs.is_transposed(eqn, parent is not None and parent.backward))

    def outwards(self) -> Iterator[JaxprEqn]:
        site: Site | None = self
        while site is not None:
            yield site.eqn
            site = site.parent

    def frames(self) -> tuple[Frame, ...]:
        """The call stack, innermost first, without JAX's own files."""
        frames = [Frame.at(code, line_at(code, offset)) for code, offset in self.stack()]
        # A derivative rule can repeat the stack of the call that it belongs to.
        return tuple(dict.fromkeys([*frames, *(self.call.frames() if self.call else ())]))

    def expression(self) -> tuple[CodeType, int] | None:
        """Identifies the innermost expression, outside JAX, that staged this equation."""
        return next((call for eqn in self.outwards() for call in _own_calls(eqn)), None)

    def stack(self) -> tuple[tuple[CodeType, int], ...]:
        """Identifies that expression with its callers. It is the same in each round of a Python loop."""
        return tuple(call for eqn in self.outwards() for call in _own_calls(eqn))

    def written(self) -> ast.expr | None:
        """That expression as it is written, if its source can be read."""
        expression = self.expression()
        if expression is None:
            return None
        code, offset = expression
        first, last, start, end = next(itertools.islice(code.co_positions(), offset // 2, None))
        if first is None or last is None:
            return None
        lines = [linecache.getline(code.co_filename, n).encode() for n in range(first, last + 1)]
        try:
            return ast.parse(b"(%b)" % b"".join([*lines[:-1], lines[-1][:end]])[start:], mode="eval").body
        except (SyntaxError, ValueError):
            return None

    def jax_functions(self) -> set[str]:
        """The jitted JAX functions, such as "norm", that lie between this equation and that expression."""
        return {call.lstrip("_") for call in self._inside_jax() if isinstance(call, str)}

    def routines(self) -> list[str]:
        """All of JAX's functions between the two, jitted or not, outermost first."""
        names = [call if isinstance(call, str) else call.co_name for call in self._inside_jax()]
        return [name.lstrip("_") for name in reversed(names)]

    def jax_files(self) -> list[Path]:
        """Likewise, their files within JAX. A jitted function may be missing."""
        codes = [call for call in self._inside_jax() if isinstance(call, CodeType)]
        return [Path(code.co_filename).relative_to(_JAX) for code in reversed(codes)]

    def is_in_scipy_or_linalg(self) -> bool:
        """Whether that expression called into `jax.scipy` or `jax.numpy.linalg` to stage this equation."""
        return any({"scipy", "linalg.py"}.intersection(file.parts) for file in self.jax_files())

    def _inside_jax(self) -> Iterator[CodeType | str]:
        """From this equation out to that expression: JAX's frames, and the name of each `jit`."""
        for eqn in self.outwards():
            if eqn is not self.eqn and eqn.primitive.name == "jit":
                yield eqn.params["name"]
            for code, _ in jaxprs.call_stack(eqn):
                if not code.co_filename.startswith(_HIDDEN):
                    return
                if code.co_filename.startswith(_JAX):
                    yield code

    def loop_depth(self) -> int:
        return len(self._loops())

    def loops(self) -> tuple[Frame | None, ...]:
        """The line of each enclosing loop, outermost first."""
        expressions = (site.expression() for site in reversed(self._loops()))
        return tuple(call and Frame.at(call[0], line_at(*call)) for call in expressions)

    def _loops(self) -> list["Site"]:
        if self.parent is None:
            return []
        is_loop = self.parent.eqn.primitive.name in ("scan", "while")
        return [self.parent, *self.parent._loops()] if is_loop else self.parent._loops()

    def vmaps(self) -> list[tuple["Vmap", JaxprEqn]]:
        """Each enclosing `vmap`, outermost first, with the equation that it staged: this one, or a call."""
        found: list[tuple[Vmap, JaxprEqn]] = []
        inside: list[tuple[CodeType, int]] = []
        for eqn in self.outwards():
            vmaps = vmaps_in(jaxprs.call_stack(eqn), inside)
            inside += _own_calls(eqn)
            # An equation that was staged before it was mapped keeps its first call stack.
            unseen = sum(entry.name == "vmap" for entry in eqn.source_info.name_stack.stack) - len(vmaps)
            vmaps += [_defined_at(inside[-1][0] if inside else None)] * unseen
            found += [(vmap, eqn) for vmap in vmaps]
        return found[::-1]


@dataclasses.dataclass(frozen=True)
class Vmap:
    """`frame` is the line that calls the mapped function. Right under a `jit`, it is the definition."""

    function: str | None
    frame: Frame | None
    is_jaxs_own: bool = False  # as that of `jacfwd` is


def _defined_at(mapped: CodeType | None) -> Vmap:
    return Vmap(mapped.co_name, Frame.at(mapped, mapped.co_firstlineno)) if mapped else Vmap(None, None)


def vmaps_in(
    stack: Sequence[tuple[CodeType, int]], inside: Sequence[tuple[CodeType, int]] = ()
) -> list[Vmap]:
    """Those on a call stack, innermost first. `inside` has the calls within its innermost frame."""
    stack = [call for call in stack if not call[0].co_filename.endswith("traceback_util.py")]
    found, mapped = [], inside[-1][0] if inside else None
    for i, (code, _) in enumerate(stack):
        if not code.co_filename.startswith(_HIDDEN):
            mapped = code
        elif code.co_name == "vmap_f":
            vmap, callers = _defined_at(mapped), stack[i + 1 :]
            own = next((call for call in callers if not call[0].co_filename.startswith(_HIDDEN)), None)
            is_jaxs_own = any(
                x.co_name == "jacfun" or "vectorize.py" in x.co_filename for x, _ in callers[:1]
            )
            found.append(
                Vmap(vmap.function, Frame.at(own[0], line_at(*own)) if own else vmap.frame, is_jaxs_own)
            )
    return found


def primitives_of_expression(site: Site, jaxpr: Jaxpr) -> set[str]:
    """The names of all primitives that the source expression at `site` traced.

    A fault in the derivative of `arccos` lies in an `rsqrt`. The `acos` in this set shows what was written.
    """
    expression = site.expression()
    return {eqn.primitive.name for eqn in jaxprs.equations(jaxpr) if _own_calls(eqn)[:1] == [expression]}


def _own_calls(eqn: JaxprEqn) -> list[tuple[CodeType, int]]:
    return [call for call in jaxprs.call_stack(eqn) if not call[0].co_filename.startswith(_HIDDEN)]


def line_at(code: CodeType, offset: int) -> int:
    return next((line for start, end, line in code.co_lines() if start <= offset < end and line), 0)
