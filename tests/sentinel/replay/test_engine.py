"""The replay engine by itself, asked a question that has nothing to do with NaNs."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxrl_sentinel.sentinel.replay import program, runner
from jaxrl_sentinel.sentinel.replay.arrays import any_per_step, magnitude
from jaxrl_sentinel.sentinel.replay.build import Builder, host_inputs
from jaxrl_sentinel.sentinel.replay.call import Call
from jaxrl_sentinel.sentinel.replay.context import replaying
from jaxrl_sentinel.sentinel.replay.program import Loop
from jaxrl_sentinel.sentinel.replay.runner import BlockRun, LoopRun, Runner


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


@pytest.fixture
def substeps(monkeypatch):
    """Replays three substeps as a large loop. Gives its result, and how many substeps have run so far."""
    monkeypatch.setattr(program, "LARGE", 0)
    seen, runner = [], Runner()

    def doubled(x):
        seen.append(x)
        return 2 * x

    def substep(_, x):
        return jax.pure_callback(doubled, x, x)

    block = Builder.build(jax.make_jaxpr(lambda x: lax.fori_loop(0, 3, substep, x))(np.float32([0, 0])))
    return lambda *x: (runner.step_through(block, [np.float32(x)]).outs[0].tolist(), len(seen))


def test_a_large_loop_runs_once_for_the_same_bits(substeps):
    assert substeps(1, 0.0) == ([8, 0], 3)
    assert substeps(0.0, 1) == ([0, 8], 6)
    assert substeps(1, 0.0) == ([8, 0], 6)
    assert substeps(1, -0.0) == ([8, 0], 9)


def test_a_full_memo_keeps_its_first_results(substeps, monkeypatch):
    monkeypatch.setattr(runner, "MOST_KEPT", 12)  # one result, with the loop's counter
    assert [substeps(x, 0) for x in (1, 2, 1, 2)] == [([8, 0], 3), ([16, 0], 6), ([8, 0], 6), ([16, 0], 9)]


def test_large_operands_are_not_hashed(substeps, monkeypatch):
    monkeypatch.setattr(runner, "MOST_HASHED", 4)
    assert [substeps(1, 0), substeps(1, 0)] == [([8, 0], 3), ([8, 0], 6)]


_LEFT_WHILE_COMPILING = """
import threading, time
import jax
from jaxrl_sentinel.sentinel.replay.build import Builder
from jaxrl_sentinel.sentinel.replay.executables import Executables
from jaxrl_sentinel.sentinel.replay.staging import stage

compile, started = jax.stages.Lowered.compile, threading.Semaphore(0)

def once_python_is_exiting(lowered, options):
    started.release()
    while threading.main_thread().is_alive():
        time.sleep(0.01)
    compile(lowered, options)
    print("compiled")

def five_loops(x):
    for length in range(2, 7):
        x = jax.lax.fori_loop(0, length, lambda _, x: 2 * x, x)
    return x

jax.stages.Lowered.compile = once_python_is_exiting
Executables(stage, {}).start_on(Builder.build(jax.make_jaxpr(five_loops)(1.0)))
started.acquire(), started.acquire()
"""


def test_python_exits_after_the_compilations_under_way_and_drops_the_queued_ones():
    done = subprocess.run([sys.executable, "-c", _LEFT_WHILE_COMPILING], capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("compiled")) == (0, 2), done.stderr
