"""Gymnasium environments as a user would write them, sound and unsound."""

import multiprocessing
import os
import signal
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces


class Aim(gymnasium.Env):
    """Answer the observation with the action. Bounds and types are awkward on purpose."""

    observation_space = spaces.Box(2, 6, (1,), np.float16)
    action_space = spaces.Box(2.1, 5.9, (1, 1), np.float64)
    steps = 0

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.draw(), {}

    def draw(self):
        self.target = self.np_random.uniform(2.5, 5.5, 1).astype(np.float16)
        return self.target

    def step(self, action):
        assert self.action_space.contains(action), action
        self.time, self.steps = self.time + 1, self.steps + 1
        reward = self.reward(action)
        return self.draw(), reward, False, self.time == 5, {}

    def reward(self, action):
        return -abs(action.item() - float(self.target[0]))


class Flaky(Aim):
    def reward(self, action):
        return np.nan if self.np_random.random() < 0.01 else super().reward(action)


class Dies(Aim):
    def reward(self, action):
        if self.steps > 50:
            raise ZeroDivisionError("the simulator fell over")
        return super().reward(action)

    def close(self):
        if self.steps > 1:  # the trainer tries one step before it starts
            Path(f"closed-{id(self)}").touch()


class Crashes(Aim):
    def reward(self, action):
        os.kill(os.getpid(), signal.SIGTERM if self.steps < 20 else signal.SIGKILL)
        return super().reward(action)


class Endless(Aim):
    """An evaluation, which has run longer than any training here, is sent Ctrl-C."""

    def step(self, action):
        if self.steps == 100:
            os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.001)
        return *super().step(action)[:3], False, {}


class Freezes(Aim):
    def reward(self, action):
        while self.steps > 50:
            if multiprocessing.parent_process():
                Path(f"frozen-{os.getpid()}").touch()
            time.sleep(1000)  # the freeze
        return super().reward(action)


class Side(gymnasium.Env):
    """Say which half of the picture is bright, as -1 or 0."""

    action_space = spaces.Discrete(2, start=-1)

    def __init__(self, side=36, render_mode=None):
        self.render_mode = render_mode
        self.observation_space = spaces.Box(0, 255, (side, side, 1), np.uint8)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.draw(), {}

    def draw(self):
        picture = self.np_random.integers(0, 40, self.observation_space.shape, np.uint8)
        self.answer = self.np_random.integers(2) - 1
        np.split(picture, 2)[self.answer + 1][:] += 200
        self.picture = picture
        return picture

    def render(self):
        return self.picture.repeat(3, axis=-1)

    def step(self, action):
        self.time, reward = self.time + 1, float(action == self.answer)
        return self.draw(), reward, self.time == 10, False, {}


def small_side():
    return Side(8)


class Keypad(Aim):
    action_space = spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3)])


class Unbounded(Aim):
    action_space = spaces.Box(-np.inf, np.inf, (1,))


class Talker(Aim):
    observation_space = spaces.Text(5)


class Panel(gymnasium.Env):
    """Say which lamp is lit. Its observation has every kind of entry, and episodes last four steps."""

    action_space = spaces.Discrete(3)
    observation_space = spaces.Dict(
        board=spaces.Dict(lamp=spaces.Discrete(3, start=-1), privileged_wear=spaces.Box(0, 1, (1,))),
        dials=spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)]),
        heat=spaces.Box(-np.inf, np.inf, (), np.float64),
        label=spaces.Text(5),
    )

    def __init__(self, pay={"right": 1.0, "wrong": 0.0}, overheats=0.0, render_mode=None):  # noqa: B006
        self.pay, self.overheats, self.render_mode = pay, overheats, render_mode

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.draw(), {}

    def draw(self):
        self.lamp = int(self.np_random.integers(3)) - 1
        return {
            "board": {"lamp": self.lamp, "privileged_wear": np.float32([0.5])},
            "dials": (np.array([1, 2]), np.int8([0, 1])),
            "heat": np.nan if self.time and self.np_random.random() < self.overheats else 7.0,
            "label": "press",
        }

    def step(self, action):
        self.time, reward = self.time + 1, self.pay["right" if action == self.lamp + 1 else "wrong"]
        return self.draw(), reward, self.time == 4, False, {}

    def render(self):
        return np.full((2, 2, 3), 50 * self.time, np.uint8)


class Clock(gymnasium.Env):
    """As `user_algorithms.Clock`."""

    observation_space, action_space = spaces.Box(0, 9, (1,)), spaces.Box(-1, 1, (1,))

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.length, self.said = 0, self.np_random.integers(3, 7), 0.0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        right, self.said = abs(action[0] - self.time / 10) < 1e-3, action[0]
        self.time += 1
        return np.float32([self.time]), float(right), self.time == self.length, False, {}

    def render(self):
        return np.full((2, 2, 3), round(self.said * 100), np.uint8)
