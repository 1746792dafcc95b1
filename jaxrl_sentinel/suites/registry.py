"""The libraries that the trainer knows by name: those below, and those that other packages declare."""

import functools
import importlib.metadata
import pkgutil
import warnings

from jaxrl_sentinel import user_code
from jaxrl_sentinel.aliases import UserObject
from jaxrl_sentinel.errors import UsageError, unknown
from jaxrl_sentinel.suites.base import Suite, is_name

# An object belongs to the first suite that recognizes it, so the most general comes last.
SUITES = {
    "brax": "jaxrl_sentinel.suites.brax.suite:Brax",
    "playground": "jaxrl_sentinel.suites.playground:Playground",
    "envpool": "jaxrl_sentinel.suites.envpool:EnvPool",
    "gymnasium": "jaxrl_sentinel.suites.gymnasium.suite:Gymnasium",
    "gymnax": "jaxrl_sentinel.suites.gymnax:Gymnax",
    "jumanji": "jaxrl_sentinel.suites.jumanji:Jumanji",
    "pgx": "jaxrl_sentinel.suites.pgx:Pgx",
    "jax": "jaxrl_sentinel.suites.jax:PureJax",
}
DEFAULT = "brax"
ENTRY_POINTS = "jaxrl_sentinel.suites"


@functools.cache
def references() -> dict[str, str]:
    """Other packages' suites come first, since their environments may be subclasses of Brax's, say."""
    declared = importlib.metadata.entry_points(group=ENTRY_POINTS)
    return {point.name: point.value for point in declared if point.name not in SUITES} | SUITES


def available() -> dict[str, type[Suite]]:
    """A package whose suite does not load must not stop the training of another's environments."""
    found = {}
    for name in references():
        try:
            found[name] = find(name)
        except UsageError as error:
            warnings.warn(f"The library {name} is left out. {error}", stacklevel=1)
    return found


def find(library: UserObject) -> type[Suite]:
    """`library` is a name from the registry, `file.py:Name`, `module:Name`, or the class itself."""
    if not is_name(library):
        return user_code.subclass("library", user_code.obtain("library", library), Suite)
    if library not in references():
        raise unknown("library", library, references())
    with user_code.blamed(f"Importing {references()[library]}"):
        return user_code.subclass("library", pkgutil.resolve_name(references()[library]), Suite)


def recognize(kind: type) -> str | None:
    """The library of environments of this class."""
    return next((name for name, suite in available().items() if suite.recognizes(kind)), None)
