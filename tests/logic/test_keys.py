"""Each function gives a program and its arguments. A comment marks each draw that reuses a key."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from jax.sharding import PartitionSpec as P

import jaxrl_sentinel as js
from tests.logic.pucks import assert_as_marked

PROGRAMS = []


def program(make):
    PROGRAMS.append(make)
    return make


@program
def a_key_is_split_twice(key):
    def f(key):
        a = random.normal(random.split(key)[1])
        return a, jax.jit(lambda key: random.bernoulli(random.split(key, 3)[1]))(key)  # key_reused

    return f, key


@program
def a_python_loop_forgets_to_split(key):
    return (lambda key: [random.normal(key) for _ in range(3)]), key  # key_reused


@program
def a_scan_closes_over_its_key(key):
    def f(key, x):
        return lax.scan(lambda x, _: (x + random.normal(key), x), x, length=20)  # key_reused: turn

    return f, key, 0.0


@program
def a_while_loop_carries_the_old_key(key):
    def retry(carry):
        return carry[0], random.uniform(random.split(carry[0])[1])  # key_reused: turn

    return (lambda key: lax.while_loop(lambda carry: carry[1] < 0.9, retry, (key, 0.0))[1]), key


@program
def an_outer_loop_gives_the_inner_the_same_keys(key):
    def epoch(x, _):
        return lax.scan(lambda x, key: (x + random.normal(key), None), x, random.split(key, 5))  # key_reused

    return (lambda x: lax.scan(epoch, x, length=3)), 0.0


@program
def the_key_from_before_a_loop_is_used_after_it(key):
    def turn(key, _):
        key, mine = random.split(key)
        return key, random.normal(mine)

    def f(key):
        _, noise = lax.scan(turn, key, length=9)
        return noise, random.uniform(random.split(key)[1])  # key_reused

    return f, key


@program
def a_loops_last_key_is_used_after_it(key):
    def f(key):
        keys = random.split(key, 5)
        return lax.map(random.normal, keys), random.uniform(keys[-1])  # key_reused

    return f, jax.eval_shape(lambda: key)


@program
def a_branch_uses_a_key_that_was_used_before(key):
    def f(key, x):
        x += random.normal(key)
        return lax.cond(x > 0, lambda: random.uniform(key), lambda: x)  # key_reused

    return f, key, 1.0


@program
def vmap_gets_copies_of_a_key(key):
    return jax.vmap(lambda key: random.normal(key)), jnp.stack([key] * 3)  # key_reused: rows


@program
def two_rows_of_keys_overlap(key):
    def f(key):
        keys = random.split(key, 5)
        return jax.vmap(random.normal)(keys[:3]), jax.vmap(random.normal)(keys[2:])  # key_reused

    return f, key


@program
def reuse_within_remat_and_grad(key):
    def loss(x):
        return x * random.normal(key) + x * x * random.uniform(key)  # key_reused

    return jax.value_and_grad(jax.checkpoint(loss)), 1.0


@program
def every_device_explores_alike(key):
    def act(key, obs):
        return jnp.tanh(obs) + 0.1 * random.normal(key, obs.shape)  # key_reused: device

    return jax.pmap(act, in_axes=(None, 0)), key, jnp.arange(24.0).reshape(4, 2, 3)


@program
def zeros_stand_in_for_the_data(key):
    return jax.pmap(lambda x: x + random.normal(key, x.shape)), jnp.zeros((4, 3))  # key_reused: device


@program
def new_parameters_are_applied_on_each_device(key):
    def start(key, x):
        a, b, c = random.split(key, 3)
        embedding, w, bias = random.normal(a, (3,)), random.normal(b, (3, 3)), random.normal(c, (3,))
        loss = jax.grad(lambda w: jax.vmap(lambda x: w @ x + bias)(x + embedding).std() + (w * w).sum())
        return embedding, loss(w)

    return jax.pmap(start, in_axes=(None, 0)), key, jnp.arange(24.0).reshape(4, 2, 3)


@program
def each_leaf_of_a_batch_is_shuffled_alike(key):
    return lambda batch: jax.tree.map(lambda x: random.permutation(key, x), batch), [jnp.eye(8), jnp.ones(8)]


@program
def each_leaf_gets_the_same_noise(key):
    return lambda xs: jax.tree.map(lambda x: x + random.normal(key), xs), [jnp.ones(8)] * 2  # key_reused


@program
def pmap_gets_replicated_keys(key):
    def act(key, logits):
        return lax.map(lambda key: random.categorical(key, logits), random.split(key))  # key_reused: device

    return jax.pmap(act), jnp.stack([key] * 4), jnp.arange(12.0).reshape(4, 3)


@program
def shard_map_folds_in_one_axis_of_two(key):
    def drop(key, x):
        key = random.fold_in(key, lax.axis_index("rows"))
        return jnp.where(random.bernoulli(key, 0.5, x.shape), x, 0)  # key_reused: device

    mesh = jax.sharding.Mesh(np.array(jax.devices()).reshape(2, 2), ("rows", "columns"))
    spec = P("rows", "columns")
    return jax.shard_map(drop, mesh=mesh, in_specs=(P(), spec), out_specs=spec), key, jnp.eye(4)


@program
def each_device_has_its_own_noise_and_the_same_weights(key):
    def start(key, obs):
        weigh, shift, shuffle, explore = random.split(key, 4)
        weights, bias = random.normal(weigh, (3, 3)), random.normal(shift, (3,))
        mean = random.permutation(shuffle, obs) @ weights + bias
        return weights, mean + random.normal(random.fold_in(explore, lax.axis_index("d")), mean.shape)

    return jax.pmap(start, "d", in_axes=(None, 0)), key, jnp.arange(24.0).reshape(4, 2, 3)


@program
def replicated_parameters_get_the_same_noise(key):
    def update(key, params, x):
        return params - lax.pmean(x, "d") + random.normal(key, params.shape)

    return jax.pmap(update, "d"), jnp.stack([key] * 4), jnp.ones((4, 3)), jnp.arange(12.0).reshape(4, 3)


@program
def a_draw_is_rematerialised_and_differentiated(key):
    def loss(x, key):
        return jnp.sin(x * random.normal(key))

    def f(x, a, b):
        return jax.value_and_grad(jax.checkpoint(loss))(x, a), loss(x, b), jax.grad(loss)(x, b)

    return f, 1.0, *random.split(key)


@program
def vmap_turns_branches_into_selects(key):
    def f(key, which):
        return lax.switch(which, [random.normal, random.uniform, random.exponential], key)

    return jax.vmap(f), random.split(key, 3), jnp.arange(3)


@program
def loops_index_and_fold_their_keys(key):
    def f(a, b):
        keys = random.split(a, 9)
        return lax.fori_loop(
            0, 9, lambda i, x: x + random.normal(keys[i]) * random.normal(random.fold_in(b, i)), 0.0
        )

    return f, *random.split(key)


@program
def samplers_use_their_key_in_several_ways(key):
    def f(key):
        a, b, c, d, e = random.split(key, 5)
        counts = (
            random.poisson(a, 20.0),
            random.binomial(b, 9, 0.3),
            random.multinomial(c, 3, jnp.ones(3) / 3),
        )
        return counts, random.beta(d, 1.0, 2.0), random.choice(e, 9, (3,), replace=False)

    return f, key


@program
def a_clone_is_meant_and_an_unused_draw_is_harmless(key):
    return (lambda key: (random.normal(key), random.normal(random.clone(key)), random.bits(key))[:2]), key


@pytest.mark.parametrize("make_key", [random.key, random.PRNGKey], ids=["typed", "raw"])
@pytest.mark.parametrize("make", PROGRAMS, ids=lambda make: make.__name__)
def test_it_finds_the_marked_draws_and_no_other(make, make_key):
    assert_as_marked(js.check_keys(*make(make_key(0))), make)


def test_a_function_that_cannot_be_traced_is_refused_with_the_cause():
    with pytest.raises(TypeError, match=r"check_keys cannot trace.*TracerBoolConversionError"):
        js.check_keys(lambda key: 1 if random.bernoulli(key) else 0, random.key(0))
