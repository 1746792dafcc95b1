import functools

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_sentinel.training.storage import code_digest


def digest(fn, files=()):
    return code_digest.of([jax.make_jaxpr(fn)(jnp.ones(2), jnp.ones(2))], files)


def make(gain=2.0, table=(1, 2), function=jnp.tanh, length=3, order=1):
    def step(x, y):
        x, y = (x, y)[::order]
        return jax.lax.scan(
            lambda x, _: (function(gain * x) - y * np.float32(table), None), x, length=length
        )[0]

    return step


def test_any_change_of_what_is_computed_changes_the_digest():
    changes = [{}, {"gain": 3.0}, {"table": (1, 3)}, {"function": jnp.sin}, {"length": 4}, {"order": -1}]
    found = {digest(make(**change)) for change in changes} | {digest(make(), ["a file"])}
    assert len(found) == len(changes) + 1 and digest(make()) in found


def test_the_order_of_independent_operations_does_not():
    def later(x, y):
        second = jnp.cos(y)
        return jnp.sin(x) - second

    assert digest(later) == digest(lambda x, y: jnp.sin(x) - jnp.cos(y))


NOTEBOOK = """
class Paid(gymnasium.Env):
    def __init__(self, gain):
        super().__init__()
        self._gain, self.random = gain, np.random.default_rng()

    def step(self, action):
        return 0, self._gain + 1, False, False, {}
"""


def test_an_environment_on_the_host_is_known_by_its_code_and_arguments():
    def digests(source, gain):
        names = {"__name__": "notebook", "gymnasium": gymnasium, "np": np, "gain": gain}
        exec(f"{source}\ndef make():\n    return Paid(gain)", names)
        wrapped = gymnasium.wrappers.TimeLimit(names["Paid"](gain), 5)
        ways = names["Paid"](gain), wrapped, functools.partial(names["Paid"], gain), names["make"]
        return set(map(code_digest.of_object, ways))

    first = digests(NOTEBOOK, 1.0)
    assert len(first) == 4 and first == digests(NOTEBOOK, 1.0)
    assert not first & (digests(NOTEBOOK, 100.0) | digests(NOTEBOOK.replace("+ 1", "- 1"), 1.0))
