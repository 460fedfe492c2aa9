"""Reads a user's file, or standard input, within a limit on its size."""

import re
import sys
from pathlib import Path

from jaxinfer.cli.standard_streams import require_stdin
from jaxinfer.errors import UsageError
from jaxinfer.units import format_bytes

STANDARD_STREAM = "-"


def read_file(path: str, flag: str, most_bytes: int) -> bytes:
    if path == STANDARD_STREAM:
        require_stdin()
    try:
        with (
            open(sys.stdin.fileno(), "rb", closefd=False) if path == STANDARD_STREAM else Path(path).open("rb") as file
        ):
            data = file.read(most_bytes + 1)
    except OSError as error:
        raise UsageError(f"{flag}: cannot read {path}: {error.strerror}.") from None
    if len(data) > most_bytes:
        raise UsageError(f"{flag}: {path} is larger than the limit of {format_bytes(most_bytes)}.")
    return data


def read_text_file(path: str, flag: str, most_bytes: int) -> str:
    """Lines end in `\\n`. Bytes that are not UTF-8 come back as lone surrogates, so they spoil only their own line."""
    text = read_file(path, flag, most_bytes).decode("utf-8-sig", "surrogateescape")
    if "\0" in text:  # No line of such a file can be trusted, since a piece of UTF-16 may pass for ASCII.
        raise UsageError(f"{flag}: {path} is not UTF-8 text: it holds zero bytes, as UTF-16 does. Save it as UTF-8.")
    return re.sub(r"\r+\n|\r", "\n", text)


def is_text(text: str) -> bool:
    return not re.search("[\0\ud800-\udfff]", text)
