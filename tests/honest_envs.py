"""Tasks that a trainer can get wrong without any error. Episodes are meant to last 50 steps."""

import jax
import jax.numpy as jnp

import jaxrl_sentinel as js

TASKS = ("Prize", "Windfall", "Force", "Spike", "Cliff", "CostlyCliff", "Explosion", "Runaway", "Unlucky")


class Tasks(js.Env):
    """Variations on a slider that must be pushed to zero, where a good policy earns 49.

    The task is a number in the state, so that one compiled program trains them all.

    Prize        Reaching 1.1 ends the episode with 10,000.
    Windfall     One reward in 5,000 is -1e30, whatever the policy does.
    Force        A sensor reads noise, or a force of 600 to 3,000, which must be answered. The best is 7.5.
    Spike        One observation in 5,000 is 1e8.
    Cliff        The reward is 1 + x, and past 1.5 the state is NaN. Stopping short earns about 112.
    CostlyCliff  Likewise, less 5 for each step, so that an early end would pay.
    Explosion    Like Cliff, but the state and the reward grow for five steps before they overflow.
    Runaway      Likewise, but they grow only fivefold in a step, for 17 steps.
    Unlucky      One reward in 1,000 is NaN, whatever the policy does.
    """

    spec = js.Spec((1,), 1)

    def __init__(self, task=0):
        self.task = task

    def reset(self, key):
        key, start = jax.random.split(key)
        x = jax.random.uniform(start, minval=-1)
        return (key, x), js.TimeStep(x[None])

    def step(self, state, action):
        (key, luck, size, noise), before = jax.random.split(state[0], 4), state[1]
        chance, x = jax.random.uniform(luck), before + 0.1 * action[0]
        force = jnp.where(
            chance < 0.015, jax.random.uniform(size, (), float, 600, 3000), jax.random.normal(noise)
        )
        answer = jnp.where(before > 500, 10 * (1 - jnp.abs(action[0] - (before - 1800) / 1500)), 0)
        fallen, exploded = jnp.where(x > 1.5, jnp.nan, x), jnp.where(before > 1.5, 1e8 * before, x)
        ran = jnp.where(before > 1e12, jnp.nan, jnp.where(before > 1.5, 5 * before, x))
        each = {  # the state, the observation and the reward
            "Prize": (x, x, jnp.where(x > 1.1, 1e4, 1 - x**2)),
            "Windfall": (x, x, jnp.where(chance < 2e-4, -1e30, 1 - x**2)),
            "Force": (force, force, answer),
            "Spike": (x, jnp.where(chance < 2e-4, 1e8, x), 1 - x**2),
            "Cliff": (fallen, fallen, 1 + fallen),
            "CostlyCliff": (fallen, fallen, fallen - 4),
            "Explosion": (exploded, exploded, 1 + exploded),
            "Runaway": (ran, ran, 1 + ran),
            "Unlucky": (x, x, jnp.where(chance < 1e-3, jnp.nan, 1 - x**2)),
        }
        x, obs, reward = jnp.array([each[name] for name in TASKS])[self.task]
        return (key, x), js.TimeStep(obs[None], reward, (self.task == TASKS.index("Prize")) & (x > 1.1))
