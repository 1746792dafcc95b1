"""`js.train` and `js.resume`.

`python docs/generate.py` writes the keywords of `train` from the config classes, with their descriptions.
"""

from typing import Any

from jaxrl_sentinel.algorithms.base import Algorithm
from jaxrl_sentinel.suites.base import Suite
from jaxrl_sentinel.training import runs
from jaxrl_sentinel.training.runs import Result
from jaxrl_sentinel.training.sinks.broadcast import Broadcast, Sinks
from jaxrl_sentinel.training.sinks.caller import Caller, ProgressFn
from jaxrl_sentinel.training.storage.run_folder import PathLike


def train(
    env: object,
    algo: str | type[Algorithm] | None = None,
    progress_fn: ProgressFn | None = None,
    *,
    sinks: Sinks | None = None,
    library: str | type[Suite] | None = None,
    out: PathLike | None = None,
    config: PathLike | None = None,
    **own_settings: object,
) -> Result:
    """Trains a policy, and audits every update.

    A setting that is None comes from `config`, or else from the preset for the algorithm, the environment
    and the hardware. Each is also a flag of `jaxrl-sentinel train`.

    Args:
        env: a name, "file.py:Name" or "module:Name"; or an environment, its class, or a factory. It may be a
            `js.Env`, or from Brax, Playground or Gymnasium.
        algo: "ppo", which is the default, "apg" or "vtrace"; or a subclass of `js.Algorithm`, or
            "file.py:Name" for one.
        progress_fn: called as `progress_fn(env_steps, metrics)` after each evaluation, as in Brax.
        sinks: each is a `js.Sink`, or a function that gets every row as `fn(env_steps, row)`.
        library: where a named environment comes from: "brax", which is the default, "playground", "envpool"
            or "gymnasium"; or a subclass of `js.Suite`. For an environment of your own, leave it out.
        out: the run folder. By default a new one under `runs/`.
        config: a TOML file of settings, such as another run's `config.toml`.
        **own_settings: the fields of your own algorithm's or suite's `Config`.

    Returns:
        A result with the trained `policy`, the final `state`, the last row of `metrics`, and the `run_dir`.

    Raises:
        ValueError: the input is bad. Nothing was written.
        TrainingFault: an update was not finite, or replicas diverged. The message holds the diagnosis.
        TrainingStalled: an environment raised, or something made no progress for `stall_timeout` seconds.

    Example:
        >>> import jaxrl_sentinel as js
        >>> rows = []
        >>> result = js.train("fast", steps=2048, sinks=[lambda env_steps, row: rows.append(row)])
        >>> rows[-1] == result.metrics
        True
    """
    settings = _given(locals())
    return runs.start(env, settings, Broadcast(Caller(progress_fn), sinks))


def resume(
    run_dir: PathLike,
    env: object = None,
    progress_fn: ProgressFn | None = None,
    *,
    sinks: Sinks | None = None,
    algo: str | type[Algorithm] | None = None,
    **own_settings: object,
) -> Result:
    """Continues a run from its newest intact checkpoint, exactly as if it had never stopped.

    A setting that is None keeps the value that the run had. Settings that are not listed cannot change.

    Args:
        run_dir: the run folder.
        env: the run's environment, if it was a Python object or its file has moved.
        progress_fn: as for `js.train`.
        sinks: as for `js.train`. They get the rows from the checkpoint on.
        algo: the run's algorithm, if it was a class in a script or notebook, or its file has moved.
        **own_settings: any other setting that held code of your own, such as `network`, likewise.

    Returns:
        A result, as from `js.train`.

    Raises:
        ValueError: the input is bad, or another process is training in the folder.
        TrainingFault: as for `js.train`.
        TrainingStalled: as for `js.train`.

    Example:
        >>> import jaxrl_sentinel as js
        >>> result = js.resume("runs/fast", steps=4096)  # from js.train("fast", steps=2048, out="runs/fast")
        >>> result.metrics["env_steps"]
        4096
    """
    settings = _given(locals())
    return runs.resume(run_dir, env, settings, Broadcast(Caller(progress_fn), sinks))


def _given(arguments: dict[str, Any]) -> dict[str, Any]:
    others = ("run_dir", "env", "progress_fn", "sinks", "own_settings")
    return {name: value for name, value in arguments.items() if name not in others} | arguments[
        "own_settings"
    ]
