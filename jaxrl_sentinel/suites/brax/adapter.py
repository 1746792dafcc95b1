"""A Brax or Playground environment as a `js.Env`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PRNGKeyArray

from jaxrl_sentinel import user_code
from jaxrl_sentinel.aliases import PyTree, UserObject
from jaxrl_sentinel.envs import lanes
from jaxrl_sentinel.envs.base import Spec, TimeStep
from jaxrl_sentinel.envs.checked import CheckedEnv
from jaxrl_sentinel.errors import UsageError, unknown
from jaxrl_sentinel.leaves import is_key
from jaxrl_sentinel.suites.base import inherits
from jaxrl_sentinel.suites.brax import setup

if TYPE_CHECKING:
    from brax.envs import Env, State

_TIME_OUT = (
    "An episode that ends with info['time_out'] counts as truncated, as with Brax's bootstrap_on_timeout. "
    "--no-bootstrap-on-timeout turns that off."
)
_SOURCE = """

def reset(key):
    state = env.reset(jax.random.key_data(key)){counters}
    return state, None


def step(state, action):
    return env.step(state, action), None"""


class BraxEnv(CheckedEnv):
    """Adapts a `brax.envs.Env`. If it sets `num_discrete_actions`, its action is an integer below that."""

    stored_obs = ".obs"

    def __init__(self, env: Env, options: "Options") -> None:
        self._options = options
        super().__init__(env, options.dtype)
        if gains_from_lanes(env):
            self.vmap = lanes.vmap
        self._reads_time_out = options.bootstrap_on_timeout
        if self._reads_time_out is None:  # Brax's own pendulum sets `time_out` when its pole falls
            self._reads_time_out = not inherits(
                type(env.unwrapped), "brax.envs.inverted_pendulum", "InvertedPendulum"
            )
        self._kept = _keys_to_keep(options.keep_info, self.traced_step.out_info[0].info)

    def _as_env(self) -> _Translated:
        return _Translated(self.unwrapped, self._options.wrapped)

    @property
    def frame_seconds(self) -> float:
        return self.unwrapped.dt * self.rules.action_repeat

    @property
    def notes(self) -> tuple[str, ...]:
        unasked = self._reads_time_out and self._options.bootstrap_on_timeout is None
        return (_TIME_OUT,) if unasked and "time_out" in self.traced_step.out_info[0].info else ()

    def timed_out(self, state: State) -> Bool[Array, ""]:
        return jnp.asarray(state.info.get("time_out", 0) if self._reads_time_out else 0) > 0

    def restart(
        self, previous: State, start: State, cached: Bool[Array, ""], broken: Bool[Array, ""]
    ) -> State:
        start = _with_kept_info(previous, start, self._kept, broken)
        return _as_wrapped(previous, start, cached) if self._options.wrapped else start

    def _classes(self) -> list[object]:
        return [self._options.randomization_fn, *super()._classes(), *type(self.unwrapped.unwrapped).__mro__]

    def as_source(self) -> str:
        changes = self.unwrapped.as_source() if isinstance(self.unwrapped, Remodelled) else ""
        return changes + _SOURCE.format(counters=_COUNTERS_SOURCE if self._options.wrapped else "")


class Options(NamedTuple):
    solver_iterations: int | None = None
    randomization_fn: UserObject = None
    dtype: str = "float32"
    keep_info: tuple[str, ...] = ()
    bootstrap_on_timeout: bool | None = None
    wrapped: bool = False
    """Whether `info` is treated as in the training wrappers of Brax and Playground."""
    num_envs: int = 1
    unwraps: bool = False
    """Whether those wrappers are taken off, if the environment has them."""

    def adapt(self, env: Env, model: str) -> BraxEnv:
        """`model` is the attribute that holds the environment's physics."""
        wrappers = training_wrappers(env) if self.unwraps else []
        if wrappers:
            adapted = self._replace(wrapped=True).adapt(_without(env, wrappers), model)
            if self.randomization_fn is None and any("Randomization" in type(x).__name__ for x in wrappers):
                adapted.left_unchecked = _ALREADY_RANDOMIZED
            return adapted
        if self.solver_iterations is not None or self.randomization_fn is not None:
            if not hasattr(env.unwrapped, model):
                raise UsageError(f"{type(env).__name__} has no `{model}`, so its physics cannot be changed.")
            randomize = user_code.obtain("randomization_fn", self.randomization_fn)
            env = Remodelled(env, model, self.solver_iterations, randomize, self.num_envs)
        return BraxEnv(env, self)


_WRAPPER_MODULES = ("brax.envs.wrappers.training", "mujoco_playground._src.wrapper")
_ALREADY_RANDOMIZED = (
    "The wrapper has already run its randomization_fn, and does not keep it. To check that too, pass it as "
    "randomization_fn."
)


def training_wrappers(env: UserObject) -> list[Env]:
    """Those by which the libraries batch, limit and reset episodes, outermost first."""
    inner = training_wrappers(env.env) if "env" in vars(env) and hasattr(env.env, "unwrapped") else []
    is_one = any(
        kind.__module__ in _WRAPPER_MODULES and kind.__name__ != "Wrapper" for kind in type(env).__mro__
    )
    return [env, *inner] if is_one else inner


def _without(env: UserObject, wrappers: list[Env]) -> Env:
    """Any wrapper of the user's own around them stays, as a copy."""
    if not wrappers:
        return env
    if env is wrappers[0]:
        return _without(env.env, wrappers[1:])
    kept = object.__new__(type(env))
    vars(kept).update(vars(env), env=_without(env.env, wrappers))
    return kept


class _Translated:
    """Brax's one `State` as a state and a `TimeStep`."""

    def __init__(self, env: Env, counts: bool) -> None:
        self._env, self._reset, self._counts = env, jax.jit(setup.patched()(env.reset)), counts
        with user_code.blamed(f"{type(env).__name__}.reset"):
            self.spec = _spec(env, jax.eval_shape(self._reset, jax.ShapeDtypeStruct((2,), "uint32")))

    def reset(self, key: PRNGKeyArray) -> tuple[State, TimeStep]:
        # Brax environments are written for raw keys, and many keep one in their state.
        state = self._reset(jax.random.key_data(key))
        return _with_time_step(_with_counters(state) if self._counts else state)

    def step(self, state: State, action: Array) -> tuple[State, TimeStep]:
        with setup.patched():
            state = self._env.step(state, action)
        return _with_time_step(_counted(state) if self._counts else state)


def _with_time_step(state: State) -> tuple[State, TimeStep]:
    """A metric that is an array gives its mean, and a nested one is named `outer/inner`."""
    metrics = {
        jax.tree_util.keystr(path, simple=True, separator="/"): jnp.mean(x) if jnp.ndim(x) else x
        for path, x in jax.tree.leaves_with_path(state.metrics)
        if jnp.size(x) and not is_key(x)
    }
    return state, TimeStep(state.obs, state.reward, state.done, metrics)


def _spec(env: Env, state: State) -> Spec:
    entries = state.obs.values() if isinstance(state.obs, Mapping) else [state.obs]
    if not all(hasattr(entry, "shape") for entry in entries):
        raise UsageError("The observation must be an array, or a flat dictionary of arrays.")
    if state.reward.shape or state.done.shape:
        raise UsageError(f"reward and done must be scalars, not {state.reward.shape} and {state.done.shape}.")
    choices = getattr(env, "num_discrete_actions", None)
    return Spec(jax.tree.map(lambda x: x.shape, state.obs), int(choices or env.action_size), bool(choices))


# The entries of `info` that Playground's and Brax's wrappers give a meaning.
_PRESERVED, _DONE_COUNT = "AutoResetWrapper_preserve_info", "AutoResetWrapper_done_count"
_STEPS, _EPISODE_DONE, _TRUNCATION = "steps", "episode_done", "truncation"
_COUNTERS_SOURCE = (
    f"\n    state.info.update({_STEPS}=0.0, {_EPISODE_DONE}=0.0, {_TRUNCATION}=0.0, {_DONE_COUNT}=0)"
)
"""What `_with_counters` does, for a script."""


def _keys_to_keep(asked: Collection[str], info: Collection[str]) -> list[str]:
    for key in asked:
        if key not in info:
            raise unknown("keep_info key", key, info)
    return [key for key in info if key in (*asked, _PRESERVED)]


def _with_kept_info(previous: State, start: State, keys: Collection[str], broken: Bool[Array, ""]) -> State:
    """`start` with some of `previous.info`. After a quarantine, what is not finite there is left behind."""

    def kept(old: Array, new: Array) -> Array:
        inexact = jnp.issubdtype(old.dtype, jnp.inexact)
        return jnp.where(broken & ~jnp.isfinite(old), new, old) if inexact else old

    info = {key: jax.tree.map(kept, previous.info[key], start.info[key]) for key in keys}
    return start.replace(info=start.info | info)


def _as_wrapped(previous: State, start: State, cached: Bool[Array, ""]) -> State:
    """Where the start is a `cached` one, the libraries' wrappers keep all of `info` and `metrics`."""
    info, metrics = jax.tree.map(
        lambda old, new: jnp.where(cached, old, new),
        (previous.info, previous.metrics),
        (start.info, start.metrics),
    )
    info[_STEPS] = jnp.zeros_like(info[_STEPS])
    info[_DONE_COUNT] = previous.info[_DONE_COUNT] + 1
    info[_EPISODE_DONE] = jnp.asarray(cached, info[_EPISODE_DONE].dtype)
    info[_TRUNCATION] = jnp.asarray(cached & (previous.done == 0), info[_TRUNCATION].dtype)
    return start.replace(info=info, metrics=metrics)


def _with_counters(state: State) -> State:
    """A first state, with the counts and flags that those wrappers keep for the environment to read."""
    zeros = dict.fromkeys([_STEPS, _EPISODE_DONE, _TRUNCATION], jnp.zeros(()))
    return state.replace(info=state.info | zeros | {_DONE_COUNT: jnp.zeros((), jnp.int32)})


def _counted(state: State) -> State:
    flags = dict.fromkeys([_EPISODE_DONE, _TRUNCATION], jnp.zeros(()))
    return state.replace(info=state.info | flags | {_STEPS: state.info[_STEPS] + 1})


_MODEL_KEY = "randomized_model"


class Remodelled:
    """Runs an environment on a changed model, without changing the environment for good.

    `attribute` is where the innermost environment keeps its model.

    `randomize(model, keys)` is Brax's: it gives a batch of models, and `in_axes` for the leaves that vary.
    Each episode draws its own, and carries those leaves in its state. If a model does not follow from its key
    alone, as with `linspace` or NumPy's generator, a batch of `num_envs` is made once, to draw from.
    """

    def __init__(
        self,
        env: Env,
        attribute: str,
        solver_iterations: int | None,
        randomize: Callable[[PyTree, Array], tuple[PyTree, PyTree]] | None,
        num_envs: int = 1,
    ) -> None:
        self._env, self._attribute, self._randomize = env, attribute, randomize
        self._model = getattr(env.unwrapped, attribute)
        self._iterations = solver_iterations
        self._batch: dict[str, Array] = {}
        if solver_iterations is not None:
            self._model = self._model.tree_replace({"opt.iterations": solver_iterations})
        self._original = self._model
        if randomize is not None:
            keys = jax.random.split(jax.random.PRNGKey(0), max(num_envs, 2))
            (_, batch), (models, last) = self._randomized(keys), self._randomized(keys[-1:])
            self._model = _with(models, {path: x[0] for path, x in last.items()})  # some changes do not vary
            if not all(np.allclose(batch[path][-1], x[0], equal_nan=True) for path, x in last.items()):
                self._batch = batch

    def __getattr__(self, name: str) -> UserObject:
        return getattr(self._env, name)

    def reset(self, key: Array) -> State:
        drawn = {}
        if self._randomize is not None:
            key, model_key = jax.random.split(key)
            batch = self._batch or self._randomized(model_key[None])[1]
            row = jax.random.randint(model_key, (), 0, len(next(iter(batch.values())))) if self._batch else 0
            drawn = {path: x[row] for path, x in batch.items()}
        with self._using(drawn):
            state = self._env.reset(key)
        return state.replace(info=state.info | {_MODEL_KEY: drawn})

    def _randomized(self, keys: Array) -> tuple[PyTree, dict[str, Array]]:
        """The batch of models, and its varying leaves by path, with the batch axis first."""
        assert self._randomize is not None
        models, in_axes = self._randomize(self._original, keys)
        varying = {jax.tree_util.keystr(path): axis for path, axis in jax.tree.leaves_with_path(in_axes)}
        leaves = {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(models)}
        if type(models) is not type(self._original) or not varying or varying.keys() - leaves.keys():
            raise UsageError(
                "randomization_fn must return the batch of models, and in_axes: a model whose fields "
                "are 0 where they vary, and None elsewhere."
            )
        return models, {path: jnp.moveaxis(leaves[path], axis, 0) for path, axis in varying.items()}

    def step(self, state: State, action: Array) -> State:
        drawn = state.info[_MODEL_KEY]
        with self._using(drawn):
            state = self._env.step(state, action)
        return state.replace(info=state.info | {_MODEL_KEY: drawn})

    def as_source(self) -> str:
        """Python that makes these changes to an `env`, with the model that the `arrays` of a step hold."""
        model, lines = f"env.unwrapped.{self._attribute}", []
        if self._iterations is not None:
            lines.append(f"{model} = {model}.tree_replace({{'opt.iterations': {self._iterations}}})")
        if self._randomize is not None:
            lines.append(
                f"""drawn = "state.info['{_MODEL_KEY}'][{{!r}}]".format  # the episode's own model"""
            )
            each = "lambda path, x: arrays.get(drawn(jax.tree_util.keystr(path)), x)"
            lines.append(f"{model} = jax.tree.map_with_path({each}, {model})")
        return "".join(f"{line}\n" for line in lines)

    @contextlib.contextmanager
    def _using(self, drawn: dict[str, Array]) -> Iterator[None]:
        inner = self._env.unwrapped
        original = getattr(inner, self._attribute)
        setattr(inner, self._attribute, _with(self._model, drawn))
        try:
            yield
        finally:
            setattr(inner, self._attribute, original)


def _with(model: PyTree, leaves: dict[str, Array]) -> PyTree:
    return jax.tree.map_with_path(lambda path, x: leaves.get(jax.tree_util.keystr(path), x), model)


_MANY_ITERATIONS, _FEW_FREEDOMS = 50, 6


def gains_from_lanes(env: Env) -> bool:
    """Of Brax's own physics, short vectors do, and so does a small solver with iterations to spare."""
    if jax.default_backend() != "cpu" or not hasattr(env, "sys"):
        return False
    if env.backend == "generalized":
        return bool(env.sys.solver_iterations >= _MANY_ITERATIONS and env.sys.qd_size() <= _FEW_FREEDOMS)
    return env.backend in ("positional", "spring")
