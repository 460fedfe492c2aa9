"""Images among a message's parts. Each is taken out, and a marker stands for it while the template is rendered."""

import re
import secrets
from collections.abc import Iterable, Mapping
from typing import Any

_MARK = f"JAXINFERIMAGE{secrets.token_hex(8)}N"
IMAGE_MARKER = re.compile(rf"{_MARK}(\d+)N")
_KINDS = ("image_url", "input_image", "image", "image_pil")


def marker_for(number: int) -> str:
    return f"{_MARK}{number}N"


def split_at_images(text: str) -> list[str]:
    """The texts and the markers, in order."""
    return [marker_for(int(each)) if index % 2 else each for index, each in enumerate(IMAGE_MARKER.split(text))]


def is_image(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _KINDS


def source_of(part: Mapping[str, Any]) -> Any:
    """A URL or an object of Python's, from a part in any protocol's shape. None if it has neither."""
    match part:
        case {"source": {"type": "base64", "data": str(data)} as holder} | ({"data": str(data)} as holder):
            return f"data:{holder.get('media_type') or holder.get('mimeType') or ''!s:.80};base64,{data}"
        case {"image_url": {"url": url}} | {"source": {"url": url}} | {"image_url": url} | {"url": url}:
            return url
    return part.get("image_pil", part.get("image"))


def join_parts(texts: Iterable[str]) -> str:
    """Texts go on lines of their own. A model's markup says what stands around an image."""
    pieces: list[str] = []
    for text in texts:
        is_close = not pieces or text.startswith(_MARK) or IMAGE_MARKER.fullmatch(pieces[-1])
        pieces += [text] if is_close else ["\n", text]
    return "".join(pieces)


def with_image_parts(template: str, message: dict[str, Any]) -> dict[str, Any]:
    """A template that knows images gets a user's as parts, so that it lays them out its own way."""
    content = message["content"]
    if message["role"] != "user" or not isinstance(content, str) or _MARK not in content:
        return message
    if "'image'" not in template and '"image"' not in template:
        return message
    parts: list[dict[str, str]] = []
    for index, text in enumerate(split_at_images(content)):
        if index % 2:
            parts += [{"type": "image"}, {"type": "text", "text": text}]
        elif text:
            parts.append({"type": "text", "text": text})
    return message | {"content": parts}
