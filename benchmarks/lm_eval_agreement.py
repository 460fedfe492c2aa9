"""Scores a small multiple-choice task with lm-eval through a running server, and compares with transformers.

It needs `lm-eval[api]`, transformers and torch, and not jaxinfer:

jaxinfer serve HuggingFaceTB/SmolLM2-135M-Instruct --dtype float32
python benchmarks/lm_eval_agreement.py [MODEL] [--port 8000]
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import lm_eval
import torch
import transformers
from lm_eval.tasks import TaskManager

TOLERANCE = 0.01
QUESTIONS = [
    ("What is the capital of France?", ["Paris", "Rome", "São Paulo"], 0),
    ("Which animal barks?", ["A cat", "A dog", "A goldfish in a bowl"], 1),
    ("What is frozen water called?", ["Steam", "Sand", "Ice"], 2),
    ("How many days are in a week?", ["Seven", "Twelve", "365"], 0),
    ("What colour is a ripe banana?", ["Blue", "Yellow", "Purple with stripes"], 1),
    ("Which planet do we live on?", ["Mars", "Jupiter", "Earth"], 2),
]


def evaluate(model: str, port: int, folder: Path) -> dict[str, Any]:
    rows = [{"question": question, "choices": choices, "answer": answer} for question, choices, answer in QUESTIONS]
    (folder / "questions.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "questions",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "questions.jsonl")}, "cache_dir": str(folder)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }
    (folder / "questions.yaml").write_text(json.dumps(task))
    return lm_eval.simple_evaluate(
        model="local-completions",
        model_args={"model": model, "base_url": f"http://127.0.0.1:{port}/v1/completions", "batch_size": 4},
        tasks=["questions"],
        task_manager=TaskManager(include_path=str(folder), include_defaults=False),
        bootstrap_iters=0,
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--port", type=int, default=8000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        results = evaluate(arguments.model, arguments.port, Path(folder))

    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32, use_kernels=False)
    gaps, greedy_agrees = [], True
    for sample in results["samples"]["questions"]:
        for (context, choice), (served, is_greedy) in zip(sample["arguments"], sample["filtered_resps"], strict=True):
            start = len(tokenizer.encode(context, add_special_tokens=False))
            ids = torch.tensor(tokenizer.encode(context + choice, add_special_tokens=False))
            with torch.no_grad():
                logprobs = model(ids[None]).logits[0, start - 1 : -1].log_softmax(-1)
            gaps.append(abs(logprobs.gather(1, ids[start:, None]).sum().item() - served))
            greedy_agrees &= is_greedy == bool((logprobs.argmax(-1) == ids[start:]).all())
    print(f"accuracy {results['results']['questions']['acc,none']:.2f}; is_greedy agrees: {greedy_agrees}")
    print(f"largest gap from transformers over {len(gaps)} log-likelihoods: {max(gaps):.6f}")
    return 0 if max(gaps) <= TOLERANCE and greedy_agrees else 1


if __name__ == "__main__":
    sys.exit(main())
