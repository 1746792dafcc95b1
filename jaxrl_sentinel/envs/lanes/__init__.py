"""`vmap` for physics on a CPU: the same arithmetic, with the environment axis last in every operation.

A simulator works on vectors of three or four numbers. `jax.vmap` leaves those innermost, where they are too
short for SIMD. With the environments innermost, each has a lane of the CPU's registers to itself.
`jax.vmap(in_axes=-1)` does not do this: most of its rules move the axis back to the front.
"""

from jaxrl_sentinel.envs.lanes.interpreter import supports, vmap

__all__ = ["supports", "vmap"]
