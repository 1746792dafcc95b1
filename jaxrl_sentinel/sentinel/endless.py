"""Tells a `while` loop that never ends from a program that is only slow, and names the loop.

Nothing can stop a compiled loop, and the thread that runs it hears no Ctrl-C. So it gets a thread of its own.
"""

import math
import os
import threading
from collections.abc import Callable, Iterator

from jax.extend.core import JaxprEqn

from jaxrl_sentinel import jaxprs, upstream
from jaxrl_sentinel.background import Background, Result
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.jaxprs import Closed
from jaxrl_sentinel.sentinel.replay.context import tool_name
from jaxrl_sentinel.sentinel.replay.source import Site

PATIENCE = "JAXRL_SENTINEL_PATIENCE"
"""The environment variable with the seconds that any program with a `while` loop gets."""
_ROUNDS = 100
_SECONDS_AN_OPERATION, _SECONDS_A_NUMBER, _SECONDS_A_PRODUCT = 1e-5, 2e-8, 1e-9
"""About ten times what one CPU core takes."""


def patience() -> float:
    try:
        return float(os.getenv(PATIENCE, "60"))
    except ValueError:
        raise UsageError(f"{PATIENCE} must be a number of seconds, not {os.environ[PATIENCE]!r}.") from None


def allowance(closed: Closed, batch: int = 1) -> float:
    """Seconds within which the program, mapped over a `batch`, surely ends if no loop passes 100 rounds."""
    return sum(_allowance(eqn, batch) for eqn in jaxprs.split(closed)[0].eqns)


def describe_loops(*programs: Closed) -> str:
    """The source lines of their `while` loops, or nothing if they have none."""
    distinct = {id(closed): closed for closed in programs}.values()
    frames = (next(iter(site.frames()), None) for closed in distinct for site in _loops(closed, None))
    lines = dict.fromkeys(f"  {x.position}: {x.code}" if x else "  inside JAX" for x in frames)
    return "\n".join(["One of these while loops may never end:", *lines]) if lines else ""


def finished(run: Callable[[], Result], trace: Callable[[], Closed]) -> Result:
    """`run()`, unless it stands in one call for far longer than the program from `trace()` should take."""
    if threading.current_thread() is not threading.main_thread():
        return run()
    with upstream.compiling_threads() as compiling:
        work = Background("the function", run, daemon=True)

        def instruction() -> object:
            frame = work.frame()
            return object() if frame is None or work.thread.ident in compiling else (frame, frame.f_lasti)

        limit, loops = patience(), None
        for still in work.waiting(progress=instruction):
            if still > limit and loops is None:
                loops, more = _suspects(trace)
                limit += more
            if still > limit:
                raise TimeoutError(
                    f"{tool_name()} has stalled: the function has run for {still:.0f} s, and goes on until "
                    f"this process ends. If it is only slow, set {PATIENCE} to more seconds. {loops}"
                )
    return work.result()


def _suspects(trace: Callable[[], Closed]) -> tuple[str, float]:
    try:
        program = trace()
    except TypeError:
        return "", math.inf
    loops = describe_loops(program)
    return loops, allowance(program) if loops else math.inf


def _loops(closed: Closed, parent: Site | None) -> Iterator[Site]:
    for eqn in jaxprs.split(closed)[0].eqns:
        if eqn.primitive.name == "while":
            yield Site.of(eqn, parent)
        for inner in jaxprs.inner_jaxprs(eqn):
            yield from _loops(inner, Site.of(eqn, parent))


def _allowance(eqn: JaxprEqn, batch: int) -> float:
    inner = list(jaxprs.inner_jaxprs(eqn))
    if inner:
        name = eqn.primitive.name
        rounds = eqn.params["length"] if name == "scan" else _ROUNDS if name == "while" else 1
        batch *= eqn.params["mesh"].size if name == "shard_map" else 1
        return rounds * sum(allowance(body, batch) for body in inner)
    sizes = [getattr(x.aval, "size", 0) for x in (*eqn.invars, *eqn.outvars)]
    is_product = eqn.primitive.name in ("dot_general", "conv_general_dilated")
    products = math.sqrt(math.prod(sizes)) if is_product else 0  # exact for two matrices
    return _SECONDS_AN_OPERATION + batch * (
        _SECONDS_A_NUMBER * max(sizes, default=0) + _SECONDS_A_PRODUCT * products
    )
