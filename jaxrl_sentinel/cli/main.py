"""The `jaxrl-sentinel` command: its entry point, and what each way of ending means for the exit status."""

import multiprocessing
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from jaxrl_sentinel.errors import TrainingStalled, UsageError

FINISHED, BAD_INPUT, FAULT, STALL = 0, 2, 3, 4


class _Terminated(KeyboardInterrupt):
    """SIGTERM, which is handled as Ctrl-C is."""


def main(arguments: Sequence[str] | None = None) -> int:
    # XLA reads this when JAX is imported, and would otherwise log about CPU features on every cache hit.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    previous = signal.signal(signal.SIGTERM, _terminate)
    try:
        words = sys.argv[1:] if arguments is None else arguments
        try:
            from jaxrl_sentinel.cli import commands, parser

            command, options = parser.parse(words)  # which imports the algorithms, for their flags
        except Exception as error:
            if "doctor" not in words[:1] or isinstance(error, UsageError):
                raise
            from jaxrl_sentinel.doctor import packages

            print(packages.versions(), packages.unimportable(error), sep="\n")
            return FAULT
        return FINISHED if commands.COMMANDS[command](**options) else FAULT
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        return BAD_INPUT
    except TrainingStalled as stall:
        print(stall, *getattr(stall, "__notes__", ()), sep="\n", file=sys.stderr, flush=True)
        if arguments is None:
            _leave_nothing_running(stall.abrupt)
        return STALL
    except KeyboardInterrupt as stop:
        return 128 + (signal.SIGTERM if isinstance(stop, _Terminated) else signal.SIGINT)
    finally:
        signal.signal(signal.SIGTERM, previous)


def _leave_nothing_running(abrupt: bool) -> None:
    """On a normal exit, Python waits for its child processes, and JAX for its devices and its peers."""
    for process in multiprocessing.active_children():
        process.kill()
    if abrupt:
        os._exit(STALL)


def _terminate(*_: object) -> NoReturn:
    raise _Terminated
