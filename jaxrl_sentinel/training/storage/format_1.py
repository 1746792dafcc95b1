"""Brings the settings of a run in format 1 up to date, so that it keeps its policy and its task."""

from collections.abc import Mapping
from typing import Any

REMOVED = "clip_spikes"

_OF_OUR_NETWORKS = {"normalize_observations", "policy_hidden_sizes", "value_hidden_sizes", "network"}


def migrated(stored: Mapping[str, Any], is_of_frames: bool) -> dict[str, Any]:
    """The settings themselves tell their format, since `summary.json` may be damaged.

    Format 1 had `run_evals` only together with `clip_spikes`.
    """
    if "run_evals" in stored and REMOVED not in stored:
        return dict(stored)
    settings = {"action_repeat": 1} | {name: value for name, value in stored.items() if name != REMOVED}
    if stored.keys() >= _OF_OUR_NETWORKS:
        settings["observation_clip"] = 10.0
    if (
        stored.get("library") == "envpool" and is_of_frames and str(stored.get("env")).endswith("-v5")
    ):  # Atari
        settings["env_config"] = {"reward_clip": True} | stored.get("env_config", {})
    return settings
