import logging
import os
import time

import jax
import numpy as np
import pytest

from jaxinfer import DoesNotFitError, EngineError
from jaxinfer.runtime.host_memory import Pins
from jaxinfer.runtime.weights import packed_folder, store
from jaxinfer.runtime.weights.disk import PackedFile
from jaxinfer.runtime.weights.reader import WeightReader
from jaxinfer.runtime.weights.store import WeightStore
from tests.scoring import ARCHITECTURES, assert_matches_transformers, expected, running, score, submit
from tests.tiny import write_tiny_model


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "cache_folder", lambda: tmp_path / "cache")
    return tmp_path / "cache" / "weights"


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"device_memory": "1GiB", "tensor_parallel_size": 2},
        pytest.param({"device_memory": "1GiB", "pipeline_parallel_size": 2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_model_on_disk_matches_transformers(options, cache):
    assert_matches_transformers(ARCHITECTURES / "qwen3_moe", expected("qwen3_moe"), tier="disk", decoded=3, **options)


def test_weights_on_disk_are_packed_once(cache, monkeypatch):
    case = expected("qwen3_moe")
    assert_matches_transformers(ARCHITECTURES / "qwen3_moe", case, tier="disk")
    monkeypatch.setattr(WeightReader, "read", lambda *_: pytest.fail("read the checkpoint again"))
    assert_matches_transformers(ARCHITECTURES / "qwen3_moe", case, tier="disk")


def test_decoding_from_disk_reads_only_the_chosen_experts(cache, tmp_path, monkeypatch):
    model = write_tiny_model(tmp_path, "mixtral", num_local_experts=16, num_experts_per_tok=2, num_hidden_layers=1)
    counts, preadv = [], os.preadv
    with running(model, tier="disk") as runner:
        monkeypatch.setattr(os, "preadv", lambda *arguments: counts.append(preadv(*arguments)) or counts[-1])
        submit(runner, [5, 6], 0, 1).result()
    expert_bytes = 3 * 64 * 128 * 2
    on_disk_bytes = sum(file.stat().st_size for file in cache.iterdir())
    assert sum(counts) == pytest.approx(on_disk_bytes - 14 * expert_bytes, abs=8192)


def test_padding_goes_to_no_expert_even_if_attention_adds_a_bias_to_it(cache, tmp_path, monkeypatch):
    experts = {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    model = write_tiny_model(tmp_path, "qwen3_moe", attention_bias=True, num_hidden_layers=1, **experts)
    counts, add_experts = [], WeightStore.add_experts

    def counting(store, stage, chosen):
        counts.append(len(chosen))
        return add_experts(store, stage, chosen)

    monkeypatch.setattr(WeightStore, "add_experts", counting)
    with running(model, tier="disk") as runner:
        assert "model.layers.0.self_attn.o_proj.bias" in runner.layout.model.checkpoint.tensors
        assert runner.layout.token_buckets[0] == 16
        for token in range(5, 10):
            submit(runner, [token, 6], 0, 1).result()
    assert counts == [2] * 5


@pytest.mark.parametrize("tied", [False, True])
def test_the_disk_is_charged_for_the_files_that_are_written_and_not_for_the_embedding(cache, tmp_path, tied):
    with running(write_tiny_model(tmp_path, tie_word_embeddings=tied), tier="disk") as runner:
        layout = runner.layout
    assert layout.placements[0].tier == "disk"
    assert layout.usage.disk_bytes == sum(file.stat().st_size for file in cache.iterdir())


def test_a_full_disk_is_refused_before_anything_is_written(cache, monkeypatch):
    monkeypatch.setattr(packed_folder, "free_disk_bytes", lambda _: 1000)
    with pytest.raises(DoesNotFitError, match="JAXINFER_CACHE_DIR"), running(ARCHITECTURES / "qwen3_moe", tier="disk"):
        pass
    assert not cache.exists()


@pytest.mark.smoke
def test_a_failed_step_leaves_the_runner_usable(cache, monkeypatch):
    case = expected("qwen3_moe")
    with running(ARCHITECTURES / "qwen3_moe", tier="disk") as runner:
        with monkeypatch.context() as patched, pytest.raises(EngineError, match="does not read back"):
            patched.setattr(PackedFile, "_read_intact", lambda *_: False)
            score(runner, case["ids"])
        np.testing.assert_allclose(score(runner, case["ids"]), case["logprobs"], rtol=0, atol=0.01)


def test_offloaded_weights_are_held_once_and_only_pass_through_the_device():
    def live_bytes(is_on_device):
        buffers = {
            shard.data.unsafe_buffer_pointer(): shard.data.nbytes
            for array in jax.live_arrays()
            for shard in array.addressable_shards
            if (shard.device == jax.devices()[0]) == is_on_device
        }
        return sum(buffers.values())

    on_device, on_host = live_bytes(True), live_bytes(False)
    weights_bytes = (ARCHITECTURES / "cohere" / "model.safetensors").stat().st_size
    cache_bytes = 2 * 2 * 9 * 16 * 2 * 16 * 4
    with running(ARCHITECTURES / "cohere", tier="host") as runner:
        score(runner, expected("cohere")["ids"])
        assert live_bytes(True) - on_device < cache_bytes + weights_bytes / 4
        assert weights_bytes * 0.9 < live_bytes(False) - on_host < weights_bytes * 1.5
        assert max(runner.ledger.peak_bytes.values()) > cache_bytes + weights_bytes / 4


def test_on_a_gpu_the_next_copy_is_issued_before_a_stage_is_launched(monkeypatch):
    events, fetch, take = [], WeightStore._fetch, WeightStore.take

    def slow_fetch(store, *arguments):
        time.sleep(0.02)
        weights = fetch(store, *arguments)
        events.append("copy")
        return weights

    def noted_take(store, stage):
        weights = take(store, stage)
        if weights is not store._held[stage]:
            events.append("launch")
        return weights

    monkeypatch.setattr(WeightStore, "_fetch", slow_fetch)
    monkeypatch.setattr(WeightStore, "take", noted_take)
    with running(ARCHITECTURES / "cohere", tier="host") as runner:
        runner.weights._copies_follow_compute = True
        submit(runner, [5, 6], 0, 1).result()
    assert events == ["copy", *["copy", "launch"] * max(1, len(events) // 2 - 1), "launch"]


def test_a_virtual_device_over_its_budget_fails_as_a_gpu_would():
    with running(ARCHITECTURES / "cohere", tier="host") as runner:
        [(group, held_bytes)] = runner.ledger.peak_bytes.items()
        runner.ledger.hold(group, 2**30 - held_bytes - 1000)
        with pytest.raises(EngineError, match="ran out of memory"):
            score(runner, expected("cohere")["ids"])


class Client:
    def __init__(self, room):
        self.room, self.mapped = room, {}

    def dma_map(self, address, size):
        if len(self.mapped) == self.room:
            raise jax.errors.JaxRuntimeError("INTERNAL: out of memory")
        self.mapped[address] = size

    def dma_unmap(self, address):
        del self.mapped[address]


def test_memory_is_pinned_until_it_is_released():
    client, array = Client(room=1), np.zeros(2**20, np.uint8)
    pins = Pins(client)
    pins.pin([array])
    assert client.mapped == {array.ctypes.data: 2**20}
    pins.release()
    assert not client.mapped


def test_a_failure_to_pin_is_one_warning_and_leaves_xla_all_that_can_be_pinned(caplog):
    client, arrays = Client(room=1), [np.zeros(2**20, np.uint8) for _ in range(3)]
    pins = Pins(client)
    with caplog.at_level(logging.WARNING):
        pins.pin(arrays)
    assert len(caplog.records) == 1
    assert not client.mapped


@pytest.mark.smoke
def test_pinning_calls_jax_as_it_is(caplog):
    """The CPU's client takes the same arguments as a GPU's, and then declines."""
    Pins(jax.devices()[0].client).pin([np.zeros(2**20, np.uint8)])
    assert "UNIMPLEMENTED" in caplog.text
