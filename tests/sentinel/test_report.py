"""What all reports share: their JSON, and the way back from it."""

import json

import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_sentinel as js
from jaxrl_sentinel.sentinel.locate import Diagnosis, Locator
from jaxrl_sentinel.sentinel.report import from_json


@pytest.mark.parametrize(
    "make",
    [
        lambda: js.locate(jnp.log, jnp.array([1.0, 0.0])),
        lambda: js.locate(jnp.log, jnp.zeros(2, jnp.complex64)),
        lambda: js.audit({"w": np.array([1.0, np.nan])}),
    ],
    ids=["an infinity", "a complex number", "an audit"],
)
def test_a_report_read_from_its_json_has_the_same_text_and_data(make):
    report = make()
    again = from_json(type(report), json.loads(json.dumps(report.to_dict(), allow_nan=False)))
    assert str(again) == str(report) and again.to_dict() == report.to_dict()


def test_a_field_that_an_earlier_release_lacked_takes_its_default():
    assert from_json(Diagnosis, {"verdict": "clean", "since_removed": 1}) == Diagnosis("clean")


def test_a_locator_names_the_argument_that_a_fault_came_in_with():
    one, inf, nan = (np.full(2, x, np.float32) for x in (1, np.inf, np.nan))
    locator = Locator(lambda x, y: {"gap": jnp.sqrt(x) - y * 0}, one, one)
    wanted = ["output['gap']"]
    assert locator.locate([one, one], wanted) is None and locator.locate([-one, one], []) is None
    assert locator.locate([-one, one], wanted).came_in_with is None
    assert locator.locate([nan, one], wanted).came_in_with == "args[0]"
    found = locator.locate([one, inf], wanted)
    assert (found.origin.primitive, found.came_in_with) == ("mul", "args[1]")
    assert "infinite_argument" not in found.to_dict()
