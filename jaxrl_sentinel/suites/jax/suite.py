"""Takes any `js.Env` as it is."""

from typing import Any

from jaxrl_sentinel import user_code
from jaxrl_sentinel.envs.base import Env
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.suites.base import Request, Suite, instantiate, is_name


class PureJax(Suite):
    @classmethod
    def recognizes(cls, kind: type) -> bool:
        return hasattr(kind, "reset") and hasattr(kind, "step")

    def load(self, env: Any, request: Request) -> Env:
        if is_name(env):
            raise UsageError(f"The library jax has no environments by name. Give yours as file.py:{env}.")
        if not self.recognizes(type(made := instantiate(env))):
            raise UsageError(f"{user_code.label(env)} gives a {type(made).__name__}, not a js.Env.")
        return made
