import json

import gguf
import numpy as np
import pytest

from jaxinfer import SamplingParams
from jaxinfer.errors import CheckpointError
from jaxinfer.formats.converted import write_converted
from jaxinfer.models.checkpoints import describe_model, gguf_dialects
from jaxinfer.options import EngineOptions
from tests.formats.gguf.fixtures import ARCHITECTURES, engine_of, logprobs_of, open_path, quantized_fixture
from tests.marks import slow_but

QUANTIZED = [
    "gguf-llama-q4_0",
    "gguf-llama-q8_0",
    "gguf-llama-q4_k_m",
    "gguf-llama-q5_1-split2",
    "gguf-llama-mixed-k",
    "gguf-llama-mixed-iq",
    "gguf-llama3-q6_k",
    "gguf-qwen2-q5_k_m",
    "gguf-mixtral-iq3_xs-split5",
    "gguf-command-r-q4_k_m",
    "gguf-qwen35-q4_k_m",
]
UNQUANTIZED = sorted(path.stem for path in ARCHITECTURES.glob("*.gguf"))


def assert_expected_logprobs(model, expected_file, **options):
    expected = json.loads(expected_file.read_text())
    np.testing.assert_allclose(logprobs_of(model, expected["ids"], **options), expected["logprobs"], atol=0.01)


@pytest.mark.parametrize("name", slow_but(QUANTIZED, "gguf-mixtral-iq3_xs-split5"))
@pytest.mark.parametrize("devices", slow_but([1, 2], 1))
def test_a_quantized_file_gives_its_expected_log_probabilities(name, devices):
    folder = quantized_fixture(name)
    assert_expected_logprobs(folder, folder / "expected.json", tensor_parallel_size=devices)


@pytest.mark.parametrize("name", slow_but(UNQUANTIZED, "llama-fused-biases", "gemma3"))
def test_a_file_from_llama_cpps_converter_matches_the_original_in_transformers(name):
    assert_expected_logprobs(ARCHITECTURES / f"{name}.gguf", ARCHITECTURES / f"{name}.json")


@pytest.mark.slow
@pytest.mark.parametrize("split", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_a_converted_copy_gives_the_same_on_two_devices(tmp_path, split):
    folder = quantized_fixture("gguf-mixtral-iq3_xs-split5")
    write_converted(open_path(folder), tmp_path / "out")
    assert_expected_logprobs(tmp_path / "out", folder / "expected.json", **{split: 2})


def test_every_architecture_has_a_file_whose_tensors_agree_with_its_config():
    paths = [*ARCHITECTURES.glob("*.gguf"), *ARCHITECTURES.with_name("pooling").glob("*.gguf")]
    for path in paths:
        describe_model(open_path(path), EngineOptions())
    assert {gguf.GGUFReader(path).fields["general.architecture"].contents() for path in paths} == set(gguf_dialects())


@pytest.mark.slow
def test_a_file_cut_off_after_its_header_loads_only_with_dummy_weights(tmp_path):
    (source,) = quantized_fixture("gguf-command-r-q4_k_m").glob("*.gguf")
    (tmp_path / source.name).write_bytes(source.read_bytes()[: gguf.GGUFReader(source).data_offset])

    assert np.isfinite(logprobs_of(tmp_path, [5, 6, 7], load_format="dummy")).all()
    with pytest.raises(CheckpointError, match="bytes are missing"):
        logprobs_of(tmp_path, [5, 6, 7])


@pytest.mark.slow
def test_padding_rows_are_never_sampled():
    # At this temperature, 16 rows in 336 would come up about 24 times.
    params = SamplingParams(temperature=100, max_tokens=62, n=8, seed=0, ignore_eos=True)
    with engine_of(ARCHITECTURES / "command-r-plus.gguf") as llm:
        choices = llm.generate([{"prompt_token_ids": [5]}], params)[0].outputs
    assert 300 < max(id_ for choice in choices for id_ in choice.token_ids) < 320
