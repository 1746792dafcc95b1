"""`lanes.vmap` against `jax.vmap`: values, gradients, and where a NaN goes."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy.linalg import cho_factor, cho_solve, solve_triangular

import jaxrl_sentinel as js
from jaxrl_sentinel import jaxprs
from jaxrl_sentinel.envs import brax, lanes
from jaxrl_sentinel.envs.lanes import rules
from jaxrl_sentinel.suites.brax import adapter
from jaxrl_sentinel.suites.brax.adapter import Options

pytestmark = pytest.mark.usefixtures("quick_compiles")

LANES = 5
FIXED = np.arange(12, dtype=np.float32).reshape(4, 3) / 7


@jax.custom_vjp
def steepened(x):
    return x


steepened.defvjp(lambda x: (x, None), lambda _, g: (3 * g,))


def substeps(m, v):
    def substep(carry, row):
        position, count = carry
        return (position + jnp.cross(row, v) * count, count + 1), (position @ v, 2.0)

    return lax.scan(substep, (jnp.ones(3), 0), m, reverse=True)


def overwriting(m, v):
    """Some carries are never read. Others look alike, and are."""

    def substep(carry, row):
        position, _, sensors, log, summed, same, echo, _, count = carry
        position = jnp.sin(position + row)
        sensors = sensors.at[np.array([0, 2])].set(position[:2] * row[0]).at[3].set(count)
        log, summed = log.at[count].set(position[0]), summed.at[0].add(position[1])
        return (position, jnp.exp(position) * v, sensors, log, summed, same, position, echo, count + 1), count

    return lax.scan(substep, (v, v, m[:, 0], m[:, 1], m[:, 2], v, v, v, 0), m)


def large_factors(m, v):
    """Several blocks of unknowns, and a last one that is short."""
    rows = jnp.sin(jnp.outer(jnp.arange(1.0, 12), m.ravel()))
    return cho_solve(cho_factor(rows @ rows.T + jnp.eye(11)), jnp.stack([rows[:, 0], rows[:, 1] * v[0]], 1))


# Each takes a [4, 3] matrix and a vector of 3.
FUNCTIONS = {
    "broadcasts": lambda m, v: (m * v + FIXED - v[0], m[:, :1] / FIXED[1:2], 2 ** v[1], v**3),
    "selects": lambda m, v: (jnp.where(m > v, m, 0), lax.select(v[0] > 0, m, FIXED), lax.clamp(0.0, m, v[0])),
    "angles": lambda m, v: jnp.arctan2(m, v) + jnp.sin(v) * jnp.cos(m) + jnp.arccos(jnp.tanh(v)),
    "slices": lambda m, v: (m[1:3], m[::2, 1], m[::-1], lax.slice(m, (1, 0), (4, 3), (3, 1)), m[:0], v[2]),
    "joins": lambda m, v: (jnp.vstack([m, v, FIXED]), jnp.stack([v, FIXED[0]], -1), jnp.split(m, 2), *m),
    "reshapes": lambda m, v: (m.T.reshape(2, 6), lax.reshape(m, (12,), (1, 0)), jnp.tile(v, (2, 2))),
    "pads": lambda m, v: (jnp.pad(m, 1), lax.pad(FIXED, v[0], ((1, 0, 1), (0, 0, 0)))),
    "reductions": lambda m, v: (m.sum(0), m.sum(), m.max(1), m.argmin(-1), (m > 0).any(0), m.cumsum(-1)),
    "products": lambda m, v: (m @ v, FIXED @ v, v @ FIXED.T, m.T @ m, jnp.outer(v, v), v @ jnp.arange(3)),
    "batched products": lambda m, v: (
        jnp.einsum("ij,ij->j", m, FIXED),
        jnp.einsum("iaj,bji->bia", m[:, None] * FIXED[:2], FIXED.T * v[:, None, None]),
        jnp.tensordot(m, FIXED, 2),
    ),
    "gathers": lambda m, v: (m[np.array([3, 0, 0])], m.take(np.array([2, 9]), 1), m[v.argmax()], jnp.diag(v)),
    "scatters": lambda m, v: (
        jax.ops.segment_sum(m, np.array([1, -1, 1, 0]), 3),
        jnp.asarray(FIXED).at[np.array([0, 2])].set(v),
        m.at[v.argmax()].add(1),
    ),
    "loops": substeps,
    "carries that are overwritten": overwriting,
    "powers": lambda m, v: (
        jnp.abs(m) ** np.float32([1, 2, 2]),
        jnp.abs(m) ** np.float32([1, 2, 2.5]),
        jnp.abs(m[0]) ** (2 + v - lax.stop_gradient(v)),
    ),
    "fixed entries": lambda m, v: ((m > 0).at[:2].set(True), m.at[np.array([3, 9]), 1].set(FIXED[1:3, 0])),
    "applied functions": lambda m, v: (
        lax.fori_loop(0, 3, lambda _, x: lax.stop_gradient(x).at[0].apply(jnp.sin), v)
        + lax.scan(lambda x, _: (x.at[1].apply(jnp.cos), None), lax.stop_gradient(v), length=3)[0]
    ),
    "large factors": large_factors,
    "branches": lambda m, v: lax.cond(v[0] > 0, lambda: m * 2, lambda: m + v),
    "switches": lambda m, v: lax.switch(
        v.argmax(), [lambda: (m, 1), lambda: (FIXED * v, 2), lambda: (jnp.sin(m), v.argmin())]
    ),
    "guarded roots": lambda m, v: lax.cond(v[0] > 0, jnp.sqrt, jnp.negative, v[0]) * m,
    "own derivatives": lambda m, v: (steepened(m) * jax.nn.softplus(v), jax.grad(jnp.linalg.norm)(v)),
    "linear algebra": lambda m, v: (jnp.linalg.solve(m.T @ m + jnp.eye(3), v), jnp.sort(m, 0)),
    "long sums": lambda m, v: (jnp.tile(m * v, (10, 1)).sum(0), jnp.tile(v, 11).sum(), jnp.tile(m, 2).sum(1)),
    "long products": lambda m, v: (
        jnp.tile(m / 9, (9, 1)).T @ jnp.tile(m * v, (9, 2)),
        jnp.tile(FIXED, 2) @ jnp.tile(v, 2),
        jnp.einsum("bij,bi->jb", jnp.tile(m * v[:2, None, None], (2, 1)), jnp.tile(m.T[:2], 2)),
    ),
    "factorisations": lambda m, v: (
        (root := jnp.linalg.cholesky(m @ m.T + jnp.eye(4))) * root[-1, -1],  # LAPACKs spread a NaN variously
        cho_solve(cho_factor(m.T @ m + jnp.eye(3)), v),
        jnp.linalg.cholesky(jnp.diag(v)),  # which few of these are fit for
    ),
    "substitutions": lambda m, v: [
        solve_triangular(m[:3] + 5 * jnp.eye(3), FIXED.T * v[0], trans, lower)
        for trans in (0, 1)
        for lower in (False, True)
    ],
    "choices": lambda m, v: (m[v.argmax() - 1], m[:, 2 * v.argmin()], jnp.asarray(FIXED)[v.argmax()]),
    "constants": lambda m, v: (FIXED, 1.5, v),
}


def arguments(seed):
    random = np.random.default_rng(seed)
    return [random.normal(size=(LANES, *shape)).astype(np.float32) for shape in ((4, 3), (3,))]


def assert_same(actual, expected, tolerance=1e-5):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance, strict=True)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_gradients_and_nans_are_those_of_vmap(name):
    def with_gradient(vmap):
        def total(*args):
            results = vmap(FUNCTIONS[name])(*args)
            return sum(jnp.sin(jnp.nan_to_num(1.0 * x)).sum() for x in jax.tree.leaves(results)), results

        return jax.jit(jax.grad(total, (0, 1), has_aux=True))

    ours, theirs = with_gradient(lanes.vmap), with_gradient(jax.vmap)
    for seed in range(3):
        assert_same(ours(*arguments(seed)), theirs(*arguments(seed)), 1e-4)
    for bad in (np.nan, np.inf):
        m, v = arguments(3)
        m[2, 1, 1] = bad
        assert_same(ours(m, v)[1], theirs(m, v)[1])


def test_long_products_can_be_mapped_again_and_differentiated_twice():
    def curvature(vmap, m, v):
        def total(v):
            return sum(jnp.sin(x / 9).sum() for x in vmap(FUNCTIONS["long products"])(m, v))

        return jax.vmap(jax.hessian(total))(jnp.stack([v, -v]))

    ours, theirs = (jax.jit(curvature, static_argnums=0)(x, *arguments(0)) for x in (lanes.vmap, jax.vmap))
    assert_same(ours, theirs, 1e-3)


def test_a_carry_that_no_turn_reads_is_computed_once_after_the_loop():
    (loop,) = (
        eqn for eqn in jax.make_jaxpr(lanes.vmap(overwriting))(*arguments(0)).eqns if "length" in eqn.params
    )
    names = [eqn.primitive.name for eqn in jaxprs.equations(loop.params["jaxpr"].jaxpr)]
    assert "sin" in names and "exp" not in names and names.count("scatter") == 1  # the log's


def test_a_fixed_power_of_a_negative_number_has_a_slope_in_forward_mode():
    x = jnp.float32([[-3, 2], [0, -1]])
    assert_same(jax.jvp(lanes.vmap(lambda x: x**2.0), [x], [jnp.ones_like(x)])[1], 2 * x)


def test_every_elementwise_rule_names_a_primitive():
    known = {value.name for value in vars(jax.extend.core.primitives).values() if hasattr(value, "bind")}
    assert set(f"{rules._ELEMENTWISE} {rules._COSTLY}".split()) <= known


def test_keys_and_while_loops_pass_through():
    def roll(key):
        start = jax.random.split(key)[0], jnp.int32(0)
        return lax.while_loop(
            lambda at: jax.random.uniform(at[0]) < 0.7,
            lambda at: (jax.random.fold_in(at[0], 1), at[1] + 1),
            start,
        )[1]

    keys = jax.random.split(jax.random.key(0), LANES)
    assert_same(jax.jit(lanes.vmap(roll))(keys), jax.vmap(roll)(keys))


def test_a_while_loop_leaves_alone_the_lanes_that_are_done():
    def roots(m, v):
        return lax.while_loop(
            lambda x: x[0].max() > 1.1, lambda x: (x[0] ** 0.5, x[1] + v), (9 * m**2, 0 * v)
        )

    def with_slope(vmap, *args):
        return jax.jvp(vmap(roots), args, args)

    assert_same(*(jax.jit(with_slope, static_argnums=0)(x, *arguments(0)) for x in (lanes.vmap, jax.vmap)))


def test_keys_pass_through_a_branch():
    def draw(key, x):
        return jax.random.bits(lax.cond(x > 0, lambda: jax.random.fold_in(key, 1), lambda: key))

    args = jax.random.split(jax.random.key(0), LANES), arguments(0)[1][:, 0]
    np.testing.assert_array_equal(jax.jit(lanes.vmap(draw))(*args), jax.vmap(draw)(*args))


def test_a_branch_runs_only_if_some_lane_takes_it():
    calls = []

    def iterate(x):
        def halve(x):
            return jax.pure_callback(lambda x: calls.append(x) or x / 2, x, x, vmap_method="expand_dims")

        return lax.fori_loop(0, 100, lambda _, x: lax.cond(x > 1, halve, lambda x: x, x), x)

    assert_same(jax.jit(lanes.vmap(iterate))(jnp.float32([0.5, 3, 8])), np.float32([0.5, 0.75, 1]))
    assert len(calls) == 3


def test_a_loops_counter_stays_one_number():
    def count(x):
        def add(i, total):
            return total + x * jax.pure_callback(np.float32, jax.ShapeDtypeStruct((), np.float32), i)

        return lax.fori_loop(0, 4, add, 0.0)

    assert_same(jax.jit(lanes.vmap(count))(jnp.arange(3.0)), 6 * jnp.arange(3.0))


@pytest.mark.parametrize("mapping", ["eager", "vmap", "pmap", "shard_map", "shard_map with check_vma"])
def test_it_runs_under_any_mapping(mapping):
    def fn(m, v):
        return jnp.cross(m, v) @ v + jnp.tile(m, 2).sum(1)

    args = [np.stack([x, -x]) for x in arguments(0)]
    expected, inner = jax.vmap(jax.vmap(fn))(*args), lanes.vmap(fn)
    if mapping == "eager":
        actual = np.stack([inner(*row) for row in zip(*args, strict=True)])
    elif mapping in ("vmap", "pmap"):
        actual = getattr(jax, mapping)(inner)(*args)
    else:
        mesh, split = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("i",)), jax.P("i")
        mapped = jax.shard_map(inner, mesh=mesh, in_specs=split, out_specs=split, check_vma="vma" in mapping)
        actual = jax.jit(mapped)(*(x.reshape(-1, *x.shape[2:]) for x in args)).reshape(expected.shape)
    assert_same(actual, expected)


def test_locate_names_the_line_the_substep_and_the_lane():
    def step(x):
        def substep(x, _):
            return jnp.stack([jnp.sqrt(x[0]) - 0.5, x[1]]), None  # the root

        return lax.scan(substep, x, length=4)[0]

    start = np.full((LANES, 2), 1e6, np.float32)
    start[3, 0] = 0.36
    origin = js.locate(lanes.vmap(step), start).to_dict()["origin"]
    assert origin["frames"][0]["code"].endswith("# the root")
    assert (origin["primitive"], origin["steps"], origin["index"]) == ("sqrt", [2], [3])


def test_locate_follows_one_lane_through_a_long_sum_on_two_devices():
    def step(x):
        total = jnp.tile(x, 9).sum()
        return jnp.sqrt(total - 20) * x  # the root

    start = np.full((2, LANES, 2), 2, np.float32)
    start[1, 3] = 1
    origin = js.locate(jax.pmap(lanes.vmap(step)), start).origin
    assert origin.frames[0].code.endswith("# the root")
    assert (origin.replica, origin.index) == (1, (3,))


def test_locate_blames_no_lane_for_a_branch_that_it_did_not_take():
    def step(x):
        return lax.cond(x < -1, jnp.negative, lambda x: jnp.sqrt(x), x)  # the root

    origin = js.locate(lanes.vmap(step), np.float32([4, -2, -0.5])).to_dict()["origin"]
    assert origin["frames"][0]["code"].endswith("# the root")
    assert (origin["primitive"], origin["index"]) == ("sqrt", [2])


@pytest.mark.slow
def test_the_physics_is_unchanged():
    """`test_lane_models.py` has every model, and takes much longer."""
    with jax.enable_x64(True):
        env = brax.load("ant", "spring", Options(dtype="float64"))
        keys = jax.random.split(jax.random.key(0), 3)
        actions = jax.random.uniform(jax.random.key(1), (20, 3, env.spec.action_size), minval=-1)

        def play(vmap):
            return lax.scan(vmap(env.step), vmap(env.reset)(keys)[0], actions)

        assert env.vmap is lanes.vmap
        assert_same(*(jax.jit(play, static_argnums=0)(vmap) for vmap in (lanes.vmap, jax.vmap)), 1e-6)


@pytest.mark.slow
@pytest.mark.long
def test_the_gradient_through_a_solver_that_stops_early_is_unchanged():
    with jax.enable_x64(True):
        env = brax.load("inverted_pendulum", "generalized", Options(dtype="float64"))
        start = jax.jit(jax.vmap(env.reset))(jax.random.split(jax.random.key(0), 3))[0]
        pushes = np.full((25, 3, 1), [[0.0], [0.3], [-0.5]])

        def gradient(vmap):
            def total(actions):
                obs = lax.scan(vmap(env.step), start, actions)[1].obs
                return obs.sum(), obs

            return jax.jit(jax.grad(total, has_aux=True))(pushes)

        ours, theirs = gradient(env.vmap), gradient(jax.vmap)
    farthest = np.abs(theirs[1][..., 0]).max(0)
    assert env.vmap is lanes.vmap and farthest[0] < 1 < farthest[2]  # the rail ends at 1
    assert_same(ours, theirs, 1e-6)


@pytest.mark.parametrize(
    ("freedoms", "iterations", "expected"), [(2, 100, True), (2, 4, False), (14, 100, False)]
)
def test_only_a_small_model_with_a_long_solver_takes_lanes(freedoms, iterations, expected):
    model = types.SimpleNamespace(solver_iterations=iterations, qd_size=lambda: freedoms)
    assert adapter.gains_from_lanes(types.SimpleNamespace(backend="generalized", sys=model)) is expected
