"""`ppo.train` and `apg.train`, with the arguments and results of Brax 0.14's, and the sentinel on."""

from jaxrl_sentinel.suites.brax import setup

setup.import_envs()  # which names the extra if Brax is missing

from jaxrl_sentinel.compat.brax import apg, ppo  # noqa: E402

__all__ = ["apg", "ppo"]
