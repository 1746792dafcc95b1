"""The replay engine by itself, asked a question that has nothing to do with NaNs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxrl_sentinel.sentinel.replay.arrays import any_per_step, magnitude
from jaxrl_sentinel.sentinel.replay.block_run import BlockRun
from jaxrl_sentinel.sentinel.replay.build import Builder, host_inputs
from jaxrl_sentinel.sentinel.replay.call import Call
from jaxrl_sentinel.sentinel.replay.context import replaying
from jaxrl_sentinel.sentinel.replay.program import Loop
from jaxrl_sentinel.sentinel.replay.runner import LoopRun, Runner


def first_above(bound, fn, *args):
    """The first operation whose result exceeds `bound`, its loop steps, and that result."""

    def exceeds(op, results):
        return any(magnitude(x) > bound for x in results)

    def first_iteration(loop_run):
        for start, _, stacks in loop_run.chunks(loop_run.init, 0, loop_run.length):
            above = np.any([any_per_step(np.abs(stack) > bound) for stack in stacks], axis=0)
            if above.any():
                return start + int(above.argmax())

    with replaying("first_above"):
        call = Call.of(fn, args, {})
        jaxpr, arguments = call.trace(list(call.run()))
        program = Builder.build(jaxpr)
        run = BlockRun.of(Runner(), program, host_inputs(program, arguments), keep=exceeds)
        while isinstance(op := run.block.ops[index := min(run.recording.kept)], Loop):
            run = run.enter(index, first_iteration(LoopRun(run.runner, op, run.operands(index))))
        return op, run.position.steps, run.recording.kept[index][1][0]


def simulate(x):
    def substep(_, x):
        return 2 * x

    def frame(x, _):
        return lax.fori_loop(0, 3, substep, x), None

    return lax.scan(frame, x, length=20)[0]


def test_the_first_result_above_a_bound_is_found_with_its_line_step_and_device():
    op, steps, result = first_above(1000, jax.pmap(simulate), np.float32([0, 0, 1, 0]))
    assert (op.name, op.site.frames()[0].code) == ("mul", "return 2 * x")
    assert steps == (3, 0)  # the tenth doubling
    assert result.tolist() == [0, 0, 1024, 0]


def test_errors_name_the_tool():
    with pytest.raises(TypeError, match=r"first_above cannot trace the function\. It must work under"):
        first_above(1, lambda x: x if x > 0 else -x, jnp.float32(2))
    with pytest.raises(TypeError, match="first_above needs a function"):
        first_above(1, 2.0)
