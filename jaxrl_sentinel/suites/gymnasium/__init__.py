"""Gymnasium. Subprocesses import this package, so this file must not import JAX."""
