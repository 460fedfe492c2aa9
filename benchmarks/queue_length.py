"""Whether running streams are slowed by a long queue behind them, or held up by a long prompt beside them.

python benchmarks/queue_length.py HuggingFaceTB/SmolLM2-135M-Instruct --options '{"quantization": "int4"}'
"""

import argparse
import contextlib
import json
import random
import statistics
import time
from itertools import pairwise

from jaxinfer import LLM, SamplingParams
from jaxinfer.engine.streams import Stream

STREAMS = 8
QUEUE_LENGTHS = (0, 100, 1000)
TIMED_TOKENS = 48
ENDLESS = SamplingParams(temperature=0, max_tokens=None, ignore_eos=True)

_random = random.Random(0)


def submit(llm: LLM, tokens: int, params: SamplingParams = ENDLESS) -> Stream:
    return llm.submit(_random.choices(range(llm.vocab_rows), k=tokens), params)


def seconds_per_token(llm: LLM, queue_length: int) -> float:
    with contextlib.ExitStack() as running:
        queue = [running.enter_context(submit(llm, 16)) for _ in range(STREAMS)]
        queue += [running.enter_context(submit(llm, 200)) for _ in range(queue_length)]
        next(watched := queue[STREAMS - 1])
        next(watched)
        started, tokens = time.perf_counter(), 0
        while tokens < TIMED_TOKENS:
            tokens += len(next(watched).outputs[0].token_ids)
        return (time.perf_counter() - started) / tokens


def read_long_prompt(llm: LLM, tokens: int, *, beside_a_stream: bool) -> tuple[float, list[float]]:
    """How long the prompt took, and the waits between the stream's tokens meanwhile."""
    with submit(llm, 16, ENDLESS if beside_a_stream else SamplingParams(max_tokens=1)) as stream:
        next(stream)
        prompt_tokens, times = llm.stats().prompt_tokens_total, [time.monotonic()]
        long = submit(llm, tokens, SamplingParams(max_tokens=1))
        while llm.stats().prompt_tokens_total == prompt_tokens and next(stream, None):
            times.append(time.monotonic())
        metrics = long.result().metrics
    return metrics.finished_time - metrics.arrival_time, [later - earlier for earlier, later in pairwise(times)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--options", type=json.loads, default={}, help="keywords of LLM, as JSON")
    parser.add_argument("--prompt-tokens", type=int, default=4000)
    parser.add_argument("--runs", type=int, default=5)
    arguments = parser.parse_args()

    tokens = arguments.prompt_tokens
    options = {"max_num_seqs": STREAMS, "max_model_len": max(512, tokens + 1)} | arguments.options
    with LLM(arguments.model, **options) as llm:
        runs = [[seconds_per_token(llm, length) for length in QUEUE_LENGTHS] for _ in range(arguments.runs)]
        print(f"| Requests queued behind {STREAMS} streams | ms per token |\n|--:|--:|")
        for length, seconds in zip(QUEUE_LENGTHS, zip(*runs, strict=True), strict=True):
            print(f"| {length} | {1000 * statistics.median(seconds):.1f} |")

        alone, _ = read_long_prompt(llm, tokens, beside_a_stream=False)
        shared, waits = read_long_prompt(llm, tokens, beside_a_stream=True)
        print(f"\nA prompt of {tokens} tokens takes {alone:.1f} s alone, and {shared:.1f} s beside a stream.")
        usual, longest = statistics.median(waits), max(waits)
        print(f"The stream got {len(waits)} tokens meanwhile, usually {usual:.2f} s apart and {longest:.2f} s at most.")


if __name__ == "__main__":
    main()
