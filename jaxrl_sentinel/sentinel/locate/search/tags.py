"""Tags mark the elements that the search is following.

A tag is a positive int32, and 0 means no tag. Its low bits are the number of the next `Event` on the way to
the output. Two high bits describe the rest of that way: `FORWARD` is set if it has no operation of a backward
pass, and `UNABSORBED` if it has none that could make an infinity finite, as `tanh` does.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

FORWARD, UNABSORBED = 1 << 30, 1 << 29
FLAGS = FORWARD | UNABSORBED

# One array of tags per value, or None where no element is tagged.
Tags = Sequence[np.ndarray | None]


def merge_tags(a: np.ndarray | None, b: np.ndarray | None) -> np.ndarray | None:
    return a if b is None else b if a is None else np.asarray(np.maximum(a, b))


def mask_tags(tags: np.ndarray | None, where: Any) -> np.ndarray | None:
    """The tags on the elements in `where`, or None if there are none."""
    if tags is None:
        return None
    tags = np.asarray(tags * where, np.int32)
    return tags if tags.any() else None
