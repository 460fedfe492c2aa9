"""Seeded conversations over roles, tools and results, in which every text has a word of its own."""

import json
import random
from dataclasses import dataclass, field

_DRESSINGS = (
    "{}",
    "{} and more",
    " {}\n",
    'He said "{}".\n\nThen C:\\new <b> & left',
    "Zürich 日本 😀 {}",
    "```\n{}\n```",
)
_SCHEMAS = (
    {"type": "string", "description": "A text"},
    {"type": "string"},
    {"type": ["string", "null"]},
    {"anyOf": [{"type": "string"}, {"type": "integer"}]},
    {"type": "array", "items": {"type": "object", "properties": {"a": {"type": "number"}}}},
    {"type": "object"},
)


@dataclass
class Sample:
    messages: list = field(default_factory=list)
    tools: list = field(default_factory=list)
    words: list = field(default_factory=list)
    """All must reach the prompt."""


class _Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.sample = Sample()

    def word(self):
        self.sample.words.append(f"w{len(self.sample.words)}x")
        return self.sample.words[-1]

    def text(self):
        return self.random.choice(_DRESSINGS).format(self.word())

    def content(self):
        kind = self.random.random()
        if kind < 0.1:
            return self.random.choice(["", None, []])
        return [{"type": "text", "text": self.text()} for _ in range(2)] if kind < 0.25 else self.text()

    def add_tools(self):
        for _ in range(self.random.choice([0, 1, 2, 2])):
            parameters = {"type": "object", "properties": {self.word(): self.random.choice(_SCHEMAS)}}
            function = {"name": self.word(), "description": self.text(), "parameters": parameters}
            self.sample.tools.append({"type": "function", "function": function})

    def say(self, role, **fields):
        if role == "assistant" and self.random.random() < 0.3:
            fields[self.random.choice(["reasoning", "reasoning_content"])] = "Let me think."
        content = fields.pop("content") if "content" in fields else self.content()
        self.sample.messages.append({"role": role, "content": content, **fields})

    def call(self, *, is_orderly):
        tools, calls = self.sample.tools, []
        for _ in range(self.random.choice([1, 1, 2, 3])):
            arguments = json.dumps({"text": self.text()})
            if self.random.random() < 0.1:
                arguments = arguments[:-2]
            name = self.random.choice(tools)["function"]["name"] if tools else "gone"
            function = {"name": name, "arguments": arguments}
            calls.append({"id": f"toolu_{len(self.sample.words)}", "type": "function", "function": function})
        self.say("assistant", tool_calls=calls, content=self.content() if self.random.random() < 0.5 else None)
        count = len(calls) if is_orderly else self.random.randint(0, len(calls))
        for call in self.random.sample(calls, count):
            image = [{"type": "image_url", "image_url": {"url": "data:,"}}] if self.random.random() < 0.1 else []
            content = [*image, {"type": "text", "text": self.text()}] if image else self.content()
            self.say("tool", tool_call_id=call["id"], content=content)


def any_conversation(seed):
    """Any role may follow any other."""
    writer = _Writer(seed)
    writer.add_tools()
    for _ in range(writer.random.randint(1, 9)):
        kind = writer.random.choice(["system", "developer", "user", "user", "assistant", "call", "call", "tool"])
        if kind == "call":
            writer.call(is_orderly=writer.random.random() < 0.6)
        else:
            writer.say(kind, **({"tool_call_id": "lost"} if kind == "tool" and writer.random.random() < 0.7 else {}))
    return writer.sample


def agent_loop(seed):
    """The sample, and the number of its messages in each request, as a coding agent sends them for one task."""
    writer = _Writer(seed)
    while not writer.sample.tools:
        writer.add_tools()
    for role in ("system", "developer", "user", "user"):
        writer.say(role, content=writer.text())
    lengths = [len(writer.sample.messages)]
    for _ in range(4):
        writer.call(is_orderly=True)
        if writer.random.random() < 0.4:
            writer.say("system", content=writer.text())
        lengths.append(len(writer.sample.messages))
    return writer.sample, lengths
