"""The conversations and texts for which transformers' results are recorded in tests/data/text."""

import hashlib
from datetime import date
from pathlib import Path

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests/data/text"
PUBLIC_TEMPLATES = ROOT.parent / "shared/public/templates"
SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}

WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Weather in <a city> & around, in °C",
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"type": "string", "description": "Its name", "maxLength": 12},
                "days": {"type": "integer", "description": "How far ahead", "minimum": 1, "maximum": 9},
            },
            "required": ["city"],
        },
    },
}
_QUESTION = {"role": "user", "content": "Weather in Zürich? {{ 1 + 1 }} "}
_CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "get_weather", "arguments": {"city": "Zürich"}}}
_TURNS = [_QUESTION, {"role": "assistant", "content": "Cold.\n"}, {"role": "user", "content": "Thanks"}]

CONVERSATIONS = {
    "one question": {"messages": [_QUESTION]},
    "system prompt": {"messages": [{"role": "system", "content": "Be brief."}, *_TURNS]},
    "no generation prompt": {"messages": _TURNS[:2], "add_generation_prompt": False},
    "continued": {
        "messages": [_QUESTION, {"role": "assistant", "content": "It is "}],
        "add_generation_prompt": False,
        "continue_final_message": True,
    },
    "no thinking": {"messages": _TURNS, "chat_template_kwargs": {"enable_thinking": False}},
    "tools": {"messages": [_QUESTION], "tools": [WEATHER]},
    "tool result": {
        "messages": [
            _QUESTION,
            {"role": "assistant", "content": "", "reasoning_content": "I should look.", "tool_calls": [_CALL]},
            {"role": "tool", "tool_call_id": _CALL["id"], "content": '{"celsius": 3}'},
        ],
        "tools": [WEATHER],
    },
}

TEXTS = [
    "",
    "Hello world",
    "the  weather\tin\n\nZürich is 3°C 😀 ",
    "<s>the<|tool|>the</s>",
    "one<|end|>two",
    "日本語 and the rest",
]


def digest(prompt):
    """The templates are other people's, so only a hash of what they give is kept."""
    return hashlib.sha256(prompt.replace(date.today().isoformat(), "TODAY").encode()).hexdigest()[:16]
