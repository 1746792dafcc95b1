"""Flax modules. Algorithms see only their `init` and `apply`."""
