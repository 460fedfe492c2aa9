"""Patterns: the text that a model writes around a call, with holes such as `$name` for what varies."""

import re
from functools import lru_cache
from itertools import takewhile

NAME, ARGUMENTS, KEY, VALUE, ID, INDEX = HOLES = ("$name", "$arguments", "$key", "$value", "$id", "$index")

HOLE = re.compile("(" + "|".join(map(re.escape, HOLES)) + ")")
_PART = re.compile(r"<[^<>\s]*>?|\[[A-Z_/ ]+\]|\w+|.", re.DOTALL)


def parts(pattern: str) -> list[str]:
    """Holes, markers, words and single characters, which add up to the pattern."""
    return [part for each in HOLE.split(pattern) for part in ([each] if each in HOLES else _PART.findall(each))]


@lru_cache(maxsize=1024)
def atoms(pattern: str) -> tuple[str, ...]:
    """The parts that a reply must have. Models vary the space between them."""
    return tuple(part for part in parts(pattern) if not part.isspace())


def is_marker(atom: str) -> bool:
    """Whether it is a tag, or the start of one, which prose would not hold by chance."""
    return len(atom) > 2 and atom[0] in "<["


def has_marker(text: str) -> bool:
    return any(map(is_marker, atoms(text)))


def first_marker(text: str) -> str:
    """The tag that begins a text or, failing that, all before its first space or hole."""
    first = next(iter(atoms(text)), "")
    return first if is_marker(first) else next(iter(HOLE.split(text)[0].split()), "")


def fill(pattern: str, **values: str) -> str:
    """Holes with no value stay. A value that looks like a hole is not filled in turn."""
    return HOLE.sub(lambda hole: values.get(hole[0][1:], hole[0]), pattern)


def common_start(first: str, second: str) -> str:
    return "".join(_shared(parts(first), parts(second)))


def common_end(first: str, second: str) -> str:
    return "".join(reversed(_shared(parts(first)[::-1], parts(second)[::-1])))


def _shared(first: list[str], second: list[str]) -> list[str]:
    return [part for part, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))]
