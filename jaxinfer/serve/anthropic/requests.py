"""The bodies of Anthropic's requests, translated into the conversation that chat templates read."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field

from jaxinfer.engine.sampling_params import SamplingParams
from jaxinfer.errors import RequestError
from jaxinfer.serve.body import Messages, Shape, Tools, validate
from jaxinfer.serve.wire import Json
from jaxinfer.text.conversation import Constraint, Conversation, ToolChoice
from jaxinfer.text.messages import text_of

# Claude Code opens its system prompt with a line that differs in every request, which would defeat the prefix cache.
_BILLING_LINE = "x-anthropic-billing-header:"


class Tool(Shape):
    name: str
    description: str = ""
    input_schema: dict[str, Any]


class Choice(Shape):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Shape):
    type: str = "disabled"


class OutputFormat(Shape):
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(Shape):
    format: OutputFormat | None = None


class Message(Shape):
    role: Literal["user", "assistant", "system"]
    content: Any


class CountTokensRequest(Shape):
    messages: Messages
    system: Any = None
    tools: Tools = Field(default_factory=list)
    tool_choice: Choice = Choice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    def conversation(self) -> Conversation:
        messages = [{"role": "system", "content": system}] if (system := self._system_text()) else []
        for index, message in enumerate(self.messages):
            where = f"messages.{index}"
            for translated in _translate(validate(message, Message, where), f"{where}.content"):
                _append(messages, translated)
        # A last message from the assistant is the beginning of the reply.
        is_prefilled = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        choice, output_format = self.tool_choice, self.output_config.format or self.output_format
        return Conversation(
            messages=messages,
            tools=[_translate_tool(validate(tool, Tool, f"tools.{index}")) for index, tool in enumerate(self.tools)],
            tool_choice=ToolChoice(
                allowed=choice.type != "none",
                required=choice.type in ("any", "tool"),
                names=[choice.name] if choice.type == "tool" else None,
                parallel=not choice.disable_parallel_tool_use and choice.type != "tool",
            ),
            constraint=Constraint("json", output_format.schema_, or_tool_calls=True) if output_format else None,
            continue_final_message=is_prefilled,
            template_kwargs={"enable_thinking": self.thinking.type != "disabled", **self.chat_template_kwargs},
        )

    def _system_text(self) -> str:
        blocks = self.system if isinstance(self.system, list) else [self.system or ""]
        texts = (text_of([block], "system") for block in blocks)
        return "\n".join(text for text in texts if not (text.startswith(_BILLING_LINE) and "\n" not in text.strip()))


class MessagesRequest(CountTokensRequest):
    max_tokens: int
    stream: bool = False
    stop_sequences: list[Any] | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None

    def params(self) -> SamplingParams:
        return SamplingParams(
            max_tokens=self.max_tokens,
            stop=self.stop_sequences,
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
        )


def _translate_tool(tool: Tool) -> Json:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}
    return {"type": "function", "function": function}


def _translate(message: Message, where: str) -> Iterator[Json]:
    """Each tool result becomes a message of its own, ahead of the user's text."""
    texts, thoughts, calls, has_results = [], [], [], False
    for index, block in enumerate(message.content if isinstance(message.content, list) else [message.content]):
        match block:
            case str(text) | {"type": "text", "text": str(text)}:
                texts.append(text)
            case {"type": "document", "source": {"type": "text", "data": str(text)}}:
                texts.append(text)
            case {"type": "thinking", "thinking": str(thought)}:
                thoughts.append(thought)
            case {"type": "redacted_thinking"}:
                pass
            case {"type": "tool_use", "id": str(call_id), "name": str(name), "input": dict(arguments)}:
                calls.append({"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}})
            case {"type": "tool_result", "tool_use_id": str(call_id)}:
                result = text_of(block.get("content"), f"{where}.{index}.content")
                prefix = "Error: " if block.get("is_error") else ""
                has_results = True
                yield {"role": "tool", "tool_call_id": call_id, "content": prefix + result}
            case {"type": "text" | "thinking" | "tool_use" | "tool_result" as kind}:
                raise RequestError(f"{where}.{index} is a {kind} block with a field missing or of the wrong type.")
            case {"type": kind}:
                raise RequestError(f"{where}.{index} has type {kind!r:.40}, but this model reads only text.")
            case _:
                raise RequestError(f"{where} must be a string or a list of blocks, each with a type.")
    if texts or calls or thoughts or not has_results:
        extras = {"reasoning_content": "\n".join(thoughts), "tool_calls": calls}
        yield {"role": message.role, "content": "\n".join(texts), **{key: extras[key] for key in extras if extras[key]}}


def _append(messages: list[Json], message: Json) -> None:
    """The protocol treats neighbours of one role as one turn, and many templates insist on it."""
    last = messages[-1] if messages else {}
    if last.get("role") == message["role"] and last.keys() == message.keys() == {"role", "content"}:
        last["content"] += "\n" + message["content"]
    else:
        messages.append(message)
