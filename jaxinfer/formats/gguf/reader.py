"""Opens a GGUF as a `Checkpoint`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from jaxinfer.formats.checkpoint import Checkpoint
from jaxinfer.formats.files import ModelFile, bytes_to_download, fetch_files
from jaxinfer.formats.gguf.config import pooling_config, translate_generation_config
from jaxinfer.formats.gguf.dialect import GgufDialect, canonical_tensors, find_dialect
from jaxinfer.formats.gguf.ollama import OTHER_SENSES, in_llama_cpp_terms
from jaxinfer.formats.gguf.parts import choose_model, file_type, read_first_header, read_headers
from jaxinfer.formats.gguf.tensors import describe_missing_bytes, locate_tensors
from jaxinfer.formats.gguf.unread import account_for_unread
from jaxinfer.formats.gguf.vocabulary import build_tokenizer
from jaxinfer.text.tokenizer import Tokenizer

TEXT_ONLY = "The encoder for images or audio inside this GGUF is not read. --mmproj names one for images."


def open_gguf(
    files: Sequence[ModelFile],
    dialects: Mapping[str, GgufDialect],
    *,
    name: str,
    chosen: str | None = None,
    tag: str | None = None,
) -> Checkpoint:
    """`files` are all the GGUFs of a folder. `chosen` names any part of one model; `tag` is as in `name:Q4_K_M`."""
    parts = choose_model(files, name=name, chosen=chosen, tag=tag)
    headers = read_headers(parts)
    find_dialect(headers[0].metadata, dialects)  # An unknown architecture is named before any fault of its tensors.
    located = locate_tensors(headers)
    metadata, tensors = in_llama_cpp_terms(headers[0].metadata, located)
    dialect = find_dialect(metadata, dialects)
    keys = replace(metadata, asked=set()).under(dialect.name)
    config = pooling_config(keys, tensors) | dialect.config(keys, tensors)
    notes = account_for_unread(keys)
    if any(name.startswith(OTHER_SENSES) for name in located):
        notes += (TEXT_ONLY,)
    return Checkpoint(
        name=name,
        config=config,
        generation_config=translate_generation_config(metadata),
        tensors=canonical_tensors(tensors, dialect, config),
        load_tokenizer=partial(build_tokenizer, metadata),
        quantization="gguf" if any(tensor.type.encoding.kind != "dense" for tensor in tensors.values()) else None,
        missing_weights=describe_missing_bytes(list(located.values())),
        fetch=partial(fetch_files, parts),
        download_bytes=bytes_to_download(parts),
        files=tuple(parts),
        gguf_type=file_type(headers[0]),
        notes=notes,
    )


def read_gguf_tokenizer(
    files: Sequence[ModelFile], *, name: str, chosen: str | None = None, tag: str | None = None
) -> Tokenizer:
    """The file needs no tensors, and may be of an architecture or a type that is not supported."""
    return build_tokenizer(read_first_header(choose_model(files, name=name, chosen=chosen, tag=tag)).metadata)
