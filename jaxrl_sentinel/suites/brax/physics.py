"""Runs a Brax or Playground environment on a changed model, without changing the environment for good."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_sentinel.errors import UsageError

MODEL_KEY = "randomized_model"


class Remodelled:
    """`attribute` is where the innermost environment keeps its model.

    `randomize(model, keys)` is Brax's: it gives a batch of models, and `in_axes` for the leaves that vary.
    Each episode draws its own, and carries those leaves in its state. If a model does not follow from its key
    alone, as with `linspace` or NumPy's generator, a batch of `num_envs` is made once, to draw from.
    """

    def __init__(
        self,
        env: Any,
        attribute: str,
        solver_iterations: int | None,
        randomize: Callable[..., Any] | None,
        num_envs: int = 1,
    ) -> None:
        self._env, self._attribute, self._randomize = env, attribute, randomize
        self._model = getattr(env.unwrapped, attribute)
        self._iterations = solver_iterations
        self._batch: dict[str, jax.Array] = {}
        if solver_iterations is not None:
            self._model = self._model.tree_replace({"opt.iterations": solver_iterations})
        self._original = self._model
        if randomize is not None:
            keys = jax.random.split(jax.random.PRNGKey(0), max(num_envs, 2))
            (_, batch), (models, last) = self._randomized(keys), self._randomized(keys[-1:])
            self._model = _with(models, {path: x[0] for path, x in last.items()})  # some changes do not vary
            if not all(np.allclose(batch[path][-1], x[0], equal_nan=True) for path, x in last.items()):
                self._batch = batch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    def reset(self, key: jax.Array) -> Any:
        drawn = {}
        if self._randomize is not None:
            key, model_key = jax.random.split(key)
            batch = self._batch or self._randomized(model_key[None])[1]
            row = jax.random.randint(model_key, (), 0, len(next(iter(batch.values())))) if self._batch else 0
            drawn = {path: x[row] for path, x in batch.items()}
        with self._using(drawn):
            state = self._env.reset(key)
        return state.replace(info=state.info | {MODEL_KEY: drawn})

    def _randomized(self, keys: jax.Array) -> tuple[Any, dict[str, jax.Array]]:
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

    def step(self, state: Any, action: jax.Array) -> Any:
        with self._using(drawn := state.info[MODEL_KEY]):
            state = self._env.step(state, action)
        return state.replace(info=state.info | {MODEL_KEY: drawn})

    def as_source(self) -> str:
        """Python that makes these changes to an `env`, with the model that the `arrays` of a step hold."""
        model, lines = f"env.unwrapped.{self._attribute}", []
        if self._iterations is not None:
            lines.append(f"{model} = {model}.tree_replace({{'opt.iterations': {self._iterations}}})")
        if self._randomize is not None:
            lines.append(f"""drawn = "state.info['{MODEL_KEY}'][{{!r}}]".format  # the episode's own model""")
            each = "lambda path, x: arrays.get(drawn(jax.tree_util.keystr(path)), x)"
            lines.append(f"{model} = jax.tree.map_with_path({each}, {model})")
        return "".join(f"{line}\n" for line in lines)

    @contextlib.contextmanager
    def _using(self, drawn: dict[str, jax.Array]) -> Iterator[None]:
        inner = self._env.unwrapped
        original = getattr(inner, self._attribute)
        setattr(inner, self._attribute, _with(self._model, drawn))
        try:
            yield
        finally:
            setattr(inner, self._attribute, original)


def _with(model: Any, leaves: dict[str, jax.Array]) -> Any:
    return jax.tree.map_with_path(lambda path, x: leaves.get(jax.tree_util.keystr(path), x), model)
