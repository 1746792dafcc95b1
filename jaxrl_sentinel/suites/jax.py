"""Environments written to the `js.Env` protocol, with no library behind them."""

from jaxrl_sentinel import user_code
from jaxrl_sentinel.aliases import UserObject
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.suites.base import Loaded, Request, Suite, is_name
from jaxrl_sentinel.suites.construction import Configurable, construct


class PureJax(Suite):
    Config = Configurable

    @classmethod
    def recognizes(cls, kind: type) -> bool:
        return hasattr(kind, "reset") and hasattr(kind, "step")

    def load(self, env: UserObject, request: Request) -> Loaded:
        if is_name(env):
            raise UsageError(f"The library jax has no environments by name. Give yours as file.py:{env}.")
        loaded = construct(env, self.config.env_config)
        kind = type(loaded.env)
        if not self.recognizes(kind):
            raise UsageError(f"{user_code.label(env)} gives a {kind.__name__}, not a js.Env.")
        return loaded
