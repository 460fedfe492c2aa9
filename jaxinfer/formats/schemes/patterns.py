"""Whether a config's list of layers names a module. Only estimates ask this: where there are tensors, those decide."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import lru_cache

from pydantic_core import SchemaError, SchemaValidator, core_schema

# What a file may have in place of the canonical `model.`.
_PREFIXES = ("model.", "model.language_model.", "language_model.model.", "backbone.")


class Patterns:
    """Each is a module's name or a run of its parts, a glob, or `re:` and a regular expression."""

    def __init__(self, patterns: Iterable[str]) -> None:
        patterns = set(patterns)
        self._expressions = [compiled(each.removeprefix("re:")) for each in patterns if each.startswith("re:")]
        self._globs = [each for each in patterns if "*" in each and not each.startswith("re:")]
        self._names, self._answers = patterns, dict[str, bool]()

    def __contains__(self, module: str) -> bool:
        module = re.sub(r"\.experts\.\d+\.", ".experts.0.", module)  # A layer's many experts are all alike.
        if module not in self._answers:
            rest = module.removeprefix("model.")
            prefixes = _PREFIXES if rest != module else ("", "language_model.")
            self._answers[module] = any(self._matches(prefix + rest) for prefix in prefixes)
        return self._answers[module]

    def _matches(self, module: str) -> bool:
        parts = module.split(".")
        runs = (".".join(parts[start:stop]) for stop in range(len(parts) + 1) for start in range(stop))
        return (
            not self._names.isdisjoint(runs)
            or any(fnmatchcase(f"{module}.", f"{glob}.*") for glob in self._globs)
            or any(matches(module) for matches in self._expressions)
        )


@lru_cache(maxsize=1024)
def compiled(expression: str) -> Callable[[str], bool]:
    """pydantic's engine takes linear time, whatever a checkpoint asks of it. What it cannot read matches nothing."""
    expression = expression.replace(r"\Z", "$")  # compressed-tensors ends its own with Python's spelling.
    with suppress(SchemaError):
        return SchemaValidator(core_schema.str_schema(pattern=f"^(?:{expression})")).isinstance_python
    return lambda module: False
