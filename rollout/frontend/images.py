"""A prompt's images: their bytes, from base64 or an allowed URL or path, and their tokens."""

import asyncio
import base64
from pathlib import Path

import httpx
from msgspec import convert

from rollout.errors import InvalidInput
from rollout.frontend.replicas.engine import Replicas
from rollout.protocol.commands import ExpandImages
from rollout.protocol.messages import ExpandedPrompt
from rollout.protocol.settings import Settings

FETCH_SECONDS = 20
MOST_IMAGES = 32  # in one prompt


async def _fetch(url: str, settings: Settings) -> bytes:
    if httpx.URL(url).host not in (settings.allowed_media_domains or ()):
        raise ValueError("its host is not among --allowed-media-domains")
    content = bytearray()
    # Redirects are not followed: they could lead to any host.
    async with (
        asyncio.timeout(FETCH_SECONDS),
        httpx.AsyncClient() as client,
        client.stream("GET", url) as response,
    ):
        async for piece in response.raise_for_status().aiter_raw():
            content += piece
            if len(content) > settings.max_image_bytes:
                break
    return bytes(content)


def _read(path: str, settings: Settings) -> bytes:
    root = settings.allowed_local_media_path
    file = Path(path).resolve()
    if root is None or not file.is_relative_to(Path(root).resolve()) or not file.is_file():
        raise ValueError("it is neither base64 nor a file inside --allowed-local-media-path")
    with file.open("rb") as opened:
        return opened.read(settings.max_image_bytes + 1)


def _decode_or_read(given: str, settings: Settings) -> bytes:
    text = given.partition(",")[2] if given.startswith("data:") else given
    try:
        return base64.b64decode("".join(text.split()), validate=True)
    except ValueError:
        return _read(given.removeprefix("file://")[:4096], settings)


async def _image_bytes(given: str, settings: Settings) -> bytes:
    try:
        if given.startswith(("http://", "https://")):
            data = await _fetch(given, settings)
        else:
            data = await asyncio.to_thread(_decode_or_read, given, settings)
    except (ValueError, OSError, httpx.HTTPError, httpx.InvalidURL) as error:
        raise InvalidInput(
            f"image_data: {given[:60]!r}: {str(error)[:200] or 'it timed out'}"
        ) from None
    if len(data) > settings.max_image_bytes:
        raise InvalidInput(
            f"image_data: a picture exceeds --max-image-bytes, {settings.max_image_bytes}"
        )
    return data


async def expand_images(
    ids: list[int], sources: list[str], resumed: int, engine: Replicas, settings: Settings
) -> ExpandedPrompt:
    """The engine's process does this, since the image processor needs torch."""
    if len(sources) > MOST_IMAGES:
        raise InvalidInput(f"image_data: a prompt may have {MOST_IMAGES} pictures")
    images = [await _image_bytes(source, settings) for source in sources]
    cut = max(len(ids) - resumed, 0)  # a resumed sample's own output is no place for an image
    expanded = convert(await engine.each[0].call(ExpandImages(ids[:cut], images)), ExpandedPrompt)
    return ExpandedPrompt(expanded.prompt + ids[cut:], expanded.images)
