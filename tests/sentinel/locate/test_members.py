"""In a user's own loop, each loop and mapped axis is named by its line, with the other members that fail."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxrl_sentinel as js
from jaxrl_sentinel.sentinel.report import from_json
from tests.sentinel.locate.expect import expect

pytestmark = pytest.mark.usefixtures("quick_compiles")


def drain(level):
    level = level - 1
    return level, jnp.sqrt(level)  # origin


def trainer(step_at):
    def train(levels):
        def update(levels, number):
            def collect(levels, _):
                return jax.vmap(step_at(number))(levels)  # environments

            levels, rewards = lax.scan(collect, levels, length=4)  # steps
            return levels, rewards.mean()

        return lax.scan(update, levels, jnp.arange(5))[1]  # updates

    return lambda levels: jax.vmap(train)(levels)  # seeds


# Seed 1 fails first, in two environments, in step 2 of update 1. Seed 3 fails in update 2, and seed 0 in 4.
LEVELS = np.full((4, 4), 99.5, np.float32)
LEVELS[[1, 1, 3, 0], [2, 3, 0, 1]] = 6.5, 6.5, 9.5, 17.5


def comments(frames):
    return [frame.code.rpartition("# ")[2] for frame in frames]


def test_locate_names_the_loops_and_the_members():
    diagnosis = expect(jax.jit(trainer(lambda _: drain)), LEVELS, steps=(1, 2))
    seeds, environments = diagnosis.origin.axes
    assert comments(diagnosis.origin.loops) == ["updates", "steps"]
    assert comments([seeds.frame, environments.frame]) == ["seeds", "environments"]
    assert (seeds.function, seeds.size, seeds.member, seeds.others) == ("train", 4, 1, (0, 3))
    assert (environments.function, environments.member, environments.others) == ("drain", 2, (3,))
    assert f"2 of the loop at {diagnosis.origin.loops[1].position}" in str(diagnosis)
    assert "also failed: 0, 3" in str(diagnosis)

    stored = diagnosis.to_dict()
    assert str(from_json(type(diagnosis), stored)) == str(diagnosis)
    del stored["origin"]["loops"], stored["origin"]["axes"]  # as earlier releases wrote it
    assert "1 > 2" in str(from_json(type(diagnosis), stored))


def test_watch_gives_the_update_of_each_seed_that_fails():
    watched = js.watch(drain)
    with pytest.warns(RuntimeWarning, match="at update 1"):
        jax.jit(trainer(lambda number: watched.at(update=number)))(LEVELS)
        diagnosis = watched.diagnosis
    seeds, environments = diagnosis.origin.axes
    assert diagnosis.at == {"update": 1} and "args[0][0]" not in diagnosis.note
    assert comments([seeds.frame, environments.frame]) == ["seeds", "environments"]
    assert (seeds.member, environments.member, environments.others) == (1, 2, (3,))
    assert "also failed: 3 (update 2), 0 (update 4)" in str(diagnosis)


def test_a_label_may_differ_between_members_and_reaches_a_bad_gradient():
    watched = js.watch(jnp.sqrt)
    with pytest.warns(RuntimeWarning, match="in its gradient"):
        jax.vmap(jax.grad(lambda x, seed: watched.at(seed=seed)(x)))(
            jnp.array([1.0, 0, 0]), jnp.array([7, 8, 9])
        )
        diagnosis = watched.diagnosis
    assert diagnosis.at == {"seed": 8} and diagnosis.origin.axes[0].others_at == ({"seed": 9},)
    with pytest.raises(ValueError, match="one number"):
        watched.at(update=jnp.zeros(2))


@pytest.mark.parametrize("label", [lambda x: x + jnp.nan, lambda x: x - jnp.inf], ids=["nan", "inf"])
@pytest.mark.parametrize("transform", [lambda fn: fn, jax.grad], ids=["value", "gradient"])
def test_a_label_is_no_argument_of_the_call(label, transform):
    watched = js.watch(jnp.sqrt if transform is jax.grad else jnp.log)
    with pytest.warns(RuntimeWarning, match="from finite arguments"):
        jax.vmap(transform(lambda x: watched.at(score=label(x))(x)))(jnp.array([1.0, 0]))
        assert watched.diagnosis.origin.axes[0].member == 1


SQUARE = np.ones((3, 3), np.float32)
SQUARE[2, 0] = -9


@pytest.mark.parametrize(
    ("fn", "member"),
    [
        (jax.vmap(jax.jit(lambda x: jnp.log(x))), 2),
        (jax.vmap(lambda x: jnp.log(x), 1), 0),
        (jax.vmap(lambda x: jnp.log(jnp.ones((3, 3)) @ x).sum()), 2),
        (lambda shared: jax.vmap(lambda x: jnp.log(shared[2]) + x)(shared), None),
    ],
    ids=["leading", "in_axes", "moved by a product", "shared"],
)
def test_the_member_is_found_whichever_axis_holds_it(fn, member):
    (axis,) = js.locate(fn, jnp.asarray(SQUARE)).origin.axes
    assert (axis.member, axis.others) == (member, ())
