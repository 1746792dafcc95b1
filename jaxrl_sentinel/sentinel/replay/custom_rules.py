"""Finds the lines of a `custom_vjp` or `custom_jvp` rule.

JAX may record what such a rule computes under the line that calls the function. Tracing again, with that
turned off, gives the same program with the rule's own lines.
"""

import contextlib
import dataclasses
from collections.abc import Iterator

import jax

from jaxrl_sentinel import upstream
from jaxrl_sentinel.sentinel.replay.program import Block
from jaxrl_sentinel.sentinel.replay.source import Site

_again = jax.make_user_context(default_value=False)  # which keeps `jit` from reusing an earlier trace


def hides_a_rule(site: Site) -> bool:
    """Whether the expression at `site` is the call of a function with a custom derivative."""
    files = [file.name for file in site.jax_files() if file.name != "traceback_util.py"]
    return files[:1] == ["custom_derivatives.py"] or (
        site.expression() is None and "custom_derivatives.py" in files
    )


@contextlib.contextmanager
def recorded() -> Iterator[None]:
    """What is traced within this context has the lines of its rules."""
    with _again(True), upstream.lines_of_custom_rules():
        yield


def copy_sites(source: Block, target: Block) -> None:
    """Gives `target` the sites that `source` has in rules. Both are the same function, traced twice."""
    if [op.name for op in source.walk()] == [op.name for op in target.walk()]:
        for new, old in zip(source.walk(), target.walk(), strict=True):
            if new.site.expression() != old.site.expression() and hides_a_rule(old.site):
                old.site = dataclasses.replace(new.site, call=old.site)
