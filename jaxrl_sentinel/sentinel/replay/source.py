"""Finds the lines of source that traced an equation."""

import contextlib
import dataclasses
import itertools
import linecache
import os
from collections.abc import Iterator
from pathlib import Path
from types import CodeType

import jax
from jax.extend.core import Jaxpr, JaxprEqn

from jaxrl_sentinel.sentinel.replay import jaxprs

_JAX, _SENTINEL = (f"{folder}{os.sep}" for folder in (Path(jax.__file__).parent, Path(__file__).parents[1]))
_HIDDEN = (_JAX, _SENTINEL, contextlib.__file__)


@dataclasses.dataclass(frozen=True)
class Frame:
    """One line of a call stack."""

    file: str
    line: int
    function: str
    code: str


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Site:
    """Where an operation comes from: its equation, and the equations that enclose it."""

    eqn: JaxprEqn
    parent: "Site | None"
    backward: bool  # whether it belongs to a backward pass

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
        frames = [_frame(*call) for eqn in self.outwards() for call in _own_calls(eqn)]
        # A derivative rule can repeat the stack of the call that it belongs to.
        return tuple(dict.fromkeys(frames))

    def expression(self) -> tuple[CodeType, int] | None:
        """Identifies the innermost expression, outside JAX, that staged this equation."""
        return next((call for eqn in self.outwards() for call in _own_calls(eqn)), None)

    def jax_functions(self) -> set[str]:
        """The jitted JAX functions, such as "norm", that lie between this equation and that expression."""
        names = set()
        for eqn in self.outwards():
            if eqn is not self.eqn and eqn.primitive.name == "jit":
                names.add(eqn.params["name"].lstrip("_"))
            if _own_calls(eqn):
                break
        return names

    def is_in_scipy_or_linalg(self) -> bool:
        """Whether that expression called into `jax.scipy` or `jax.numpy.linalg` to stage this equation."""
        files = (code.co_filename for eqn in self.outwards() for code, _ in jaxprs.call_stack(eqn))
        inside_jax = itertools.takewhile(lambda file: file.startswith(_JAX), files)
        return any(
            {"scipy", "linalg.py"}.intersection(Path(file).relative_to(_JAX).parts) for file in inside_jax
        )

    def loop_depth(self) -> int:
        return sum(eqn.primitive.name in ("scan", "while") for eqn in list(self.outwards())[1:])


def primitives_of_expression(site: Site, jaxpr: Jaxpr) -> set[str]:
    """The names of all primitives that the source expression at `site` traced.

    A fault in the derivative of `arccos` lies in an `rsqrt`. The `acos` in this set shows what was written.
    """
    expression, names, pending = site.expression(), set(), [jaxpr]
    seen: set[int] = set()
    while pending:
        for eqn in pending.pop().eqns:
            if _own_calls(eqn)[:1] == [expression]:
                names.add(eqn.primitive.name)
            inner = [body for body in jaxprs.inner_jaxprs(eqn) if id(body) not in seen]
            seen.update(map(id, inner))
            pending += inner
    return names


def _own_calls(eqn: JaxprEqn) -> list[tuple[CodeType, int]]:
    return [call for call in jaxprs.call_stack(eqn) if not call[0].co_filename.startswith(_HIDDEN)]


def _frame(code: CodeType, offset: int) -> Frame:
    line = next((line for start, end, line in code.co_lines() if start <= offset < end and line), 0)
    return Frame(code.co_filename, line, code.co_name, linecache.getline(code.co_filename, line).strip())
