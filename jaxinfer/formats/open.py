"""Opens whatever a user names as a checkpoint, or as a tokenizer alone."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from jaxinfer.errors import CheckpointError, NoTokenizerError, UsageError
from jaxinfer.formats.checkpoint import Checkpoint
from jaxinfer.formats.configs import CONFIG_FILE
from jaxinfer.formats.converted import is_converted, open_converted
from jaxinfer.formats.files import Folder, ModelFile
from jaxinfer.formats.gguf import open_gguf, read_gguf_tokenizer
from jaxinfer.formats.gguf.dialect import GgufDialect
from jaxinfer.formats.locate import Location, open_located
from jaxinfer.formats.peft import ADAPTER_CONFIG, base_of
from jaxinfer.formats.safetensors.names import SafetensorsNames
from jaxinfer.formats.safetensors.reader import open_safetensors
from jaxinfer.formats.safetensors.shards import PICKLE_SUFFIXES, explain_pickles, has_safetensors
from jaxinfer.formats.sentence_transformers import may_lack_settings
from jaxinfer.formats.stand_in_tokenizer import stand_in_tokenizer
from jaxinfer.formats.tokenizer_files import load_folder_tokenizer, tokenizer_files
from jaxinfer.formats.towers import mmproj_files, open_mmproj
from jaxinfer.options import STORED_QUANTIZATIONS, EngineOptions
from jaxinfer.text.files import read_chat_template
from jaxinfer.text.tokenizer import Tokenizer

GGUF_MAGIC = b"GGUF"
ADAPTER_NOTE = (
    f"The LoRA adapter beside the weights ({ADAPTER_CONFIG}) is not applied, so this is the base model. "
    "--lora-modules NAME=FOLDER applies it to the requests that ask for it."
)
_MOST_LISTED = 10
_MOST_TOWERS = 16


def open_files(
    model: str | os.PathLike[str],
    options: EngineOptions,
    names: Mapping[str, SafetensorsNames],
    dialects: Mapping[str, GgufDialect],
    is_base: bool = False,
) -> Checkpoint:
    """`names` are by `model_type`, and `dialects` by `general.architecture`. An adapter opens as its base."""

    def is_complete(location: Location, checkpoint: Checkpoint) -> bool:
        if checkpoint.adapter_folder:
            return True
        if options.insists_on_images and not checkpoint.towers:  # The hub may have an mmproj that was never fetched.
            return False
        has_tokenizer = bool(options.tokenizer or _has_tokenizer(location))
        return has_tokenizer and not checkpoint.missing_weights and not may_lack_settings(checkpoint.config)

    def read(location: Location) -> Checkpoint:
        if _is_adapter(location):
            return read_base(location.folder)
        checkpoint = _read_checkpoint(location, options.quantization, names, dialects)
        if options.mmproj:
            checkpoint = replace(checkpoint, towers=(partial(open_mmproj, _named_mmproj(location, options.mmproj)),))
        load = checkpoint.load_tokenizer
        if options.tokenizer:
            revision = options.revision if options.tokenizer == os.fspath(model) else None
            load = partial(_named_tokenizer, options.tokenizer, revision, options.download_dir)
        elif options.load_format == "dummy" and not _has_tokenizer(location):
            load = partial(stand_in_tokenizer, checkpoint.config)
        if options.chat_template:
            load = partial(_with_templates, load, read_chat_template(options.chat_template))
        notes = (ADAPTER_NOTE,) if ADAPTER_CONFIG in location.folder.files and not options.wants_lora else ()
        checkpoint = replace(checkpoint, load_tokenizer=load, notes=checkpoint.notes + notes)
        if location.ollama_model:
            is_given = bool(options.tokenizer or options.chat_template)
            return location.ollama_model.completed(checkpoint, is_template_given=is_given)
        return checkpoint

    def read_base(adapter: Folder) -> Checkpoint:
        """A tokenizer that was saved with the adapter may have the chat template that it was trained with."""
        base = base_of(adapter)
        if is_base:
            raise CheckpointError(f"{adapter.name} is itself an adapter.")
        tokenizer = options.tokenizer or (adapter.name if tokenizer_files(adapter) else None)
        try:
            checkpoint = open_files(base, replace(options, revision=None, tokenizer=tokenizer), names, dialects, True)
        except CheckpointError as error:
            raise CheckpointError(
                f"{adapter.name} is an adapter for {base!r:.200}, which cannot be opened: {error}\n"
                f"To use another copy of the base, name that as the model, with --lora-modules NAME={adapter.name}."
            ) from None
        return replace(checkpoint, name=adapter.name, adapter_folder=adapter)

    return open_located(os.fspath(model), options.revision, options.download_dir, read, is_complete)


def load_tokenizer(
    path: str | os.PathLike[str], *, revision: str | None = None, download_dir: str | None = None
) -> Tokenizer:
    """The tokenizer of a folder, a hub id or a GGUF. No weights are needed."""
    return open_located(os.fspath(path), revision, download_dir, _read_tokenizer, lambda *_: True)


def _read_checkpoint(
    location: Location, claimed: str | None, names: Mapping[str, SafetensorsNames], dialects: Mapping[str, GgufDialect]
) -> Checkpoint:
    folder, chosen = location.folder, location.chosen
    if files := _gguf_files(location, preferred=claimed == "gguf"):
        checkpoint = open_gguf(files, dialects, name=folder.name, chosen=chosen, tag=location.tag)
        towers = tuple(partial(open_mmproj, file) for file in mmproj_files(files)[:_MOST_TOWERS])
        return _checked(replace(checkpoint, towers=towers), claimed, "gguf")
    if is_converted(folder.path):
        checkpoint = open_converted(folder.path)
    elif chosen and chosen.lower().endswith(PICKLE_SUFFIXES):
        raise CheckpointError(explain_pickles(folder.name, chosen))
    elif chosen and not chosen.lower().endswith((".safetensors", ".json")):
        folder.files[chosen].refuse_lfs_pointer()
        raise CheckpointError(f"{folder.name} is neither a GGUF nor a safetensors file. Name the model's folder.")
    elif CONFIG_FILE in folder.files:
        weights_file = None if chosen is None or chosen.lower().endswith(".json") else chosen
        checkpoint = open_safetensors(folder, names, weights_file)
    else:
        raise CheckpointError(_explain_no_model(location))
    return _checked(checkpoint, claimed, checkpoint.quantization)


def _is_adapter(location: Location) -> bool:
    """Some trainers save the base's config.json beside an adapter, without its weights."""
    folder = location.folder
    return ADAPTER_CONFIG in folder.files and not (has_safetensors(folder) or _gguf_files(location))


def _named_mmproj(location: Location, name: str) -> ModelFile:
    if os.path.isfile(name):
        return ModelFile.at(os.path.basename(name), Path(name))
    if name not in location.folder.files:
        raise CheckpointError(f"--mmproj names {name}, which is neither a file nor in {location.folder.name}.")
    return location.folder.files[name]


def _read_tokenizer(location: Location) -> Tokenizer:
    folder = location.folder
    if files := _gguf_files(location, preferred=not tokenizer_files(folder)):
        load = partial(read_gguf_tokenizer, files, name=folder.name, chosen=location.chosen, tag=location.tag)
        return location.ollama_model.with_chat_settings(load) if location.ollama_model else load()
    return load_folder_tokenizer(folder)


def _has_tokenizer(location: Location) -> bool:
    return bool(tokenizer_files(location.folder) or _gguf_files(location) or is_converted(location.folder.path))


def _gguf_files(location: Location, preferred: bool = False) -> list[ModelFile]:
    """Empty unless the location means a GGUF. Where a folder has both kinds of weights, safetensors come first."""
    folder = location.folder
    files = folder.matching(lambda name: name.lower().endswith(".gguf"))
    if location.chosen:
        chosen = folder.files[location.chosen]
        if chosen in files:
            return files
        return [chosen] if chosen.read(0, min(chosen.size, len(GGUF_MAGIC))) == GGUF_MAGIC else []
    if location.tag and not files:
        raise CheckpointError(f"{folder.name} holds no GGUF file, so :{location.tag} selects nothing. Leave it out.")
    has_other_model = CONFIG_FILE in folder.files and has_safetensors(folder)
    return files if location.tag or preferred or not has_other_model else []


def _checked(checkpoint: Checkpoint, claimed: str | None, actual: str | None) -> Checkpoint:
    if claimed in STORED_QUANTIZATIONS and claimed != actual:
        found = f"{actual} weights" if actual else "weights that are not quantized"
        instead = "" if actual else ", or give int8, int4 or nf4 to quantize them while loading"
        raise UsageError(
            f"--quantization is {claimed}, but {checkpoint.name} holds {found}. "
            f"Leave the flag out, since the format is detected{instead}."
        )
    return checkpoint


def _named_tokenizer(path: str, revision: str | None, download_dir: str | None) -> Tokenizer:
    """A model may do without a tokenizer of its own, but not without one that was asked for."""
    try:
        return load_tokenizer(path, revision=revision, download_dir=download_dir)
    except NoTokenizerError as error:
        raise CheckpointError(str(error)) from None


def _with_templates(load: Callable[[], Tokenizer], templates: dict[str, str]) -> Tokenizer:
    tokenizer = load()
    tokenizer.chat_templates = templates
    return tokenizer


def _explain_no_model(location: Location) -> str:
    folder = location.folder
    if inner := folder.matching(lambda name: name.endswith("/" + CONFIG_FILE)):
        return f"{folder.name} holds no model itself. Did you mean {inner[0].path.parent}?"
    if location.chosen or has_safetensors(folder):
        return f"{folder.name} needs the model's {CONFIG_FILE} beside its weights."
    if os.path.isdir(folder.path / "manifests"):
        return f"{folder.name} is Ollama's folder of models. Set OLLAMA_MODELS to it, and name one as ollama:NAME:TAG."
    # LM Studio has a folder for each publisher, and in it one for each model.
    deeper = [path.parent for name in ("*.gguf", CONFIG_FILE) for path in folder.path.glob(f"*/*/{name}")]
    if models := sorted(set(map(str, deeper)))[:_MOST_LISTED]:
        return "\n  ".join([f"{folder.name} holds no model itself. Name one of the folders in it:", *models])
    advice = " If its models are on branches, as EXL2's often are, choose one with --revision."
    on_hub = any(file.remote for file in folder.files.values())
    return f"{folder.name} holds no model: it has neither {CONFIG_FILE} nor a GGUF file.{advice if on_hub else ''}"
