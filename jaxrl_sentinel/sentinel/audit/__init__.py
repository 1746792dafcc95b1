"""Compares the replicas of a pytree: exactly on the host, or by fingerprint inside a mapped step.

Read it in this order:

    exact       `audit` and `assert_is_replicated`
    copies      reads each device's copy of a leaf, in any process
    comparing   compares those copies
    in_step     `check`, and the fingerprints that it compares
    report      the result of either
"""

from jaxrl_sentinel.sentinel.audit.copies import replicas
from jaxrl_sentinel.sentinel.audit.exact import DivergedError, NonFiniteError, assert_is_replicated, audit
from jaxrl_sentinel.sentinel.audit.in_step import Check, check, checks, fingerprint, nonfinite_sum
from jaxrl_sentinel.sentinel.audit.report import AuditReport, LeafFinding, name_replicas

__all__ = [
    "AuditReport",
    "Check",
    "DivergedError",
    "LeafFinding",
    "NonFiniteError",
    "assert_is_replicated",
    "audit",
    "check",
    "checks",
    "fingerprint",
    "name_replicas",
    "nonfinite_sum",
    "replicas",
]
