"""Runs a Brax or Playground environment on a changed model, without changing the environment for good."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jaxrl_sentinel.errors import UsageError

_KEY = "randomized_model"


class Remodelled:
    """`attribute` is where the innermost environment keeps its model.

    `randomize(model, keys)` is Brax's: it gives a batch of models, and `in_axes` for the leaves that vary.
    Each episode draws its own, and carries those leaves in its state.
    """

    def __init__(
        self, env: Any, attribute: str, solver_iterations: int | None, randomize: Callable[..., Any] | None
    ) -> None:
        self._env, self._attribute, self._randomize = env, attribute, randomize
        self._model = getattr(env.unwrapped, attribute)
        if solver_iterations is not None:
            self._model = self._model.tree_replace({"opt.iterations": solver_iterations})

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    def reset(self, key: jax.Array) -> Any:
        drawn = {}
        if self._randomize is not None:
            key, model_key = jax.random.split(key)
            models, in_axes = self._randomize(self._model, model_key[None])
            varying = {jax.tree_util.keystr(keys): axis for keys, axis in jax.tree.leaves_with_path(in_axes)}
            leaves = {jax.tree_util.keystr(keys): leaf for keys, leaf in jax.tree.leaves_with_path(models)}
            if type(models) is not type(self._model) or not varying or varying.keys() - leaves.keys():
                raise UsageError(
                    "randomization_fn must return the batch of models, and in_axes: a model whose fields "
                    "are 0 where they vary, and None elsewhere."
                )
            drawn = {path: jax.numpy.squeeze(leaves[path], axis) for path, axis in varying.items()}
        with self._using(drawn):
            state = self._env.reset(key)
        return state.replace(info=state.info | {_KEY: drawn})

    def step(self, state: Any, action: jax.Array) -> Any:
        with self._using(drawn := state.info[_KEY]):
            state = self._env.step(state, action)
        return state.replace(info=state.info | {_KEY: drawn})

    @contextlib.contextmanager
    def _using(self, drawn: dict[str, jax.Array]) -> Iterator[None]:
        model = jax.tree.map_with_path(lambda keys, x: drawn.get(jax.tree_util.keystr(keys), x), self._model)
        inner = self._env.unwrapped
        original = getattr(inner, self._attribute)
        setattr(inner, self._attribute, model)
        try:
            yield
        finally:
            setattr(inner, self._attribute, original)
