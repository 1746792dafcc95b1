"""The settings that PPO and V-trace share: the shape of a batch, and the network."""

import abc
import dataclasses
import functools
import math
from collections.abc import Collection
from typing import Any, Literal, Self

from jaxrl_sentinel.algorithms.config import RolloutConfig
from jaxrl_sentinel.algorithms.shared import own_parts
from jaxrl_sentinel.algorithms.shared.agent import Agent
from jaxrl_sentinel.algorithms.shared.agent_config import NETWORKS, AgentConfig
from jaxrl_sentinel.algorithms.shared.recurrent_agent import RecurrentAgent
from jaxrl_sentinel.envs.base import Spec
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.networks.actor_critic import ActorCritic
from jaxrl_sentinel.networks.images import TORSOS, NatureCNN, SharedTorso, shortest_side
from jaxrl_sentinel.networks.recurrent import CELLS, Recurrent, is_recurrent
from jaxrl_sentinel.schema import setting

_SMALLEST_IMAGE = 8


@dataclasses.dataclass(frozen=True)
class ModelFreeConfig(RolloutConfig, AgentConfig):
    network_settings = (*AgentConfig.network_settings, "distribution", "rnn_size")

    batch_size: int = setting(16, "Trajectories in one step of the optimiser; for SAC, transitions.")
    entropy_cost: float = setting(1e-3, "The weight of the entropy bonus.", zero=True)
    vf_coefficient: float = setting(0.5, "The weight of half the squared value error.", zero=True)
    bfloat16: bool = setting(False, "Compute the network in bfloat16. Its weights stay float32.")
    _: dataclasses.KW_ONLY
    distribution: Literal["tanh_normal", "normal"] = setting(
        "tanh_normal", "Of continuous actions. normal is clipped, and its scale ignores the observation."
    )
    rnn_size: int = setting(64, "Units in the cell of a gru or lstm network.")
    normalize_rewards: bool = setting(False, "Divide rewards by the running spread of the discounted return.")

    @property
    @abc.abstractmethod
    def minibatches(self) -> int:
        """How many an update collects."""

    @property
    def descents_per_update(self) -> int:
        return self.minibatches

    @property
    def trajectories(self) -> int:
        return self.batch_size * self.minibatches

    def fit(self, devices: int, fixed: Collection[str], on_host: bool = False) -> Self:
        """`normalize_rewards` replaces a preset's scale."""
        fitted = super().fit(devices, fixed, on_host)
        if not self.normalize_rewards or "reward_scaling" in fixed:
            return fitted
        return dataclasses.replace(fitted, reward_scaling=1.0)

    def batch_memory(self, observation: float, environment: float) -> tuple[float, str]:
        orders = 4 * self.descents_per_update / self.minibatches  # each epoch shuffles the steps
        advice = "a batch: lower batch_size, unroll_length or the number of minibatches or epochs"
        return observation + 4 * max(self.policy_hidden_sizes, default=0) + orders, advice

    def agent(self, spec: Spec) -> Agent:
        if self.network in NETWORKS:
            torso = self._torso_for(spec)
            network = self._built_in(spec, torso)
        else:
            torso, network = "own", own_parts.network(self.network, spec)
        normalize = self.normalize_observations and (torso == "mlp" or spec.observation_dtype != "uint8")
        kind = RecurrentAgent if is_recurrent(network) else Agent
        squash, clip = self.distribution != "normal", self.observation_clip
        return kind(spec, network, normalize, bfloat16=self.bfloat16, squash=squash, observation_clip=clip)

    @property
    def _torso_and_cell(self) -> tuple[str, Any]:
        """Of a built-in network. The cell is None unless it is recurrent."""
        name = str(self.network) if self.network in NETWORKS else "auto"
        torso, _, cell = name.rpartition("-")
        return (torso or "auto", cell) if cell in CELLS else (name, None)

    def _built_in(self, spec: Spec, torso: str) -> Any:
        outputs, cell = spec.policy_outputs, self._torso_and_cell[1]
        constant_scale = self.distribution == "normal" and not spec.discrete
        options: dict[str, Any] = {"activation": self.activation, "constant_scale": constant_scale}
        if torso == "mlp":
            make = functools.partial(Recurrent, cell, self.rnn_size) if cell else ActorCritic
            sizes = self.policy_hidden_sizes, self.value_hidden_sizes
            return make(outputs, *sizes, obs_keys=self.obs_keys(spec), **options)
        if cell:
            return Recurrent(cell, self.rnn_size, outputs, make_torso=TORSOS[torso], **options)
        return SharedTorso(TORSOS[torso], outputs, **options)

    def _torso_for(self, spec: Spec) -> str:
        torso, shape = self._torso_and_cell[0], spec.observation_shape
        side = shortest_side(shape)
        if torso == "auto":
            image = side >= _SMALLEST_IMAGE and (len(shape) == 3 or spec.observation_dtype == "uint8")
            return "mlp" if not image else "nature" if side >= NatureCNN.SMALLEST_SIDE else "impala"
        if side < (needed := {"mlp": 0, "nature": NatureCNN.SMALLEST_SIDE, "impala": 1}[torso]):
            images = f"images of at least {needed} × {needed}" if side else "images"
            raise UsageError(f"The {self.network} network needs {images}, not observations of shape {shape}.")
        return torso

    def _nearest_sizes(self, devices: int, fixed: Collection[str], on_host: bool) -> dict[str, Any]:
        """Only `num_envs` and `batch_size` move."""

        def batch_size_for(shared_among: int) -> int:
            whole_unrolls = shared_among // math.gcd(shared_among, self.minibatches)
            # A recurrent network's trajectories cannot be cut into pieces.
            pieces = 1 if self._torso_and_cell[1] else self.unroll_length
            unit = math.lcm(whole_unrolls, devices // math.gcd(devices, pieces))
            return self.batch_size if "batch_size" in fixed else unit * max(1, round(self.batch_size / unit))

        def distance(num_envs: int) -> tuple[bool, float]:
            size = batch_size_for(num_envs)
            change = 2 * abs(math.log(size / self.batch_size)) + abs(math.log(num_envs / self.num_envs))
            return size * self.minibatches % num_envs != 0, change

        if on_host:  # where a batch takes trajectories from any environments
            return {"batch_size": batch_size_for(devices)}
        options = range(devices, 2 * self.num_envs + devices, devices)
        num_envs = self.num_envs if "num_envs" in fixed else min(options, key=distance)
        return {"num_envs": num_envs, "batch_size": batch_size_for(num_envs)}

    def require_divisible(self, devices: int, on_host: bool = False) -> None:
        super().require_divisible(1 if on_host else devices)  # on the host, devices share only the batch
        batch = f"batch_size ({self.batch_size})"
        if self.minibatches > 1:
            batch = f"batch_size × num_minibatches ({self.batch_size} × {self.minibatches})"
        if on_host and self.trajectories % devices:
            raise UsageError(f"{batch} must be divisible by the {devices} devices.")
        if not on_host and self.trajectories % self.num_envs:
            raise UsageError(
                f"{batch} must be divisible by num_envs ({self.num_envs}), so that all environments give the "
                "same number of trajectories."
            )
        if self.batch_size * self.unroll_length % devices:
            raise UsageError(
                f"A minibatch of batch_size × unroll_length ({self.batch_size} × {self.unroll_length}) steps "
                f"must be divisible by the {devices} devices."
            )
