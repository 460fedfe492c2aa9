"""The protocol's kinds of tool, as the plain functions that chat templates know, and the way back."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

from pydantic import Field

from jaxinfer.errors import RequestError
from jaxinfer.serve import limits
from jaxinfer.serve.body import Shape, Tools, validate
from jaxinfer.serve.wire import Json
from jaxinfer.text.conversation import ToolChoice

# These run at OpenAI. A search of deferred tools has nothing to find, since the model is shown them all.
_HOSTED = re.compile(
    r"(web_search|file_search|code_interpreter|image_generation|mcp|tool_search|programmatic_tool_calling)(_.*)?"
)
_INPUT_OPENING = re.compile(r'\s*\{\s*"input"\s*:\s*"')
_LONGEST_OPENING = 64
# Whole characters of a JSON string. The first half of a surrogate pair is one only once what follows it is known.
_STRING_CHARACTERS = re.compile(
    r'(?:[^"\\]+|\\[^u]|\\u(?![dD][89abAB])\w{4}|\\u\w{4}(?:\\u\w{4}|(?=[^\\]|\\[^u])))*+', re.ASCII
)


class Function(Shape):
    type: Literal["function"]
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class TextFormat(Shape):
    type: Literal["text"]


class GrammarFormat(Shape):
    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    definition: str


class Custom(Shape):
    type: Literal["custom"]
    name: str = Field(min_length=1)
    description: str | None = None
    format: TextFormat | GrammarFormat = Field(default=TextFormat(type="text"), discriminator="type")


class Namespace(Shape):
    type: Literal["namespace"]
    name: str = Field(min_length=1)
    description: str = ""
    tools: Tools


class Target(NamedTuple):
    """A tool, as the client knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


class Toolbox:
    def __init__(self) -> None:
        self.functions: dict[str, Json] = {}
        self.hosted: set[str] = set()
        """The kinds that were left out."""
        self._targets: dict[str, Target] = {}

    def add(self, tools: Iterable[Any], where: str) -> list[Json]:
        """Gives the tools that were taken, as a response lists them."""
        taken = []
        for index, tool in enumerate(tools):
            kind, place = _kind_of(tool), f"{where}.{index}"
            if hosted := _HOSTED.fullmatch(kind):
                self.hosted.add(hosted[1])
            elif kind == "namespace":
                taken.append(self._add_namespace(validate(tool, Namespace, place), place))
            else:
                taken.append(self._add_tool(tool, place))
        return taken

    def target(self, called: str) -> Target:
        """A name that the model made up goes to the client as it is, so that the client can correct the model."""
        if known := self._targets.get(called):
            return known
        without_namespace = [target for target in self._targets.values() if target.name == called]
        return without_namespace[0] if len(without_namespace) == 1 else Target(called)

    def choice(self, given: Any, *, parallel: bool) -> ToolChoice:
        match given:
            case "auto" | "none" | "required":
                return ToolChoice(allowed=given != "none", required=given == "required", parallel=parallel)
            case {"type": "function" | "custom"}:
                return ToolChoice(required=True, names=list(self._names(given)), parallel=False)
            case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": list(tools)}:
                if len(tools) > limits.MAX_TOOLS:
                    raise RequestError(f"tool_choice lists {len(tools)} tools; the limit is {limits.MAX_TOOLS}.")
                names = [name for tool in tools if not _HOSTED.fullmatch(_kind_of(tool)) for name in self._names(tool)]
                return ToolChoice.among(names, required=mode == "required", parallel=parallel)
        raise RequestError(
            f"tool_choice {given!r:.80} is not supported. It must be auto, none, required, a function or custom tool "
            "with its name, or allowed_tools with a mode and tools."
        )

    def _names(self, reference: Any) -> Iterator[str]:
        match reference:
            case {"type": "function" | "custom", "name": str(name), "namespace": str(namespace)}:
                yield function_name(name, namespace)
            case {"type": "function" | "custom", "name": str(name)}:
                target = self.target(name)
                yield function_name(target.name, target.namespace)
            case {"type": "namespace", "name": str(namespace)}:
                yield from [name for name, tool in self._targets.items() if tool.namespace == namespace] or [namespace]
            case _:
                raise RequestError("Each tool in tool_choice needs a name, and a type: function, custom or namespace.")

    def _add_namespace(self, namespace: Namespace, where: str) -> Json:
        tools = [
            self._add_tool(tool, f"{where}.tools.{index}", namespace.name, "" if index else namespace.description)
            for index, tool in enumerate(namespace.tools)
        ]
        return {"type": "namespace", "name": namespace.name, "description": namespace.description, "tools": tools}

    def _add_tool(self, given: Any, where: str, namespace: str | None = None, preamble: str = "") -> Json:
        """A later definition of a tool replaces an earlier one."""
        tool: Function | Custom
        match _kind_of(given):
            case "function":
                tool = validate(given, Function, where)
                fields = {"parameters": tool.parameters, **({"strict": True} if tool.strict else {})}
            case "custom":
                tool = validate(given, Custom, where)
                fields = _custom_fields(tool)
            case kind:
                raise RequestError(f"{where} has type {kind!r:.40}, which is not supported. Use function or custom.")
        name, target = function_name(tool.name, namespace), Target(tool.name, namespace, isinstance(tool, Custom))
        if self._targets.setdefault(name, target) != target:
            raise RequestError(f"{where} would be called {name!r:.80}, and so would another tool. Rename one.")
        if len(self._targets) > limits.MAX_TOOLS:
            raise RequestError(f"The request has more than {limits.MAX_TOOLS} tools, with those in namespaces.")
        description = "\n\n".join(filter(None, [preamble, tool.description]))
        self.functions[name] = {"type": "function", "function": {"name": name, "description": description, **fields}}
        return {field: _plain(value) for field, value in tool}


def function_name(name: str, namespace: str | None) -> str:
    """What the model calls a tool."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


class CustomInput:
    """Takes a custom tool's input out of the arguments `{"input": "…"}`, as they are written."""

    def __init__(self) -> None:
        self._unread = ""
        self._state: Literal["opening", "inside", "after", "other"] = "opening"

    def push(self, text: str) -> str:
        if self._state in ("after", "other"):
            return ""
        self._unread += text
        if self._state == "opening":
            if not (opening := _INPUT_OPENING.match(self._unread, endpos=_LONGEST_OPENING)):
                self._state = "other" if len(self._unread) >= _LONGEST_OPENING else "opening"
                return ""
            self._unread, self._state = self._unread[opening.end() :], "inside"
        characters = _STRING_CHARACTERS.match(self._unread)
        assert characters
        try:
            decoded: str = json.loads(f'"{characters[0]}"', strict=False)
        except ValueError:  # The call is broken, and will not be finished.
            self._state = "after"
            return ""
        self._unread = self._unread[characters.end() :]
        if self._unread.startswith('"'):
            self._state = "after"
        return decoded

    def finish(self, arguments: Json) -> str:
        """The rest of the input. That is all of it if the model wrote the arguments in some other form."""
        if self._state in ("inside", "after"):
            return ""
        value = next(iter(arguments.values())) if len(arguments) == 1 else arguments.get("input", arguments)
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _custom_fields(tool: Custom) -> Json:
    """Templates have no syntax for free text, so it is a function's one argument."""
    text: Json = {"type": "string", "description": "The tool's whole input, as plain text."}
    fields: Json = {"parameters": {"type": "object", "properties": {"input": text}, "required": ["input"]}}
    if isinstance(tool.format, GrammarFormat):
        if tool.format.syntax == "regex":
            text["pattern"], fields["strict"] = f"^(?:{tool.format.definition})$", True
        else:
            text["description"] += f" It follows this Lark grammar:\n{tool.format.definition}"
    return fields


def _kind_of(tool: Any) -> str:
    if not isinstance(tool, dict) or not isinstance(kind := tool.get("type"), str):
        raise RequestError("Each tool must be an object with a type.")
    return kind


def _plain(value: Any) -> Any:
    return value.model_dump() if isinstance(value, Shape) else value
