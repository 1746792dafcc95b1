"""`load` gives a Brax environment as a `js.Env`. The code is in `suites.brax`."""

from jaxrl_sentinel.suites.brax.adapter import BraxEnv, Options
from jaxrl_sentinel.suites.brax.loading import BACKENDS, BUNDLED, load

__all__ = ["BACKENDS", "BUNDLED", "BraxEnv", "Options", "load"]
