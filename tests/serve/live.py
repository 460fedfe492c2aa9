"""Runs the real server on a loopback port, in a thread, around any engine."""

import asyncio
import contextlib
import json
import threading
import time

import anthropic
import httpx
import openai

from jaxinfer.options import ServerOptions
from jaxinfer.serve.listener import claim_port, url_of
from jaxinfer.serve.run import Server
from jaxinfer.serve.service import Service

HI = [{"role": "user", "content": "Hi"}]


class LiveServer:
    def __init__(self, llm, **options):
        self.llm = llm
        self.service = Service(llm, ServerOptions(**options))
        self.server = Server(self.service)
        self.listener = claim_port("127.0.0.1", 0)
        self.url = url_of(self.listener)
        self.address = self.listener.getsockname()
        self.loop = asyncio.new_event_loop()
        self.thread = threading.Thread(target=self.loop.run_until_complete, args=[self.server.serve_on(self.listener)])
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False, verify=False)

    def __enter__(self):
        self.thread.start()
        wait_until(lambda: self.server.started)
        return self

    def __exit__(self, *_):
        self.http.close()
        self.loop.call_soon_threadsafe(self.server.stop, 0)
        self.thread.join()
        self.loop.close()

    def openai(self, key="none"):
        """Strict, so that every reply and chunk is checked against the package's own types."""
        client = openai.DefaultHttpxClient(trust_env=False, verify=False)
        return openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=key, max_retries=0, http_client=client, _strict_response_validation=True
        )

    def anthropic(self, key="none"):
        client = anthropic.DefaultHttpxClient(trust_env=False, verify=False)
        return anthropic.Anthropic(
            base_url=self.url, api_key=key, max_retries=0, http_client=client, _strict_response_validation=True
        )

    def post(self, path, **body):
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return json.loads(response.text, parse_constant=_not_json)

    def chat(self, messages=HI, **body):
        return self.post("/v1/chat/completions", messages=messages, **body)

    def complete(self, prompt, **body):
        return self.post("/v1/completions", prompt=prompt, **body)

    @contextlib.contextmanager
    def stream(self, path, **body):
        with self.http.stream("POST", path, json={**body, "stream": True}) as response:
            assert response.status_code == 200, response.read()
            yield response.iter_lines()

    def chunks(self, path, **body):
        with self.stream(path, **body) as lines:
            *data, done = (line.removeprefix("data: ") for line in lines if line.startswith("data: "))
        assert done == "[DONE]"
        return [json.loads(line, parse_constant=_not_json) for line in data]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)


def _not_json(constant):
    raise AssertionError(f"{constant} is not JSON")
