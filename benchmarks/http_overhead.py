"""Decodes one stream through the HTTP server and through the Python API in turn, and prints both speeds.

python benchmarks/http_overhead.py [MODEL] [--quantization int4] [--tokens 64] [--runs 7]
"""

import argparse
import http.client
import json
import statistics
import time

from serving import serving

from jaxinfer import LLM, SamplingParams

PROMPT = "Once upon a time,"


def python_speed(llm: LLM, tokens: int) -> float:
    [result] = llm.generate(PROMPT, SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True))
    return (tokens - 1) / (result.metrics.finished_time - result.metrics.first_token_time)


def http_speed(port: int, tokens: int) -> float:
    """As the client sees it, from the first chunk to the last."""
    body = {"prompt": PROMPT, "temperature": 0, "max_tokens": tokens, "ignore_eos": True, "stream": True}
    body["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("POST", "/v1/completions", json.dumps(body))
    chunks = [(time.monotonic(), line) for line in connection.getresponse() if line.startswith(b"data: {")]
    connection.close()
    already = json.loads(chunks[0][1].removeprefix(b"data: "))["usage"]["completion_tokens"]
    return (tokens - already) / (chunks[-1][0] - chunks[0][0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--quantization", help="for a 16-bit checkpoint")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--runs", type=int, default=7)
    arguments = parser.parse_args()
    options = {"max_model_len": 1024, "max_num_seqs": 1, "max_num_batched_tokens": 16}
    options |= {"quantization": arguments.quantization} if arguments.quantization else {}
    flags = [f"--{name}={value}" for name, value in options.items()]

    with LLM(arguments.model, **options) as llm, serving(arguments.model, flags) as server:
        _warm_up, *runs = (
            (python_speed(llm, arguments.tokens), http_speed(server.port, arguments.tokens))
            for _ in range(arguments.runs + 1)
        )
    ratios = [served / direct for direct, served in runs]
    direct, served = map(statistics.median, zip(*runs, strict=True))
    print(f"Python API {direct:.1f} tokens/s, HTTP {served:.1f} tokens/s (medians of {len(runs)})")
    print(f"HTTP / Python: {statistics.median(ratios):.3f}, from {min(ratios):.3f} to {max(ratios):.3f}")


if __name__ == "__main__":
    main()
