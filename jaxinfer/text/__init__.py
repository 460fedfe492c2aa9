"""Tokenizers, chat templates, incremental decoding, tool-call parsers and grammars."""
