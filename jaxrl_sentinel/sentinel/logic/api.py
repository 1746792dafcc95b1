"""Runs the checks: on any program for its keys, and on an environment for all eight kinds of mistake."""

import dataclasses
from collections.abc import Callable, Collection, Iterator

import jax
import numpy as np

from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.leaves import is_array, is_float, is_numeric
from jaxrl_sentinel.sentinel.logic import endings, keys, program, purity, wiring
from jaxrl_sentinel.sentinel.logic.lost_work import lost_work
from jaxrl_sentinel.sentinel.logic.reach import OUTPUT, Reach
from jaxrl_sentinel.sentinel.logic.report import Finding, LogicReport, all_but
from jaxrl_sentinel.sentinel.logic.shared_keys import shared_noise
from jaxrl_sentinel.sentinel.logic.traces import Flow, Traces
from jaxrl_sentinel.sentinel.replay.call import Call
from jaxrl_sentinel.sentinel.replay.context import replaying

_STEPS = 3
_HIDDEN = "Part of the state is hidden from the program. Check again once that is mended."


def check_keys(fn: Callable[..., PyTree], *args: PyTree, **kwargs: PyTree) -> LogicReport:
    """Finds the draws in `fn(*args)` that use a random key twice. It traces `fn`, and does not run it.

    That is two draws from one key, a key that a loop does not advance, and one key on every device for noise
    that meets the device's own data. Raw `PRNGKey`s count. To reuse a key on purpose, pass it through
    `jax.random.clone`.

    Args:
        fn: Any function that `jax.jit` could trace.
        *args: Its arguments. A `jax.ShapeDtypeStruct` can stand for an array.
        **kwargs: Its keyword arguments.

    Returns:
        A report whose `verdict` is "clean" or "found". Each of its `findings` has a `kind`, a `message`, an
        `origin` and a `remedy`.

    Raises:
        TypeError: `fn` cannot be traced.

    Example:
        >>> import jax
        >>> import jaxrl_sentinel as js
        >>> def start_and_goal(key):
        ...     return jax.random.uniform(key), jax.random.normal(key)
        >>> js.check_keys(start_and_goal, jax.random.PRNGKey(0)).findings[0].kind
        'key_reused'
    """
    with replaying("check_keys"):
        call = dataclasses.replace(Call.of(fn, args, kwargs), is_output=is_numeric)
        closed, arguments = call.trace(None, lambda x: is_array(x) or isinstance(x, jax.ShapeDtypeStruct))
        block = program.build(closed)
        inputs = zip(block.ins, arguments.values(), strict=True)
        given = {var: program.as_elements(x, var.dtype) for var, x in inputs if is_array(x)}
        reach, walk = Reach(), keys.Walk()
        reach.start(block)
        for var in block.outs:
            reach.add(var, OUTPUT)
        reach.spread(block)
        hashes = {var: x.astype(np.int64) for var, x in given.items() if not is_float(var.dtype)}
        walk.call(block, list(map(hashes.get, block.ins)))
        used = [draw for draw in walk.draws if reach.of(draw.op)]
        return LogicReport.of([*keys.reuses(used), *shared_noise(block, used, given)])


def check_traces(
    traces: Traces, changed: Collection[str], actions: wiring.Actions | None = None
) -> LogicReport:
    """Checks an environment. `changed` is from `first_tracing`.

    Without `actions`, it looks only for what the traces show, and compiles nothing.
    """
    with replaying("check_env"):
        flow = Flow(traces)
        can_end = actions is not None and flow.after.terminated.value is None
        compiled = endings.compiling(traces) if can_end else []
        findings = list(purity.impurities(flow, changed)) if changed or actions else []
        if any(finding.remedy == purity.USE_THE_STATE for finding in findings):
            return LogicReport.of(findings, all_but("impure"), _HIDDEN)
        findings += [*_reused_keys(flow), *lost_work(flow)]
        findings += wiring.cuts(flow, actions)
        if actions is not None and compiled:
            step, reset = (work.result() for work in compiled)
            findings += endings.early_endings(flow, step, reset, actions)
        return LogicReport.of(findings)


def _reused_keys(flow: Flow) -> Iterator[Finding]:
    walk, count = keys.Walk(), len(flow.paths)
    state = walk.call(flow.reset, [None])[:count]
    for _ in range(_STEPS):
        state = walk.call(flow.step, [*state, None])[:count]
    # A draw that is lost in a dropped update was meant to count, and will once that is mended.
    meant = Reach()
    for op in flow.operations():
        if program.is_update(op) and not flow.reach.of(op) and flow.own.wrote(op):
            meant.add(op.outs[0], OUTPUT)
    meant.spread(flow.reset)
    meant.spread(flow.step)
    return keys.reuses([draw for draw in walk.draws if flow.reach.of(draw.op) or meant.of(draw.op)])
