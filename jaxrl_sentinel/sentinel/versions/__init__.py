"""Names the first operation at which two versions of a function part.

The old version is replayed onto a tape. The new one is then replayed against it. A result that is within
rounding of a value on the tape has a counterpart, and takes that value, so rounding never builds up. A result
without one is a suspect, and so is blamed for all that is computed from it, until that finds a counterpart
again. The origin is the earliest suspect that is blamed for an output.

It is built on `sentinel.replay`. Read it in this order:

    api            `record` and the comparison, which gives a `report`
    version        runs and traces a function
    tape           every value of the old version
    values         a value of the new version, with its rounding and its blame
    counterparts   searches a tape for a value
    matching       decides which of those count, for one result
    follow         replays the new version, one operation at a time
    lockstep       runs a loop beside the old one, and skips the steps that agree
    recording      a tape as a file, with its `arguments`
"""

from jaxrl_sentinel.sentinel.versions.api import Old, compare_versions, record
from jaxrl_sentinel.sentinel.versions.recording import Recording, RecordingError
from jaxrl_sentinel.sentinel.versions.report import VersionComparison

__all__ = ["Old", "Recording", "RecordingError", "VersionComparison", "compare_versions", "record"]
