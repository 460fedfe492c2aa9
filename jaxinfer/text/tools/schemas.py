"""What the parser and the grammar need to know of a tool's JSON schema, which may be malformed."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

Schema = Mapping[str, Any]

_DEFINITIONS = ("$defs", "definitions")
_LOOKAROUND = re.compile(r"\(\?<?[=!]|\\[1-9bB]")  # back-references and word boundaries too
_MAX_OPTIONS = 256


def as_schema(value: Any) -> Schema:
    return value if isinstance(value, Mapping) else {}


def properties_of(schema: Schema) -> dict[str, Schema]:
    return {key: as_schema(each) for key, each in as_schema(schema.get("properties")).items()}


def required_of(schema: Schema) -> list[Any]:
    return listed if isinstance(listed := schema.get("required"), list) else []


def listed_values(schema: Schema) -> list[Any]:
    listed = [schema["const"]] if "const" in schema else schema.get("enum")
    return listed if isinstance(listed, list) else []


def with_definitions(schema: Schema, root: Schema) -> Schema:
    """A part of `root` that can stand alone. It brings along only what it refers to, from anywhere in `root`."""
    numbers: dict[str, int] = {}
    pointers: list[str] = []

    def renumbered(value: Any) -> Any:
        if not isinstance(value, Mapping):
            return list(map(renumbered, value)) if isinstance(value, list) else value
        result = {key: renumbered(each) for key, each in value.items()}
        if isinstance(pointer := value.get("$ref"), str):
            if numbers.setdefault(pointer, len(pointers)) == len(pointers):
                pointers.append(pointer)
            result["$ref"] = f"#/$defs/{numbers[pointer]}"
        return result

    alone, definitions = renumbered(schema), {}
    for number, pointer in enumerate(pointers):  # The list grows meanwhile.
        if (target := _referred_to(pointer, root)) is None:
            return {**{key: root[key] for key in _DEFINITIONS if key in root}, **schema}
        definitions[str(number)] = renumbered(target)
    return {**alone, "$defs": definitions} if definitions else schema


def options_of(schema: Schema, root: Schema) -> list[Schema]:
    """The plain schemas of which a value must obey one: references are followed, and unions taken apart."""
    options, waiting = [], [schema]
    for _ in range(_MAX_OPTIONS):
        each = waiting.pop()
        union, only = each.get("anyOf") or each.get("oneOf"), each.get("allOf")
        if isinstance(pointer := each.get("$ref"), str):
            waiting.append(as_schema(_referred_to(pointer, root)))
        elif isinstance(kinds := each.get("type"), list) and kinds:
            waiting += [{**each, "type": str(kind)} for kind in reversed(kinds)]
        elif kinds is None and isinstance(union, list) and union:
            waiting += map(as_schema, reversed(union))
        elif kinds is None and isinstance(only, list) and len(only) == 1:
            waiting.append(as_schema(only[0]))
        else:
            options.append(each)
        if not waiting:
            return options
    return [{}]


def type_of(option: Schema) -> str:
    """Of a plain schema. It is empty if any type will do."""
    if isinstance(kind := option.get("type"), str):
        return kind
    if "properties" in option or "items" in option:
        return "object" if "properties" in option else "array"
    listed = listed_values(option)
    return "string" if listed and all(isinstance(value, str) for value in listed) else ""


def closed(schema: Schema) -> dict[str, Any]:
    """Tools rarely forbid arguments that they do not list, and a model that is forced to call one invents some."""
    required = schema.get("required")
    is_plain = (
        isinstance(properties := schema.get("properties"), Mapping)
        and not {"allOf", "anyOf", "oneOf", "$ref", "patternProperties", "minProperties"} & schema.keys()
        and all(name in list(properties) for name in (required if isinstance(required, Sequence) else ()))
    )
    return {"type": "object", **({"additionalProperties": False} if is_plain else {}), **schema}


def without_lookaround(schema: Any) -> Any:
    """A grammar cannot follow such a `pattern`, and zod writes one for every e-mail address."""
    if isinstance(schema, list):
        return list(map(without_lookaround, schema))
    if not isinstance(schema, Mapping):
        return schema
    return {
        key: value if key in ("const", "enum") else without_lookaround(value)
        for key, value in schema.items()
        if not (key == "pattern" and isinstance(value, str) and _LOOKAROUND.search(value))
    }


def _referred_to(pointer: str, root: Schema) -> Any:
    """None unless the pointer is a plain path of keys. llguidance may know what another kind means."""
    start, *steps = pointer.split("/")
    target: Any = root if start == "#" else None
    for step in steps:
        target = as_schema(target).get(step)
    return target
