"""Reads a reply through a turn's parser, cut in many ways, and checks what every stream must keep to."""

import random
from itertools import pairwise

from jaxinfer.text.reasoning import Reasoning
from jaxinfer.text.tools.syntax import ToolCall, ToolCallArguments, ToolCallStart
from tests.text.helpers import cuttings


def pieces_of(turn, parts, *, cut=False):
    """With neighbours of one kind joined, as (kind, value)."""
    parser, joined = turn.parser(), []
    pieces = [piece for part in parts[:-1] for piece in parser.push(part, last=False)]
    for piece in pieces + parser.push(parts[-1], last=True, cut=cut):
        kind, value = type(piece), getattr(piece, "text", piece)
        assert value != ""
        if joined and joined[-1][0] is kind and isinstance(value, str):
            value = joined.pop()[1] + value
        joined.append((kind, value))
    for index, (kind, call) in enumerate(joined):
        if kind is ToolCall:
            opening = [(ToolCallStart, ToolCallStart(call.name)), (ToolCallArguments, call.arguments_json)]
            assert joined[index - 2 : index] == opening
    return joined


def some_cuttings(text):
    yield [text]
    yield [*text, ""]
    chance = random.Random(0)
    for count in (1, 2, 5, 20, 60):
        cuts = [0, *sorted(chance.randint(0, len(text)) for _ in range(count)), len(text)]
        yield [text[start:end] for start, end in pairwise(cuts)]


def read(turn, text, *, cut=False, everywhere=False):
    """Reasoning, content and calls. All pieces must be the same however the text is cut."""
    ways = [*some_cuttings(text), *(cuttings(text) if everywhere else ())]
    first, *others = (pieces_of(turn, parts, cut=cut) for parts in ways)
    for other in others:
        assert other == first
    reasoning, content = ("".join(value for kind, value in first if kind is wanted) for wanted in (Reasoning, str))
    return reasoning, content, [value for kind, value in first if kind is ToolCall]
