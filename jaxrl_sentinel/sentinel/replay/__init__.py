"""Replays a JAX function in parts, so that a tool can find the line, loop step and device behind a value.

The engine turns a jaxpr into blocks and loops. It runs them compiled, or one operation at a time on NumPy
arrays. It does not know what a tool is looking for: the tool says which results to keep, and where to go
next. For example, to find the first operation whose result exceeds 1000:

    def exceeds(op, results):
        return any(magnitude(x) > 1000 for x in results)

    with replaying("my_tool"):                            # names the tool in error messages
        call = Call.of(fn, args, kwargs)
        jaxpr, arguments = call.trace(list(call.run()))   # the outputs to compute, by path
        program = Builder.build(jaxpr)
        run = BlockRun.of(Runner(), program, host_inputs(program, arguments), keep=exceeds)
        index = min(run.recording.kept)                   # the first operation that was kept
        print(program.ops[index].site.frames()[0], run.position.steps)

A loop counts as one operation, and runs compiled. If it is the one that was kept, `LoopRun.chunks` gives the
results of each iteration, and `run.enter(index, iteration)` steps through the iteration that you choose.
`tests/sentinel/replay/test_engine.py` has the whole example.

A tool can change the engine in five ways:

    keep        which operations' operands and results `Runner.step_through` records
    Builder     a subclass can track constants, or rewrite equations, while the program is built
    rewritten   `Block.rewritten` replaces operations afterwards
    stager      what `Runner` compiles in place of each block; see `staging.stage`
    prefer      which element survives where the copies of a replicated array differ; see `devices`

The modules, in the order that a tool meets them:

    context             the tool that is running, and messages about slow steps
    call                a function and its arguments, run and traced on copies
    build               from a jaxpr to a `program`, using `source` and `devices`
    runner              runs blocks and loops: by `kernels` singly, by `staging` compiled
    executables         compiles those parts, several at a time
    alarms              finds the first iteration in which a value passes a test
    dependence          works out what depends on what, without running anything
    precision           stages a program in float64, or with the highest matmul precision
    swaps               bisects for a cause, by swapping operations in a compiled program
    wraps               finds an integer that wraps, by staging a program with wider ones
    operations          an operation as a report holds it, which `text` puts into words
"""
