"""Downloads images, from the domains that the operator lists and from no others."""

import asyncio
from collections.abc import Callable, Collection, Sequence
from http import HTTPStatus

import aiohttp
from yarl import URL

from jaxinfer.errors import RequestError
from jaxinfer.images import limits
from jaxinfer.images.decoding import SentImage

_REDIRECTS = (301, 302, 303, 307, 308)


async def fetch_images(
    images: Sequence[SentImage], domains: Collection[str], take_bytes: Callable[[int], None] = lambda count: None
) -> tuple[SentImage, ...]:
    """With bytes in place of each web address. `take_bytes` is told of them as they come, and may refuse them."""
    fetched = list(images)
    # A compressed reply is not asked for, and is not expanded if it comes all the same.
    async with aiohttp.ClientSession(auto_decompress=False, headers={"accept-encoding": "identity"}) as client:
        try:
            async with asyncio.timeout(limits.FETCH_SECONDS):
                for index, image in enumerate(images):
                    if address := image.web_address:
                        data = await _download(client, address, image.where, domains, take_bytes)
                        fetched[index] = SentImage(data, image.where)
        except TimeoutError:
            raise RequestError(f"The images did not arrive in {limits.FETCH_SECONDS} s. Send them as data.") from None
        except RequestError:
            raise
        except (aiohttp.ClientError, ValueError) as error:
            raise RequestError(f"{image.where} cannot be fetched ({type(error).__name__}). Send it as data.") from None
    return tuple(fetched)


async def _download(
    client: aiohttp.ClientSession, address: str, where: str, domains: Collection[str], take_bytes: Callable[[int], None]
) -> bytes:
    """The host is checked on the very object that the client is given, so the two cannot read an address apart."""
    url = URL(address)
    for _ in range(1 + limits.MAX_REDIRECTS):
        if url.scheme not in ("http", "https") or not {url.host, url.raw_host} & {*domains}:
            raise RequestError(
                f"{where} leads to {url.host!r:.80}, which is not among --allowed-media-domains. "
                "Send the image as data, in a URL such as data:image/png;base64,..."
            )
        async with client.get(url, allow_redirects=False) as reply:
            if reply.status in _REDIRECTS and "location" in reply.headers:
                url = url.join(URL(reply.headers["location"]))
                continue
            if reply.status != HTTPStatus.OK:
                raise RequestError(f"{where} cannot be fetched: {url.host} answered {reply.status}.")
            data = bytearray()
            async for chunk in reply.content.iter_any():
                if max(len(data) + len(chunk), reply.content_length or 0) > limits.MAX_IMAGE_BYTES:
                    raise limits.too_many_bytes(where)
                take_bytes(len(chunk))
                data += chunk
            return bytes(data)
    raise RequestError(f"{where} is redirected more than {limits.MAX_REDIRECTS} times. Give its final address.")
