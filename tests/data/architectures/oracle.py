"""Makes a family's fixtures: a tiny checkpoint whose weights `tests/seeded.py` draws, and what transformers gives.

    python -m tests.data.architectures.families.gemma2 [LLAMA_CPP_SOURCE]

Run it from the repository's root, with torch 2.13 and transformers 5.27. GGUF files are written only if llama.cpp's
source is named, and need sentencepiece and protobuf. `make.py` says what the files of a case hold.
"""

import json
import runpy
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import transformers

from tests import seeded
from tests.data.architectures.make import SIZES, TOKENS, auto_class, score, to_config
from tests.data.gguf import make_architectures as gguf_maker


def usual_recipe(name, tensor):
    """Norms, biases and scalars are random too, so that leaving one out shows."""
    if not tensor.is_floating_point():
        return {"dtype": str(tensor.numpy().dtype), "values": tensor.flatten().tolist()}
    if "norm" in name or tensor.ndim < 2:
        return {"mean": int("bias" not in name and ("norm" in name or tensor.numel() == 1)), "spread": 0.3}
    gain = 2 if any(part in name for part in ("embed", "lm_head", "q_proj", ".gate.", "router")) else 1
    return {"mean": 0, "spread": round(gain / tensor.shape[-1] ** 0.5, 4)}


def write_checkpoint(folder, fields, recipe=usual_recipe, publish=None):
    """`publish(model, tensors)` gives the tensors as the maker names and shapes them, if transformers saves others."""
    model = auto_class(fields).from_config(to_config(fields))
    model.half().save_pretrained(folder)
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    tensors = publish(model, tensors) if publish else tensors
    lines = (
        f"{json.dumps(name)}: {json.dumps({'shape': list(tensor.shape), **recipe(name, tensor)})}"
        for name, tensor in sorted(tensors.items())
    )
    (folder / "tensors.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    (folder / "generation_config.json").unlink(missing_ok=True)
    seeded.write_weights(folder)


def write_case(name, fields, *, variants=None, more=None, **drawing):
    """`fields` are added to `SIZES`, unless they hold a `text_config`. `more(folder, ids)` adds expected values."""
    folder, fields = seeded.ARCHITECTURES / name, fields if "text_config" in fields else SIZES | fields
    shutil.rmtree(folder, ignore_errors=True)
    write_checkpoint(folder, fields, **drawing)
    (folder / "config-v4.json").write_text(json.dumps(fields | {"torch_dtype": "float16"}) + "\n")
    (folder / ".gitignore").write_text("model.safetensors\n")
    ids = np.random.RandomState(0).randint(3, SIZES["vocab_size"], TOKENS).tolist()
    scored = {
        variant: {"config": changes, "logprobs": score(folder, fields | changes, ids)["logprobs"]}
        for variant, changes in (variants or {}).items()
    }
    expected = {"ids": ids, **score(folder, fields, ids), **(more(folder, ids) if more else {}), "variants": scored}
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


def write_gguf(name, fields, pre_tokenizer, *, flags=(), more=None, prepare=None, **drawing):
    """`fields` are added to the GGUF fixtures' sizes. With no `pre_tokenizer`, the vocabulary is SentencePiece's.

    `prepare(folder)` may change the checkpoint, its tokenizer included, before it is scored and converted.
    """
    if len(sys.argv) < 2:
        return
    source, arguments = Path(sys.argv[1]), sys.argv
    sys.path[:0] = [str(source / "gguf-py"), str(source)]
    from conversion.base import TextModel

    # The converter knows a pre-tokenizer by a hash of token ids, which no new vocabulary matches.
    TextModel.get_vocab_base_pre = lambda self, tokenizer: pre_tokenizer
    special_ids = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    fields = fields if "text_config" in fields else gguf_maker.SIZES | special_ids | fields
    ids, out = np.random.RandomState(0).randint(3, gguf_maker.TOKENS, 40).tolist(), gguf_maker.HERE / name
    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        folder = Path(scratch)
        write_checkpoint(folder, fields, **drawing)
        gguf_maker.write_tokenizer(folder, pre_tokenizer)
        if prepare:
            prepare(folder)
        expected = {
            "ids": ids,
            "logprobs": score(folder, fields, ids)["logprobs"],
            **(more(folder, ids) if more else {}),
        }
        sys.argv = ["", scratch, "--outtype", "f16", "--model-name", name, "--outfile", f"{out}.gguf", *flags]
        runpy.run_path(str(source / "convert_hf_to_gguf.py"), run_name="__main__")
    sys.argv = arguments
    Path(f"{out}.json").write_text(json.dumps(expected) + "\n")
