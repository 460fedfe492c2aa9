"""A process that renders chat templates: a JSON request per line of stdin, a JSON reply per line of stdout.

Jinja's sandbox keeps a template from reaching Python, but not from looping or allocating without end. Here the kernel
stops both. It is run by path and imports nothing of jaxinfer, so it starts fast and stays small.
"""

import contextlib
import ctypes
import json
import resource
import signal
import sys
from collections.abc import Callable
from datetime import datetime
from functools import lru_cache
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import ext, nodes, parser, sandbox

_M_MMAP_THRESHOLD = -3
# A template may use memory in proportion to what it is given, which is what the server has set aside for it.
_BASE_BYTES = 64 << 20
_COPIES_OF_REQUEST = 24


class GenerationTag(ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing in it."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_body"), [], [], body).set_lineno(line)

    def _body(self, caller: Callable[[], str]) -> str:
        return caller()


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes HTML and sorts keys; models were trained on neither."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@lru_cache(maxsize=8)
def _compile(source: str) -> jinja2.Template:
    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, ext.loopcontrols]
    )
    environment.filters["tojson"] = _tojson
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment.from_string(source)


def _render(line: bytes, max_chars: int) -> dict[str, str]:
    try:
        request = json.loads(line)
        text = _compile(request["template"]).render(request["variables"])
    except MemoryError:
        return {"error": "it used too much memory"}
    except jinja2.TemplateSyntaxError as error:
        return {"error": f"line {error.lineno}: {error.message}"}
    except Exception as error:
        return {"error": str(error)[:1000]}
    return {"text": text} if len(text) <= max_chars else {"error": f"it wrote more than {max_chars} characters"}


def _limit_memory(nbytes: int) -> None:
    with contextlib.suppress(ValueError, OSError):  # a lower limit is already set, or the system has none
        resource.setrlimit(resource.RLIMIT_DATA, (nbytes, resource.getrlimit(resource.RLIMIT_DATA)[1]))


def main(cpu_seconds: int, memory_bytes: int, max_chars: int) -> None:
    with contextlib.suppress(AttributeError, OSError):  # glibc would otherwise keep what a long prompt once needed
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 128 << 10)
    while line := sys.stdin.buffer.readline():
        _limit_memory(min(memory_bytes, _BASE_BYTES + _COPIES_OF_REQUEST * len(line)))
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)  # unhandled, so it ends the process even inside C code
        print(json.dumps(_render(line, max_chars)), flush=True)
        del line
        _limit_memory(memory_bytes)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
