"""Writes what float32 transformers gives for the SmolLM2 models. It needs torch and transformers.

python tests/data/smollm2/make_expected.py 135M 360M
"""

import json
import sys
from pathlib import Path

import torch
import transformers

NEW_TOKENS = 16
TOP = 5
PROMPTS = [
    "Once upon a time,",
    "The capital of France is",
    "def fibonacci(n):\n    if n < 2:\n        return n\n",
    "<|im_start|>user\nName three colours, and say 你好 🙂<|im_end|>\n<|im_start|>assistant\n",
    "A lighthouse keeper kept a list of every ship that passed the point. In the first winter the list held eleven "
    "names, and in the second it held forty, because the harbour to the north had opened. She wrote down the weather "
    "too, the height of the tide and the oil that the lamp had burned. Years later, a clerk from the city asked to see "
    "the books, and what he found in them was",
]


def expected_for(model, tokenizer, prompt):
    prompt_ids = tokenizer.encode(prompt)
    ids = list(prompt_ids)
    for _ in range(NEW_TOKENS):
        ids.append(model(torch.tensor([ids])).logits[0, -1].argmax().item())
    logprobs = model(torch.tensor([ids[:-1]])).logits[0].log_softmax(-1)
    own = [round(row[token_id].item(), 5) for row, token_id in zip(logprobs, ids[1:], strict=True)]
    top = logprobs[-NEW_TOKENS:].topk(TOP)
    return {
        "prompt": prompt,
        "prompt_token_ids": prompt_ids,
        "prompt_logprobs": [None, *own[:-NEW_TOKENS]],
        "text": tokenizer.decode(ids[-NEW_TOKENS:], skip_special_tokens=True),
        "token_ids": ids[-NEW_TOKENS:],
        "logprobs": own[-NEW_TOKENS:],
        "top_token_ids": top.indices.tolist(),
        "top_logprobs": top.values.double().round(decimals=5).tolist(),
    }


def main(size):
    name = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_kernels=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    with torch.no_grad():
        cases = ",\n".join(json.dumps(expected_for(model, tokenizer, prompt)) for prompt in PROMPTS)
    text = f'{{"model": "{name}", "transformers": "{transformers.__version__}", "cases": [\n{cases}\n]}}\n'
    Path(__file__).with_name(f"{size}.json").write_text(text)


if __name__ == "__main__":
    for size in sys.argv[1:]:
        main(size)
