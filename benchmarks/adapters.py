"""Decodes four streams with three random adapters and the base, and with the base alone, in turn.

python benchmarks/adapters.py MODEL [--rank 16] [--runs 5] [--tp 1]

Each adapter changes every projection. The model must have transformers' usual names, as Llama has.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import jaxinfer
from jaxinfer import LLM, LoRARequest, SamplingParams
from jaxinfer.models.adapters import adaptable_shapes

NAMES = ("one", "two", "three")
TOKENS = 64


def write_adapter(folder: Path, shapes: dict[str, tuple[int, ...]], rank: int) -> Path:
    folder.mkdir()
    random, tensors = np.random.default_rng(len(folder.name)), {}
    for name, (outputs, inputs) in shapes.items():
        for letter, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
            key = f"base_model.model.{name.removesuffix('.weight')}.lora_{letter}.weight"
            tensors[key] = random.normal(0, 0.01, shape).astype(np.float32)
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank}))
    return folder


def tokens_per_second(llm: LLM, requests: list[LoRARequest | None]) -> float:
    params = SamplingParams(temperature=0, max_tokens=TOKENS, ignore_eos=True)
    started = time.perf_counter()
    llm.generate([[5]] * len(requests), params, lora_request=requests)
    return len(requests) * TOKENS / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    for name, default in (("--rank", 16), ("--runs", 5), ("--tp", 1)):
        parser.add_argument(name, type=int, default=default)
    given = parser.parse_args()
    shapes = adaptable_shapes(jaxinfer.plan(given.model).description.decoder)
    options = {"max_model_len": 256, "max_num_seqs": 4, "max_num_batched_tokens": 64, "tensor_parallel_size": given.tp}
    with tempfile.TemporaryDirectory() as scratch:
        modules = {name: write_adapter(Path(scratch) / name, shapes, given.rank) for name in NAMES}
        with LLM(given.model, **options) as base, LLM(given.model, lora_modules=modules, **options) as adapted:
            mixed = [*map(LoRARequest, NAMES), None]
            runs = [(tokens_per_second(adapted, mixed), tokens_per_second(base, [None] * 4)) for _ in range(given.runs)]
    ours, plain = (statistics.median(each) for each in zip(*runs, strict=True))
    ratio = statistics.median(one / other for one, other in runs)
    print(f"rank {given.rank}: {ours:.1f} tokens/s against {plain:.1f}, a ratio of {ratio:.2f}")


if __name__ == "__main__":
    main()
