"""The arguments that Brax's two trainers share. Each becomes a setting, or is refused by name.

A script's callbacks are called when Brax would call them, and with what Brax would pass.
"""

import functools
import statistics
import sys
import time
from collections.abc import Callable

import jax
from brax import envs

from jaxrl_sentinel import user_code
from jaxrl_sentinel.algorithms.policy import Policy
from jaxrl_sentinel.aliases import UserObject
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.training.sinks.base import Caller, ProgressFn, Row, RunInfo


def refuse(**reasons: object) -> None:
    """Each keyword is an argument, with the reason why it cannot be honoured or else a false value."""
    for name, reason in reasons.items():
        if reason:
            raise UsageError(f"The argument {name} cannot be honoured: {reason}.")


def device_count(max_devices_per_host: int | None) -> int:
    return min(jax.local_device_count(), max_devices_per_host or sys.maxsize)


def wrapping(
    wrap_env: bool, wrap_env_fn: UserObject, randomization_fn: Callable[..., object] | None
) -> dict[str, object]:
    """The settings that do what the wrappers would. The wrappers themselves are not called."""
    refuse(
        wrap_env=not wrap_env
        and "the trainer batches, limits and resets episodes itself, so pass the bare environment"
    )
    options = dict(getattr(wrap_env_fn, "keywords", {}))
    function = wrap_env_fn.func if isinstance(wrap_env_fn, functools.partial) else wrap_env_fn
    playgrounds = getattr(sys.modules.get("mujoco_playground._src.wrapper"), "wrap_for_brax_training", None)
    full_reset = options.pop("full_reset", False)
    for overridden in ("episode_length", "action_repeat", "randomization_fn"):  # as Brax's call does
        options.pop(overridden, None)
    refuse(
        wrap_env_fn=(function not in (None, envs.training.wrap, playgrounds) or any(options.values()))
        and f"{user_code.label(function)} is not Brax's `wrap` or Playground's `wrap_for_brax_training`. "
        "Apply your own wrappers to the environment first"
    )
    randomize = randomization_fn and functools.wraps(randomization_fn)(
        lambda model, keys: randomization_fn(model, rng=keys)
    )
    return {"resets": None if full_reset else "cached", "wrapper_info": True, "randomization_fn": randomize}


_DIFFERENCES = (
    "The run and its incidents are in {run_dir}. Unlike Brax, this trainer quarantines non-finite episodes, "
    "staggers the first ones, ends a repeated action with its episode, draws a random model with each full "
    "reset, evaluates from the same starts every time, and multiplies matrices at {precision} precision. "
    "{own} See docs/from-brax.md."
)


_EPISODES = 100


class _TrainingMetrics:
    """As in Brax's logger, a metric that has once had a value keeps one, and is a mean of recent episodes."""

    def __init__(self) -> None:
        self._latest: Row = {}
        self._recent: dict[str, list[tuple[float, int]]] = {}
        """For each metric, newest first: the mean in a row, and how many of that row's episodes count."""

    def add(self, row: Row) -> None:
        for name, value in row.items():
            group, _, own = name.partition("/")
            if group == "training" and own != "finished_episodes":
                self._latest[f"episode/{own}"] = value
            elif group == "episode":
                means = [(value, row["training/finished_episodes"]), *self._recent.get(name, ())]
                self._recent[name], room = [], _EPISODES
                for mean, count in means:
                    if room > 0:
                        self._recent[name].append((mean, min(count, room)))
                    room -= count

    def means(self) -> Row:
        return self._latest | {
            name: statistics.fmean(*zip(*recent, strict=True)) for name, recent in self._recent.items()
        }


class Callbacks(Caller):
    """An error in a callback ends the run, after its state has been saved.

    `on_policy` gets each policy that is to be evaluated. With `training_rows_every`, `progress_fn` hears of
    training episodes too, at that many steps apart. Without `evaluations`, it hears of nothing else.
    """

    def __init__(
        self,
        progress_fn: ProgressFn,
        differences: str,
        on_policy: Callable[[int, Policy], None] = lambda *_: None,
        training_rows_every: int | None = None,
        evaluations: bool = True,
    ) -> None:
        super().__init__()
        self.metrics: Row = {}
        """What `progress_fn` was last given for an evaluation."""
        self._progress, self._differences, self._on_policy = progress_fn, differences, on_policy
        self._every, self._last_training_row = training_rows_every, 0
        self._evaluation_began = self._evaluation_seconds = 0.0
        self._evaluations, self._training = evaluations, _TrainingMetrics()

    def start(self, run: RunInfo) -> None:
        self._steps_in_an_evaluation = run.settings["episode_length"] * run.settings["num_eval_envs"]
        note = _DIFFERENCES.format(
            run_dir=run.run_dir, own=self._differences, precision=run.settings["matmul_precision"]
        )
        super().start(run._replace(notes=(*run.notes, note)))

    def policy(self, env_steps: int, policy: Policy) -> None:
        self._on_policy(env_steps, policy)
        self._evaluation_began = time.perf_counter()

    def write(self, env_steps: int, row: Row) -> None:
        seconds = time.perf_counter() - self._evaluation_began
        if self._every is not None:
            self._training.add(row)
            if env_steps - self._last_training_row >= self._every:
                self._last_training_row = env_steps
                self._progress(env_steps, self._training.means())
        if "eval/episodes" not in row:
            return
        self.metrics = {name: x for name, x in row.items() if not name.startswith("episode/")}
        if row["eval/episodes"]:
            self._evaluation_seconds += seconds
            self.metrics["eval/walltime"] = self._evaluation_seconds
            self.metrics["eval/epoch_eval_time"] = seconds
            self.metrics["eval/sps"] = self._steps_in_an_evaluation / seconds
        elif not env_steps:
            return
        if self._evaluations:
            self._progress(env_steps, self.metrics)
