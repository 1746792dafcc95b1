"""Environments that run on the host: the protocol for pools, an adapter for each library, and assembly."""
