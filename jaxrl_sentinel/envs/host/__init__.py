"""Environments that run on the host: the protocol for pools, and the assembly of their trajectories."""
