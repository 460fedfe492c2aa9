"""Writes a tiny checkpoint of each family that reads images, and what transformers makes of `tests/pictures.py`.

    python -m tests.data.vision.make LLAMA_CPP_SOURCE

Run it from the repository's root, with torch 2.13, torchvision and transformers 5.27. The families' own processors
make the prompts. llama.cpp's converter writes each `mmproj.gguf`. `real.json` is for SmolVLM-256M-Instruct.
"""

import base64
import io
import json
import runpy
import shutil
import sys
from pathlib import Path

import tokenizers
import torch
import transformers
from PIL import Image, ImageOps

from tests import pictures
from tests.data.architectures.make import GEMMA, QWEN3_5, SIZES, WINDOW
from tests.data.architectures.oracle import usual_recipe, write_checkpoint

HERE, NEW_TOKENS = pictures.VISION, 6
TEXT = SIZES | {"vocab_size": 320, "max_position_embeddings": 512, "pad_token_id": 0}
TOWER = {"hidden_size": 48, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
HALVES = {"image_mean": [0.5, 0.4, 0.6], "image_std": [0.5, 0.3, 0.4]}
LOCAL, FULL = "sliding_attention", "full_attention"
GEMMA4 = TEXT | {"head_dim": 16, "global_head_dim": 32, "sliding_window": WINDOW, "layer_types": [LOCAL, FULL]}
GEMMA4 |= {"tie_word_embeddings": True, "hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"}
GEMMA4_TOWER = TOWER | {"num_key_value_heads": 2, "head_dim": 24, "position_embedding_size": 220}
GEMMA4_TOKENS = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
GEMMA4_TOKENS |= {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
QWEN_TOKENS = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
QWEN_TOKENS |= {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"}
SMOL_TOKENS = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
SMOL_TOKENS += [f"<row_{row}_col_{column}>" for row in range(1, 4) for column in range(1, 4)]


def template(placeholder, *, trims=False, takes_text=True):
    """Like the published ones, in what each does with parts."""
    parts = (
        f"{{% for part in m.content %}}{{% if part['type'] == 'image' %}}{placeholder}"
        "{% elif part['type'] == 'text' %}"
        f"{{{{ part['text']{' | trim' * trims} }}}}{{% endif %}}{{% endfor %}}"
    )
    content = f"{{% if m.content is string %}}{{{{ m.content }}}}{{% else %}}{parts}{{% endif %}}"
    return (
        f"<s>{{% for m in messages %}}{{{{ m.role }}}}: {content if takes_text else parts}</s>{{% endfor %}}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )


def tokenizer_with(named, more=()):
    special = ["<pad>", "<s>", "</s>", *named.values(), *more]
    tokens = [*special, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    tokens += [f"x{number}" for number in range(len(tokens), TEXT["vocab_size"])]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({token: id_ for id_, token in enumerate(tokens)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(special)
    ends = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.TokenizersBackend(tokenizer_object=backend, extra_special_tokens=named, **ends)


def qwen():
    size = {"shortest_edge": 256, "longest_edge": 2560}
    images = transformers.Qwen2VLImageProcessorPil(patch_size=4, size=size, **HALVES)
    chat = template("<|vision_start|><|image_pad|><|vision_end|>")
    videos = transformers.Qwen3VLVideoProcessor()
    processor = transformers.Qwen3VLProcessor(images, tokenizer_with(QWEN_TOKENS), videos, chat_template=chat)
    tower = {"depth": 2, "num_heads": 2, "out_hidden_size": 64, "num_position_embeddings": 25}
    tower |= {name: TOWER[name] for name in ("hidden_size", "intermediate_size", "patch_size")}
    ids = {f"{name}_id": index for index, name in enumerate(QWEN_TOKENS, 3)}
    text = TEXT | QWEN3_5 | {"model_type": "qwen3_5_text", "mtp_num_hidden_layers": 0, "rope_theta": 20.0}
    return {"model_type": "qwen3_5", "text_config": text, "vision_config": tower, **ids}, processor


def gemma3():
    named = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
    images = transformers.Gemma3ImageProcessorPil(size={"height": 40, "width": 40}, image_seq_length=25, **HALVES)
    chat = template("<start_of_image>", trims=True)
    processor = transformers.Gemma3Processor(images, tokenizer_with(named), chat, image_seq_length=25)
    tower = TOWER | {"image_size": 40, "vision_use_head": False}
    ids = {"image_token_index": 3, "boi_token_index": 4, "eoi_token_index": 5, "mm_tokens_per_image": 25}
    return {"model_type": "gemma3", "text_config": TEXT | GEMMA, "vision_config": tower, **ids}, processor


def gemma4(text, tower, kind="gemma4", prefix="Gemma4", images="Gemma4ImageProcessorPil"):
    processor = getattr(transformers, f"{prefix}Processor")(
        getattr(transformers, f"{prefix}AudioFeatureExtractor")(),
        getattr(transformers, images)(patch_size=4, max_soft_tokens=70),
        tokenizer_with(GEMMA4_TOKENS),
        getattr(transformers, f"{prefix}VideoProcessor")(),
        chat_template=template("<|image|>", trims=True),
    )
    text = GEMMA4 | text | {"model_type": f"{kind}_text"}
    return {"model_type": kind, "text_config": text, "vision_config": tower, "image_token_id": 3}, processor


def smolvlm():
    """As in the 2.2B model, a tile is a little more than a whole number of patches."""
    images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 54}, max_image_size={"longest_edge": 18})
    chat = template("<image>", takes_text=False)
    processor = transformers.Idefics3Processor(images, tokenizer_with({}, SMOL_TOKENS), 4, chat_template=chat)
    text, tower = TEXT | {"model_type": "llama"}, TOWER | {"image_size": 18}
    return {"model_type": "idefics3", "text_config": text, "vision_config": tower, "image_token_id": 3}, processor


E_SIZE = {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 320, "use_bidirectional_attention": None}
UNIFIED = {"patch_size": 4, "mm_embed_dim": 64, "mm_posemb_size": 80, "output_proj_dims": 64}
FAMILIES = {
    "qwen3_5": qwen,
    "gemma3": gemma3,
    "gemma4": lambda: gemma4({}, GEMMA4_TOWER | {"standardize": True}),
    "gemma4-e": lambda: gemma4(E_SIZE, GEMMA4_TOWER | {"use_clipped_linears": True}),
    "gemma4_unified": lambda: gemma4({}, UNIFIED, "gemma4_unified", "Gemma4Unified", "Gemma4UnifiedImageProcessor"),
    "smolvlm": smolvlm,
}


def recipe(name, tensor):
    if name.endswith(("_min", "_max")):
        return {"mean": 1.5 if name.endswith("_max") else -1.5, "spread": 0.2}
    if name.endswith(("std_scale", "ln1.weight", "ln2.weight")):
        return {"mean": 1, "spread": 0.3}
    if "q_norm" in name or "k_norm" in name:
        return {"mean": 0.5, "spread": 0.15}
    if tensor.ndim > 3:
        return {"mean": 0, "spread": round(tensor[0].numel() ** -0.5, 4)}
    return usual_recipe(name, tensor)


def as_published(model, tensors):
    return {name.replace("vision_tower.", "vision_tower.vision_model."): each for name, each in tensors.items()}


def load_image(url):
    """transformers' own loader would drop the transparency that its processors lay on white."""
    return ImageOps.exif_transpose(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))))


def inputs_of(processor, messages):
    parts = [part for message in messages for part in message["content"]]
    images = [load_image(part["image_url"]["url"]) for part in parts if part["type"] == "image_url"]
    plain = [
        message | {"content": [part if part["type"] == "text" else {"type": "image"} for part in message["content"]]}
        for message in messages
    ]
    prompt = processor.apply_chat_template(plain, add_generation_prompt=True)
    return processor(text=[prompt], images=[images], add_special_tokens=False, return_tensors="pt")


@torch.no_grad()
def score(model, processor, messages, new_tokens=NEW_TOKENS):
    inputs = inputs_of(processor, messages)
    ids, masks = inputs["input_ids"][0], {}
    if model.config.model_type == "gemma4_unified":
        # Its `forward` lets every layer see an image whole, against its own docs and its `generate`.
        embeddings = torch.zeros(1, len(ids), 1)
        masks["attention_mask"] = model.create_masks_for_generate(
            model.config, embeddings, inputs["attention_mask"], None, None, inputs["mm_token_type_ids"], True
        )
    logprobs = model(**{**inputs, **masks}).logits[0, :-1].log_softmax(-1)
    settings = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    made = model.generate(**inputs, max_new_tokens=new_tokens, **settings)
    return {
        "ids": ids.tolist(),
        "logprobs": [round(each, 5) for each in logprobs.gather(1, ids[1:, None])[:, 0].tolist()],
        "reply": made.sequences[0, len(ids) :].tolist(),
        "reply_logprobs": [round(each[0].log_softmax(-1).max().item(), 5) for each in made.logits],
    }


def load(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)


def write_family(name, source):
    folder, (fields, processor) = HERE / name, FAMILIES[name]()
    shutil.rmtree(folder, ignore_errors=True)
    write_checkpoint(folder, fields, recipe, as_published if name == "gemma3" else None)
    processor.save_pretrained(folder)
    for file in folder.glob("*.json"):
        if file.name != "tensors.json":
            file.write_text(json.dumps(json.loads(file.read_text())) + "\n")
    model = load(folder)
    scores = {case: score(model, processor, messages) for case, messages in pictures.conversations().items()}
    (folder / "expected.json").write_text(json.dumps(scores) + "\n")
    if name != "gemma4_unified":  # Its converter needs the model's audio half too.
        sys.argv = ["", str(folder), "--mmproj", "--outtype", "f16", "--outfile", str(folder / "mmproj.gguf")]
        runpy.run_path(str(source / "convert_hf_to_gguf.py"), run_name="__main__")


def write_real(name="HuggingFaceTB/SmolVLM-256M-Instruct"):
    processor = transformers.AutoProcessor.from_pretrained(name)
    question = pictures.text("What shapes are in this picture, and what are their colours?")
    scores = score(
        load(name), processor, [{"role": "user", "content": [pictures.part(pictures.shapes()), question]}], 32
    )
    kept = {"question": question["text"], "prompt_tokens": len(scores["ids"]), "reply": scores["reply"]}
    (HERE / "real.json").write_text(json.dumps(kept | {"text": processor.decode(scores["reply"])}) + "\n")


if __name__ == "__main__":
    source, *names = sys.argv[1:]
    sys.path[:0] = [str(Path(source) / "gguf-py"), source]
    for name in names or [*FAMILIES, "real"]:
        write_real() if name == "real" else write_family(name, Path(source))
