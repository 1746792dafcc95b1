"""Versions, and combinations that are known not to work."""

import re
from collections.abc import Iterator, Mapping

from jaxrl_sentinel.doctor.finding import Finding
from jaxrl_sentinel.training.storage.versions import installed


def versions() -> Finding:
    listed = ", ".join(f"{name} {version}" for name, version in installed().items())
    problems = list(conflicts(installed()))
    return Finding("versions", "fail" if problems else "ok", listed, " ".join(problems) or None)


def unimportable(error: Exception) -> Finding:
    remedy = "Install the project again, in a new virtual environment."
    return Finding("imports", "fail", f"{type(error).__name__}: {error}", remedy)


def conflicts(found: Mapping[str, str]) -> Iterator[str]:
    release = {name: tuple(map(int, re.findall(r"\d+", version)[:2])) for name, version in found.items()}
    if release.get("jax", ()) < (0, 10) or release["jax"] != release.get("jaxlib"):
        yield "jax and jaxlib must match, at 0.10 or later. Run: pip install --upgrade jax"
    if "mujoco-mjx" in release and release.get("mujoco", ()) < release["mujoco-mjx"]:
        yield f"MJX needs a MuJoCo as new as itself. Run: pip install mujoco=={found['mujoco-mjx']}"
    if release.get("envpool", (1, 2)) < (1, 2):
        yield "This EnvPool is older than the adapter supports. Run: pip install --upgrade envpool"
