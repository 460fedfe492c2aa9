import jax
import numpy as np
import pytest
from flax import nnx

import jaxinfer
from tests.scoring import ARCHITECTURES, expected

CASE = expected("qwen2")
IDS = np.array(CASE["ids"])


def assert_scores(logits):
    logprobs = np.asarray(jax.nn.log_softmax(np.asarray(logits)))[np.arange(len(IDS) - 1), IDS[1:]]
    np.testing.assert_allclose(logprobs, CASE["logprobs"], rtol=0, atol=0.01)


@pytest.fixture(scope="module")
def model():
    return jaxinfer.load_model(ARCHITECTURES / "qwen2", dtype="float32")


def test_the_module_gives_logits_and_hidden_states_as_transformers_does(model):
    assert isinstance(model, nnx.Module)
    logits, states = model(CASE["ids"], return_hidden_states=True)
    assert_scores(logits)
    np.testing.assert_allclose([state[-1, :4] for state in states], CASE["hidden_states"], rtol=0, atol=1e-3)


def test_the_module_runs_a_batch_under_jit(model):
    logits = jax.jit(lambda model, ids: model(ids))(model, np.stack([IDS[::-1], IDS]))
    assert logits.shape == (2, len(IDS), 100)
    assert_scores(logits[1])


@pytest.mark.smoke
def test_the_module_is_divided_over_a_users_mesh():
    mesh = jax.make_mesh((2, 2), ("data", "model"))
    model = jaxinfer.load_model(ARCHITECTURES / "qwen2", mesh, dtype="float32")
    codes = model.blocks[1].feed_forward.gate_up.weights.get_value()[0].arrays["codes"]
    assert codes.sharding.device_set == set(mesh.devices.flat)
    assert codes.addressable_data(0).size * 2 == codes.size
    assert_scores(jax.jit(lambda ids: model(ids))(IDS))
    with jax.set_mesh(mesh):
        assert_scores(jax.jit(lambda model, ids: model(ids))(model, IDS))


def test_an_id_outside_the_vocabulary_is_refused(model):
    with pytest.raises(jaxinfer.RequestError, match="100"):
        model([1, 100])


def test_an_option_that_only_the_engine_has_is_refused():
    with pytest.raises(jaxinfer.UsageError, match="cpu_offload_gb"):
        jaxinfer.load_model(ARCHITECTURES / "qwen2", cpu_offload_gb=1)


def test_a_context_past_the_models_own_is_warned_of(caplog):
    jaxinfer.load_model(ARCHITECTURES / "qwen2", max_model_len=2**20)
    assert "RoPE is scaled" in caplog.text
