"""The `Algorithm` protocol, and the audited step that every algorithm inherits."""

import abc
import math
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, PRNGKeyArray

from jaxrl_sentinel.algorithms import audited, axis, ordering, quarantine, rollout, signs
from jaxrl_sentinel.algorithms.axis import AXIS
from jaxrl_sentinel.algorithms.config import EPISODE_LENGTH, Layout, Preset, RolloutConfig
from jaxrl_sentinel.algorithms.policy import Policy, initial_carries, require_sound
from jaxrl_sentinel.algorithms.rollout import Batch, Experience, split_each
from jaxrl_sentinel.algorithms.state import Counters, Diagnostics, Local, Proposal, State, Tolerance, Update
from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.envs.base import Env, Spec
from jaxrl_sentinel.envs.batch import EnvBatch
from jaxrl_sentinel.envs.checked import CheckedEnv
from jaxrl_sentinel.envs.host.trajectories import Trajectories
from jaxrl_sentinel.envs.rows import repeat_rows
from jaxrl_sentinel.errors import UsageError
from jaxrl_sentinel.sentinel.audit import nonfinite_sum


class Algorithm(abc.ABC):
    """The base class of every algorithm. Its methods are pure JAX functions.

    A subclass defines `init_learner`, `policy` and `learn`, and may have a `Config` of its own. It inherits
    the rollouts and the audited `step`. `js.train` adds incidents, checkpoints and `explain`.

    Args:
        env: a `js.Env`. With only a `js.Spec`, the environments run on the host, and `step` takes a batch.
        config: an instance of the class's `Config`. By default, one with every default.
        episode_length: the time limit of an episode.

    Attributes:
        Config: a frozen dataclass whose fields are the algorithm's settings and flags. This one has
            `num_envs` and `unroll_length`; a subclass of it adds more.
        name: the name under which suites keep their presets for the algorithm. Subclasses inherit it.
        differentiates_env: whether it needs the derivative of the environment, which rules out the host.
        config: the settings in use.
        spec: the environment's `js.Spec`.

    Example:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import jaxrl_sentinel as js
        >>> from jaxrl_sentinel.envs import brax
        >>> class Constant(js.Policy):
        ...     def __init__(self, mean):
        ...         self.mean = mean
        ...
        ...     def act(self, carry, obs, key=None):
        ...         return carry, self.mean + (0 if key is None else jax.random.normal(key, self.mean.shape))
        >>> class Bandit(js.Algorithm):
        ...     def init_learner(self, key):
        ...         return jnp.zeros(self.spec.action_size)
        ...
        ...     def policy(self, mean):
        ...         return Constant(mean)
        ...
        ...     def learn(self, mean, batch, keys):
        ...         gradient = ((batch.valid * batch.reward)[..., None] * (batch.sample - mean)).mean((0, 1))
        ...         return mean + jax.lax.pmean(gradient, js.AXIS), {"reward": batch.reward.mean()}
        >>> bandit = Bandit(brax.load("fast"))  # or js.train("fast", algo=Bandit)
        >>> state, update = jax.jit(bandit.step)(jax.jit(bandit.init)(jax.random.key(0)))
        >>> bool(update.applied), list(update.metrics)
        (True, ['reward'])
    """

    Config: ClassVar[type[Any]] = RolloutConfig
    name: ClassVar[str] = ""
    differentiates_env: ClassVar[bool] = False
    tolerates: ClassVar[Mapping[str, Tolerance]] = {}
    """By the name under which each is counted in the metrics."""
    rows_to_overwrite: Callable[[PyTree], Int[Array, "B T"]] | None = None
    """For a buffer, all that the next step will change along the second axis of its leaves. If that is known,
    the trainer keeps only those rows of the last good state, and one copy of the buffer."""

    def __init__(self, env: Env | Spec, config: Any = None, episode_length: int = EPISODE_LENGTH) -> None:
        self.config = self.Config() if config is None else config
        self.envs: Any = None
        if not isinstance(env, Spec):
            self.envs = EnvBatch(CheckedEnv.of(env, self.config.dtype), episode_length)
        self._actions_in_an_episode = episode_length / (self.envs.env.rules.action_repeat if self.envs else 1)
        self.spec: Spec = env if isinstance(env, Spec) else self.envs.env.spec
        if not math.prod(self.spec.observation_shape):
            raise UsageError(f"The observation is empty: it has the shape {self.spec.observation_shape}.")

    @classmethod
    def preset(cls, accelerator: bool, on_host: bool) -> Preset:
        """The settings that `js.train` starts from. A suite may adjust them, and the user's come last.

        Args:
            accelerator: whether the run has GPUs or TPUs.
            on_host: whether the environments run outside JAX.

        Returns:
            Values by name, for the fields of `Config` and for run settings such as `steps`. By default none.
        """
        return {}

    @abc.abstractmethod
    def init_learner(self, key: PRNGKeyArray) -> PyTree:
        """Makes what is learned: the parameters, the optimiser's state and anything else.

        Args:
            key: a random key.

        Returns:
            Any pytree of arrays. Every device has a copy, and the audit checks that they stay equal.
        """

    @abc.abstractmethod
    def policy(self, learner: PyTree) -> Policy:
        """How to act. Training, evaluation, rendering and `js.load_policy` all use the result.

        Args:
            learner: the learner, or the part of it that `policy_state` keeps.

        Returns:
            A `js.Policy`.
        """

    def learn(self, learner: PyTree, batch: Batch, keys: PRNGKeyArray) -> tuple[PyTree, PyTree]:
        """One update, as each device computes it from its own share of the batch.

        All devices must return the same learner, so average with `jax.lax.pmean(gradients, js.AXIS)`.

        Args:
            learner: as `init_learner` or the last update made it.
            batch: this device's `js.Batch`.
            keys: a new random key for each of this device's environments.

        Returns:
            The new learner, and a dictionary of metrics. Each is averaged over the devices and logged as
            `training/NAME`. The update is rejected if the learner, or a metric whose name ends in "loss",
            is not finite.
        """
        raise UsageError(f"The algorithm {type(self).__name__} must define learn, or else propose.")

    def init_buffer(self) -> PyTree:
        """What the algorithm keeps for one environment between updates, such as its part of a replay buffer.

        It stays on that environment's device, and checkpoints hold it.

        Returns:
            Any pytree of arrays. By default the empty tuple.
        """
        return ()

    def store(self, buffer: PyTree, batch: Batch) -> PyTree:
        """Adds a batch to the buffer, just before `learn`, which finds the result in `batch.buffer`.

        The result is kept even if the update is rejected.

        Args:
            buffer: `init_buffer`'s pytree, with a leading axis for this device's `B` environments.
            batch: this device's `js.Batch`.

        Returns:
            The new buffer. By default it is unchanged.
        """
        return buffer

    def policy_state(self, learner: PyTree) -> PyTree:
        """The part of the learner that `policy` reads. Only this is copied to an actor on the host.

        Args:
            learner: the whole learner.

        Returns:
            The learner, with None in place of the parts that acting does not need. By default all of it.
        """
        return learner

    def warnings(self, metrics: Mapping[str, Array]) -> dict[str, str]:
        """Tells the user what an update's metrics say is going wrong. It runs on the host.

        Args:
            metrics: the update's metrics, as NumPy scalars.

        Returns:
            Messages by topic. The user sees the first message of each topic.
        """
        return {}

    def init(self, key: PRNGKeyArray) -> State:
        """Makes the state of a new run. It does not depend on the number of devices.

        Called plainly, it returns every environment. Under `jax.pmap(..., axis_name=js.AXIS)` or
        `jax.shard_map`, each device gets the same learner and its own share of the environments.

        Args:
            key: a random key. Where the devices are given different keys, the first one's is used.

        Returns:
            A `State`.
        """
        if not axis.is_mapped():
            return self._whole_state(key)
        self.config.require_divisible(self._layout)
        state = self._whole_state(axis.first_devices_key(key))
        return state._replace(local=axis.own_share(state.local))

    def step(self, state: State, batch: Trajectories | None = None) -> tuple[State, Update]:
        """One audited update. It is applied on every device or on none.

        It runs under plain `jax.jit`, `jax.vmap` and `jax.lax.scan`. To share one run among devices, map it
        over an axis named `js.AXIS`; an axis of any other name holds separate runs. The environments move
        on even when the update is dropped, so that the next one sees new data.

        Args:
            state: from `init`, or from the last step.
            batch: None, unless the environments run on the host.

        Returns:
            The next state, and a record of the update. The record has `applied`, `metrics`, and the
            checks `before` and `after`, each with a `report()`.
        """
        return axis.call_mapped(ordering.in_order(self._mapped_step), state, batch)

    def propose(self, state: State, batch: Trajectories | None = None) -> Proposal:
        """One device's part of an update, not yet checked. By default it collects a batch and calls `learn`.

        Override it if the algorithm steps the environments in its own way, as APG does. The types that this
        needs are in `jaxrl_sentinel.algorithms.state`, and all but `Proposal` and `State` may change.

        Args:
            state: this device's state.
            batch: None, unless the environments run on the host.

        Returns:
            A `Proposal` from `jaxrl_sentinel.algorithms.state`.
        """
        keys, rollout_keys, learn_keys = split_each(state.local.keys, 3)
        local = state.local._replace(keys=rollout_keys)
        if self.envs is None:
            assert batch is not None, "With environments on the host, step takes a batch."
            experience = rollout.from_host(batch)
            metrics, stages = rollout.policy_lag(batch), nonfinite_sum(OrderedDict(actions=batch.log_prob))
        else:
            metrics, stages = {}, OrderedDict()
            local, experience = rollout.collect(
                self.envs, self.policy(state.learner), local, self.batch_length
            )
        sound = self.quarantined(experience, state.counters)
        local = local._replace(keys=keys, buffer=self.store(local.buffer, sound))
        audited.require_same_layout("buffer", state.local.buffer, local.buffer)
        result = self.learn(state.learner, sound._replace(buffer=local.buffer), learn_keys)
        learner, found = audited.learned(result)
        stages |= nonfinite_sum({"batch": sound}) | found.stages
        seen = signs.of_experience(sound._replace(obs=self.spec.split(sound.obs)[0])) | found.signs
        diagnostics = Diagnostics(metrics | found.metrics, stages, found.fingerprints, seen)
        return Proposal(learner, local, experience.tally, diagnostics, experience.nonfinite)

    def quarantined(self, experience: Experience, counters: Counters) -> Batch:
        """The batch to learn from. A blow-up costs the steps that the config's `discounting` looks ahead."""
        discount = getattr(self.config, "discounting", 0.99)
        horizon = 1 / jnp.maximum(1 - discount, 1 / self._actions_in_an_episode)
        return quarantine.apply(experience, horizon, counters.quarantine_rate)

    @property
    def batch_length(self) -> int:
        """The `T` of a `js.Batch`."""
        return self.config.steps_per_update // self._rows

    @property
    def steps_per_update(self) -> int:
        """The environment steps in one update, over all devices. A repeated action counts each time."""
        return self.config.steps_per_update * (self.envs.env.rules.action_repeat if self.envs else 1)

    def _whole_state(self, key: PRNGKeyArray) -> State:
        learner_key, env_key = jax.random.split(key)
        learner = jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), self.init_learner(learner_key))
        policy = self.policy(learner)
        require_sound(policy, f"{type(self).__name__}.policy")
        keys, buffer = jax.random.split(env_key, self._rows), repeat_rows(self.init_buffer(), self._rows)
        counters = Counters.zero(self.tolerates)
        if self.envs is None:
            return State(learner, counters, Local(None, keys, buffer=buffer))
        keys, reset_keys = split_each(keys, 2)
        episodes = self.envs.stagger(self.envs.reset(reset_keys))
        return State(learner, counters, Local(episodes, keys, initial_carries(policy, len(keys)), buffer))

    def _mapped_step(self, state: State, batch: Trajectories | None) -> tuple[State, Update]:
        devices = lax.axis_size(AXIS)
        self.config.require_divisible(self._layout)
        if isinstance(state.local, Local) and len(state.local.keys) * devices != self._rows:
            raise UsageError(
                f"Each of the {devices} devices should hold {self._rows // devices} of the {self._rows} "
                f"environments, but holds {len(state.local.keys)}. Map `init` over the same axis as `step`: "
                "jax.pmap(algorithm.init, axis_name=js.AXIS)."
            )
        return audited.apply_if_sound(state, self.propose(state, batch), self.steps_per_update)

    @property
    def _layout(self) -> Layout:
        return Layout(lax.axis_size(AXIS), on_host=self.envs is None)

    @property
    def _rows(self) -> int:
        """Of `State.local`, over all devices."""
        return self.config.trajectories if self.envs is None else self.config.num_envs
