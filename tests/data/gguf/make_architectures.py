"""Makes a tiny GGUF of each architecture with llama.cpp's converter, and scores the original with transformers.

    python make_architectures.py LLAMA_CPP_SOURCE [NAME...]

Needs torch, transformers 5, sentencepiece and protobuf. `logprobs[i]` scores `ids[i + 1]`.
"""

import io
import json
import runpy
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import sentencepiece
import tokenizers
import torch
import transformers

HERE = Path(__file__).parent
TEXT = "\n".join(topics[key] for key in sorted(topics))[:100_000]
TOKENS, ROWS = 320, 336
SIZES = {
    "vocab_size": ROWS,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 64,
    "tie_word_embeddings": False,
}
TRAINED = {"original_max_position_embeddings": 16}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **TRAINED}
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0] * 6,
    "long_factor": [1.0, 1.5, 2.0, 3.0, 5.0, 8.0],
    **TRAINED,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "norm_topk_prob": True}

# model_type, pre-tokenizer (None for SentencePiece), config, converter flags
MODELS = {
    "llama-fused-biases": (
        "llama",
        "llama-bpe",
        {"attention_bias": True, "mlp_bias": True, "rope_scaling": LLAMA3},
        ["--fuse-qkv"],
    ),
    "mistral": ("mistral", None, {"head_dim": 32, "sliding_window": None, "rope_theta": 500.0}, []),
    "qwen2-yarn": ("qwen2", "qwen2", {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, **TRAINED}}, []),
    "qwen3": ("qwen3", "qwen2", {"head_dim": 32, "tie_word_embeddings": True}, []),
    "qwen3-moe": ("qwen3_moe", "qwen2", {"head_dim": 32, **EXPERTS}, []),
    "command-r-plus": (
        "cohere",
        "command-r",
        {"use_qk_norm": True, "logit_scale": 0.8, "tie_word_embeddings": True},
        [],
    ),
    "gemma3": (
        "gemma3_text",
        None,
        {
            "vocab_size": TOKENS,
            "num_hidden_layers": 6,
            "head_dim": 16,
            "query_pre_attn_scalar": 16,
            "sliding_window": 8,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            "tie_word_embeddings": True,
        },
        [],
    ),
    "phi3-longrope": ("phi3", None, {"partial_rotary_factor": 0.75, "rope_scaling": LONGROPE, **TRAINED}, []),
}


def write_tokenizer(folder, pre):
    if pre is None:
        proto = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(TEXT.splitlines()),
            model_writer=proto,
            vocab_size=TOKENS,
            model_type="bpe",
            byte_fallback=True,
            character_coverage=0.98,
            minloglevel=2,
        )
        (folder / "tokenizer.model").write_bytes(proto.getvalue())
        return
    core = tokenizers.ByteLevelBPETokenizer()
    core.train_from_iterator([TEXT], vocab_size=TOKENS - 2, show_progress=False)
    backend = tokenizers.Tokenizer.from_str(core.to_str())
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<|first|>", eos_token="<|last|>")
    fast.save_pretrained(folder)


def random_model(model_type, settings):
    ids = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(model_type, **(SIZES | settings), **ids)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").float().eval()
    torch.manual_seed(1)
    for name, weight in model.named_parameters():
        if "norm" in name or weight.ndim == 1:
            values = ("norm" in name and model_type != "gemma3_text") + 0.2 * torch.randn_like(weight)
        else:
            values = 1.5 * torch.randn_like(weight) / weight.shape[-1] ** 0.5
        weight.data = values.half().float()
    return model


def make(name, source):
    from conversion.base import TextModel

    model_type, pre, settings, flags = MODELS[name]
    model = random_model(model_type, settings)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        write_tokenizer(Path(folder), pre)
        # The converter knows a pre-tokenizer by a hash of token ids, which no new vocabulary matches.
        TextModel.get_vocab_base_pre = lambda self, tokenizer: pre
        sys.argv = ["", folder, "--outtype", "f16", "--model-name", name, "--outfile", f"{HERE / name}.gguf", *flags]
        runpy.run_path(str(source / "convert_hf_to_gguf.py"), run_name="__main__")
    ids = torch.randint(3, TOKENS, (40,))
    with torch.no_grad():
        logprobs = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    expected = {"ids": ids.tolist(), "logprobs": [round(value, 5) for value in logprobs.tolist()]}
    (HERE / f"{name}.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    llama_cpp, names = Path(sys.argv[1]), sys.argv[2:] or list(MODELS)
    sys.path[:0] = [str(llama_cpp / "gguf-py"), str(llama_cpp)]
    for model_name in names:
        make(model_name, llama_cpp)
