"""A row's images, as vision data sets store them: in a column, or inside the messages."""

import base64
import contextlib
import functools
import io
import json
import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rollout.data.prompts import PROMPT_KEYS, Prompt, Row, find_column, split_row
from rollout.errors import InvalidInput

log = logging.getLogger(__name__)

_MARK = "<image>"  # verl's and LLaVA's
_NAMES_AN_IMAGE = re.compile(  # a URL, how each format's base64 begins, or a file's ending
    r"data:image/|https?://|file://|iVBORw0KGgo|/9j/|UklGR|R0lGOD|Qk[\w+/]{60}"
    r"|(?i:.*\.(png|jpe?g|jfif|webp|gif|bmp|tiff?|avif|heic)$)"
)
_PART = {"type": "image"}


@functools.cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


def _listed(cell: Any) -> list[Any]:
    if isinstance(cell, str) and cell.startswith("["):  # a list, as a CSV file holds it
        with contextlib.suppress(ValueError):
            cell = json.loads(cell)
    cell = cell.tolist() if getattr(cell, "dtype", None) == "object" else cell
    listed = cell if isinstance(cell, list | tuple) else [cell]
    gaps = float | None  # NaN is one
    return [x for x in listed if (x.strip() if isinstance(x, str) else not isinstance(x, gaps))]


def _is_image(entry: Any) -> bool:
    return not isinstance(entry, str) or bool(_NAMES_AN_IMAGE.match(entry)) or os.path.isfile(entry)


def _column_of_images(row: Mapping[str, Any], is_expected: bool) -> tuple[str | None, list[Any]]:
    """A text that is no image, such as the name of a container's, is data like any other."""
    for key in filter(None, (find_column(row, name) for name in ("images", "image"))):
        if (listed := _listed(row[key])) and (is_expected or any(map(_is_image, listed))):
            return key, listed
    return None, []


def _has_placeholder(messages: Any) -> bool:
    """Whether they have a mark, or an image part without a source of its own."""
    contents = (each.get("content") for each in messages if isinstance(each, Mapping))
    parts = (part for content in contents for part in _parts(content, True))
    return any(_is_image_part(part) and _own_source(part) is None for part in parts)


def _is_image_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in ("image", "image_url")


def _own_source(part: Mapping[str, Any]) -> Any:
    found = (part.get(key) for key in ("image", "image_url", "url", "path"))
    return next((each for each in found if each is not None), None)


def _parts(content: Any, has_column: bool) -> list[Any]:
    parts = []
    content = content.tolist() if hasattr(content, "tolist") else content
    for part in content if isinstance(content, list) else [{"type": "text", "text": content}]:
        text = part.get("text") if isinstance(part, Mapping) else None
        if has_column and isinstance(text, str) and _MARK in text:
            for piece in filter(None, re.split(f"({_MARK})", text)):
                parts.append(_PART if piece == _MARK else {"type": "text", "text": piece})
        else:
            parts.append(part)
    return parts


def _with_placeholders(messages: Any, column: list[Any]) -> tuple[list[Any], list[Any]]:
    """The messages with a bare part for each image, and the images in that order."""
    sources, left, changed = [], column[::-1], []
    for message in messages:
        parts = _parts(message.get("content"), bool(column)) if isinstance(message, Mapping) else []
        for index, part in enumerate(parts):
            if _is_image_part(part):
                source = _own_source(part)
                if source is None and not left:
                    raise InvalidInput(
                        f"the messages have more placeholders than {len(column)} images"
                    )
                sources.append(left.pop() if source is None else source)
                parts[index] = _PART
        changed.append({**message, "content": parts} if _PART in parts else message)
    users = [i for i, x in enumerate(changed) if isinstance(x, Mapping) and x.get("role") == "user"]
    if left and (sources or not users):
        raise InvalidInput(f"the messages have no place for {len(left)} of the row's images")
    if left:  # as in TRL, they open the first question
        first = changed[users[0]]
        changed[users[0]] = {
            **first,
            "content": [_PART] * len(left) + _parts(first.get("content"), False),
        }
    return changed, sources or column


def _messages_of(row: Mapping[str, Any], prompt_key: str | None) -> tuple[str | None, Any]:
    for name in [prompt_key] if prompt_key else PROMPT_KEYS:
        prompt: Any = row[key] if (key := find_column(row, name)) else None
        prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        if key and isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
            return key, prompt
    return None, []


def split_with_images(
    row: Any, prompt_key: str | None = None, has_vision: bool = True
) -> tuple[Prompt, Row, list[Any]]:
    """As `split_row`, and the images. Of their column, only paths stay among the data."""
    if not has_vision:
        if isinstance(row, Mapping) and (column := _column_of_images(row, False)[0]):
            _warn_once(f"the model is given only text, so it does not see the column {column!r}")
        return *split_row(row, prompt_key), []
    if not isinstance(row, Mapping):
        row, prompt_key = {"prompt": row}, None
    row = dict(row)
    key, messages = _messages_of(row, prompt_key)
    column, sources = _column_of_images(row, _has_placeholder(messages))
    if column and not all(isinstance(each, str) and len(each) < 1024 for each in sources):
        del row[column]
    elif not column and (unread := _column_of_images(row, True)[0]):
        _warn_once(f"the column {unread!r} names no image file, so the model does not see it")
    if key:
        row[key], sources = _with_placeholders(messages, sources)
    return *split_row(row, prompt_key, takes_placeholders=bool(sources)), sources


def _file_of(source: Any) -> bytes:
    if isinstance(source, Mapping):  # as `datasets` stores an image, or as a chat's part does
        keys = ("bytes", "path", "image", "url")
        return _file_of(next((source[key] for key in keys if source.get(key) is not None), None))
    if isinstance(source, bytes | bytearray):
        return bytes(source)
    if hasattr(source, "getbands"):  # PIL's. It is turned upright first, since a PNG would not be
        import PIL.ImageOps

        upright = PIL.ImageOps.exif_transpose(source).convert("RGB")
        upright.save(file := io.BytesIO(), "PNG", compress_level=1)
        return file.getvalue()
    if not isinstance(source, str | os.PathLike):
        raise InvalidInput(f"an image must be PIL's, bytes, a path or base64, not {source!r:.60}")
    text = os.fspath(source)
    if text.startswith(("http://", "https://")):
        raise InvalidInput(f"the image {text!r:.80} is a URL: download it, and give its path")
    with contextlib.suppress(ValueError):
        if not os.path.isfile(text):  # a name without an ending may also be valid base64
            return base64.b64decode("".join(re.sub("^data:.*?,", "", text).split()), validate=True)
    try:
        return Path(text.removeprefix("file://")).expanduser().read_bytes()
    except (OSError, ValueError) as error:
        raise InvalidInput(f"cannot read an image: {error}"[:300]) from None


def as_base64(sources: list[Any]) -> list[str]:
    """Each image's file, as a server takes it."""
    return [base64.b64encode(_file_of(source)).decode() for source in sources]


def opened(image: str) -> Any:
    """The PIL image that a server's processor is given for it."""
    import PIL.Image
    import PIL.ImageOps

    found = PIL.Image.open(io.BytesIO(base64.b64decode(image)))
    return PIL.ImageOps.exif_transpose(found).convert("RGB")
