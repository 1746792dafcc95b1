"""Orbax's checkpointer, set up for arrays that are whole and on the host, and kept quiet."""

import contextlib
import logging
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from absl import logging as absl_logging

from jaxrl_sentinel import upstream


@contextlib.contextmanager
def checkpointer(saving: bool = False) -> Iterator[Any]:
    with _orbax_quiet(), contextlib.ExitStack() as stack:
        import orbax.checkpoint as ocp  # takes seconds, which a usage error should not wait for

        # The arrays are whole and on the host by now, so the other processes need not take part.
        me = jax.process_index()
        if saving and jax.process_count() > 1 and (me != 0 or not jax.distributed.is_initialized()):
            stack.enter_context(upstream.orbax_as_only_process())
            me = 0
        alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
        # The default OCDBT layout silently writes an unreadable checkpoint under a path with brackets in it.
        # Zarr 2 keeps its metadata in dot files, which many ways of copying a folder leave out.
        handler = ocp.PyTreeCheckpointHandler(use_ocdbt=False, use_zarr3=True, multiprocessing_options=alone)
        yield ocp.Checkpointer(handler, multiprocessing_options=alone)


@contextlib.contextmanager
def _orbax_quiet() -> Iterator[None]:
    """Drops what Orbax logs within the block, since its failures reach us as exceptions."""

    def not_orbax(record: logging.LogRecord) -> bool:
        return "orbax" not in Path(record.pathname).parts

    # While the root logger has no handler, absl gives it one, and a later `logging.basicConfig` does nothing.
    logger, stand_in = absl_logging.get_absl_logger(), logging.NullHandler()
    logger.addFilter(not_orbax)
    logging.root.addHandler(stand_in)
    if not isinstance(hook := sys.unraisablehook, _WithoutLateErrors):
        sys.unraisablehook = _WithoutLateErrors(hook)
    try:
        yield
        sys.unraisablehook = hook  # after a failure it has to stay, for those that are still under way
    finally:
        logging.root.removeHandler(stand_in)
        logger.removeFilter(not_orbax)


class _WithoutLateErrors:
    """Once one of Orbax's reads or writes has failed, each of the others ends with a traceback of its own."""

    def __init__(self, hook: Any) -> None:
        self._hook = hook

    def __call__(self, report: Any) -> None:
        if (report.exc_type, str(report.exc_value)) != (RuntimeError, "Event loop is closed"):
            self._hook(report)
