"""Starting settings for each algorithm and environment, on an accelerator and on CPU cores."""

from typing import Any

from jaxrl_sentinel.training.presets import apg, host, playground, ppo, vtrace

# The others keep Brax's own default, which is `generalized`.
_BACKENDS = dict.fromkeys(
    ("ant", "halfcheetah", "hopper", "humanoid", "humanoidstandup", "walker2d"), "positional"
)


def lookup(library: str, env: str, algo: str, accelerator: bool) -> dict[str, Any]:
    """An environment that is not listed gets the general settings for the algorithm and the hardware."""
    if library in ("envpool", "gymnasium"):
        return host.lookup(library, env, algo, accelerator)
    preset = {"ppo": ppo.lookup, "apg": apg.lookup, "vtrace": vtrace.lookup}[algo](env, accelerator)
    if library == "playground":
        return preset | playground.adjustments(env, algo, accelerator)
    return {"episode_length": 1000, "backend": _BACKENDS.get(env)} | preset
