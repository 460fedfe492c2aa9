"""Real set-ups, with the flags that their owners typed. docs/rigs.md describes them."""

import shlex
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from jaxinfer.cli.arguments import read_arguments
from jaxinfer.cli.main import load_command
from jaxinfer.models.checkpoints import describe_model, open_checkpoint
from jaxinfer.options import EngineOptions
from jaxinfer.planner.plan import make_plan
from jaxinfer.planner.problem import Problem
from tests.planner.shapes import CHECKPOINTS, machine, shape
from tests.rigs.headers import iq3_xs, q4_k_m, q5_1, write_header

GGUFS = {
    "llama-3-70b": (q5_1, 2, 53e9),
    "mixtral-8x22b": (iq3_xs, 5, 58e9),
    "command-r-plus": (q4_k_m, 1, 62.7e9),
    "qwen3-30b-a3b": (q4_k_m, 1, 18.6e9),
    "qwen3.8-27b": (q4_k_m, 1, 17e9),
}
"""The mix of types, the number of parts, and the size that such files have."""


@dataclass(frozen=True)
class Rig:
    model: str
    gpus: str
    flags: str = ""
    ram_gib: float = 30

    @property
    def options(self):
        return read_arguments("serve", load_command("serve"), [self.model, *shlex.split(self.flags)]).engine

    def plan(self, job=None, options=None):
        options = options or self.options
        return make_plan(
            Problem(full_size(self.model, options.wants_mtp), machine(self.gpus, self.ram_gib), options, job)
        )


_D_FLAGS = (
    "",
    "--cpu_offload_gb 6",
    "--cpu_offload_gb 10 --quantization gptq",
    "--cpu_offload_gb 3 --max-model-len 4096 --gpu_memory_utilization 1.00",
)
RIGS = {
    "A": Rig("miqu-70b", "4x3090", "--load-in-4bit", ram_gib=51),
    "B": Rig(
        "tinyllama-1.1b-chat",
        "2x3090",
        "-tp 2 --max-model-len 4096 --swap-space 2 -gmu 0.9 --enforce-eager --kv-cache-dtype fp8_e5m2 --load-in-4bit",
    ),
    "C": Rig("llama-3.1-70b-exl2-2.4bpw", "l40s"),
    **{
        f"D-{family}-{number}": Rig(model, "3050-laptop", flags, ram_gib=14)
        for family, model in (("llama", "llama-3-8b-w4a16"), ("qwen", "qwen2-7b-gptq-int4"))
        for number, flags in enumerate(_D_FLAGS, start=1)
    },
    "E-two": Rig(
        "mixtral-8x7b-awq", "2xa100-80gb", "--seed 1234 --trust-remote-code --quantization awq --tensor-parallel-size=2"
    ),
    "E-one": Rig("mixtral-8x7b-awq", "a100-40gb"),
    "F": Rig(
        "llama-3-70b",
        "2xrtx8000",
        "--enforce-eager true --tensor-parallel-size 2 --gpu-memory-utilization 0.95 --quantization gguf",
    ),
    "G": Rig(
        "mixtral-8x22b",
        "2xrtx8000",
        "--download-dir DIR --dtype auto --max-model-len 32768 --tensor-parallel-size 2 --gpu-memory-utilization 0.95 "
        "--quantization gguf --enforce-eager --trust-remote-code",
    ),
    "H": Rig("command-r-plus", "2xrtx8000", "-tp 2"),
    "I": Rig("qwen3-30b-a3b", "3060", ram_gib=27),
    "J": Rig("qwen3.8-27b", "3090", ram_gib=27),
    "J-mtp": Rig("qwen3.8-27b", "3090", """--speculative-config '{"method": "mtp"}'""", ram_gib=27),
    "K": Rig("qwen3.6-35b-a3b", "3060", ram_gib=27),
    "M": Rig("gpt-oss-120b", "4090", ram_gib=57),
    "N": Rig("gemma-4-31b-nvfp4", "dgx-spark", ram_gib=118),
}


@cache
def full_size(model, with_mtp=False):
    if model == "qwen3.6-35b-a3b":
        checkpoint = open_checkpoint(CHECKPOINTS / model, EngineOptions(quantization="Q4_K_M"))
        return describe_model(checkpoint, EngineOptions())
    if model not in GGUFS:
        return shape(model)
    type_of, parts, published_bytes = GGUFS[model]
    with TemporaryDirectory() as folder:
        first_part, total_bytes = write_header(Path(folder), model, type_of, parts)
        assert total_bytes == pytest.approx(published_bytes, rel=0.02)
        checkpoint = open_checkpoint(first_part, EngineOptions(quantization="gguf"))
        return describe_model(checkpoint, EngineOptions(), with_mtp=with_mtp)
