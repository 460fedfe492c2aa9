"""Reads a user's text file, however their editor saved it."""

import codecs
import re
import sys
from pathlib import Path

from jaxinfer.errors import UsageError
from jaxinfer.units import format_bytes

STANDARD_STREAM = "-"


def read_text_file(path: str, flag: str, most_bytes: int) -> str:
    """Lines end in `\\n`. Bytes that are not text come back as lone surrogates, which `is_text` finds."""
    try:
        with (
            open(sys.stdin.fileno(), "rb", closefd=False) if path == STANDARD_STREAM else Path(path).open("rb") as file
        ):
            data = file.read(most_bytes + 1)
    except OSError as error:
        raise UsageError(f"{flag}: cannot read {path}: {error.strerror}.") from None
    if len(data) > most_bytes:
        raise UsageError(f"{flag}: {path} is larger than the limit of {format_bytes(most_bytes)}.")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16", "replace")
    else:
        text = data.decode("utf-8-sig", "surrogateescape")
    return re.sub(r"\r+\n|\r", "\n", text)


def is_text(text: str) -> bool:
    return not re.search("[\0\ud800-\udfff]", text)
