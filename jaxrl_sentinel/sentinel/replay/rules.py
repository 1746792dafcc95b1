"""Gives the operations of a `custom_vjp` or `custom_jvp` rule their own lines.

JAX may record what such a rule computes under the line that calls the function. Tracing again, with that
turned off, gives the same program with the rule's own lines.
"""

import dataclasses
from collections.abc import Callable, Iterable

import jax

from jaxrl_sentinel import upstream
from jaxrl_sentinel.sentinel.replay.program import Block
from jaxrl_sentinel.sentinel.replay.source import Site

_again = jax.make_user_context(default_value=False)  # which keeps `jit` from reusing an earlier trace


def enter_custom_rules(program: Block, sites: Iterable[Site], build: Callable[[], Block]) -> None:
    """If one of these sites is in a rule, mends the program's. `build` traces and builds it again."""
    if not any(map(_hides_a_rule, sites)):
        return
    with _again(True), upstream.lines_of_custom_rules():
        traced = build()
    if [op.name for op in traced.walk()] == [op.name for op in program.walk()]:
        for new, old in zip(traced.walk(), program.walk(), strict=True):
            if new.site.expression() != old.site.expression() and _hides_a_rule(old.site):
                old.site = dataclasses.replace(new.site, call=old.site)


def _hides_a_rule(site: Site) -> bool:
    """Whether the expression at `site` is the call of a function with a custom derivative."""
    files = [file.name for file in site.jax_files() if file.name != "traceback_util.py"]
    return files[:1] == ["custom_derivatives.py"] or (
        site.expression() is None and "custom_derivatives.py" in files
    )
