"""Holds a report against a program whose guilty line ends in `# origin`."""

import json

from tests.sentinel.locate.expect import marked


def expect(report, verdict, **origin):
    """Asserts that the marked line is blamed, with these fields, and returns the report."""
    assert report.verdict == verdict and report.origin and marked(report.origin.frames), report
    assert {field: getattr(report.origin, field) for field in origin} == origin, report
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["remedy"] == report.remedy
    assert report.remedy and report.origin.frames[0].code in str(report)
    return report
