"""The error for anything a user can fix by changing what they passed in."""

import difflib
from collections.abc import Iterable


class UsageError(ValueError):
    """Bad input. The command line prints the message, with no traceback, and exits with status 2."""


def unknown(kind: str, name: object, known: Iterable[str]) -> UsageError:
    """The error for a name that is not among `known`, suggesting the nearest one."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(str(name).lower(), choices, n=1)
    hint = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(choices)}."
    return UsageError(f"Unknown {kind} {name!r}. {hint}")
