"""Holds a diagnosis against a program whose guilty line ends in `# origin`."""

import json

from jaxrl_sentinel import locate


def marked(frames):
    """Whether the innermost frame in the tests is a line marked as the origin."""
    own = [frame for frame in frames if "site-packages" not in frame.file]
    return bool(own) and own[0].code.endswith("# origin")


def expect(fn, *args, kwargs=None, cause=None, **origin):
    """Asserts that the marked line is blamed, with these fields, and returns the diagnosis."""
    diagnosis = locate(fn, *args, **(kwargs or {}))
    assert diagnosis.verdict == "located", diagnosis
    assert marked(diagnosis.origin.frames), diagnosis
    assert {field: getattr(diagnosis.origin, field) for field in origin} == origin, diagnosis
    assert cause in (None, diagnosis.cause), diagnosis
    assert json.loads(json.dumps(diagnosis.to_dict(), allow_nan=False))["verdict"] == "located"
    assert diagnosis.origin.frames[0].code in str(diagnosis)
    return diagnosis
