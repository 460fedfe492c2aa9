import contextlib

import pytest

from tests.serve.live import LiveServer
from tests.serve.scripted import ScriptedLLM


@pytest.fixture
def start():
    """Starts a server around a scripted engine, with a tokenizer and server options of the test's choice."""
    with contextlib.ExitStack() as servers:
        yield lambda tokenizer=None, **options: servers.enter_context(LiveServer(ScriptedLLM(tokenizer), **options))


@pytest.fixture(scope="module")
def _shared_server():
    with LiveServer(ScriptedLLM()) as server:
        yield server


@pytest.fixture
def server(_shared_server):
    _shared_server.llm.say("Hello")
    _shared_server.llm.streams.clear()
    return _shared_server
