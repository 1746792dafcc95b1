"""Brings the settings of a run in format 1 up to date, so that it keeps its policy and its task."""

from collections.abc import Mapping
from typing import Any

REMOVED = "clip_spikes"

_OURS = ("ppo", "apg", "vtrace", "sac")
_OF_A_SUBCLASS = {"normalize_observations", "value_hidden_sizes", "network", "optimizer", "activation"}
_OF_SAC = {"q_network_layer_norm", "entropy_per_action", "grad_updates_per_step", "max_replay_size", "tau"}


def migrated(stored: Mapping[str, Any], summary: Mapping[str, Any]) -> dict[str, Any]:
    """Settings of a later format are returned as they are."""
    # For a damaged summary: format 1 had `run_evals` only together with `clip_spikes`.
    by_settings = 2 if "run_evals" in stored and REMOVED not in stored else 1
    if summary.get("format_version", by_settings) != 1:
        return dict(stored)
    is_of_frames = summary.get("spec", {}).get("observation_dtype") == "uint8"
    settings = {"action_repeat": 1, "action_masks": False} | {
        name: value for name, value in stored.items() if name != REMOVED
    }
    if stored.get("algo") in _OURS or stored.keys() >= _OF_A_SUBCLASS:
        settings["observation_clip"] = 10.0
    if stored.keys() >= _OF_SAC:
        settings |= {"q_network_batch_norm": False, "pessimism": 1.0}
    if (
        stored.get("library") == "envpool" and is_of_frames and str(stored.get("env")).endswith("-v5")
    ):  # Atari
        settings["env_config"] = {"reward_clip": True} | stored.get("env_config", {})
    return settings
