"""Two versions of one program. The line to name is marked `# origin`; a pair with none must agree."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

PAIRS = {}
X = jnp.sin(jnp.arange(1.0, 13.0))
W = jnp.cos(jnp.arange(48.0)).reshape(12, 4)


def pair(steps=None):
    def register(build):
        PAIRS[build.__name__] = build, steps
        return build

    return register


def episode(length):
    dones = (jnp.arange(length) == 20).astype(jnp.float32)
    return jnp.sin(jnp.arange(length) + 0.5), jnp.cos(jnp.arange(length + 1) + 0.5), dones


def advantages(rewards, values, dones):
    def back(later, row):
        reward, value, following, done = row
        delta = reward + 0.99 * (1 - done) * following - value
        later = delta + 0.99 * 0.95 * (1 - done) * later
        return later, later

    return lax.scan(back, 0.0, (rewards, values[:-1], values[1:], dones), reverse=True)[1]


def lorenz(state, length):
    def step(state, _):
        x, y, z = state
        state = x + 0.01 * 10 * (y - x), y + 0.01 * (x * (28 - z) - y), z + 0.01 * (x * y - 8 / 3 * z)
        return state, state[0]

    return lax.scan(step, tuple(state), length=length)[1]


@pair()
def work_taken_out_of_a_loop():
    def new(rewards, values, dones):
        keep = 0.99 - 0.99 * dones
        deltas = (rewards - values[:-1]) + values[1:] * keep
        return lax.scan(lambda a, row: (row[0] + row[1] * a,) * 2, 0.0, (deltas, 0.95 * keep), reverse=True)[
            1
        ]

    return new, advantages, episode(32)


@pair(steps=(20,))
def a_rewrite_loses_the_mask():
    def new(rewards, values, dones):
        deltas = (rewards - values[:-1]) + 0.99 * (1 - dones) * values[1:]

        def back(later, delta):
            later = delta + 0.99 * 0.95 * later  # origin
            return later, later

        return lax.scan(back, 0.0, deltas, reverse=True)[1]

    return new, advantages, episode(300)


@pair(steps=())
def the_work_taken_out_of_a_loop_loses_the_mask():
    def new(rewards, values, dones):
        keep = 0.99 * 0.95 * (1 - dones)
        following = 0.99 * values[1:]  # origin
        deltas = rewards + following - values[:-1]
        return lax.scan(lambda a, row: (row[0] + row[1] * a,) * 2, 0.0, (deltas, keep), reverse=True)[1]

    return new, advantages, episode(200)


@pair()
def a_scan_becomes_an_associative_scan():
    def new(rewards, values, dones):
        deltas = rewards + 0.99 * (1 - dones) * values[1:] - values[:-1]
        both = 0.99 * 0.95 * (1 - dones), deltas
        return lax.associative_scan(lambda a, b: (a[0] * b[0], b[1] + b[0] * a[1]), both, reverse=True)[1]

    return new, advantages, episode(32)


@pair(steps=(13,))
def a_new_limit_first_bites_at_one_step():
    def old(v):
        return lax.scan(lambda v, _: (1.05 * v + 0.01,) * 2, v, length=40)[1]

    def new(v):
        def advance(v, _):
            jnp.square(v) / 2
            v = 1.05 * v + 0.01
            v = jnp.minimum(v, 2.1)  # origin
            return v, v

        return lax.scan(advance, v, length=40)[1]

    return new, old, (jnp.ones(()),)


@pair(steps=(13,))
def a_limit_is_gone():
    def old(v):
        return lax.scan(lambda v, _: (jnp.minimum(1.05 * v + 0.01, 2.1),) * 2, v, length=40)[1]

    def new(v):
        def advance(v, _):
            v = 1.05 * v + 0.01  # origin
            return v, jnp.asarray(v)

        return lax.scan(advance, v, length=40)[1]

    return new, old, (jnp.ones(()),)


@pair()
def chaos_with_another_layout_of_the_state():
    def new(state):
        def step(s, _):
            slope = jnp.stack(
                [10 * s[1] - 10 * s[0], 28 * s[0] - s[0] * s[2] - s[1], s[0] * s[1] - s[2] * 8 / 3]
            )
            s = s + slope / 100
            return s, s[0]

        return lax.scan(step, state, length=4000)[1]

    return new, lambda state: lorenz(state, 4000), (jnp.array([1.1, 1.3, 20.7]),)


@pair(steps=(3500,))
def a_late_change_in_a_chaotic_loop():
    def new(state):
        def step(s, t):
            x, y, z = s
            rho = jnp.where(t < 3500, 28.0, 28.1)  # origin
            drive = x * (rho - z)  # origin
            s = x + (y - x) / 10, y + 0.01 * (drive - y), z + 0.01 * (x * y - 8 / 3 * z)
            return s, s[0]

        return lax.scan(step, tuple(state), jnp.arange(4000))[1]

    return new, lambda state: lorenz(state, 4000), (jnp.array([1.1, 1.3, 20.7]),)


@pair(steps=(700,))
def a_new_counter_is_blamed_only_where_it_acts():
    def step(t, x):
        x = 3.9 * (x - x * x)
        return jnp.where(t >= 700, x / 2, x)  # origin

    def loop(step):
        return lambda x: lax.fori_loop(0, 800, step, x)

    return loop(step), loop(lambda _, x: 3.9 * x * (1 - x)), (jnp.float32(0.3),)


@pair(steps=(0,))
def a_counter_runs_twice_as_fast():
    def loop(advance):
        def step(state, _):
            t, x = advance(state[0]), jnp.cos(state[1])
            return (t, jnp.where(t > 50, x / 2, x)), x

        return lambda x: lax.scan(step, (0, x), length=200)[1]

    def new(t):
        return t + 2  # origin

    return loop(new), loop(lambda t: t + 1), (jnp.float32(0.3),)


@pair()
def a_chaotic_python_loop_becomes_a_scan():
    def old(x):
        for _ in range(100):
            x = 3.9 * x * (1 - x)
        return x

    return lambda x: lax.fori_loop(0, 100, lambda _, x: 3.9 * (x - x * x), x), old, (jnp.float32(0.3),)


@pair()
def a_chaotic_scan_becomes_two_nested_ones():
    def new(x):
        inner = lambda x: lax.fori_loop(0, 10, lambda _, x: 3.9 * (x - x * x), x)  # noqa: E731
        return lax.fori_loop(0, 12, lambda _, x: inner(x), x)

    return new, lambda x: lax.fori_loop(0, 120, lambda _, x: 3.9 * x * (1 - x), x), (jnp.abs(X[:3]) / 2,)


@pair()
def a_chaotic_scan_becomes_a_while_loop():
    def new(x):
        return lax.while_loop(lambda s: s[0] < 500, lambda s: (s[0] + 1, 3.9 * (s[1] - s[1] ** 2)), (0, x))[1]

    return new, lambda x: lax.fori_loop(0, 500, lambda _, x: 3.9 * x * (1 - x), x), (jnp.float32(0.3),)


@pair()
def the_gradient_of_a_chaotic_loop_is_rematerialised():
    def loss(step):
        return jax.grad(lambda x: lax.scan(lambda x, _: (step(x),) * 2, x, length=90)[1].sum())

    new, old = jax.checkpoint(lambda x: 3.9 * (x - x * x)), lambda x: 3.9 * x * (1 - x)
    return loss(new), loss(old), (jnp.float32(0.3),)


@pair(steps=(4, 2))
def a_substep_changes():
    def rollout(substep):
        def step(x, t):
            return lax.scan(lambda x, i: (substep(x, 3 * t + i), None), x, jnp.arange(3))[0], x

        return lambda x: lax.scan(step, x, jnp.arange(8))[1]

    def new(x, t):
        x = x + jnp.sin(x) / 10
        return x * (1 - 0.01 * (t >= 14))  # origin

    return rollout(new), rollout(lambda x, t: (x + 0.1 * jnp.sin(x)) * (1 - 0.01 * (t > 14))), (X,)


@pair(steps=(9,))
def an_episode_ends_a_step_sooner():
    def rollout(ends):
        def step(state, _):
            x, t = state
            done = ends(t + 1)
            x = jnp.where(done, 0.3, jnp.cos(x) * 1.1)
            return (x, jnp.where(done, 0, t + 1)), 2 * x

        return lambda x: lax.scan(step, (x, 0), length=200)[1]

    def new(t):
        return t >= 10  # origin

    return rollout(new), rollout(lambda t: t > 10), (jnp.float32(0.3),)


@pair()
def a_solver_stops_sooner():
    def solve(goes_on):
        return lambda a: 2 * lax.while_loop(goes_on, lambda x: jnp.cos(x), a)

    def new(x):
        return jnp.abs(jnp.cos(x) - x) > 1e-2  # origin

    return solve(new), solve(lambda x: jnp.abs(jnp.cos(x) - x) > 1e-4), (jnp.float32(0.3),)


@pair()
def another_branch_is_taken():
    def branching(test):
        return lambda x: lax.cond(test(x.sum()), jnp.tanh, lambda x: x, x) * 3

    def new(total):
        return total > 0.5  # origin

    return branching(new), branching(lambda total: total > -0.5), (X,)


@pair()
def a_cond_becomes_a_where():
    def old(x):
        return lax.cond(x.sum() < 5, jnp.tanh, jnp.exp, x) / 3

    return lambda x: jnp.where(~(x.sum() >= 5), jnp.tanh(x), jnp.exp(x)) * (1 / 3), old, (X,)


@pair()
def four_devices_against_one():
    mask = (jnp.arange(32) % 8 <= 2 * (jnp.arange(32) // 8)).astype(jnp.float32)

    def local(x, mask):
        errors = jnp.square(x) * mask
        mean = errors.sum() / mask.sum()  # origin
        return lax.pmean(mean, "d")

    mesh = jax.sharding.Mesh(jax.devices()[:4], ("d",))
    new = jax.shard_map(local, mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P())
    return new, lambda x, mask: (jnp.square(x) * mask).sum() / mask.sum(), (jnp.sin(jnp.arange(32.0)), mask)


@pair()
def four_devices_agree_with_one():
    def loss(w, x):
        return jnp.square(jnp.tanh(x @ w)).mean()

    mesh = jax.sharding.Mesh(jax.devices()[:4], ("d",))
    local = jax.grad(lambda w, x: lax.pmean(loss(w, x), "d"))
    new = jax.shard_map(local, mesh=mesh, in_specs=(jax.P(), jax.P("d")), out_specs=jax.P())
    return new, jax.grad(loss), (X[:4], W)


@pair()
def only_the_gradient_changed():
    def old(w):
        return jnp.square(jnp.tanh(w) - lax.stop_gradient(0.9 * jnp.tanh(w[::-1]))).sum()

    def new(w):
        target = 0.9 * jnp.tanh(w[::-1])  # origin
        return jnp.square(jnp.tanh(w) - target).sum()  # origin

    return jax.grad(new), jax.grad(old), (X[:3],)


@pair()
def a_custom_derivative_is_wrong():
    @jax.custom_vjp
    def squash(x):
        return jnp.tanh(x)

    def backward(y, cotangent):
        return (cotangent * (1 - y * y / 2),)  # origin

    squash.defvjp(lambda x: (jnp.tanh(x),) * 2, backward)
    new, old = (jax.grad(lambda x, f=f: jnp.square(f(x @ W)).sum()) for f in (squash, jnp.tanh))
    return new, old, (X,)


@pair()
def keys_change_places():
    def old(key, x):
        a, b = jax.random.split(key)
        return jax.random.normal(a, x.shape) * x + jax.random.uniform(b, x.shape)

    def new(key, x):
        a, b = jax.random.split(key)
        noise = jax.random.normal(b, x.shape)  # origin
        return noise * x + jax.random.uniform(a, x.shape)

    return new, old, (jax.random.key(1), X)


@pair()
def a_layout_is_transposed_and_then_a_mean_changes():
    def old(w):
        return jnp.exp(jnp.tanh(W.T @ w / 3).mean(0)).sum()

    def new(w):
        hidden = jnp.tanh(w.T @ W * (1 / 3))
        pooled = hidden.mean(0)  # origin
        return jnp.exp(pooled).sum()

    return new, old, (jnp.sin(W * 7),)


@pair()
def a_roll_goes_the_other_way():
    def new(x):
        shifted = jnp.roll(x, -1)  # origin
        return (x - shifted) * 2

    return new, lambda x: (x - jnp.roll(x, 1)) * 2, (X,)


@pair()
def the_arms_of_a_where_change_places():
    def new(x):
        small, large = x * x, jnp.abs(x) - 0.25
        huber = jnp.where(jnp.abs(x) < 0.5, large, small)  # origin
        return huber.mean()

    return new, lambda x: jnp.where(jnp.abs(x) < 0.5, x * x, jnp.abs(x) - 0.25).mean(), (X,)


@pair()
def an_epsilon_grows():
    def new(x):
        variance = jnp.square(x * jnp.logspace(-3, 0, 12))
        floor = variance + 1e-7  # origin
        return x * lax.rsqrt(floor)

    return new, lambda x: x * lax.rsqrt(jnp.square(x * jnp.logspace(-3, 0, 12)) + 1e-8), (X,)


@pair()
def a_cast_to_bfloat16_creeps_in():
    def new(x):
        hidden = jnp.tanh(x)
        hidden = hidden.astype(jnp.bfloat16)  # origin
        return hidden @ W

    return new, lambda x: jnp.tanh(x) @ W, (X,)


@pair()
def a_softmax_overflows():
    def new(x):
        weights = jnp.exp(x)  # origin
        return weights / weights.sum()

    return new, jax.nn.softmax, (100 * X,)


@pair()
def a_softmax_is_written_out():
    return lambda x: x - jnp.log(jnp.exp(x).sum()), jax.nn.log_softmax, (3 * X,)


@pair()
def a_variance_gets_less_stable():
    return lambda x: jnp.square(x).mean() - x.mean() ** 2, jnp.var, (30 + X,)


@pair()
def a_solve_becomes_an_inverse():
    matrix = W.T @ W + 0.05 * jnp.eye(4)
    return lambda b: jnp.linalg.inv(matrix) @ b, lambda b: jnp.linalg.solve(matrix, b), (X[:4],)


@pair()
def a_long_sum_becomes_a_loop():
    x = jnp.abs(jnp.sin(jnp.arange(20_000.0)))
    return lambda x: lax.scan(lambda a, b: (a + b, None), 0.0, x)[0], jnp.sum, (x,)


@pair(steps=(8,))
def a_constant_taken_out_of_the_loop_is_not_blamed():
    def old(x, dt):
        return lax.scan(lambda x, _: ((x + 0.37) * 1.1 * dt / 2,) * 2, x, length=12)[1]

    def new(x, dt):
        half = dt / 2

        def step(x, _):
            x = jnp.minimum(x + 0.37, 5.3)  # origin
            return (x * 1.1 * half,) * 2

        return lax.scan(step, x, length=12)[1]

    return new, old, (jnp.float32(0.3), jnp.float32(2.01))


@pair(steps=())
def a_changed_constant_first_matters_in_a_later_step():
    def rollout(x, stiffness):
        def step(state, _):
            x, v = state
            return (x + 0.1 * v, v - 0.1 * stiffness * x), x

        return lax.scan(step, (0 * x, x), length=300)[1]

    def new(x, k):
        stiffness = k / 1.3  # origin
        return rollout(x, stiffness)

    return new, lambda x, k: rollout(x, k / 1.2), (X, jnp.float32(0.7))


@pair()
def integers_only():
    def new(board):
        cells = board * 3
        return (cells % 5).argmax(), cells // 4  # origin

    return new, lambda board: ((board * 3 % 5).argmax(), board * 3 // 2), (np.arange(9, dtype=np.int32),)


@pair()
def the_last_operation_is_gone():
    def new(x):
        return jnp.tanh(x @ W)  # origin

    return new, lambda x: -jnp.tanh(x @ W), (X,)


@pair()
def a_discount_changes_in_bfloat16():
    def loop(back):
        return lambda rewards: lax.scan(lambda a, b: (back(a, b),) * 2, rewards[0], rewards)[1]

    def new(later, reward):
        return reward + 0.97 * later  # origin

    return loop(new), loop(lambda later, reward: reward + 0.99 * later), (jnp.abs(X).astype(jnp.bfloat16),)


@pair()
def a_rewrite_in_bfloat16():
    return (
        lambda x: jnp.tanh(x) * (x + 3) / 5,
        lambda x: (jnp.tanh(x) * x + 3 * jnp.tanh(x)) * 0.2,
        (X.astype(jnp.bfloat16),),
    )


@pair()
def small_values_change_beside_large_ones():
    def new(x):
        speeds = x[:3] * 2e-3  # origin
        return jnp.concatenate([x * 1e4, speeds])

    return new, lambda x: jnp.concatenate([x * 1e4, x[:3] * 1e-3]), (X,)


@pair()
def a_wider_limit_no_longer_bites():
    def new(cells):
        cells = jnp.clip(cells + 1, 0, 4)  # origin
        return cells * 7

    return new, lambda cells: jnp.clip(cells + 1, 0, 3) * 7, (jnp.arange(4),)


@pair()
def a_rewritten_layer_is_not_blamed_for_a_changed_loss():
    def old(x):
        return jnp.exp(jax.nn.sigmoid(x @ W) + 0.3).sum()

    def new(x):
        hidden = 1 / (1 + jnp.exp(-(x @ W)))
        return jnp.exp(hidden - 0.3).sum()  # origin

    return jax.grad(new), jax.grad(old), (X,)


@pair(steps=(0, 3))
def a_substep_is_gone():
    def rollout(substep, count):
        return lambda x: lax.fori_loop(0, 8, lambda _, x: lax.fori_loop(0, count, substep, x), x)

    def substep(_, x):
        return x + 0.1 * jnp.sin(x)  # origin

    return rollout(substep, 4), rollout(substep, 5), (X,)
