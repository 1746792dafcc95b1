"""Times the trainer beside Brax's and others, on the devices that are present, and writes docs/speed.md."""

import json as json_format
import os
import sys
from typing import Any

import tyro

from jaxrl_sentinel.training import caller_state, devices
from speed import figures
from speed.measures import MEASURES, QUICK


def main(quick: bool = False, json: bool = False, only: tuple[str, ...] = ()) -> None:
    """Prints each row as it is measured.

    Args:
        quick: only PPO's speed, on humanoidstandup and on MJX, and the sentinel's cost. The page stays.
        json: end with one line of JSON.
        only: the measures to take, as named in speed/measures.py. By default, all.
    """
    if unknown := set(only) - set(MEASURES):
        sys.exit(f"There is no measure {', '.join(sorted(unknown))}. Choose from: {', '.join(MEASURES)}.")
    _share_the_machine()
    print(figures.machine(), flush=True)
    measured, failures = [], []
    for name in only or (QUICK if quick else MEASURES):
        try:
            rows = list(MEASURES[name]())
        except (RuntimeError, ValueError) as error:  # the other measures are still worth having
            failures.append(f"{name} was not measured: {error}")
            continue
        print(*rows, sep="\n", flush=True)
        measured += rows
        if not quick:
            figures.publish(measured, keep_others=bool(only))
    if json:
        print(json_format.dumps(_summary(measured)))
    sys.exit("\n".join(failures) or None)


def _share_the_machine() -> None:
    """Every contestant gets the same devices and, unless its measure says otherwise, the same cache."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # several processes hold the GPU at once
    if (chosen := devices.choose(None))[0].platform == "cpu":
        os.environ["JAX_NUM_CPU_DEVICES"] = str(len(chosen))
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(caller_state.cache_folder() / "benchmarks"))


def _summary(measured: list[figures.Figure]) -> dict[str, Any]:
    summary: dict[str, Any] = {"machine": figures.machine()}
    for figure in measured:
        summary |= {figure.name: figure.ratio, f"{figure.name}_spread": figure.spread}
    if "sentinel_brax" in summary:
        summary["sentinel_overhead"] = summary["sentinel_brax"] - 1
    return summary


if __name__ == "__main__":
    tyro.cli(main)
