import json

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest

import jaxrl_sentinel as js
from jaxrl_sentinel import to_onnx
from jaxrl_sentinel.algorithms import registry
from jaxrl_sentinel.algorithms.state import State
from jaxrl_sentinel.cli.main import main
from jaxrl_sentinel.training.storage import store
from jaxrl_sentinel.training.storage.run_folder import RunFolder

pytestmark = pytest.mark.usefixtures("quick_compiles")

ARM = js.Spec((3,), 2, low=[0.0, -40.0], high=[1.0, 40.0])


def stored(path, spec, algo="ppo", action_repeat=1, **settings):
    """A run folder whose weights and normaliser are random, so that every one of them matters."""
    kind, rng = registry.find(algo), np.random.default_rng(0)
    algorithm = kind(spec, kind.Config(**settings))

    def drawn(keys, x):
        values = rng.normal(size=x.shape) / np.sqrt(np.prod(x.shape[:-1]))
        return np.asarray(
            np.abs(values) if x.dtype.kind == "u" or "variance" in str(keys) else values, x.dtype
        )

    shapes = jax.eval_shape(
        lambda key: algorithm.policy_state(algorithm.init_learner(key)), jax.random.key(0)
    )
    learner, folder = jax.tree.map_with_path(drawn, shapes), RunFolder(path)
    folder.begin(
        {"algo": algo, "action_repeat": action_repeat} | algorithm.config.to_dict(), {"spec": spec._asdict()}
    )
    folder.checkpoints.save(1, store.flatten(State(learner, None, None)))
    return algorithm.policy(learner)


class Attentive(nn.Module):
    outputs: int

    @nn.compact
    def __call__(self, obs):
        x = nn.Conv(4, (2,), padding="CAUSAL")(obs[..., None])
        x = nn.LayerNorm()(x + nn.MultiHeadAttention(2)(x))
        x = nn.avg_pool(nn.softplus(x), (2,), padding="SAME")[:, ::2]
        x = jnp.stack([x.mean(1), jnp.sin(x.min(1))], -1).reshape(len(x), -1)
        return nn.Dense(self.outputs)(nn.gelu(x, approximate=False)), x[:, 0]


class Sorted(nn.Module):
    outputs: int

    @nn.compact
    def __call__(self, obs):
        return nn.Dense(self.outputs)(jnp.sort(obs)), obs[:, 0]


@pytest.mark.parametrize(
    ("spec", "settings"),
    [
        (ARM, {}),
        (ARM, {"algo": "sac"}),
        (ARM, {"algo": "apg", "activation": "gelu"}),
        (ARM, {"network": "gru", "distribution": "normal", "activation": "elu"}),
        (ARM, {"network": Attentive}),
        (js.Spec((2, 36, 36), 4, True, "uint8", low=-1, high=2), {"algo": "vtrace", "network": "lstm"}),
        (js.Spec((9, 11, 3), 2, observation_dtype="uint8"), {"network": "impala"}),
    ],
    ids=["mlp", "sac", "apg", "gru", "own", "nature-lstm", "impala"],
)
def test_the_model_acts_as_the_policy_does_at_any_batch_size(spec, settings, tmp_path):
    policy, rng = stored(tmp_path, spec, **settings), np.random.default_rng(1)
    own = {"network": Attentive} if settings.get("network") is Attentive else {}
    onnx.checker.check_model(path := js.export(tmp_path, **own), full_check=True)
    model, carry, state = onnxruntime.InferenceSession(path), policy.initial_carry(), {}
    recurrent = bool(jax.tree.leaves(carry))
    assert [x.name for x in model.get_inputs()] == ["obs", "carry"][: 1 + recurrent]
    assert [x.name for x in model.get_outputs()] == ["action", "next_carry"][: 1 + recurrent]
    if recurrent:
        state["carry"] = np.zeros((37, model.get_inputs()[1].shape[1]), np.float32)
    act = jax.jit(policy.act)
    for _ in range(3):
        size = (37, *spec.observation_shape)
        obs = rng.integers(256, size=size) if spec.observation_dtype == "uint8" else 5 * rng.normal(size=size)
        carry, expected = act(carry, obs := obs.astype(spec.observation_dtype))
        action, *after = model.run(None, {"obs": obs} | state)
        np.testing.assert_allclose(action, expected, atol=1e-5 * np.max(spec.high or 1))
        state = dict(zip(state, after, strict=True))


def test_a_dictionarys_privileged_entries_are_left_out_and_the_command_says_the_rest(tmp_path, capsys):
    spec = js.Spec((9,), 2, parts={"arm": [2, 2], "privileged_state": [3], "state": [2]})
    policy, obs = (
        stored(tmp_path, spec, action_repeat=3),
        np.float32(np.random.default_rng(0).normal(size=(1, 6))),
    )
    assert main(["export", str(tmp_path), f"--out={tmp_path}/robot.onnx"]) == 0
    said = capsys.readouterr().out
    assert "obs float32[batch, 6]" in said and "Hold each action for 3 steps" in said
    model = onnxruntime.InferenceSession(tmp_path / "robot.onnx")
    assert json.loads(model.get_modelmeta().custom_metadata_map["obs_entries"]) == {"arm": 4, "state": 2}
    expected = policy({"arm": obs[:, :4].reshape(1, 2, 2), "state": obs[:, 4:]})
    np.testing.assert_allclose(model.run(None, {"obs": obs})[0], expected, atol=1e-5)


def test_a_network_that_cannot_be_exported_is_refused_by_name(tmp_path):
    stored(tmp_path, ARM, network=Sorted)
    with pytest.raises(ValueError, match=r"network Sorted cannot be exported: .*`sort`"):
        js.export(tmp_path, network=Sorted)
    assert not list(tmp_path.glob("*.onnx*"))


def test_a_model_that_differs_from_its_policy_is_not_written(tmp_path, monkeypatch):
    stored(tmp_path, ARM)
    monkeypatch.setitem(
        to_onnx.RULES,
        "tanh",
        lambda graph, eqn, x: graph.add("Mul", graph.add("Tanh", x), np.float32(0.9999)),
    )
    (tmp_path / "policy.onnx").write_text("the last one")
    with pytest.raises(ValueError, match="in onnxruntime it differs by"):
        js.export(tmp_path)
    assert (tmp_path / "policy.onnx").read_text() == "the last one"


def test_a_bfloat16_policy_is_exported_in_float32_with_a_warning(tmp_path):
    policy, obs = stored(tmp_path, js.Spec((3,), 2), bfloat16=True), np.ones((1, 3), np.float32)
    with pytest.warns(UserWarning, match="exported in float32"):
        model = onnxruntime.InferenceSession(js.export(tmp_path))
    np.testing.assert_allclose(model.run(None, {"obs": obs})[0], policy(obs), atol=0.05)
