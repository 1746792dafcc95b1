"""Tiny environments that need no Brax, and helpers that run steps on them."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_sentinel.algorithms import ppo
from jaxrl_sentinel.algorithms.state import AXIS
from jaxrl_sentinel.envs.base import Spec, TimeStep
from jaxrl_sentinel.training import devices
from jaxrl_sentinel.training.storage import store

SMALL = {
    "num_envs": 16,
    "unroll_length": 6,
    "batch_size": 4,
    "num_minibatches": 4,
    "num_updates_per_batch": 2,
    "policy_hidden_sizes": (8,),
    "value_hidden_sizes": (8,),
}
STEPS = 96  # in one update under SMALL


class Point:
    """Move along a line to the origin. Wandering off ends the episode."""

    spec = Spec((2,), 1)

    def reset(self, key):
        return self.observe({"x": jax.random.uniform(key, minval=-1, maxval=1), "t": jnp.int32(0)})

    def step(self, state, action):
        return self.observe({"x": state["x"] + 0.3 * action[0], "t": state["t"] + 1})

    def observe(self, state):
        x = state["x"]
        return state, TimeStep(jnp.stack([x, 0.1 * state["t"]]), 1 - jnp.abs(x), jnp.abs(x) > 1.5, {})


@dataclasses.dataclass
class Constant:
    """A reward of 1 for ever, or until a termination: the true values are known."""

    terminates: bool
    spec = Spec((1,), 1)

    def reset(self, key):
        return jnp.float32(0), TimeStep(jnp.zeros(1), jnp.float32(0), jnp.bool(False), {})

    def step(self, state, action):
        return state, TimeStep(jnp.zeros(1), jnp.float32(1), jnp.bool(self.terminates), {})


def small_ppo(env, episode_length=20, kind=ppo.PPO, **changes):
    return kind(env, ppo.Config(**SMALL | changes), episode_length)


def on_devices(fn, count, in_specs=(devices.STATE,), out_specs=(devices.STATE, devices.REPLICATED)):
    return devices.mapped(fn, devices.mesh_of(jax.devices()[:count]), in_specs, out_specs)


def train_steps(algorithm, updates, count=2):
    mesh = devices.mesh_of(jax.devices()[:count])
    state, step = jax.jit(algorithm.init)(jax.random.key(0)), on_devices(algorithm.step, count)
    state = jax.device_put(state, devices.shardings(state, mesh, devices.STATE))
    for _ in range(updates):
        state, _ = jax.block_until_ready(step(state))
    return state


def flip_bit(array, replica, element=0, bit=0):
    """An array that is still declared replicated, with one bit changed on one device."""
    buffers = []
    for position, shard in enumerate(array.addressable_shards):
        values = np.array(shard.data)
        if position == replica:
            values.reshape(-1).view(np.uint32)[element] ^= np.uint32(1 << bit)
        buffers.append(jax.device_put(values, shard.device))
    return jax.make_array_from_single_device_arrays(array.shape, array.sharding, buffers)


def flipping(job, after_update):
    """Flips the lowest bit of one weight on device 1, once, between two updates."""
    step, pending = job.step, [after_update]

    def faulty(state, batch):
        result, update = step(state, batch)
        if int(result.counters.updates) in pending:
            pending.clear()
            layer = result.learner.params["policy"]["hidden_0"]
            layer["kernel"] = flip_bit(layer["kernel"], replica=1, element=11)
        return result, update

    job.step = faulty
    return job


def on_replica(position):
    return jax.lax.axis_index(AXIS) == position


def assert_close(actual, expected, tolerance=0.0):
    actual, expected = store.flatten(actual), store.flatten(expected)
    assert actual.keys() == expected.keys()
    for path, values in expected.items():
        if values.dtype.kind == "f":
            np.testing.assert_allclose(actual[path], values, rtol=tolerance, atol=tolerance, err_msg=path)
        else:
            np.testing.assert_array_equal(actual[path], values, err_msg=path)
