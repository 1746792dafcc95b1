"""Compares the replicas of a pytree: exactly on the host, or by fingerprint inside a mapped step."""

from jaxrl_sentinel.sentinel.audit.exact import DivergedError, NonFiniteError, assert_is_replicated, audit

__all__ = ["DivergedError", "NonFiniteError", "assert_is_replicated", "audit"]
