"""A run's settings, from defaults, a preset, a config file and the user's arguments, in that order."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal, Self

import jax

from jaxrl_sentinel.algorithms import apg, own_parts, ppo, vtrace
from jaxrl_sentinel.algorithms.config import AlgorithmConfig
from jaxrl_sentinel.envs import user_code
from jaxrl_sentinel.errors import UsageError, unknown
from jaxrl_sentinel.schema import Schema, part, setting
from jaxrl_sentinel.training import devices, presets

_CHECKPOINTS_BY_DEFAULT = 10
_ONLY_FOR = {
    "backend": ("brax",),
    "solver_iterations": ("brax", "playground"),
    "randomization_fn": ("brax", "playground"),
    "env_batch_size": ("envpool",),
    "subprocesses": ("gymnasium",),
}
OWN_PARTS = ("network", "optimizer", "randomization_fn")
"""The settings that may hold the user's own code."""


@dataclasses.dataclass(frozen=True)
class RunConfig(Schema):
    """The settings that do not depend on the algorithm."""

    library: Literal["brax", "envpool", "gymnasium", "playground"] = setting(
        "brax", "Where the environment comes from."
    )
    env: str = setting("humanoidstandup", "A name, module:attr or file.py:attr.")
    algo: Literal["ppo", "apg", "vtrace"] = setting("ppo", "The algorithm.")
    backend: str | None = setting(None, "Brax's physics: generalized, mjx, positional or spring.")
    solver_iterations: int | None = setting(None, "Of MJX's constraint solver. APG needs 1.")
    randomization_fn: object = part(None, "Randomises the physics. Playground has a default.", "default")
    devices: int | None = setting(None, "How many each process uses. By default all that it has.", high=4096)
    steps: int = setting(500_000, "Environment steps, rounded up to whole updates.", high=2**63 - 1)
    seed: int = setting(0, "Fixes every random choice.", high=2**32 - 1, zero=True)
    episode_length: int | None = setting(
        None, "The time limit: by default 1,000 in Brax, else the task's own."
    )
    env_batch_size: int | None = setting(None, "Makes EnvPool asynchronous: act on this many at a time.")
    subprocesses: bool | None = setting(None, "Give each Gymnasium environment a process of its own.")
    stall_timeout: float | None = setting(None, "Stop after this many seconds without progress.")
    num_evals: int = setting(6, "Evaluations, evenly spaced from the start to the end.")
    num_eval_envs: int = setting(16, "Episodes in an evaluation.")
    checkpoint_every: int | None = setting(None, "Steps between checkpoints.", high=2**63 - 1)
    on_fault: Literal["halt", "skip"] = setting("halt", "What to do about a non-finite update.")
    max_consecutive_skips: int = setting(10, "Stop once this many updates in a row were skipped.")
    max_quarantine_rate: float = setting(
        0.2, "Stop once more of the recent episodes broke.", high=1, zero=True
    )
    debug_nans: bool = setting(False, "Run under jax.debug_nans, and stop at the first NaN of any kind.")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, libraries in _ONLY_FOR.items():
            if getattr(self, name) and self.library not in libraries:
                library = " and ".join(libraries)
                raise UsageError(f"{name} is a setting of {library}, but the library is {self.library}.")
        if self.on_host and self.algo == "apg":
            raise UsageError(
                f"APG differentiates the simulator, and {self.library} environments are not differentiable: "
                "they run outside JAX. Use --algo ppo or --algo vtrace."
            )

    @property
    def on_host(self) -> bool:
        return self.library in ("envpool", "gymnasium")


ALGORITHM_CONFIGS: dict[str, type[AlgorithmConfig]] = {
    "ppo": ppo.Config,
    "apg": apg.Config,
    "vtrace": vtrace.Config,
}

RESUMABLE = (
    "steps",
    "devices",
    "checkpoint_every",
    "on_fault",
    "max_consecutive_skips",
    "max_quarantine_rate",
    "debug_nans",
    "stall_timeout",
)
"""The settings that may change when a run is resumed."""


@dataclasses.dataclass(frozen=True)
class Settings:
    run: RunConfig
    algorithm: AlgorithmConfig

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        run = RunConfig(**_pick(RunConfig, values))
        config = ALGORITHM_CONFIGS[run.algo]
        known = [field.name for schema in (RunConfig, config) for field in dataclasses.fields(schema)]
        for name in values:
            if name not in known and (others := algorithms_with(name)):
                raise UsageError(f"{name} is a setting of {' and '.join(others)}, but algo is {run.algo}.")
            if name not in known:
                raise unknown("setting", name, known)
        return cls(run, config(**_pick(config, values)))

    def to_dict(self) -> dict[str, Any]:
        """As a config file holds them."""
        values = {name: x for name, x in (vars(self.run) | vars(self.algorithm)).items() if x is not None}
        for name in values.keys() & OWN_PARTS:
            named = isinstance(values[name], str)
            values[name] = user_code.absolute(values[name]) if named else user_code.stand_in(values[name])
        return values

    @property
    def float64(self) -> bool:
        return isinstance(self.algorithm, apg.Config) and self.algorithm.float64

    @property
    def total_updates(self) -> int:
        return -(-self.run.steps // self.algorithm.steps_per_update)


def resolve(given: Mapping[str, Any]) -> Settings:
    """Fills in what the user left open. This starts JAX, because the preset depends on the hardware."""
    given = {name: value for name, value in given.items() if value is not None}
    asked = Settings.parse(given).run
    if own_parts.is_ready_made(given.get("optimizer")) and given.keys() & {"learning_rate", "decay_steps"}:
        raise UsageError("A ready-made optimizer has its own learning rate. To set it here, pass a factory.")
    chosen = devices.choose(asked.devices, asked.on_host)
    preset = presets.lookup(asked.library, asked.env, asked.algo, accelerator=chosen[0].platform != "cpu")
    if "decay_steps" in preset and "steps" in given:
        preset["decay_steps"] = given["steps"]
    settings = Settings.parse(preset | given)
    run = dataclasses.replace(
        settings.run,
        env=user_code.absolute(asked.env),
        devices=len(chosen) // jax.process_count(),
        checkpoint_every=settings.run.checkpoint_every or -(-settings.run.steps // _CHECKPOINTS_BY_DEFAULT),
    )
    if (run.env_batch_size or 0) > settings.algorithm.num_envs:
        raise UsageError(
            f"env_batch_size ({run.env_batch_size}) cannot be above num_envs ({settings.algorithm.num_envs})."
        )
    return Settings(run, settings.algorithm.fit(len(chosen), given, run.on_host))


def algorithms_with(setting: str) -> list[str]:
    return [algo for algo, config in ALGORITHM_CONFIGS.items() if setting in config.__dataclass_fields__]


def _pick(schema: type[Schema], values: Mapping[str, Any]) -> dict[str, Any]:
    return {field.name: values[field.name] for field in dataclasses.fields(schema) if field.name in values}
