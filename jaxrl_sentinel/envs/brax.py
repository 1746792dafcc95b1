"""`load` gives a Brax environment as a `js.Env`. The code is in `suites.brax`."""

from jaxrl_sentinel.suites.brax.loading import load

__all__ = ["load"]
