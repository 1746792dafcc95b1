import numpy as np
import pytest

from jaxrl_sentinel.testing.compare import Tolerance, differences
from jaxrl_sentinel.testing.snapshot import Snapshot


def passes(actual, expected):
    return not differences(Snapshot.of(actual), Snapshot.of(expected), Tolerance())


@pytest.mark.parametrize("others", [[-1e9] * 7, [1e4] * 7, [1.0] * 7, np.geomspace(1e5, 1e30, 7)])
@pytest.mark.parametrize(("value", "moved"), [(0.5, 7), (0.5, 0.501), (0, 1e-3)])
def test_larger_neighbours_do_not_hide_a_change(others, value, moved):
    assert not passes(np.float32([*others, *[moved] * 3]), np.float32([*others, *[value] * 3]))


def test_a_mask_does_not_hide_a_change_of_tiny_values():
    assert not passes(np.float32([-1e9] * 7 + [2e-7]), np.float32([-1e9] * 7 + [1e-7]))


def test_an_element_that_cancels_may_round():
    assert passes(np.float32([0.3, -0.8, 2, 3e-8]), np.float32([0.3, -0.8, 2, -1e-8]))


def test_a_python_float_has_the_tolerance_of_the_type_that_it_came_from():
    loss = np.float32(0.123)
    assert passes(float(np.nextafter(loss, np.float32(1))), float(loss))
    assert not passes(float(loss * np.float32(1.001)), float(loss))
    assert not passes(0.1230001, 0.123) and not passes(100_001.0, 100_000.0)
