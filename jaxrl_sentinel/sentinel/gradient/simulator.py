"""`check_simulator`: the gradient of a simulator's first few steps, with respect to its actions."""

from collections.abc import Callable, Sequence

import jax
from jax import lax

from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.sentinel.gradient import cuts
from jaxrl_sentinel.sentinel.gradient.api import Check, cut_report
from jaxrl_sentinel.sentinel.gradient.derivatives import Reverse
from jaxrl_sentinel.sentinel.gradient.problem import Problem
from jaxrl_sentinel.sentinel.gradient.program import slopes
from jaxrl_sentinel.sentinel.gradient.report import GradientReport
from jaxrl_sentinel.sentinel.replay.call import Call
from jaxrl_sentinel.sentinel.replay.context import replaying
from jaxrl_sentinel.sentinel.replay.dependence import Dependence, Marks, union
from jaxrl_sentinel.sentinel.report import Place


def check_simulator(
    advance: Callable[[PyTree, jax.Array], tuple[PyTree, dict[str, PyTree]]],
    starts: PyTree,
    actions: jax.Array,
) -> GradientReport:
    """Looks for a cut between the action, the physics and the reward, and then checks reverse mode.

    Args:
        advance: takes a state and an action, and gives the next state and a dictionary with a "reward".
        starts: some states, stacked.
        actions: `[start, step, ...]`. In the report, `output['reward'][i, t]` is of start `i` and step `t`.
    """

    def rollouts(actions: jax.Array) -> dict[str, PyTree]:
        return jax.vmap(lambda state, own: lax.scan(advance, state, own)[1])(starts, actions)

    with replaying("The check"):
        step = Problem(Call.of(advance, jax.tree.map(lambda x: x[0], (starts, actions[0])), {}))
        return _Wiring(step).cut() or Check(Problem(Call.of(rollouts, (actions,), {})), [Reverse]).report()


class _Wiring:
    """Follows the slope from the action to the physics, and on to the reward, over any number of steps.

    A control cost gives the reward a slope even when the simulator has none, so a cut shows only in this way.
    """

    def __init__(self, step: Problem) -> None:
        self._program, self._ins, self._outs = step.program, list(step.given), list(step.outputs.paths)
        self._bits = [1 << i for i in range(len(self._ins))]
        self._feeds, self._slopes = (f(step.program, self._bits).outs for f in (Dependence, slopes))
        # For each leaf of the new state, the bit of the leaf that it replaces.
        old = (path.replace("output[0]", "args[0]", 1) for path in self._outs)
        self._old = [1 << self._ins.index(path) if path in self._ins else 0 for path in old]

    def cut(self) -> GradientReport | None:
        action, reward = self._bits[-1], self._outs.index("output[1]['reward']")
        driven = self._spread(action, self._feeds)
        moving = [i for i, old in enumerate(self._old) if old & driven & self._feeds[i]]
        # A leaf that builds only on itself may be a filtered action, so coupled leaves come first.
        others = union(self._old[i] for i in moving)
        physics = [i for i in moving if self._feeds[i] & others & ~self._old[i]] or moving
        sources = union(self._old[i] for i in physics)
        return self._between(action, physics, "the action", "the simulator's state") or self._between(
            sources, [reward], "the simulator's state", "the reward"
        )

    def _between(self, sources: Marks, targets: list[int], start: str, end: str) -> GradientReport | None:
        sloped = self._spread(sources, self._slopes)
        if any(self._slopes[i] & sloped for i in targets):
            return None
        fed = union(self._feeds[i] for i in targets)
        before = [i for i, old in enumerate(self._old) if old & fed]
        found = cuts.behind(self._program, [bit & sloped for bit in self._bits], targets + before, stops=True)
        return cut_report(found[0][0], Place(start), Place(end)) if found else None

    def _spread(self, sources: Marks, marks: Sequence[Marks]) -> Marks:
        """The inputs that these reach in later steps."""
        grown = sources | union(old for old, mark in zip(self._old, marks, strict=True) if mark & sources)
        return sources if grown == sources else self._spread(grown, marks)
