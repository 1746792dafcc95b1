"""`check_gradient` holds JAX's derivative against the function's slope. It is built on `sentinel.replay`.

JAX's derivative is the slope that a function would have if every `where`, `max` and branch kept its choice,
and every custom rule were right. So the check freezes those operations, and bisects for the one that has to
be free for the slope to be what it really is.

Read it in this order:

    api          `check_gradient`, which puts the rest together, with `advice`, as a `report`
    problem      the traced function, whose `program` keeps what matters to a derivative
    derivatives  JAX's side: reverse and forward mode, in float64
    differences  the other side: the function at a point and on both sides of it, which gives the slopes
    faults       finds an output and an argument for which the two sides disagree
    origin       bisects to the operation, with the `frozen` form of each suspect
    cuts         finds an argument that has no slope at all
    simulator    `check_simulator`, which also looks for a cut between the steps of a rollout
"""

from jaxrl_sentinel.sentinel.gradient.api import check_gradient
from jaxrl_sentinel.sentinel.gradient.report import GradientReport
from jaxrl_sentinel.sentinel.gradient.simulator import check_simulator

__all__ = ["GradientReport", "check_gradient", "check_simulator"]
