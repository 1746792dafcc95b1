"""Every setting there is, for the command line's flags and for the reference."""

from collections.abc import Iterable, Mapping
from typing import Any

from jaxrl_sentinel.algorithms import registry as algorithms
from jaxrl_sentinel.schema import Setting, settings_of
from jaxrl_sentinel.suites import registry as suites
from jaxrl_sentinel.training.processes.joining import Membership
from jaxrl_sentinel.training.settings.run import RunConfig


def every_setting(own_classes: Iterable[Any] = ()) -> dict[str, Setting]:
    """A description starts with the libraries or algorithms that have the setting, unless all of them do."""
    found = (
        settings_of(RunConfig) | settings_of(Membership) | _of(suites.available()) | _of(algorithms.shipped())
    )
    for kind in own_classes:
        for name, described in settings_of(kind.Config).items():
            if name not in found or described.kind != found[name].kind:
                doc = described.doc or f"By default {described.default}."
                found[name] = described._replace(doc=f"({kind.__name__}) {doc}")
    return found


def _of(classes: Mapping[str, Any]) -> dict[str, Setting]:
    found: dict[str, Setting] = {}
    for kind in classes.values():
        for name, described in settings_of(kind.Config).items():
            owners = [label for label, other in classes.items() if name in settings_of(other.Config)]
            prefix = f"({', '.join(owners)}) " * (len(owners) < len(classes))
            found.setdefault(name, described._replace(doc=prefix + described.doc))
    return found
