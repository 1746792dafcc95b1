"""The `jaxrl-sentinel` command: its entry point, and what each way of ending means for the exit status."""

import contextlib
import multiprocessing
import os
import signal
import sys
import warnings
from collections.abc import Sequence

from jaxrl_sentinel.cli import signals, streams
from jaxrl_sentinel.errors import NoLegalAction, TrainingStalled, UsageError

FINISHED, BAD_INPUT, FAULT, STALL = 0, 2, 3, 4


def main(arguments: Sequence[str] | None = None) -> int:
    """Without `arguments` it is the process's own command, and may end the process."""
    # XLA reads this when JAX is imported, and would otherwise log about CPU features on every cache hit.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    owns_process = arguments is None
    if owns_process:
        streams.make_forgiving()
        signals.enforce()
        # JAX says this for every program on a full disk, of which the run gives one message.
        warnings.filterwarnings(
            "ignore", "Error writing persistent compilation cache.*(space|quota|too large)"
        )
    try:
        with signals.as_interrupts():
            return _run(sys.argv[1:] if arguments is None else arguments, owns_process)
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        return BAD_INPUT
    except NoLegalAction as fault:  # in `eval`
        print(fault, file=sys.stderr)
        return FAULT
    except TrainingStalled as stall:
        print(stall, *getattr(stall, "__notes__", ()), sep="\n", file=sys.stderr, flush=True)
        if owns_process and (stall.abrupt or multiprocessing.active_children()):
            signals.leave(STALL)
        return STALL
    except KeyboardInterrupt as stop:
        status = 128 + (stop.args[0] if isinstance(stop, signals.Stopped) else signal.SIGINT)
        return signals.leave(status) if owns_process else status


def _run(words: Sequence[str], owns_process: bool) -> int:
    try:
        from jaxrl_sentinel.cli import commands, parser

        command, options = parser.parse(words)  # which imports the algorithms, for their flags
    except Exception as error:
        if "doctor" not in words[:1] or isinstance(error, UsageError):
            raise
        from jaxrl_sentinel import installation

        print(installation.versions(), installation.unimportable(error), sep="\n")
        return FAULT
    is_for_a_program = options["json"] or options.get("dry_run")
    with streams.only_results(owns_process) if is_for_a_program else contextlib.nullcontext():
        return FINISHED if commands.COMMANDS[command](**options) else FAULT
