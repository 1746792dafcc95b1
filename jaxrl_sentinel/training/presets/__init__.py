"""Starting settings for each algorithm and environment, on an accelerator and on CPU cores."""

from typing import Any

from jaxrl_sentinel.training.presets import apg, ppo

# The others keep Brax's own default, which is `generalized`.
_BACKENDS = dict.fromkeys(
    ("ant", "halfcheetah", "hopper", "humanoid", "humanoidstandup", "walker2d"), "positional"
)


def lookup(env: str, algo: str, accelerator: bool) -> dict[str, Any]:
    """An environment that is not listed gets the general settings for the algorithm and the hardware."""
    return {"ppo": ppo.lookup, "apg": apg.lookup}[algo](env, accelerator) | {"backend": _BACKENDS.get(env)}
