"""Every address here leads to the test's own server, which has two names."""

import asyncio

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from jaxinfer import RequestError
from jaxinfer.images import limits
from jaxinfer.images.decoding import SentImage
from jaxinfer.images.fetching import fetch_images


def fetch(path, domains=("127.0.0.1",), visited=None):
    async def answer(request):
        [] if visited is None else visited.append(request.path)
        match request.path.split("/")[1:]:
            case ["hops", count] if int(count):
                raise web.HTTPFound(str(int(count) - 1))
            case ["elsewhere"]:
                raise web.HTTPFound(request.url.with_host("localhost").with_path("/hops/0"))
            case ["endless" | "slow" as kind]:
                await (reply := web.StreamResponse()).prepare(request)
                while True:
                    await reply.write(bytes(2**20 if kind == "endless" else 1))
                    await asyncio.sleep(0 if kind == "endless" else 0.05)
        return web.Response(body=b"picture", status=404 if request.path == "/absent" else 200)

    async def run():
        app = web.Application()
        app.router.add_get("/{path:.*}", answer)
        async with TestServer(app, host="127.0.0.1", handler_cancellation=True) as server:
            images = [SentImage("data:", "first"), SentImage(str(server.make_url(path)), "second")]
            return [each.source for each in await fetch_images(images, domains)]

    return asyncio.run(run())


def test_a_listed_host_is_followed_through_a_few_redirects():
    assert fetch(f"/hops/{limits.MAX_REDIRECTS}") == ["data:", b"picture"]


@pytest.mark.parametrize(
    ("path", "domains", "reached"), [("/hops/0", (), []), ("/elsewhere", ["127.0.0.1"], ["/elsewhere"])]
)
def test_a_host_that_is_not_listed_is_never_asked(path, domains, reached):
    visited = []
    with pytest.raises(RequestError, match=r"second leads to .* --allowed-media-domains"):
        fetch(path, domains, visited)
    assert visited == reached


@pytest.mark.parametrize(
    ("path", "cause"), [("/hops/4", "redirected more than 3"), ("/absent", "answered 404"), ("/endless", "over 20 MiB")]
)
def test_a_download_keeps_to_its_limits(path, cause):
    with pytest.raises(RequestError, match=cause):
        fetch(path)


def test_a_trickle_does_not_outlast_the_deadline(monkeypatch):
    monkeypatch.setattr(limits, "FETCH_SECONDS", 0.3)
    with pytest.raises(RequestError, match="did not arrive"):
        fetch("/slow")
