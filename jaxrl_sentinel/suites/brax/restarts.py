"""What a Brax or Playground environment takes with it from one episode to the next."""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxrl_sentinel.errors import unknown

PRESERVED, DONE_COUNT, STEPS = "AutoResetWrapper_preserve_info", "AutoResetWrapper_done_count", "steps"
EPISODE_DONE, TRUNCATION = "episode_done", "truncation"
"""The entries of `info` that Playground's and Brax's wrappers give a meaning."""
COUNTERS_SOURCE = (
    f"\n    state.info.update({STEPS}=0.0, {EPISODE_DONE}=0.0, {TRUNCATION}=0.0, {DONE_COUNT}=0)"
)
"""What `with_counters` does, for a script."""


def keys_to_keep(asked: Collection[str], info: Collection[str]) -> list[str]:
    for key in asked:
        if key not in info:
            raise unknown("keep_info key", key, info)
    return [key for key in info if key in (*asked, PRESERVED)]


def with_kept_info(previous: Any, start: Any, keys: Collection[str], broken: Bool[Array, ""]) -> Any:
    """`start` with some of `previous.info`. After a quarantine, what is not finite there is left behind."""

    def kept(old: Array, new: Array) -> Array:
        inexact = jnp.issubdtype(old.dtype, jnp.inexact)
        return jnp.where(broken & ~jnp.isfinite(old), new, old) if inexact else old

    info = {key: jax.tree.map(kept, previous.info[key], start.info[key]) for key in keys}
    return start.replace(info=start.info | info)


def as_wrapped(previous: Any, start: Any, cached: Bool[Array, ""]) -> Any:
    """Where the start is a `cached` one, the libraries' wrappers keep all of `info` and `metrics`."""
    info, metrics = jax.tree.map(
        lambda old, new: jnp.where(cached, old, new),
        (previous.info, previous.metrics),
        (start.info, start.metrics),
    )
    info[STEPS] = jnp.zeros_like(info[STEPS])
    info[DONE_COUNT] = previous.info[DONE_COUNT] + 1
    info[EPISODE_DONE] = jnp.asarray(cached, info[EPISODE_DONE].dtype)
    info[TRUNCATION] = jnp.asarray(cached & (previous.done == 0), info[TRUNCATION].dtype)
    return start.replace(info=info, metrics=metrics)


def with_counters(state: Any) -> Any:
    """A first state, with the counts and flags that those wrappers keep for the environment to read."""
    zeros = dict.fromkeys([STEPS, EPISODE_DONE, TRUNCATION], jnp.zeros(()))
    return state.replace(info=state.info | zeros | {DONE_COUNT: jnp.zeros((), jnp.int32)})


def counted(state: Any) -> Any:
    flags = dict.fromkeys([EPISODE_DONE, TRUNCATION], jnp.zeros(()))
    return state.replace(info=state.info | flags | {STEPS: state.info[STEPS] + 1})
