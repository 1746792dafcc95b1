"""Each class is an environment. A comment marks each mistake, and a class with none is healthy."""

import collections
import functools
import random as python_random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random

import jaxrl_sentinel as js
from tests.logic.pucks import Puck, assert_as_marked

pytestmark = pytest.mark.usefixtures("quick_compiles")


class StartAndGoalShareARawKey(Puck):
    def start(self, key):
        key, place = random.split(random.key_data(key))
        x = random.uniform(place, (2,))
        goal = random.randint(place, (2,), 0, 3) / 3  # key_reused: same key
        return super().start(key) | {"v": x + goal}


class OneHelperIsGivenAKeyTwice(Puck):
    def start(self, key):
        def place(key):
            return random.uniform(key, (2,))

        key, mine = random.split(key)
        s = super().start(key)
        s["x"] += place(mine)
        s["goal"] += place(mine)  # key_reused
        return s


class TheNewKeyIsNotStored(Puck):
    def move(self, s, action):
        return super().move(s, action) | {"key": s["key"]}  # key_reused: every step


class ResetStoresTheKeyThatItSplit(Puck):
    def start(self, key):
        return super().start(key) | {"key": key}

    def move(self, s, action):
        return super().move(s, action)  # key_reused


class TheCounterStandsStill(Puck):
    def move(self, s, action):
        moved = super().move(s | {"key": random.fold_in(s["key"], s["t"])}, action)  # key_reused
        return moved | {"key": s["key"], "t": s["t"]}


class AConstantKey(Puck):
    def move(self, s, action):
        return super().move(s, action + random.normal(random.PRNGKey(0), (2,)))  # key_reused


class SubstepsShareAKey(Puck):
    def move(self, s, action):
        key, mine = random.split(s["key"])
        v = lax.fori_loop(0, 4, lambda _, v: v + random.normal(mine, (2,)), s["v"])  # key_reused: turn
        return super().move(s | {"v": 0.01 * v, "key": key}, action)


class APeriodicPushIsAlwaysTheSame(Puck):
    def start(self, key):
        key, push = random.split(key)
        return super().start(key) | {"push": push}

    def move(self, s, action):
        push = lax.cond(s["t"] % 50 == 0, lambda: random.normal(s["push"]), lambda: 0.0)  # key_reused
        return super().move(s, action + push)


class AKeyIsKeptForOnePush(APeriodicPushIsAlwaysTheSame):
    def move(self, s, action):
        return Puck.move(self, s, action + jnp.where(s["t"] == 50, random.normal(s["push"]), 0))


class AConstantKeyIsFoldedWithACounter(Puck):
    def move(self, s, action):
        wind = random.normal(random.fold_in(random.key(1), s["t"] // 10), (2,))
        return super().move(s | {"key": random.fold_in(s["key"], s["t"])}, action + wind) | {"key": s["key"]}


class OneKeyInTwoBranches(Puck):
    def move(self, s, action):
        key, a, b = random.split(s["key"], 3)
        first = lax.cond(s["x"][0] > 0, random.normal, random.uniform, a)
        second = jnp.where(s["x"][1] > 0, random.normal(b), random.uniform(b))
        return super().move(s | {"key": key}, action + first + second)


class TheSecondUpdateStartsFromTheOriginal(Puck):
    def move(self, s, action):
        v = s["v"].at[0].set(jnp.clip(s["v"][0], -0.3, 0.3))  # dropped_update
        v = s["v"].at[1].set(jnp.clip(s["v"][1], -0.1, 0.1))
        return super().move(s | {"v": v}, action)


class EachTurnStartsFromTheOriginal(Puck):
    def move(self, s, action):
        for i in range(2):
            v = s["v"].at[i].multiply(0.5)  # dropped_update
        return super().move(s | {"v": v}, action)


class AnUpdateInALoopIsNotAssigned(Puck):
    def move(self, s, action):
        @jax.jit
        def damp(v, i):
            v.at[i].add(-0.1).at[0].set(0)  # dropped_update
            return 0.9 * v, None

        return super().move(s | {"v": lax.scan(damp, s["v"], jnp.arange(2))[0]}, action)


class SomeTurnsAndLeavesGoUnused(Puck):
    planar = False

    def reward(self, s, action):
        x, v = jax.tree.map(lambda z: z.at[1].set(0), (s["x"], s["v"]))[0], s["v"]
        for _ in range(3):
            x, v = x + 0.1 * v, v.at[1].add(-1)
        flat = x.at[1].set(0)
        return super().reward(s | {"x": flat if self.planar else x}, action)


class AnUpdateIsOnlyLoggedOrOverridden(Puck):
    def step(self, s, action):
        s, step = super().step(s, action.at[0].set(0).at[0].set(action[0]))
        return s, step._replace(metrics={"other": s["x"].at[0].set(0).sum()})


class ADrawIsOnlyStoredAndLogged(Puck):
    def start(self, key):
        key, weigh = random.split(key)
        return super().start(key) | {"load": random.uniform(weigh)}  # dead_randomization: stored

    def step(self, s, action):
        s, step = super().step(s, action)
        return s, step._replace(metrics={"load": s["load"]})


class OneOfThePackedParametersIsNeverRead(Puck):
    def start(self, key):
        key, a, b = random.split(key, 3)
        gain = random.uniform(a)
        drag = random.uniform(b)  # dead_randomization
        return super().start(key) | {"parameters": jnp.array([gain, drag])}

    def move(self, s, action):
        return super().move(s, action * s["parameters"][0])


class ASlotOfAFlatStateIsNeverRead(js.Env):
    spec = js.Spec(observation_shape=(2,), action_size=2)

    def reset(self, key):
        mass = random.uniform(key, (1,))  # dead_randomization
        return jnp.concatenate([jnp.ones(2), mass]), js.TimeStep(jnp.ones(2))

    def step(self, s, action):
        s = s.at[:2].add(action)
        return s, js.TimeStep(s[:2])


class ADrawIsOverwritten(Puck):
    def move(self, s, action):
        key, mine = random.split(s["key"])
        force = random.normal(mine, (3,))  # dead_randomization
        force = force.at[jnp.array([0, 1])].set(action)
        return super().move(s | {"key": key}, force[:2])


class ADrawActsLateOrIsScaledByZero(Puck):
    def start(self, key):
        key, a, b = random.split(key, 3)
        s = super().start(key)
        return s | {"v": 0.0 * random.normal(a, (2,)), "later": jnp.zeros(40).at[-1].set(random.normal(b))}

    def move(self, s, action):
        push = jnp.where(s["t"] % 500 == 499, s["later"][0], 0)
        return super().move(s, action + push) | {"later": jnp.append(s["later"][1:], 0)}


class ASettingSwitchesDrawsOff(Puck):
    windy = False

    def start(self, key):
        key, a, b = random.split(key, 3)
        s, spin = super().start(key), random.normal(b)
        if self.windy:
            s["v"] += spin
        return s | {"wind": random.normal(a), "nothing": random.normal(key, (0,))}

    def move(self, s, action):
        if self.windy:
            action = self.blown(s, action)
        return super().move(s, action)

    def blown(self, s, action):
        return action + s["wind"]


class TheWindIsNeverCalledFor(Puck):
    def start(self, key):
        key, mine = random.split(key)
        return super().start(key) | {"wind": random.normal(mine)}  # dead_randomization

    def blown(self, s, action):
        return action + s["wind"]


class AWrongIndex(Puck):
    def move(self, s, action):
        action = jnp.tanh(action)
        return super().move(s, action[jnp.array([0, 0])])  # dead_action: Entry 1 of


class AGearOfZero(Puck):
    def move(self, s, action):
        force = np.array([[0.0, 1.0], [0.0, 2.0]]) @ action  # dead_action: Entry 0 of
        return super().move(s, force)


class ALimitOfZero(Puck):
    def move(self, s, action):
        limit = np.array([1.0, 0.0])
        return super().move(s, jnp.clip(action, -limit, limit))  # dead_action: Entry 1 of


class ACastLosesTheAction(Puck):
    def move(self, s, action):
        return super().move(s, action.astype(int))  # dead_action: Entries 0, 1 of


class ButtonsActOnlyTogether(Puck):
    spec = js.Spec(observation_shape=(4,), action_size=8)

    def move(self, s, action):
        return super().move(s, action[:2] * (1 + jnp.all(action[2:] > 0.8)))


class TheLastActionIsShownButNotApplied(Puck):
    def step(self, s, action):
        s = self.move(s, action[:1])  # dead_action: Entry 1 of
        obs = jnp.concatenate([s["goal"] - s["x"], action])
        return s, js.TimeStep(obs, jnp.clip(self.reward(s, action), -5, 0))


class NoActionIsApplied(Puck):
    def step(self, s, action):
        s = self.move(s, jnp.zeros(2))
        return s, js.TimeStep(self.observe(s), self.reward(s, action))  # dead_action: Entries 0, 1 of


class ActionsAreLateOrActOnlyAtTheGoal(Puck):
    def start(self, key):
        return super().start(key) | {"queue": jnp.zeros((30, 2))}

    def move(self, s, action):
        is_there = jnp.abs(s["goal"] - s["x"]).max() < 1e-4
        queue = jnp.roll(s["queue"], -1, axis=0).at[-1].set(action)
        return super().move(s, s["queue"][0].at[1].multiply(is_there)) | {"queue": queue}


class OneEntryIsAGuess(Puck):
    def move(self, s, action):
        return super().move(s, action[0])

    def reward(self, s, action):
        return super().reward(s, action) - jnp.square(action[1] - s["mass"])


class ABandit(js.Env):
    spec = js.Spec(observation_shape=(3,), action_size=3, discrete=True)

    def reset(self, key):
        prizes = random.uniform(key, (3,))
        return prizes, js.TimeStep(prizes)

    def step(self, prizes, action):
        return prizes, js.TimeStep(prizes, prizes[action], True)


class TheObservationIsOfTheOldState(Puck):
    def step(self, s, action):
        moved = self.move(s, action)
        obs = self.observe(s)  # stale_observation
        return moved, js.TimeStep(obs, self.reward(moved, action), self.fell(moved))


class TheOldStateIsShownWithTheNewActionAndNoise(Puck):
    def step(self, s, action):
        key, mine = random.split(s["key"])
        moved = self.move(s | {"key": key}, action)
        obs = jnp.concatenate([s["goal"] - s["x"], action])  # stale_observation
        return moved, js.TimeStep(obs + 0.01 * random.normal(mine, (4,)), self.reward(moved, action))


class ExplicitEuler(js.Env):
    spec = js.Spec(observation_shape=(1,), action_size=1)

    def reset(self, key):
        return jnp.array([1.0, 0.0]), js.TimeStep(jnp.ones(1))

    def step(self, s, action):
        x, v = s[0] + 0.1 * s[1], s[1] + 0.1 * action[0]
        return jnp.stack([x, v]), js.TimeStep(x[None], 1.0, jnp.abs(x) > 2)


class ExplicitEulerInPlace(ExplicitEuler):
    def step(self, s, action):
        x, v = s[0] + 0.1 * s[1], s[1] + 0.1 * action[0]
        return s.at[0].set(x).at[1].set(v), js.TimeStep(x[None], 1.0)


class AnAccelerometer(ExplicitEuler):
    def step(self, s, action):
        force = -s[0] - 0.1 * s[1]
        return s + 0.1 * jnp.stack([s[1], force + action[0]]), js.TimeStep(force[None], 1.0)


class ItsStaleTwin(ExplicitEuler):
    def step(self, s, action):
        moved, step = super().step(s, action)
        return moved, step._replace(obs=jnp.sin(s[:1]))  # stale_observation


class ADelayBuffer(Puck):
    def start(self, key):
        s = super().start(key)
        return s | {"seen": jnp.tile(self.observe(s), (3, 1))}

    def step(self, s, action):
        moved, step = super().step(s, action)
        seen = s["seen"].at[s["t"] % 3].set(step.obs)
        return moved | {"seen": seen}, step._replace(obs=s["seen"][s["t"] % 3])


class ADelayOfOneStep(Puck):
    def start(self, key):
        s = super().start(key)
        return s | {"before": {"x": s["x"], "v": s["v"]}}

    def move(self, s, action):
        return super().move(s, action) | {"before": {"x": s["x"], "v": s["v"]}}

    def observe(self, s):
        return super().observe(s | s["before"])


class TheHealthyRangeLeavesOutTheStart(Puck):
    def fell(self, s):
        healthy = jnp.where(s["x"][0] < -5, 0.0, 1.0)
        healthy = jnp.where(s["x"][1] < 1.5, 0.0, healthy)  # ends_at_once: first step
        healthy = jnp.where(s["x"][1] > 9, 0.0, healthy)
        return 1 - healthy


class ItSinksWithinASubstepLoop(Puck):
    def step(self, s, action):
        def sink(carry, _):
            x, fell = carry
            return (x - 0.2, fell | (x[0] < -2) | (x[0] > 7)), None  # ends_at_once: within

        s = self.move(s, action)
        (x, fell), _ = lax.scan(sink, (s["x"], False), length=4)
        return s | {"x": x}, js.TimeStep(self.observe(s), 0.0, fell)


class TheTimeLimitIsTheWrongWayRound(Puck):
    def fell(self, s):
        return super().fell(s) | (s["t"] < 200)  # ends_at_once: 1 < 200


class ItStartsInAWall(Puck):
    def fell(self, s):
        return jnp.array([True, True, False])[jnp.abs(s["x"][0]).astype(int)]  # ends_at_once


class AShortRandomBudget(Puck):
    def fell(self, s):
        return s["t"] > 1 + s["mass"]


class AShortHorizon(Puck):
    def fell(self, s):
        return super().fell(s) | (s["t"] >= 2)


class MostActionsEndIt(Puck):
    def fell(self, s):
        return jnp.abs(s["v"]).max() > 0.06


class AnIndexPastTheEnd(Puck):
    gains = jnp.arange(2.0)

    def reward(self, s, action):
        height = s["x"][2]  # out_of_bounds: index 2
        depth = s["x"][-3]  # out_of_bounds: negative
        table = jnp.arange(6.0).reshape(3, 2).at[s["t"], 4].add(1.0)  # out_of_bounds: drops
        mass = jax.vmap(lambda row: row[np.array([0, 5])])(table)  # out_of_bounds: index 5
        return height + depth + mass.sum() + self.gains[3]  # out_of_bounds: index 3


class IndicesAreDroppedOnPurpose(Puck):
    def observe(self, s):
        neighbours = jnp.arange(2) + 1
        masked = jnp.where(neighbours < 2, s["x"][neighbours], 0).sum()
        return super().observe(s) + masked + s["x"][s["t"] + 2]

    def move(self, s, action):
        action = action.at[jnp.where(s["t"] > 9, 0, 2)].set(0.0)
        action = action.at[np.array([0, 2])].add(1.0, mode="drop")
        return super().move(s, action + s["x"][-2] + jnp.take(s["x"], 7, mode="clip"))


class NumpyDrawsTheStart(Puck):
    def start(self, key):
        v = np.random.uniform(-1, 1, 2)  # impure: np.random
        return super().start(key) | {"v": jnp.asarray(v)}


class PythonChoosesASide(Puck):
    @functools.partial(jax.jit, static_argnums=0)
    def move(self, s, action):
        side = python_random.choice([1, 1, 1, 1, -1])  # impure: `random`
        return super().move(s, side * action)


class AGeneratorOnSelf(Puck):
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def move(self, s, action):
        return super().move(s, action + self.generator.normal())  # impure: self.generator


class AnUnseededGenerator(Puck):
    def start(self, key):
        v = np.random.default_rng().normal(size=2)  # impure
        return super().start(key) | {"v": jnp.asarray(v)}


class TheClockIsOnSelf(Puck):
    def start(self, key):
        self.steps = 0  # impure: self.steps
        return super().start(key)

    def fell(self, s):
        self.steps += 1
        return self.steps >= 100


class TheCurriculumIsInADictionary(Puck):
    def __init__(self):
        self.progress = {"episodes": 0}

    def start(self, key):
        self.progress["episodes"] += 1  # impure: episodes
        return super().start(key)

    def move(self, s, action):
        return super().move(s, action * (0.5 if self.progress["episodes"] > 1000 else 1))


class FramesAreStackedOnSelf(Puck):
    def __init__(self):
        self.frames = collections.deque([jnp.zeros(4)] * 2, maxlen=2)

    def __call__(self):
        return self

    def step(self, s, action):
        s, step = super().step(s, action)
        self.frames.append(step.obs)  # impure: `self.frames`
        return s, step._replace(obs=sum(self.frames))


class TheGoalIsOnSelf(Puck):
    def start(self, key):
        s = super().start(key)
        self.goal = s["goal"]
        return s

    def reward(self, s, action):
        return -jnp.square(self.goal - s["x"]).sum()  # impure: self.goal


class TheKeyIsOnSelf(Puck):
    def __init__(self):
        self.key = random.key(0)

    def move(self, s, action):
        self.key, mine = random.split(self.key)  # impure: self.key
        return super().move(s, action + random.normal(mine))


class HarmlessPython(Puck):
    traces = 0

    @functools.cached_property
    def gears(self):
        return np.random.uniform(1, 2, 2)

    def move(self, s, action):
        self.traces += 1
        return super().move(s, action * self.gears + np.random.default_rng(0).normal())


CLASSES = [x for x in list(globals().values()) if isinstance(x, type)]


@pytest.mark.parametrize("kind", CLASSES, ids=lambda kind: kind.__name__)
def test_it_finds_the_marked_mistakes_and_no_other(kind):
    env = kind()
    attributes = dict(vars(env))
    assert_as_marked(js.check_env(env), kind)
    assert vars(env).keys() == attributes.keys()
    assert all(vars(env)[name] is value for name, value in attributes.items())
