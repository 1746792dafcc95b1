"""An environment as the checks see it: its two programs, and how values flow from step to step."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax

from jaxrl_sentinel.aliases import PyTree
from jaxrl_sentinel.sentinel.logic import program
from jaxrl_sentinel.sentinel.logic.reach import AIMED, COPIED, OUTPUT, SIGNAL, USED, Reach
from jaxrl_sentinel.sentinel.logic.report import Origin, OwnCode
from jaxrl_sentinel.sentinel.replay.dependence import Dependence, Marks
from jaxrl_sentinel.sentinel.replay.program import Block, Op, Var


@dataclasses.dataclass(frozen=True)
class Traces:
    """`reset(key)` and `step(state, action)`. Each gives `(state, (obs, reward, terminated, anything))`."""

    reset: jax.stages.Traced
    step: jax.stages.Traced
    functions: tuple[Callable[..., PyTree], Callable[..., PyTree]]
    """The same two, for tracing them again."""
    owner: object
    """The user's environment. Its attributes may hold state, or other environments."""
    own: OwnCode
    stored_obs: str | None = None
    """The path of the observation, such as ".obs", if the state holds a copy by convention."""
    made_legal: Callable[[PyTree, PyTree], PyTree] = lambda action, obs: action
    """The nearest action that is allowed after an observation."""

    @property
    def innermost(self) -> object:
        """The owner, without its wrappers."""
        return getattr(self.owner, "unwrapped", self.owner)

    def end_of(self, method: str) -> Origin:
        return Origin.at_end_of(getattr(self.innermost, method, None))


class Outputs(NamedTuple):
    state: list[Var]
    obs: Var
    reward: Var
    terminated: Var


class Flow:
    """Builds the programs, and works out each fact about them when a check first asks for it."""

    def __init__(self, traces: Traces) -> None:
        self.traces, self.own = traces, traces.own
        self.reset, self.step = program.build(traces.reset.jaxpr), program.build(traces.step.jaxpr)
        self.paths = [
            jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(traces.step.out_info[0])
        ]
        *self.before, self.action = self.step.ins
        count = len(self.paths)
        self.start, self.after = (
            Outputs(x.outs[:count], *x.outs[count : count + 3]) for x in (self.reset, self.step)
        )
        self.of_action: Marks = 1 << count

    def operations(self) -> Iterator[Op]:
        yield from self.reset.walk()
        yield from self.step.walk()

    @functools.cached_property
    def sources(self) -> Dependence:
        """Within one step. Leaf `i` of the state before it is bit `i`, and the action is the next."""
        return Dependence(self.step, [1 << i for i in range(len(self.step.ins))])

    def fed_by(self, marks: Marks) -> Marks:
        """These sources, and the leaves that they reach in any number of steps."""
        while True:
            grown = marks | sum(1 << i for i, var in enumerate(self.after.state) if self.sources[var] & marks)
            if grown == marks:
                return marks
            marks = grown

    @functools.cached_property
    def echoes(self) -> Marks:
        """The action, and the leaves that only remember it, such as the last action."""
        marks = self.of_action
        for _ in self.paths:
            found = (i for i, var in enumerate(self.after.state) if self._is_only(var, marks))
            marks, before = marks | sum(1 << i for i in found), marks
            if marks == before:
                break
        return marks

    def _is_only(self, var: Var, marks: Marks) -> bool:
        return bool(self.sources[var]) and not self.sources[var] & ~marks

    @functools.cached_property
    def reach(self) -> Reach:
        """Over any number of steps. `COPIED` and `COMPUTED` are of the observation."""
        reach = self.reach_through(self.step)
        reach.start(self.reset)
        for var in self.reset.outs:
            reach.add(var, OUTPUT | USED)
        reach.add(self.start.obs, SIGNAL)
        reach.link(self.start.state, self.before)
        reach.spread(self.reset)
        return reach

    def reach_through(self, step: Block) -> Reach:
        """`step` may lack some of the step's operations."""
        reach = Reach(lambda var: bool(self.sources[var] & ~self.echoes))
        reach.start(step)
        for var in step.outs:
            reach.add(var, OUTPUT | USED)
        reach.add(self.after.obs, SIGNAL | COPIED)
        reach.add(self.after.reward, SIGNAL | AIMED)
        reach.add(self.after.terminated, SIGNAL | AIMED)
        reach.spread(step)
        while reach.link(self.after.state, self.before):
            reach.spread(step)
        return reach
