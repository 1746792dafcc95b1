"""Returns on gymnax beside Rejax's PPO, and on Jumanji beside a random legal policy. Needs rejax.

python benchmarks/suites.py gymnax CartPole-v1
python benchmarks/suites.py gymnax Breakout-MinAtar --search
python benchmarks/suites.py jumanji Snake-v1

Every policy is scored by a loop over the library's own `step`, which uses nothing of the trainer's.
"""

import itertools
import json
import tempfile
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import tyro

import jaxrl_sentinel as js
from jaxrl_sentinel.training.resolving import resolve

Act = Callable[[Any, jax.Array | None], jax.Array]
"""From an observation and a key to an action. With None for the key, the likeliest."""

EPISODES, SEARCH_SEED = 128, 100
SEARCHED = {"learning_rate": (5e-4, 2e-3), "normalize_observations": (False, True)}


def ours(library: str, name: str, seed: int, settings: dict[str, Any]) -> Act:
    with tempfile.TemporaryDirectory() as out:
        return js.train(name, library=library, seed=seed, out=out, run_evals=False, **settings).policy


def rejax_ppo(library: str, name: str, seed: int, settings: dict[str, Any]) -> Act:
    import rejax_peer

    same = resolve({"library": library, "env": name, **settings, "num_evals": 1}).to_dict()
    ppo = rejax_peer.ppo_with(same).replace(eval_callback=lambda *_: ())
    state, _ = jax.jit(lambda key: ppo.train(key))(jax.random.PRNGKey(seed))

    def act(obs: jax.Array, key: jax.Array | None) -> jax.Array:
        obs = ppo.normalize_obs(state.obs_rms_state, obs) if ppo.normalize_observations else obs
        logits = ppo.actor.apply(state.actor_ts.params, obs[None], method="_action_dist").logits[0]
        return logits.argmax() if key is None else jax.random.categorical(key, logits)

    return act


def random_legal(obs: Any, key: jax.Array | None, joint: bool) -> jax.Array:
    logits = jnp.where(obs.action_mask, 0.0, -1e9)
    if not joint:
        return jax.random.categorical(key, logits)
    return jnp.stack(jnp.unravel_index(jax.random.categorical(key, logits.ravel()), logits.shape))


def legality(mask: jax.Array, action: jax.Array, joint: bool) -> tuple[jax.Array, jax.Array]:
    """Whether the action is legal, and whether any is."""
    if joint:
        return mask[tuple(action)], mask.any()
    return jnp.take_along_axis(mask, action[..., None], -1).all(), mask.any(-1).all()


def is_joint(env: Any) -> bool:
    return env.action_spec.shape != env.observation_spec.action_mask.shape[:-1]


def score(library: str, name: str, act: Act, samples: bool) -> dict[str, float]:
    """The mean return. With masks, also the totals of steps, of illegal actions and of dead ends."""
    made = __import__(library).make(name)

    def reset(key: jax.Array) -> tuple[Any, Any]:
        if library == "gymnax":
            return made[0].reset(key, made[1])
        state, first = made.reset(key)
        return first.observation, state

    def step(now: tuple) -> tuple:
        key, obs, state, _, totals = now
        key, act_key, step_key = jax.random.split(key, 3)
        action, legal, possible = act(obs, act_key if samples else None), True, True
        if library == "gymnax":
            obs, state, reward, terminated, truncated, _ = made[0].step(step_key, state, action, made[1])
            done = terminated | truncated
        else:
            legal, possible = legality(obs.action_mask, action, is_joint(made))
            state, result = made.step(state, action)
            obs, reward, done = result.observation, result.reward, result.last()
        counts = [reward, 1, jnp.logical_not(legal) & possible, jnp.logical_not(possible)]
        return key, obs, state, done, totals + jnp.array(counts, jnp.float32)

    def episode(key: jax.Array) -> jax.Array:
        key, reset_key = jax.random.split(key)
        start = (key, *reset(reset_key), False, jnp.zeros(4))
        return jax.lax.while_loop(lambda now: ~now[3], step, start)[-1]

    keys = jax.random.split(jax.random.PRNGKey(12345), EPISODES)
    reward, *counts = np.asarray(jax.jit(lambda keys: jax.lax.map(episode, keys))(keys)).sum(0).tolist()
    names = ("steps", "illegal", "dead_ends") if library == "jumanji" else ()
    return {"return": round(reward / EPISODES, 1)} | dict(zip(names, map(int, counts), strict=False))


def measure(train: Callable[..., Act], library: str, name: str, seed: int, settings: dict[str, Any]) -> float:
    act = train(library, name, seed, settings)
    found = {"likeliest": score(library, name, act, False), "sampled": score(library, name, act, True)}
    print(json.dumps({"env": name, "trainer": train.__name__, "seed": seed, **settings, **found}), flush=True)
    return max(each["return"] for each in found.values())


def main(
    library: Literal["gymnax", "jumanji"],
    name: str,
    /,
    seeds: tuple[int, ...] = (0, 1, 2),
    steps: int | None = None,
    search: bool = False,
    peer: bool = True,
) -> None:
    """With `search`, both trainers have a perceptron, and each takes its best of the same four settings."""
    given = {"steps": steps} if steps else {}
    if library == "jumanji":
        joint = is_joint(__import__(library).make(name))
        found = score(library, name, lambda obs, key: random_legal(obs, key, joint), True)
        print(json.dumps({"env": name, "trainer": "random", **found}), flush=True)
    for train in [ours, rejax_ppo] if library == "gymnax" and peer else [ours]:
        settings = given
        if search:
            grid = [dict(zip(SEARCHED, x, strict=True)) for x in itertools.product(*SEARCHED.values())]
            tried = [given | {"network": "mlp"} | each for each in grid]
            settings = tried[np.argmax([measure(train, library, name, SEARCH_SEED, each) for each in tried])]
        for seed in seeds:
            measure(train, library, name, seed, settings)


if __name__ == "__main__":
    tyro.cli(main)
