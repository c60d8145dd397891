"""A row's images, as vision data sets store them: in a column, or inside the messages."""

import base64
import contextlib
import io
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rollout.data.prompts import (
    PROMPT_KEYS,
    Prompt,
    Row,
    column_key,
    find_column,
    split_row,
    without_columns,
)
from rollout.errors import InvalidInput

_MARK = "<image>"  # verl's and LLaVA's
_NAMES_AN_IMAGE = re.compile(  # a URL, how each format's base64 begins, or a file's ending
    r"data:image/|https?://|file://|iVBORw0KGgo|/9j/|UklGR|R0lGOD|Qk[\w+/]{60}"
    r"|(?i:.*\.(png|jpe?g|jfif|webp|gif|bmp|tiff?|avif|heic)$)"
)
_PART = {"type": "image"}
_SOURCE_KEYS = ("bytes", "path", "image", "url")  # of `datasets`' images, and of a chat's parts
_COLUMNS = ("images", "image")
_LIKE_A_COLUMN = re.compile(
    r"(decoded_|input_)?(image|img|picture|photo)s?(_?\d+|_(path|url|file|name|byte|base64)s?|_data)?"
)
_ADVICE = "If it is only data for the reward, give its column a name such as `reference`"
_CONTAINER = re.compile(r"(\w+://)?[\w./:-]+(:\w[\w.-]*|@sha256:\w+|\.sif)")  # with a tag


class UnseenImages(InvalidInput):
    """A row has images that the model would not get."""


def _listed(cell: Any) -> list[Any]:
    if isinstance(cell, str) and cell.startswith("["):  # a list, as a CSV file holds it
        with contextlib.suppress(ValueError):
            cell = json.loads(cell)
    cell = cell.tolist() if getattr(cell, "dtype", None) == "object" else cell
    listed = cell if isinstance(cell, list | tuple) else [cell]
    gaps = float | None  # NaN is one
    return [x for x in listed if (x.strip() if isinstance(x, str) else not isinstance(x, gaps))]


def _is_image(entry: Any) -> bool:
    if isinstance(entry, str):
        return bool(_NAMES_AN_IMAGE.match(entry)) or (
            os.path.isfile(entry) and entry[-4:] != ".sif"
        )
    if isinstance(entry, Mapping):
        return any(entry.get(key) is not None for key in _SOURCE_KEYS)
    is_pixels = hasattr(entry, "getbands") or getattr(entry, "ndim", 0) > 1
    return is_pixels or isinstance(entry, bytes | bytearray | os.PathLike | list)


def _column_of_images(row: Mapping[str, Any], is_expected: bool) -> tuple[str | None, list[Any]]:
    """A container's name with its tag is data like any other, and so is a number."""

    def may_be_image(entry: Any) -> bool:
        return _is_image(entry) or (isinstance(entry, str) and not _CONTAINER.fullmatch(entry))

    keys = filter(None, (find_column(row, name) for name in _COLUMNS))
    columns = [(key, listed) for key in keys if (listed := _listed(row[key]))]
    for test in (_is_image, may_be_image):
        for key, listed in columns:
            if is_expected or any(map(test, listed)):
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


def _refuse_unseen(row: Mapping[str, Any], has_vision: bool, is_expected: bool) -> None:
    """Refuse a row whose images the model would not get. `is_expected`: it has a placeholder."""
    for key, cell in row.items():
        if not _LIKE_A_COLUMN.fullmatch(column_key(key)) or not (listed := _listed(cell)):
            continue
        if is_expected or any(map(_is_image, listed)):
            problem = (
                "only `images` or `image` is read" if has_vision else "the model has no vision"
            )
            raise UnseenImages(f"the column {key!r} holds images, but {problem}. {_ADVICE}")


def split_with_images(
    row: Any, prompt_key: str | None = None, has_vision: bool = True
) -> tuple[Prompt, Row, list[Any]]:
    """As `split_row`, and the images. Of their column, only paths stay among the data."""
    if not isinstance(row, Mapping):
        if not has_vision:
            return *split_row(row), []
        row, prompt_key = {"prompt": row}, None
    row = without_columns(row)
    key, messages = _messages_of(row, prompt_key)
    is_expected = _has_placeholder(messages)
    column, sources = _column_of_images(row, is_expected) if has_vision else (None, [])
    if column:
        other, rivals = _column_of_images(without_columns(row, [column]), False)
        rivals = list(filter(_is_image, rivals))
        if rivals and not set(map(_file_of, rivals)) <= set(map(_file_of, sources)):
            raise InvalidInput(f"it has images in both {column!r} and {other!r}: keep one column")
        if not all(isinstance(each, str) and len(each) < 1024 for each in sources):
            del row[column]
    if key and has_vision:
        row[key], sources = _with_placeholders(messages, sources)
    if not sources:
        _refuse_unseen(row, has_vision, is_expected)
    return *split_row(row, prompt_key, takes_placeholders=bool(sources)), sources


def _file_of(source: Any) -> bytes:
    if isinstance(source, Mapping):
        found = (source[key] for key in _SOURCE_KEYS if source.get(key) is not None)
        return _file_of(next(found, None))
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
        if not _is_image(text):
            raise UnseenImages(f"{text!r:.60} names no image. {_ADVICE}") from None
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
