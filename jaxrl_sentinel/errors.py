"""The errors that end a command without a diagnosis: bad input, and a stall."""

import difflib
import importlib.util
import sys
from collections.abc import Iterable

_MOST_CHOICES = 30


class UsageError(ValueError):
    """Bad input. The command line prints the message, with no traceback, and exits with status 2."""


def unknown(kind: str, name: object, known: Iterable[str]) -> UsageError:
    """The error for a name that is not among `known`, suggesting the nearest one."""
    choices = sorted(known)
    folded = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(str(name).lower(), folded, n=1)
    if nearest:
        hint = f"Did you mean {folded[nearest[0]]!r}?"
    else:
        end = ", ..." if len(choices) > _MOST_CHOICES else "."
        hint = f"Choose from: {', '.join(choices[:_MOST_CHOICES])}{end}"
    return UsageError(f"Unknown {kind} {name!r}. {hint}")


def missing_extra(extra: str, error: ImportError) -> UsageError:
    remedy = f"In the project's folder, run: pip install '.[{extra}]'"
    return UsageError(f"The {extra} extra is not installed ({error}). {remedy}")


def require_extra(extra: str, *modules: str) -> None:
    """Finds that a module is missing without importing it, which may take seconds."""
    for module in modules:
        if sys.modules.get(module) is None and importlib.util.find_spec(module) is None:
            raise missing_extra(extra, ImportError(f"No module named {module!r}"))


class NoLegalAction(Exception):
    """Training stops at it, with a `TrainingFault`."""

    def __init__(self, environment: int, step: int, evaluating: bool = False) -> None:
        origin = f"after step {step - 1} of its episode" if step else "after its reset"
        who = f"Environment {environment}{' of the evaluation' if evaluating else ''}"
        super().__init__(
            f"{who} has no legal action {origin}: its action_mask rules out every choice, and the episode "
            "goes on. End the episode there, or add an action that passes. If any action will do there, set "
            "empty_masks=True in its js.Spec, or on a Jumanji environment. --no-action-masks ignores masks."
        )


class TrainingStalled(RuntimeError):
    """A part of the trainer died, or made no progress for `stall_timeout` seconds.

    The run can be resumed from its last checkpoint. On the command line, the exit status is 4.

    Attributes:
        stacks: the stack of every thread at that moment, as text.
        abrupt: whether the devices or other processes may be stuck too.

    Example:
        >>> import jaxrl_sentinel as js
        >>> def train_with_one_retry(env, out):
        ...     try:
        ...         return js.train(env, out=out, stall_timeout=60)
        ...     except js.TrainingStalled:
        ...         return js.resume(out, env)
    """

    stacks = ""
    abrupt = False
