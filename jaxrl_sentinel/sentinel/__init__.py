"""Tools that find faults in any JAX program. They know nothing of the trainer.

    audit        are the replicas finite, and the same?
    locate       which line made this NaN? `debug_nans`, `watch` and `probe` serve it
    gradient     is JAX's derivative the slope?
    compare      which line loses the digits?
    versions     at which line do two versions part?
    divergence   where do the replicas part?
    logic        is a key used twice, or is an environment wired wrongly?

All but the audit put their question to one engine, `replay`, and each returns a `report`. `endless` tells a
loop that never ends from a slow one, and `processes` has small exchanges between the processes of a job.

Code outside this package uses only what a tool's `__init__` exports, and the single modules here. This file
imports nothing, so that the audit does not pay for the replay.
"""
