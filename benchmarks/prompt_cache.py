"""Times a long prompt's first token in a new process, before and after `--prompt-cache-disk` has kept the prompt."""

import argparse
import json
import multiprocessing
import os
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

PLAIN = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Qwen3.5's architecture at about the plain model's size: three Gated DeltaNet layers to each one of attention.
HYBRID_CONFIG = {
    "model_type": "qwen3_5_text",
    "vocab_size": 32768,
    "hidden_size": 768,
    "intermediate_size": 2048,
    "num_hidden_layers": 12,
    "full_attention_interval": 4,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "linear_num_key_heads": 6,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "max_position_embeddings": 65536,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
}
REPLY_TOKENS = 32


class Run(NamedTuple):
    seconds: float
    cached_tokens: int
    token_ids: list[int]


def first_request(model: str, options: dict[str, Any], prompt: list[int]) -> Run:
    from jaxinfer import LLM, SamplingParams

    with LLM(model, max_model_len=len(prompt) + REPLY_TOKENS, max_num_seqs=4, **options) as llm:
        params = SamplingParams(temperature=0, max_tokens=REPLY_TOKENS, ignore_eos=True)
        result = llm.generate([prompt], params)[0]
    assert result.metrics.first_token_time
    seconds = result.metrics.first_token_time - result.metrics.arrival_time
    return Run(seconds, result.num_cached_tokens, result.outputs[0].token_ids)


def in_new_process(model: str, options: dict[str, Any], prompt: list[int]) -> Run:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(first_request, model, options, prompt).result()


def drop_from_page_cache(folder: Path) -> None:
    """As after a reboot. Only Linux can be asked to."""
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def compare(name: str, model: str, options: dict[str, Any], tokens: int, runs: int, prompts: Path) -> None:
    rounds, cached = [], options | {"prompt_cache_disk": "16GiB"}
    for seed in range(runs):
        prompt = np.random.default_rng(seed).integers(100, 30000, tokens).tolist()
        without, writing = in_new_process(model, options, prompt), in_new_process(model, cached, prompt)
        drop_from_page_cache(prompts)
        rounds.append((without, writing, in_new_process(model, cached, prompt)))
    seconds = [statistics.median(run.seconds for run in column) for column in zip(*rounds, strict=True)]
    ratios = [without.seconds / restored.seconds for without, _, restored in rounds]
    same = sum(without.token_ids == writing.token_ids == restored.token_ids for without, writing, restored in rounds)
    print(
        f"| {name} | {' | '.join(f'{each:.2f}' for each in seconds)} | {min(ratios):.0f} to {max(ratios):.0f} "
        f"| {min(restored.cached_tokens for *_, restored in rounds)} | {same} of {runs} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plain", default=PLAIN)
    parser.add_argument("--hybrid", help="Default: a small one with random weights.")
    parser.add_argument("--tokens", type=int, default=4000)
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()

    # It is made here because the folder for temporary files is often in RAM.
    with tempfile.TemporaryDirectory(dir=".") as folder:
        os.environ["JAXINFER_CACHE_DIR"] = folder
        (hybrid := Path(folder, "hybrid")).mkdir()
        (hybrid / "config.json").write_text(json.dumps(HYBRID_CONFIG))
        models = {
            "Plain": (arguments.plain, {}),
            "Hybrid": (arguments.hybrid, {}) if arguments.hybrid else (str(hybrid), {"load_format": "dummy"}),
        }
        print("| Model | No disk cache, s | First start, s | Restart, s | Times sooner | Cached tokens | Same reply |")
        print("|---|--:|--:|--:|--:|--:|--:|")
        for name, (model, options) in models.items():
            compare(name, model, options, arguments.tokens, arguments.runs, Path(folder, "prompts"))


if __name__ == "__main__":
    main()
