"""Finds where the loop between agent and environment is cut: at an action, or at the observation."""

from collections.abc import Callable, Collection, Iterator

import jax
import numpy as np

from jaxrl_sentinel.sentinel.logic import program
from jaxrl_sentinel.sentinel.logic.reach import AIMED, COMPUTED, COPIED, DECIDES, SIGNAL, Reach, may_square
from jaxrl_sentinel.sentinel.logic.report import Finding, Origin
from jaxrl_sentinel.sentinel.logic.traces import Flow
from jaxrl_sentinel.sentinel.replay.dependence import Marks, union
from jaxrl_sentinel.sentinel.replay.kernels import ELEMENTWISE
from jaxrl_sentinel.sentinel.replay.program import Block, Op, Var
from jaxrl_sentinel.sentinel.replay.staging import stage

Actions = Callable[[np.ndarray], np.ndarray]
"""From numbers in [-1, 1], with an action's shape after any leading axes, to the actions themselves."""

_ACTS = COMPUTED | AIMED | DECIDES
_PACKING = ("concatenate", "dynamic_update_slice", "scatter", "select_n", "stack")
_SAMPLES, _MOST_TRIED = 1024, 100  # actions, and entries of one


def cuts(flow: Flow, actions: Actions | None) -> list[Finding]:
    """Without `actions`, it goes by the program alone."""
    is_copy = [path.startswith(flow.traces.stored_obs or "\0") for path in flow.paths]
    driven = flow.fed_by(flow.of_action) & ~flow.echoes
    driven &= ~sum(1 << i for i, copy in enumerate(is_copy) if copy)
    if _is_never_replaced(flow, is_copy, driven):  # and so every action seems dead
        cause = f"`state{flow.traces.stored_obs}` is never replaced"
        return [_stale(cause, "never sees", flow.traces.end_of("step"))]
    return [*_dead_actions(flow, actions), *_stale_observation(flow, is_copy, driven)]


def _dead_actions(flow: Flow, actions: Actions | None) -> Iterator[Finding]:
    flags = flow.reach[flow.action].ravel()
    if actions is not None and flow.action.shape and flags.size <= _MOST_TRIED:
        tried = _tried(flow, actions)
        flags = np.where(tried & _ACTS, flags, tried)
    # An entry that is shown, and does no more, is dead if the observation shows the whole last action.
    shows_last_action = ((flags & COPIED > 0) & (flags & COMPUTED > 0)).any()
    dead = np.flatnonzero(flags & (_ACTS if shows_last_action else _ACTS | COPIED) == 0).tolist()
    if dead:
        yield dead_action(dead if flow.action.shape else None, _where_lost(flow, dead[0]))


def dead_action(entries: Collection[int] | None, origin: Origin, evidence: str = "") -> Finding:
    """`entries` is None for an action that is one number."""
    if entries is None:
        subject = "The action moves"
    elif len(entries) == 1:
        subject = f"Entry {min(entries)} of the action moves"
    else:
        subject = f"Entries {', '.join(map(str, entries))} of the action move"
    return Finding(
        "dead_action",
        f"{subject} nothing in any later observation{evidence}. The policy cannot learn to use that control.",
        origin,
        "Follow the action into the dynamics, and look for a wrong index, a gain of 0, or a result that is "
        "not kept. If there is nothing to control, make the action smaller.",
    )


def _tried(flow: Flow, actions: Actions) -> np.ndarray:
    """For each entry, the flags of the values that it changes, among those that the action alone decides.

    A clip or a cast can lose an entry there. Later, whether it acts depends on the state, and a trial that
    found no effect would prove nothing.
    """
    step, shape = flow.step, flow.action.shape
    made, costs, early, late = {flow.action}, set[Var](), list[Op](), list[Op]()
    for op in step.ops:
        if _is_plain(op) and all(var in made or var.value is not None for var in op.ins):
            made.update(op.outs)
            if may_square(op) or not costs.isdisjoint(op.ins):
                costs.update(op.outs)
            early.append(op)
        else:
            late.append(op)
    reach = flow.reach_through(Block(step.ins, late, step.outs))
    handed_on = [var for var in made if reach[var].any()]
    count, generator = int(np.prod(shape)), np.random.default_rng(0)
    usual, other = _samples(generator, count), generator.permutation(_samples(generator, count))
    tried = np.stack([usual, *(np.where(np.arange(count) == entry, other, usual) for entry in range(count))])
    given = actions(tried.reshape(1 + count, _SAMPLES, *shape))
    block = Block([flow.action], early, handed_on)
    flags = np.zeros(count, int)
    results = jax.jit(jax.vmap(jax.vmap(lambda action: stage(block, [action]))))(given)
    for var, values in zip(handed_on, map(np.asarray, results), strict=True):
        changed = (values[1:] != values[:1]).any(1).reshape(count, -1)
        reached = np.bitwise_or.reduce(changed * reach[var].ravel().astype(int), axis=1)
        flags |= reached & ~AIMED if var in costs else reached
    is_fixed = (given == given[0, 0]).all((0, 1)).ravel()  # by bounds that are equal
    return np.where(is_fixed, _ACTS, flags)


def _samples(generator: np.random.Generator, count: int) -> np.ndarray:
    """Actions of every size, and some whose entries are all near one bound, for those that act together."""
    anywhere = generator.uniform(-1, 1, (4, _SAMPLES // 4, count))
    near_a_bound = generator.choice([-1, 1], (_SAMPLES // 4, 1)) * (0.99 + 0.009 * anywhere[3])
    return np.concatenate([anywhere[0], 0.1 * anywhere[1], 0.01 * anywhere[2], near_a_bound])


def _is_plain(op: Op) -> bool:
    return (
        op.primitive is not None
        and not op.axes
        and not op.site.eqn.effects
        and not op.name.startswith("random_")
    )


def _where_lost(flow: Flow, entry: int) -> Origin:
    """Follows the action to the operation that passes on other entries, and not this one."""
    var, last = flow.action, None
    for op in flow.step.ops:
        if var in op.ins and flow.reach.of(op) & COMPUTED:
            last = op if flow.own.wrote(op) else last
            keeps_entries = op.name in ELEMENTWISE and op.outs[0].shape == var.shape
            if not keeps_entries or flow.reach[op.outs[0]].flat[entry] & COMPUTED:
                break
            var = op.outs[0]
    return Origin.of(last) if last else flow.traces.end_of("step")


def _stale_observation(flow: Flow, is_copy: list[bool], driven: Marks) -> Iterator[Finding]:
    """The observation reads the old value of something that the actions drive, and no new one."""
    sources, obs = flow.sources, flow.after.obs
    ops = flow.step.pruned_to([obs]).ops
    if not sources[obs] & driven or any(_applies_the_action(flow, op, driven) for op in ops):
        return
    names = _Names(flow.step)
    changed = [
        var
        for i, var in enumerate(flow.after.state)
        if sources[var] & driven and not is_copy[i] and var is not flow.before[i]
    ]
    read = {names[var] for op in ops for var in op.ins if sources[var] & driven} | {names[obs]}
    if any(names[var] in read for new in changed for var in _forms(new, flow.before)):
        return
    # What waits in a delay buffer is only copied into the next state.
    reach = Reach()
    reach.add(obs, SIGNAL)
    for var in changed:
        reach.add(var, COPIED)
    reach.spread(flow.step)
    # A force that the step computes from the old state, and applies, is what a sensor would measure.
    combining = (op for op in ops if op.name in ELEMENTWISE and sum(x.value is None for x in op.ins) > 1)
    if any(reach.of(op) & COMPUTED for op in combining):
        return
    for i, old in enumerate(flow.before):
        integrates = driven & sources[flow.after.state[i]] & 1 << i
        if integrates and (reach[old] & (SIGNAL | COMPUTED) == SIGNAL | COMPUTED).any():
            reader = next((op for op in ops if old in op.ins and flow.own.wrote(op)), None)
            cause = f"The observation is computed from `state{flow.paths[i]}` as it was before the step"
            origin = Origin.of(reader) if reader else flow.traces.end_of("step")
            yield _stale(cause, "is a step late to see", origin)
            return


def _stale(cause: str, sees: str, origin: Origin) -> Finding:
    return Finding(
        "stale_observation",
        f"{cause}. The policy {sees} the effect of an action.",
        origin,
        "Compute the observation from the state that `step` returns. For a delay that is meant, keep the "
        "earlier observation in the state, and return that.",
    )


def _is_never_replaced(flow: Flow, is_copy: list[bool], driven: Marks) -> bool:
    """Whether a Brax-like state keeps the observation from `reset`, of things that have since moved."""
    copies = [i for i, copy in enumerate(is_copy) if copy]
    if not copies or any(flow.after.state[i] is not flow.before[i] for i in copies):
        return False
    shown = {var for op in flow.reset.pruned_to([flow.start.obs]).ops for var in op.ins} | {flow.start.obs}
    return any(driven >> i & 1 and var in shown for i, var in enumerate(flow.start.state))


def _applies_the_action(flow: Flow, op: Op, driven: Marks) -> bool:
    """Whether the action meets the state here, other than by being put beside it."""
    if program.rearrangement(op, [var.value for var in op.ins]):
        return False
    marks = [flow.sources[var] for var in op.ins]
    is_joined = all(bool(x & driven) == bool(x & flow.of_action) for x in marks) and not op.blocks
    return bool(union(marks) & driven and union(marks) & flow.of_action) and not is_joined


def _forms(new: Var, old: Collection[Var]) -> list[Var]:
    """A leaf's new value, and what that was before it was clipped, packed or replaced by a reset."""
    forms, pending = [new], [new]
    while pending:
        op = pending.pop().producer
        varying = [var for var in op.ins if var.value is None] if op else []
        if op and (len(varying) == 1 or op.name in _PACKING):
            fresh = [var for var in varying if var not in forms and not _is_part_of(var, old)]
            forms += fresh
            pending += fresh
    return forms


def _is_part_of(var: Var, old: Collection[Var]) -> bool:
    while var.producer is not None and var.producer.name in ("slice", "squeeze", "reshape"):
        var = var.producer.ins[0]
    return var in old


class _Names:
    """Gives two variables one name if they are computed in the same way."""

    def __init__(self, block: Block) -> None:
        self._names: dict[Var, int] = {}
        for op in block.ops:
            if op.name in ELEMENTWISE or op.name in ("slice", "squeeze", "concatenate"):
                self._names[op.outs[0]] = hash((op.name, repr(op.params), *(self[var] for var in op.ins)))

    def __getitem__(self, var: Var) -> int:
        return self._names.get(var, id(var)) if var.value is None else hash(var.value.tobytes())
