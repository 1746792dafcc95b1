"""Finds what `jit` freezes: NumPy's and Python's random numbers, and state that is kept on `self`.

Python code runs once, while it is traced. So the environment is traced again, to see whether the program or
the Python objects behind it have changed.
"""

import collections
import contextlib
import copy
import itertools
import pickle
import random
import re
import sys
import traceback
import types
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.jaxprs import Closed
from jaxrl_sentinel.sentinel.logic import program
from jaxrl_sentinel.sentinel.logic.report import Finding, Origin
from jaxrl_sentinel.sentinel.logic.traces import Flow
from jaxrl_sentinel.sentinel.replay.program import Block, Op, Var
from jaxrl_sentinel.sentinel.replay.source import Frame
from jaxrl_sentinel.sentinel.report import MOST_SHOWN

_MOST_VALUES, _MOST_ELEMENTS = 3000, 1 << 14
_NEW = sys.maxsize  # a key that nothing has, so that an empty holder is known too
_LATER = 1_000_000  # added to a counter, to see whether the program reads it
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
USE_THE_STATE = "Keep it in the state that `reset` and `step` return."
_traces = itertools.count()


class _Slot(NamedTuple):
    """An attribute, or an item of a list or a dictionary."""

    holder: Any
    key: Any

    def get(self) -> Any:
        try:
            return self.holder[self.key]
        except LookupError:
            return None


class Memory:
    """The Python values that an environment can change: its attributes, and random generators."""

    def __init__(self, owner: object) -> None:
        self._owner, self.slots = owner, dict(_slots(owner))
        self._prints = {path: _fingerprint(slot.get()) for path, slot in self.slots.items()}
        holders = {id(slot.holder): slot.holder for slot in self.slots.values()}.values()
        self._contents: list[tuple[Any, Any]] = [
            (x, copy.copy(x)) for x in holders if isinstance(x, dict | list | collections.deque)
        ]

    def changes(self) -> dict[str, _Slot]:
        """What has changed since, by path."""
        now = dict(_slots(self._owner))
        return {
            path: slot for path, slot in now.items() if _fingerprint(slot.get()) != self._prints.get(path)
        }

    def restore(self) -> None:
        """Puts the attributes back, so that none is left holding a tracer."""
        for holder, contents in self._contents if self.changes() else ():
            if not isinstance(holder, dict):
                holder.clear()
                holder.extend(contents)
            else:
                holder.update(contents)
                for key in holder.keys() - contents.keys():
                    del holder[key]


def _slots(owner: object) -> Iterator[tuple[str, _Slot]]:
    """The nearest first. An environment inside a wrapper is a `self` too."""
    # Each module's functions are methods of one hidden generator.
    for path, function in {"np.random": np.random.uniform, "random": random.uniform}.items():
        yield path, _Slot((getattr(function, "__self__", None),), 0)
    pending, seen, count = collections.deque([("self", owner)]), {id(owner)}, 0
    while pending and count < _MOST_VALUES:
        for path, slot in itertools.islice(_contents(*pending.popleft()), _MOST_VALUES // 10):
            yield path, slot
            count, value = count + 1, slot.get()
            if id(value) not in seen:
                seen.add(id(value))
                pending.append((path, value))


def _contents(path: str, x: object) -> Iterator[tuple[str, _Slot]]:
    if isinstance(x, dict | list | collections.deque):
        yield f"{path}[...]", _Slot(x, _NEW)
        for key in list(x) if isinstance(x, dict) else range(len(x)):
            yield f"{path}[{key!r}]", _Slot(x, key)
        return
    is_opaque = isinstance(x, (types.ModuleType, type, jax.Array, jax.core.Tracer, *_GENERATORS))
    is_opaque |= callable(x) and not hasattr(type(x), "step")
    if is_opaque or type(x).__module__.startswith(("jax.", "logging")) or not hasattr(x, "__dict__"):
        return
    yield from ((f"{path}.{name}", _Slot(vars(x), name)) for name in [_NEW, *vars(x)])
    for kind in type(x).__mro__ if hasattr(type(x), "step") else ():
        for name, value in vars(kind).items():
            if isinstance(value, (int, float, list, dict, *_GENERATORS)) and not name.startswith("__"):
                yield f"{kind.__name__}.{name}", _Slot(vars(kind), name)
        names = getattr(sys.modules.get(kind.__module__), "__dict__", {})
        yield from ((name, _Slot((x,), 0)) for name, x in list(names.items()) if isinstance(x, _GENERATORS))


def _fingerprint(value: object) -> object:
    if isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom):
        return pickle.dumps(value)
    if isinstance(value, np.ndarray) and value.size <= _MOST_ELEMENTS:
        return value.tobytes()
    if isinstance(value, int | float | str | np.generic):
        return repr(value)
    return len(value) if isinstance(value, list | dict | set | collections.deque) else id(value)


class LeakedTracer(UsageError):
    """An environment cannot be traced, because it keeps an array on `self`."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(f"The environment cannot be traced.\n{finding}")
        self.finding = finding


def first_tracing(owner: object, trace: Callable[[], Iterable[jax.stages.Traced]]) -> set[str]:
    """Calls `trace`, and returns the paths of the Python values that it changed."""
    memory = Memory(owner)
    traces, changed = trace(), memory.changes()
    leaked = [path for path, slot in changed.items() if isinstance(slot.get(), jax.core.Tracer)]
    for traced in traces if leaked else ():
        # JAX makes the tracer of another program a further input, for which there will be no argument.
        if len(traced.jaxpr.in_avals) > len(jax.tree.leaves(traced.args_info)):
            block = program.build(traced.jaxpr)
            reader = next((op for op in block.ops if block.ins[0] in op.ins), None)
            memory.restore()
            raise LeakedTracer(_kept_on_self(leaked, Origin.of(reader) if reader else Origin(())))
    return set(changed)


def impurities(flow: Flow, changed_before: Collection[str]) -> Iterator[Finding]:
    """`changed_before` is from `first_tracing`."""
    memory = Memory(flow.traces.owner)
    try:
        yield from list(_impurities(flow, memory, changed_before))
    finally:
        memory.restore()


def _impurities(flow: Flow, memory: Memory, changed_before: Collection[str]) -> Iterator[Finding]:
    difference = _difference(flow)
    changed = memory.changes()
    generators = {path: slot for path, slot in changed.items() if isinstance(slot.get(), _GENERATORS)}
    if generators:
        for path, slot in generators.items():
            yield _frozen_numbers(f"`{path}`", _line_that_changes(flow, [slot]) or difference or Origin(()))
        return
    changed |= {path: memory.slots[path] for path in changed_before if path in memory.slots}
    changed = {path: slot for path, slot in changed.items() if not isinstance(slot.get(), _GENERATORS)}
    if difference is None:  # so far: a counter may be compared with a limit that it has yet to reach
        changed = {path: slot for path, slot in changed.items() if _is_read(flow, slot)}
    if changed:
        yield _kept_on_self(
            list(changed), _line_that_changes(flow, changed.values()) or difference or Origin(())
        )
    elif difference is not None:
        yield _frozen_numbers("Python or NumPy", _line_that_changes(flow, []) or difference)


def _is_read(flow: Flow, slot: _Slot) -> bool:
    value = slot.get()
    if isinstance(value, bool) or not (isinstance(value, int | float) and isinstance(slot.holder, dict)):
        return False
    for later in (value + _LATER, value - _LATER):
        slot.holder[slot.key] = later
        if _difference(flow) is not None:
            return True
    slot.holder[slot.key] = value
    return False


def _retraced(function: Callable[..., PyTree], traced: jax.stages.Traced) -> Closed:
    """An axis with a new name makes every `jit` inside miss its cache, and run its Python again."""
    arguments = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), traced.args_info[0])
    return jax.make_jaxpr(function, axis_env=[(f"trace {next(_traces)}", 1)])(*arguments)


def _difference(flow: Flow) -> Origin | None:
    """Where a new trace first differs from the one that training would use."""
    traces, (reset, step) = flow.traces, flow.traces.functions
    for name, function, traced, old in [
        ("step", step, traces.step, flow.step),
        ("reset", reset, traces.reset, flow.reset),
    ]:
        end = traces.end_of(name)
        try:
            new = program.build(_retraced(function, traced))
        except (jax.errors.UnexpectedTracerError, jax.errors.ConcretizationTypeError):
            return end  # it reads the tracer that the last trace left
        for (op, before), (_, now) in zip(_summaries(old), _summaries(new), strict=False):
            if before != now:
                return Origin.of(op) if op else end
    return None


def _summaries(block: Block) -> Iterator[tuple[Op | None, object]]:
    def constants(variables: list[Var]) -> list[object]:
        return [var.shape if var.value is None else var.value.tobytes() for var in variables]

    for op in block.walk():
        starts = op.params.get("start_indices")  # a static index is a parameter
        yield op, (op.name, starts, constants(op.ins), [constants(inner.outs) for inner in op.blocks])
    yield None, constants(block.outs)


def _line_that_changes(flow: Flow, slots: Collection[_Slot]) -> Origin | None:
    """Traces once more, line by line. With no slots, it looks for a generator that the system seeds."""
    traces, found, last = flow.traces, list[Origin](), list[Origin]()
    before = [_fingerprint(slot.get()) for slot in slots]

    def follow(frame: types.FrameType, event: str, _: object) -> Any:
        seeds = not slots and frame.f_code.co_filename == random.__file__
        if not (seeds or flow.own.holds(frame.f_code)) or found:
            return None
        if seeds or [_fingerprint(slot.get()) for slot in slots] != before:
            found.extend(last)
        calls = traceback.walk_stack(frame.f_back if event == "return" else frame)
        inside = itertools.takewhile(lambda call: call[0].f_code is not _retraced.__code__, calls)
        last[:] = [Origin(tuple(Frame.at(x.f_code, line) for x, line in inside if flow.own.holds(x.f_code)))]
        return follow

    previous = sys.gettrace()
    sys.settrace(follow)
    try:
        for function, traced in zip(traces.functions, (traces.reset, traces.step), strict=True):
            with contextlib.suppress(jax.errors.UnexpectedTracerError):
                _retraced(function, traced)
    finally:
        sys.settrace(previous)
    return found[0] if found else None


def _frozen_numbers(source: str, origin: Origin) -> Finding:
    return Finding(
        "impure",
        f"A value comes from {source}, and differs each time that the Python code runs. Under `jit` it runs "
        "once, so every episode of every environment gets the same value.",
        origin,
        "Draw with `jax.random`, from the key that `reset` is given. For `step`, keep a key in the state.",
    )


def _kept_on_self(paths: Collection[str], origin: Origin) -> Finding:
    holders = dict.fromkeys(re.sub(r"\[\d+\]$", "", path) for path in paths)
    names = ", ".join(f"`{path}`" for path in list(holders)[:MOST_SHOWN])
    return Finding(
        "impure",
        f"The environment keeps state in {names}. Under `jit` the Python code runs once, so training never "
        "sees that state change.",
        origin,
        USE_THE_STATE,
    )
