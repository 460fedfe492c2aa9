"""Reads GGUF, llama.cpp's format."""

from jaxinfer.formats.gguf.reader import open_gguf, read_gguf_tokenizer

__all__ = ["open_gguf", "read_gguf_tokenizer"]
