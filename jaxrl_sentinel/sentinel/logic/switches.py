"""Tells work that a setting has switched off from work that is lost.

    if self.config.pushes:
        state = self.push(state)   # which reads state.info["push"]

With `pushes` off, the program is the same as if this code had been forgotten: `reset` draws a push, and
nothing reads it. Only the source shows the difference. It is read to keep quiet, and never to find a mistake.
"""

import ast
import functools
import inspect
import linecache
import re
from collections.abc import Iterator
from types import CodeType

from jaxrl_sentinel.sentinel.logic.traces import Flow
from jaxrl_sentinel.sentinel.replay.dependence import Dependence, union
from jaxrl_sentinel.sentinel.replay.program import Block, Op
from jaxrl_sentinel.sentinel.replay.source import line_at


class Switches:
    def __init__(self, flow: Flow) -> None:
        self._flow = flow

    def could_use(self, op: Op) -> bool:
        """Whether a branch that was not taken reads its result, as a variable or an entry of the state."""
        for code, offset in op.site.stack():
            read = {x.id for x in self._skipped.get(code, ()) if isinstance(x, ast.Name)}
            if read and not read.isdisjoint(_assigned(code, line_at(code, offset))):
                return True
        return bool(self._entries_read) and not self._entries_read.isdisjoint(self._entries_written(op))

    def _entries_written(self, op: Op) -> Iterator[str]:
        flow = self._flow
        for block, state in ((flow.reset, flow.start.state), (flow.step, flow.after.state)):
            marks = Dependence(
                block, [0] * len(block.ins), lambda x, ins: [union(ins) | (x is op)] * len(x.outs)
            )
            for path, var in zip(flow.paths, state, strict=True):
                yield from re.findall(r"\w+", path)[-1:] if marks[var] else ()

    @functools.cached_property
    def _methods(self) -> dict[str, CodeType]:
        traces = self._flow.traces
        members = [x for env in (traces.owner, traces.innermost) for x in inspect.getmembers(type(env))]
        codes = {name: getattr(inspect.unwrap(x), "__code__", None) for name, x in members if callable(x)}
        return {name: code for name, code in codes.items() if code and self._flow.own.holds(code)}

    @functools.cached_property
    def _skipped(self) -> dict[CodeType, list[ast.AST]]:
        """For each function, what is read in the branches that staged no operation."""
        calls = {call for block in (self._flow.reset, self._flow.step) for call in self._calls(block)}
        own = [(code, offset) for code, offset in calls if self._flow.own.holds(code)]
        ran = {(code.co_filename, line_at(code, offset)) for code, offset in own}
        codes = {code for code, _ in own} | set(self._methods.values())
        return {
            code: [
                node
                for choice in _nodes(code)
                if isinstance(choice, ast.If | ast.IfExp)
                for branch in (choice.body, choice.orelse)
                for part in (branch if isinstance(branch, list) else [branch])
                if isinstance(choice, ast.IfExp)  # whose line runs either way
                or not any((code.co_filename, line) in ran for line in _lines(branch))
                for node in ast.walk(part)
                if not isinstance(getattr(node, "ctx", None), ast.Store)
            ]
            for code in codes
        }

    def _calls(self, block: Block) -> Iterator[tuple[CodeType, int]]:
        for op in block.ops:
            yield from op.site.stack()
            for inner in op.blocks if op.blocks and self._flow.own.wrote(op) else ():
                yield from self._calls(inner)

    @functools.cached_property
    def _entries_read(self) -> set[str]:
        """The keys and attributes in those branches, and in the methods that they name."""
        names, pending = set[str](), [node for nodes in self._skipped.values() for node in nodes]
        while pending:
            node = pending.pop()
            name = node.attr if isinstance(node, ast.Attribute) else getattr(node, "value", None)
            if isinstance(name, str) and name not in names:
                names.add(name)
                pending += _nodes(self._methods[name]) if name in self._methods else []
        return names


def _lines(branch: list[ast.stmt] | ast.expr) -> range:
    parts: list[ast.stmt] | list[ast.expr] = branch if isinstance(branch, list) else [branch]
    return range(parts[0].lineno, (parts[-1].end_lineno or 0) + 1) if parts else range(0)


def _nodes(code: CodeType) -> list[ast.AST]:
    """Of a function's definition. There are none if its source cannot be read."""
    for node in _functions("".join(linecache.getlines(code.co_filename))):
        starts = [node.lineno, *(decorator.lineno for decorator in node.decorator_list)]
        if node.name == code.co_name and code.co_firstlineno in starts:
            return list(ast.walk(node))
    return []


@functools.lru_cache(maxsize=16)
def _functions(source: str) -> list[ast.FunctionDef]:
    try:
        return [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef)]
    except SyntaxError:  # the file has been edited since it was loaded
        return []


def assignment(code: CodeType, line: int) -> ast.Assign | None:
    """The one that this line is part of."""
    return next((x for x in _nodes(code) if isinstance(x, ast.Assign) and line in _lines([x])), None)


def _assigned(code: CodeType, line: int) -> list[str]:
    targets = getattr(assignment(code, line), "targets", [])
    return [x.id for target in targets for x in ast.walk(target) if isinstance(x, ast.Name)]
