"""`locate_divergence`, on each way that a per-device value can enter a shared leaf."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from jaxrl_sentinel import locate_divergence
from tests.sentinel.finite.expect import expect
from tests.sentinel.finite.healthy import normal

pytestmark = pytest.mark.usefixtures("quick_compiles")
WEIGHTS, BATCH = np.ones((4, 3), np.float32), normal(4, 8, 3)


def gradient(w, batch):
    return jax.grad(lambda w: jnp.square(jnp.tanh(batch @ w)).mean())(w)


def own_gradient(w, batch):
    return w - 0.1 * gradient(w, batch)  # origin


def own_norm(w, batch):
    grads = gradient(w, batch)
    return w - lax.pmean(grads, "i") / jnp.linalg.norm(grads)  # origin


def own_statistic(w, batch):
    return 0.9 * w + 0.1 * batch.mean(0)  # origin


def own_decision(w, batch):
    new = w - lax.pmean(gradient(w, batch), "i")
    return jnp.where(batch[0, 0] > 0, new, w)  # origin


def own_peak(w, batch):
    return jnp.maximum(w, batch.max(0))  # origin


def own_branch(w, batch):
    return lax.cond(batch[0, 0] > 0, lambda: w / 2, lambda: w)  # origin


@pytest.mark.parametrize(
    ("step", "remedy"),
    [
        (own_gradient, 'pmean(grads, "i")'),
        (own_norm, "pmean"),
        (own_statistic, 'pmean(x, "i")'),
        (own_decision, "pmin"),
        (own_peak, "pmax"),
        (own_branch, "pmin"),
    ],
)
def test_the_line_the_argument_and_the_collective(step, remedy):
    report = expect(locate_divergence(jax.pmap(step, "i"), WEIGHTS, BATCH), "located")
    assert report.input.path == "args[1]" and remedy in report.remedy


def test_noise_from_each_devices_own_key():
    def step(w, key):
        return w + jax.random.normal(key, (3,))  # origin

    report = locate_divergence(jax.pmap(step, "i"), WEIGHTS, jax.random.split(jax.random.key(0), 4))
    assert "key that all devices share" in expect(report, "located").remedy


def test_the_devices_number():
    def step(w):
        return w * (1 + lax.axis_index("i"))  # origin

    assert expect(locate_divergence(jax.pmap(step, "i"), WEIGHTS), "located").input is None


def test_the_step_of_a_loop():
    def epoch(w, batches):
        return lax.scan(lambda w, batch: (own_gradient(w, batch), None), w, batches)[0]

    batches = np.where(np.arange(6)[:, None, None] < 4, BATCH[0], BATCH[:, None])
    expect(locate_divergence(jax.pmap(epoch, "i"), WEIGHTS, batches), "located", steps=(4,))


def test_an_average_over_the_wrong_axis_of_a_mesh():
    def step(w, batch):
        return w - lax.pmean(gradient(w, batch), "model")  # origin

    mesh = Mesh(np.reshape(jax.devices(), (2, 2)), ("data", "model"))
    mapped = jax.shard_map(step, mesh=mesh, in_specs=(P(), P("data")), out_specs=P(), check_vma=False)
    report = expect(locate_divergence(jax.jit(mapped), WEIGHTS[0], BATCH[0]), "located")
    assert report.input.path == "args[1]" and '"data"' in report.remedy


def test_state_that_was_per_device_and_a_loss_are_no_divergence():
    def step(state, batch):
        position = state["position"] + batch[0]
        w = state["w"] - lax.pmean(gradient(state["w"], batch * position), "i")
        return {"position": position, "w": w}, (batch @ w).mean()

    state = {"position": normal(4, 3), "w": WEIGHTS}
    assert locate_divergence(jax.pmap(step, "i"), state, BATCH).verdict == "clean"


@pytest.mark.parametrize(
    ("step", "shared"),
    [
        (lambda weight, batch: batch.mean() + weight * jnp.square(batch[0]).sum(), np.ones(4, np.float32)),
        (lambda temperature, batch: batch.mean() / temperature, np.ones(4, np.float32)),
        (lambda weights, batch: {"entropy": weights["entropy"] * batch.std()}, {"entropy": np.ones(4)}),
        (lambda step, batch: (batch > step).sum(), np.zeros(4, np.int32)),
        (lambda log_std, batch: jnp.exp(log_std) * batch[0], WEIGHTS),
        (lambda stats, batch: (batch[0] - stats["mean"]) / stats["std"], {"mean": WEIGHTS, "std": WEIGHTS}),
        (gradient, WEIGHTS),
    ],
)
def test_a_result_that_is_only_computed_from_a_shared_argument(step, shared):
    assert (report := locate_divergence(jax.pmap(step, "i"), shared, BATCH)).verdict == "clean", report


def test_a_named_leaf_that_is_overwritten():
    def step(state, batch):
        return {"steps": state["steps"] + 1, "scale": batch.std()}  # origin

    state = {"steps": np.zeros(4, np.int32), "scale": np.ones(4, np.float32)}
    assert expect(locate_divergence(jax.pmap(step, "i"), state, BATCH), "located").leaves == (
        "output['scale']",
    )


def test_a_function_that_is_not_mapped():
    with pytest.raises(TypeError, match="neither pmap nor shard_map"):
        locate_divergence(own_gradient, WEIGHTS[0], BATCH[0])
