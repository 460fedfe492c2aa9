"""Writes what float32 transformers gives for a real Granite MoE. It needs torch, transformers and 8 GiB of memory.

python tests/data/granite/make_expected.py
"""

import json
import math
from pathlib import Path

import torch
import transformers

NAME = "ibm-granite/granite-3.1-1b-a400m-instruct"
TEXT = Path(__file__).parents[3] / "jaxinfer/bench/text.txt"
WINDOW_TOKENS = 512
# Without a system message, the template writes today's date.
MESSAGES = [
    {"role": "system", "content": "Answer in one short sentence."},
    {"role": "user", "content": "What is the capital of France?"},
]

torch.set_grad_enabled(False)
model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32, use_kernels=False)
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
logprobs = []
for window in torch.tensor(tokenizer.encode(TEXT.read_text())).split(WINDOW_TOKENS):
    logprobs += model(window[None]).logits[0, :-1].log_softmax(-1).gather(1, window[1:, None])[:, 0].tolist()
prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False)
reply = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=32)[0, len(prompt) :]
expected = {
    "model": NAME,
    "transformers": transformers.__version__,
    "perplexity": round(math.exp(-sum(logprobs) / len(logprobs)), 4),
    "scored_tokens": len(logprobs),
    "messages": MESSAGES,
    "prompt_token_ids": prompt,
    "answer": tokenizer.decode(reply, skip_special_tokens=True),
}
Path(__file__).with_name("expected.json").write_text(json.dumps(expected) + "\n")
