import numpy as np
import pytest

from jaxinfer.errors import UsageError
from jaxinfer.options import EngineOptions, ServerOptions, flag
from jaxinfer.units import GIB, MIB


@pytest.mark.parametrize(
    ("name", "typed", "value"),
    [
        ("host_memory", "4GiB", 4 * GIB),
        ("host_memory", " 4 GB ", 4 * 10**9),
        ("host_memory", "1.5G", 1536 * MIB),
        ("host_memory", "512m", 512 * MIB),
        ("host_memory", 4 * GIB, 4 * GIB),
        ("device_memory", "260MiB, 120MiB", (260 * MIB, 120 * MIB)),
        ("device_memory", ["1g", GIB], (GIB, GIB)),
        ("max_model_len", "32K", 32768),
        ("max_model_len", "32,768", 32768),
        ("max_model_len", "auto", None),
        ("gpu_memory_utilization", "1.00", 1.0),
        ("gpu_memory_utilization", "80%", 0.8),
        ("cpu_offload_gb", "512MiB", 0.5),
        ("dtype", "HALF", "float16"),
        ("dtype", np.float32, "float32"),
        ("kv_cache_dtype", "fp8", "fp8_e4m3"),
        ("quantization", "compressed_tensors", "compressed-tensors"),
        ("enforce_eager", "False", False),
    ],
)
def test_values_are_read_as_people_type_them(name, typed, value):
    assert getattr(EngineOptions.parse(**{name: typed}), name) == value


@pytest.mark.parametrize(
    ("name", "typed"),
    [
        ("host_memory", "-4GiB"),
        ("host_memory", "lots"),
        ("host_memory", "4"),
        ("device_memory", "1g,,1g"),
        ("device_memory", "0g"),
        ("cpu_offload_gb", -1),
        ("swap_space", "nan"),
        ("max_model_len", 0),
        ("max_model_len", "1.5"),
        ("tensor_parallel_size", True),
        ("gpu_memory_utilization", 90),
        ("quantization", "int3"),
        ("speculative_config", "{ngram}"),
        ("speculative_config", {}),
        ("speculative_config", {"method": "ngram", "num_speculative_token": 3}),
        ("node_rank", 1),
    ],
)
def test_a_bad_value_names_its_flag(name, typed):
    with pytest.raises(UsageError, match=flag(name)):
        EngineOptions.parse(**{name: typed})


def test_a_misspelt_keyword_gets_the_right_name():
    with pytest.raises(UsageError, match="Did you mean max_model_len"):
        EngineOptions.parse(max_model_length=10)


def test_a_shorthand_sets_the_quantization_and_may_not_contradict_it():
    assert EngineOptions.parse(load_in_4bit=True, load_in_8bit=False).quantization == "int4"
    with pytest.raises(UsageError, match="both int4 and int8"):
        EngineOptions.parse(load_in_4bit=True, quantization="int8")


def test_one_bound_on_the_lookup_moves_the_other():
    config = EngineOptions.parse(speculative_config='{"method": "ngram", "prompt_lookup_max": 1}').speculative_config
    assert (config.prompt_lookup_min, config.prompt_lookup_max) == (1, 1)


def test_the_api_key_may_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("JAXINFER_API_KEY", "from the environment")
    assert ServerOptions.parse().api_key == "from the environment"
    assert ServerOptions.parse(api_key="typed").api_key == "typed"
