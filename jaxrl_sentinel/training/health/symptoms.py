"""What a window's signs say is wrong, by topic, and what to try.

Some signs are always bad. Others are found in runs that learn well: a policy may be right to push as hard as
it can, and many environments have an observation that never changes. Those count only if the return is stuck.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxrl_sentinel.algorithms.base import Algorithm
from jaxrl_sentinel.algorithms.state import Update
from jaxrl_sentinel.envs.base import Spec

_REWARD, _TERMINATED, _OBSERVATIONS = 0, 1, slice(2, None)
_MOST_NAMED = 4


@dataclasses.dataclass(frozen=True)
class Range:
    low: np.ndarray
    high: np.ndarray

    @property
    def width(self) -> np.ndarray:
        return self.high - self.low

    @property
    def size(self) -> np.ndarray:
        return np.maximum(np.abs(self.low), np.abs(self.high))


class Window:
    """A figure that the algorithm does not give is NaN or empty, so it passes no threshold."""

    def __init__(self, algorithm: Algorithm, updates: Sequence[Update]) -> None:
        self.algorithm, self._updates = algorithm, updates
        # Medians, so that one odd update says nothing.
        ranges = self.typical("ranges", np.full((2, 2), np.nan))
        self.reward, self.observations = (Range(*ranges[:, part]) for part in (_REWARD, _OBSERVATIONS))
        self.terminates = any(x[1, _TERMINATED] for x in self.series("ranges"))

    def series(self, name: str) -> list[np.ndarray]:
        found = ((update.metrics | dict(update.signs)).get(name) for update in self._updates)
        return [np.asarray(getattr(x, "values", x), np.float64) for x in found if x is not None]

    def typical(self, name: str, missing: np.ndarray | float = math.nan) -> np.ndarray:
        return np.median(self.series(name) or [np.asarray(missing)], axis=0)

    def gradients(self) -> dict[str, float]:
        """The size of each parameter's gradient."""
        paths = getattr(self._updates[0].signs.get("gradients"), "paths", ())
        sizes = self.typical("gradients", np.zeros(0)).tolist()
        return {f"params{path}": size for path, size in zip(paths, sizes, strict=True)}

    def name_observations(self, chosen: np.ndarray) -> str:
        return listed([name_entry(self.algorithm.spec, i) for i in np.flatnonzero(chosen).tolist()])

    def largest_reward_term(self) -> str | None:
        """Of the environment's own metrics, the one nearest in size to the return, if any is near."""
        tallies = [update.tally for update in self._updates if update.tally.metrics is not None]
        total = abs(sum(float(tally.total_reward) for tally in tallies))
        if not total:
            return None
        sums = np.abs(np.sum([np.asarray(tally.metrics)[0] for tally in tallies], axis=0, dtype=np.float64))
        terms = zip(self.algorithm.envs.env.metric_names, sums / total, strict=True)
        near = {name: abs(math.log(share)) for name, share in terms if 0.1 < share < 1e3 and name != "reward"}
        return min(near, key=near.__getitem__, default=None)


def name_entry(spec: Spec, entry: int) -> str:
    """Of a flattened observation."""
    for key, shape in (spec.parts or {}).items():
        if entry < math.prod(shape):
            return f"obs[{key!r}][{entry}]"
        entry -= math.prod(shape)
    return f"obs{list(map(int, np.unravel_index(entry, spec.observation_shape))) or ''}"


def listed(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMED
    named = ", ".join(names[:_MOST_NAMED])
    return f"{named} and {more:,} more" if more > 0 else named


class Limit(NamedTuple):
    always: float
    if_stuck: float

    def given(self, stuck: bool) -> float:
        return self.if_stuck if stuck else self.always


_HUGE_GRADIENT, _HUGE_ONCE = 1e8, 1e15
_TINY_GRADIENT = 1e-8  # Adam's epsilon, below which its steps shrink
_HUGE_REWARD, _TINY_REWARD = Limit(1e6, 1e4), Limit(1e-6, 1e-4)
_TINY_OBSERVATION = 1e-5  # the normaliser does not magnify a spread below 1e-4
_HUGE_OBSERVATION = Limit(1e5, 1e2)  # without a normaliser
_FAR_FROM_ZERO = 1e6  # times its spread, which leaves float32 one digit
_KL = Limit(10, 0.5)
_SPREAD = Limit(0.002, 0.02)  # of a continuous action
_SHARE_OF_ENTROPY = Limit(1e-4, 0.02)  # of a discrete one
_SATURATED, _EXPLAINS_NOTHING = 0.9, 0.05
_ABOUT_SPIKES = {
    "observation_spike": "Unless that is a true reading, look for an unstable step in the simulator.",
    "reward_spike": "The agent learns from it as it is. Unless it is meant, look for an unstable step.",
}


def found(window: Window, stuck: bool) -> Iterator[tuple[str, str]]:
    """Causes come before their effects."""
    for symptom in (rewards, observations, gradients, kl, actions, entropy, value):
        message = symptom(window, stuck)
        if message:
            is_certain = not stuck or symptom(window, False) == message
            yield symptom.__name__, message if is_certain else f"The return has not risen. {message}"


def spikes(update: Update, spec: Spec) -> Iterator[tuple[str, str]]:
    for topic, advice in _ABOUT_SPIKES.items():
        spike = update.signs.get(topic)
        if spike is None or not spike.entries:
            continue
        subject = (
            "The reward"
            if topic == "reward_spike"
            else f"The observation {name_entry(spec, int(spike.entry))}"
        )
        others = f" So did {spike.entries - 1:,} more of its entries." if spike.entries > 1 else ""
        usual = f"nearly all of the batch was between {spike.usual.low:.3g} and {spike.usual.high:.3g}"
        yield topic, f"{subject} spiked to {spike.value:.3g}, while {usual}.{others} {advice}"


def rewards(window: Window, stuck: bool) -> str | None:
    reward, (scaling, is_normalized, _) = window.reward, window.algorithm.config.scaling
    size = 1.0 if is_normalized else float(reward.size) * (scaling or 1)
    if size > _HUGE_REWARD.given(stuck) or 0 < size < _TINY_REWARD.given(stuck):
        term = window.largest_reward_term() if reward.size > _HUGE_REWARD.if_stuck else None
        source = f", mostly from the term {term}" if term else ""
        scaled = f", or {size:.2g} with a reward_scaling of {scaling:g}" if scaling not in (None, 1) else ""
        better = 10.0 ** -round(math.log10(reward.size))
        flag = "" if scaling is None else f", or pass --reward-scaling {better:g}"
        return (
            f"Rewards reach {reward.size:.2g}{source}{scaled}. That is too "
            f"{'large' if size > 1 else 'small'} to learn from. Scale them to be near 1{flag}."
        )
    if stuck and reward.width == 0 and not window.terminates:
        return (
            f"The reward is always {reward.low:.3g}, and no episode ends early, so no action is better than "
            "another. Add a term that rewards progress, or start some episodes nearer to the goal."
        )
    return None


def observations(window: Window, stuck: bool) -> str | None:
    obs, normalized = window.observations, window.algorithm.config.scaling.normalize_observations
    varies = obs.width > 0
    tiny, huge = varies & (obs.size < _TINY_OBSERVATION), obs.size > _HUGE_OBSERVATION.given(stuck)
    if tiny.any() and (stuck or np.array_equal(tiny, varies)):
        return (
            f"The observations {window.name_observations(tiny)} stay below {obs.size[tiny].max():.2g}, which "
            "is too small for the policy to see, even when normalised. Scale them to be near 1."
        )
    if huge.any() and not normalized:
        flag = ", or pass --normalize-observations" if normalized is False else ""
        return (
            f"The observations {window.name_observations(huge)} reach {obs.size.max():.2g}, which saturates "
            f"the network. Scale them to be near 1{flag}."
        )
    offset = varies & (obs.size > _FAR_FROM_ZERO * obs.width)
    if stuck and offset.any():
        return (
            f"The observations {window.name_observations(offset)} vary only in their last digits. Subtract "
            "their offset in the environment, before they are rounded."
        )
    spec = window.algorithm.spec
    if stuck and not varies.all() and not (spec.boards or spec.choices):  # where some cells are always empty
        return (
            f"The observations {window.name_observations(~varies)} do not change. If the policy needs them, "
            "check that the environment's step updates them."
        )
    return None


def gradients(window: Window, stuck: bool) -> str | None:
    norm, sizes = window.typical("grad_norm"), window.gradients()
    peak = max(map(float, window.series("grad_norm")), default=0.0)
    where = f", and is largest in {max(sizes, key=sizes.__getitem__)}" if any(sizes.values()) else ""
    if norm > _HUGE_GRADIENT or peak > _HUGE_ONCE:
        horizon = "Differentiate through fewer steps. " if window.algorithm.differentiates_env else ""
        return (
            f"The gradient explodes: its norm reaches {peak:.2g}{where}. Clipping hides that, but the "
            f"direction is mostly noise. {horizon}Check the scale of the rewards and of any loss of your "
            "own."
        )
    if 0 < norm < _TINY_GRADIENT:
        return (
            f"The gradient vanishes: its norm is {norm:.2g}{where}. The optimiser hardly moves at that size. "
            "Scale the rewards up, or look for a saturated tanh or sigmoid on the way to them."
        )
    dead = [path for path in sizes if sizes[path] < _TINY_GRADIENT**2]
    if stuck and any(sizes.values()) and dead:
        return (
            f"No gradient reaches {listed(dead)}. Look for a stop_gradient, dead units, or an output that "
            "the loss does not use."
        )
    return None


def kl(window: Window, stuck: bool) -> str | None:
    divergence = window.typical("kl_mean")
    if not divergence > _KL.given(stuck):
        return None
    return (
        "The policy changes too fast: its KL divergence from the one that collected the batch is "
        f"{divergence:.2g}, where 0.01 to 0.1 is usual. Lower --learning-rate, or take fewer steps on each "
        "batch."
    )


def actions(window: Window, stuck: bool) -> str | None:
    shares = window.typical("saturated", np.zeros(0))
    saturated = shares > _SATURATED
    if not (stuck and saturated.any()):
        return None
    return (
        f"The actions are saturated: {listed([f'action[{i}]' for i in np.flatnonzero(saturated)])} is at a "
        f"bound in {shares[saturated].min():.0%} of the steps, where the policy has no slope. Lower "
        "--learning-rate, or add a cost for large actions."
    )


def entropy(window: Window, stuck: bool) -> str | None:
    spec, nats = window.algorithm.spec, window.typical("entropy")
    least = spec.actions.least_entropy(_SPREAD.given(stuck), _SHARE_OF_ENTROPY.given(stuck))
    if spec.masked:  # a mask may leave only one choice
        return None
    # Actions at a bound have little entropy too, and `actions` speaks of those.
    if not nats < least or (window.typical("saturated", np.zeros(0)) > (_SATURATED if stuck else 0.5)).any():
        return None
    return (
        f"The policy's entropy has collapsed to {nats:.2g}, so it no longer explores. Raise --entropy-cost, "
        "or lower --learning-rate."
    )


def value(window: Window, stuck: bool) -> str | None:
    explained = window.typical("explained_variance")
    if not (stuck and explained < _EXPLAINS_NOTHING):
        return None
    return (
        f"The value function explains nothing: its explained variance is {explained:.2g}, where 1 is "
        "perfect. Check that the observations hold what the reward depends on, and that the rewards are "
        "near 1 in size."
    )
