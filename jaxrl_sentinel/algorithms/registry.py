"""The algorithms that `--algo` knows by name."""

import pkgutil

from jaxrl_sentinel import user_code
from jaxrl_sentinel.algorithms.base import Algorithm
from jaxrl_sentinel.aliases import UserObject
from jaxrl_sentinel.errors import UsageError, unknown

ALGORITHMS = {
    "ppo": "jaxrl_sentinel.algorithms.ppo:PPO",
    "apg": "jaxrl_sentinel.algorithms.apg:APG",
    "vtrace": "jaxrl_sentinel.algorithms.vtrace:VTrace",
    "sac": "jaxrl_sentinel.algorithms.sac:SAC",
}
DEFAULT = "ppo"


def shipped() -> dict[str, type[Algorithm]]:
    return {name: pkgutil.resolve_name(reference) for name, reference in ALGORITHMS.items()}


def find(algo: UserObject) -> type[Algorithm]:
    """`algo` is a name from the registry, `file.py:Name`, `module:Name`, or the class itself."""
    if isinstance(algo, str) and not user_code.names_code(algo):
        if algo not in ALGORITHMS:
            raise UsageError(f"{unknown('algo', algo, ALGORITHMS)} Name one of your own as file.py:Name.")
        return shipped()[algo]
    return user_code.subclass("algo", user_code.obtain("algo", algo), Algorithm)
