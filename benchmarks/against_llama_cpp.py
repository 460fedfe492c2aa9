"""Runs jaxinfer and llama.cpp in turn on the same threads, and prints their speeds and the ratio.

docs/performance.md says how to build the peer, and what each row measures.
"""

import argparse
import json
import os
import platform
import random
import statistics
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from contenders import TEMPERATURE, TOP_P, Contender, Jaxinfer, LlamaCpp, Tokens
from turns import settle

from jaxinfer.bench.perplexity import BUNDLED_TEXT, score_windows
from jaxinfer.native import library, meters
from jaxinfer.native.threads import thread_count

SHORT_PROMPT, PROMPT, LONG_CONTEXT, STREAMS = 8, 512, 4096, 16
WORK = {
    "decode": "Decode, one stream",
    "sampled": f"Decode with temperature {TEMPERATURE} and top-p {TOP_P}",
    "long": f"Decode after {LONG_CONTEXT:,} tokens",
    "prompt": f"A {PROMPT}-token prompt",
    "streams": f"{STREAMS} streams at once",
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf", type=Path, help="the file that llama.cpp runs, and jaxinfer too without --model")
    parser.add_argument("--llama-lib", type=Path, required=True, help="the folder of a natively built libllama")
    parser.add_argument("--model", help="another checkpoint of the same model, for jaxinfer")
    parser.add_argument("--quantization", "-q", help="for --model")
    parser.add_argument("--threads", type=int, default=thread_count())
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--steps", type=int, default=32, help="tokens decoded per stream and run")
    parser.add_argument("--work", nargs="+", choices=[*WORK, "perplexity"], default=[*WORK, "perplexity"])
    parser.add_argument("--text", type=Path, default=BUNDLED_TEXT, help="for perplexity")
    parser.add_argument("--flash-attention", action=argparse.BooleanOptionalAction, default=True, help="llama.cpp's")
    parser.add_argument("--json", type=Path, help="also write the results here, for plot_ratios.py")
    arguments = parser.parse_args()
    for path in (arguments.gguf, arguments.llama_lib, arguments.text):
        if not path.exists():
            parser.error(f"{path} does not exist")
    if min(arguments.threads, arguments.runs, arguments.steps) < 1:
        parser.error("--threads, --runs and --steps must be at least 1")
    return arguments


def speed_test(work: str, steps: int, draw: Callable[[int], Tokens]) -> Callable[[Contender], float]:
    """A function that runs one engine once, and gives tokens per second."""
    if work == "prompt":
        return lambda engine: PROMPT / engine.prompt_seconds(draw(PROMPT))
    prompts = [
        draw(LONG_CONTEXT if work == "long" else SHORT_PROMPT) for _ in range(STREAMS if work == "streams" else 1)
    ]
    return lambda engine: len(prompts) * steps / engine.decode_seconds(prompts, steps, sampled=work == "sampled")


def interleave(test: Callable[[Contender], float], engines: dict[str, Contender], runs: int) -> dict[str, list[float]]:
    """The engines take turns to go first. One more round comes first, and is not counted."""
    speeds: dict[str, list[float]] = {name: [] for name in engines}
    for turn in range(runs + 1):
        for name in sorted(engines, reverse=turn % 2 == 1):
            settle()
            speeds[name].append(test(engines[name]))
            print(f"  {name}: {speeds[name][-1]:.1f} tokens/s", file=sys.stderr)
    return {name: values[1:] for name, values in speeds.items()}


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.machine())


def report(results: dict[str, Any]) -> Sequence[str]:
    def row(title: str, ours: float, theirs: float, digits: int = 1) -> str:
        return f"| {title} | {ours:.{digits}f} | {theirs:.{digits}f} | {ours / theirs:.{max(2, digits)}f} |"

    medians = {
        title: [statistics.median(runs[name]) for name in ("jaxinfer", "llama.cpp")]
        for title, runs in results["tokens_per_second"].items()
    }
    lines = [f"{name}: {results[name]}" for name in ("label", "machine", "peer")]
    lines += ["", "| Work | jaxinfer | llama.cpp | Ratio |", "|---|--:|--:|--:|"]
    lines += [row(f"{title}, tokens/s", *pair) for title, pair in medians.items()]
    # llama.cpp tells only the size of the whole model, of which a mixture of experts reads a part.
    if (decode := medians.get(WORK["decode"])) and not results["has_experts"]:
        read = [speed * size / 1e9 for speed, size in zip(decode, results["weight_bytes"].values(), strict=True)]
        bandwidth = results["memory_bytes_per_second"] / 1e9
        lines.append(row(f"Weights read in decode, of {bandwidth:.1f} GB/s measured", *read))
    if "perplexity" in results:
        lines.append(row("Perplexity", *results["perplexity"].values(), digits=3))
    return lines


def main() -> None:
    arguments = parse_arguments()
    os.environ["JAXINFER_NUM_THREADS"] = str(arguments.threads)
    if hasattr(os, "sched_setaffinity"):  # XLA's own threads must not get more cores than the peer's.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: arguments.threads])

    theirs = LlamaCpp(arguments.gguf, arguments.llama_lib, arguments.threads, arguments.flash_attention)
    context = (LONG_CONTEXT if "long" in arguments.work else PROMPT) + arguments.steps + 1
    ours = Jaxinfer(arguments.model or str(arguments.gguf), arguments.quantization, context, STREAMS)
    engines: dict[str, Contender] = {"jaxinfer": ours, "llama.cpp": theirs}
    text = ours.llm.tokenizer.encode(arguments.text.read_text(encoding="utf-8-sig"))
    draws = random.Random(0)

    ours_label = f"{arguments.quantization or arguments.model} against " if arguments.model else ""
    results: dict[str, Any] = {
        "label": ours_label + arguments.gguf.stem,
        "machine": f"{cpu_name()}, {arguments.threads} threads, {library.instruction_set()}",
        "peer": f"llama-cpp-python {theirs.version}, flash attention {arguments.flash_attention}, {theirs.features}",
        "weight_bytes": {name: engine.weight_bytes for name, engine in engines.items()},
        "has_experts": any(part.kind == "experts" for part in ours.llm.plan.layout.parts),
        "memory_bytes_per_second": meters.memory_bandwidth(),
        "tokens_per_second": {},
    }
    for work, title in WORK.items():
        if work in arguments.work:
            print(title, file=sys.stderr)
            test = speed_test(work, arguments.steps, lambda length: draws.choices(text, k=length))
            results["tokens_per_second"][title] = interleave(test, engines, arguments.runs)
    if "perplexity" in arguments.work:
        results["perplexity"] = {
            name: score_windows(engine.logprobs, ours.llm.tokenizer, text, PROMPT).perplexity
            for name, engine in engines.items()
        }
    ours.llm.close()

    print("\n".join(report(results)))
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
