"""What can be set: the run's own settings, and those of its library and its algorithm."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, Literal, Self

from jaxrl_sentinel import user_code
from jaxrl_sentinel.algorithms import registry as algorithms
from jaxrl_sentinel.algorithms.base import Algorithm
from jaxrl_sentinel.algorithms.config import EPISODE_LENGTH, AlgorithmConfig
from jaxrl_sentinel.aliases import UserObject
from jaxrl_sentinel.envs.starts import Resets
from jaxrl_sentinel.errors import UsageError, unknown
from jaxrl_sentinel.schema import Schema, Setting, part, parts_of, setting, settings_of
from jaxrl_sentinel.suites import registry as suites
from jaxrl_sentinel.suites.base import Suite, SuiteConfig
from jaxrl_sentinel.training import devices
from jaxrl_sentinel.training.processes.joining import Membership


@dataclasses.dataclass(frozen=True)
class RunConfig(Schema):
    """The settings that depend on neither the algorithm nor the library."""

    library: object = part(suites.DEFAULT, "Where the environment comes from.")
    env: str = setting("humanoidstandup", "A name, module:attr or file.py:attr.")
    algo: object = part(algorithms.DEFAULT, "The algorithm.")
    preset: Literal["cpu", "accelerator"] | None = setting(
        None, "Whose defaults to use. By default the hardware's."
    )
    devices: int | None = setting(
        None, "How many devices each process learns on. By default all that no actor needs.", high=4096
    )
    steps: int = setting(500_000, "Environment steps, rounded up to whole updates.", high=2**63 - 1)
    seed: int = setting(0, "Fixes every random choice.", high=2**32 - 1, zero=True)
    init_from: str | None = setting(None, "A run folder whose weights and normaliser to start from.")
    episode_length: int | None = setting(
        None, "The time limit of an episode. By default the task's own, or else 1,000 steps."
    )
    action_repeat: int | None = setting(
        None, "Steps for which each action is held. By default the task's own."
    )
    action_masks: bool = setting(True, "Keep to the environment's action_mask, if it gives one.")
    resets: Resets | None = setting(
        None, "Where an episode starts: from a fresh reset, from one made ahead, or from a cached one."
    )
    reset_every: int | None = setting(
        None, "Steps of one environment after which the cached starts are replaced."
    )
    matmul_precision: Literal["default", "high", "highest"] | None = setting(
        None,
        "Of float32 matrix products on a GPU or TPU. By default highest for a simulator in JAX.",
    )
    lanes: bool | None = setting(
        None, "Batch the physics with the environment axis last. By default where faster."
    )
    stall_timeout: float | None = setting(None, "Stop after this many seconds without progress.")
    num_evals: int = setting(6, "Evaluations, evenly spaced from the start to the end.")
    num_eval_envs: int = setting(16, "Episodes in an evaluation. In JAX, up to 128 if they are short.")
    eval_env: object = part(None, "An environment for evaluation, from the same library.")
    deterministic_eval: bool = setting(True, "Evaluate the likeliest action, and not a sampled one.")
    run_evals: bool = setting(True, "Whether evaluations play any episodes.")
    checkpoint_every: int | None = setting(
        None, "Steps between checkpoints. By default a tenth of the run.", high=2**63 - 1
    )
    on_fault: Literal["halt", "skip"] = setting("halt", "What to do about a non-finite update.")
    max_consecutive_skips: int = setting(10, "Stop once this many updates in a row were skipped.")
    max_quarantine_rate: float = setting(
        0.2, "Stop once a larger share of recent episodes went non-finite.", high=1, zero=True
    )
    debug_nans: bool = setting(False, "Run under jax.debug_nans, and stop at the first NaN of any kind.")
    diagnose: bool = setting(True, "Replay the first fault of each kind, and print the line that made it.")
    check_gradient: bool = setting(True, "With APG, check the simulator's gradient when a new run starts.")
    wandb: str | None = setting(
        None, "Log to this project of Weights & Biases, as PROJECT or ENTITY/PROJECT."
    )

    @property
    def time_limit(self) -> int:
        """`episode_length`, or the usual one where that is left to a task that does not tell its own."""
        return self.episode_length or EPISODE_LENGTH


RESUMABLE = (
    "steps",
    "devices",
    "checkpoint_every",
    "on_fault",
    "max_consecutive_skips",
    "max_quarantine_rate",
    "debug_nans",
    "diagnose",
    "stall_timeout",
    "lanes",
    "matmul_precision",
    "wandb",
)
"""The settings that may change when a run is resumed."""

LAUNCH = (
    "out",
    "seeds",
    "seeds_at_once",
    "config",
    "dry_run",
    "json",
    "sinks",
    "progress_fn",
    *settings_of(Membership),
)
"""Arguments that belong to one launch, and are not kept with the run's settings."""

FOR_EVALUATION = ("num_eval_envs", "episode_length", "seed", "devices", "deterministic_eval")
"""The settings that may change for an evaluation or a rendering."""


@dataclasses.dataclass(frozen=True)
class Settings:
    """Everything that a run is made from. `resolve` gives a new run's, and `restore` an earlier run's."""

    run: RunConfig
    suite: Suite
    """Its `config` holds the library's settings."""
    algorithm_class: type[Algorithm]
    algorithm: AlgorithmConfig
    env: UserObject
    """What the suite is to load: `run.env`, or the Python object that it stands for."""

    @classmethod
    def parse(cls, values: Mapping[str, Any], env: UserObject = None) -> Self:
        """Checks the values as they are, with no preset. This loads an algorithm or suite of the user's."""
        run = RunConfig.pick(values)
        with devices.reserved(run.devices):
            suite, algorithm = suites.find(run.library), algorithms.find(run.algo)
        _require_config(suite, SuiteConfig)
        _require_config(algorithm, AlgorithmConfig)
        _require_known(values, run, suite.Config, algorithm.Config)
        env = run.env if env is None or isinstance(env, str) else env
        return cls(run, suite(suite.Config.pick(values)), algorithm, algorithm.Config.pick(values), env)

    def with_values(self, values: Mapping[str, Any]) -> Self:
        """The settings of the same library and algorithm that these values give, in place of its own."""
        suite, algorithm, run = type(self.suite), self.algorithm_class, RunConfig.pick(values)
        _require_known(values, run, suite.Config, algorithm.Config)
        configs = {"suite": suite(suite.Config.pick(values)), "algorithm": algorithm.Config.pick(values)}
        return dataclasses.replace(self, run=run, **configs)

    def with_run(self, **changes: Any) -> Self:
        return dataclasses.replace(self, run=dataclasses.replace(self.run, **changes))

    def to_dict(self) -> dict[str, Any]:
        """As a config file holds them."""
        named = {
            "library": user_code.name_of(self.run.library, suites.references()),
            "env": self.run.env,
            "algo": user_code.name_of(self.run.algo, algorithms.ALGORITHMS),
        }
        return named | self.run.to_dict() | named | self.suite.config.to_dict() | self.algorithm.to_dict()

    def own_code(self) -> list[UserObject]:
        """The values of the settings that may hold or name the user's code."""
        configs = self.run, self.suite.config, self.algorithm
        return [
            self.run.env,
            *(getattr(config, name) for config in configs for name in parts_of(type(config))),
        ]

    @property
    def steps_per_update(self) -> int:
        return self.algorithm.steps_per_update * (self.run.action_repeat or 1)

    @property
    def total_updates(self) -> int:
        return -(-self.run.steps // self.steps_per_update)


def algorithms_with(name: str) -> list[str]:
    """The registered algorithms that have this setting."""
    return [algo for algo, kind in algorithms.shipped().items() if name in settings_of(kind.Config)]


def libraries_with(name: str) -> list[str]:
    return [library for library, kind in suites.available().items() if name in settings_of(kind.Config)]


def _require_config(owner: type[Suite] | type[Algorithm], base: type[Schema]) -> None:
    if not (isinstance(owner.Config, type) and issubclass(owner.Config, base)):
        parent = "js.Suite" if base is SuiteConfig else "js.Algorithm"
        raise UsageError(f"{owner.__name__}.Config must be a subclass of {parent}.Config.")


def _require_known(values: Mapping[str, Any], run: RunConfig, *configs: type[Schema]) -> None:
    known = [*settings_of(RunConfig)]
    for config in configs:
        taken = sorted(settings_of(config).keys() & {*known, *LAUNCH})
        if taken:
            raise UsageError(
                f"{config.__qualname__} cannot have a field {taken[0]}: the run has that setting."
            )
        known += settings_of(config)
    for name in (name for name in values if name not in known):
        owners = algorithms_with(name)
        if owners:
            algo = user_code.label(run.algo)
            raise UsageError(f"{name} is a setting of {' and '.join(owners)}, but algo is {algo}.")
        owners = libraries_with(name)
        if not owners:
            raise unknown("setting", name, known)
        if str(values[name]).lower() != "false":  # turning off what is not there is no mistake
            library = user_code.label(run.library)
            raise UsageError(f"{name} is a setting of {' and '.join(owners)}, but the library is {library}.")


def every_setting(own_classes: Iterable[UserObject] = ()) -> dict[str, Setting]:
    """A description starts with the libraries or algorithms that have the setting, unless all of them do."""
    found = (
        settings_of(RunConfig) | settings_of(Membership) | _of(suites.available()) | _of(algorithms.shipped())
    )
    for kind in own_classes:
        for name, described in settings_of(kind.Config).items():
            if name not in found or described.kind != found[name].kind:
                doc = described.doc or f"By default {described.default}."
                found[name] = described._replace(doc=f"({kind.__name__}) {doc}")
    return found


def _of(classes: Mapping[str, Any]) -> dict[str, Setting]:
    found: dict[str, Setting] = {}
    for kind in classes.values():
        for name, described in settings_of(kind.Config).items():
            owners = [label for label, other in classes.items() if name in settings_of(other.Config)]
            prefix = f"({', '.join(owners)}) " if len(owners) < len(classes) else ""
            found.setdefault(name, described._replace(doc=prefix + described.doc))
    return found
