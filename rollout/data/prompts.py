"""The three forms of a prompt, and where a row of data keeps it."""

import ast
import contextlib
import copy
import json
import re
from collections import deque
from collections.abc import Container, Mapping
from typing import Any

from rollout.errors import InvalidInput, name_some
from rollout.protocol.generation import Chat
from rollout.protocol.validation import convert

Messages = list[dict[str, Any]]
Prompt = str | list[int] | Messages
Row = dict[str, Any]

PROMPT_KEYS = ("prompt", "messages", "input_ids")
_PART_TYPES = ("text", "input_text", "image", "image_url", "input_image", "input_audio", "file")


class SemicolonRow(dict[str, Any]):
    """A row of a table with semicolons, which spreadsheets write where 1.5 is spelled `1,5`."""


def without_columns(row: Mapping[str, Any], keys: Container[str] = ()) -> Row:
    kind = SemicolonRow if isinstance(row, SemicolonRow) else dict
    return kind((key, value) for key, value in row.items() if key not in keys)


def as_prompt(value: Any, field: str, takes_placeholders: bool = False) -> Prompt:
    """Check a text, token ids (a list, an array or a tensor) or chat messages."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, str | list | tuple):
        raise InvalidInput(f"{field} must be a text, messages or token ids, not {value!r:.60}")
    if not value:
        raise InvalidInput(f"{field} is empty")
    if isinstance(value, str):
        return value
    if not isinstance(value[0], Mapping):
        return convert(value, list[int], field)
    return as_messages(value, field, [""] if takes_placeholders else None)


def as_messages(value: Any, field: str, images: list[str] | None = None) -> Messages:
    """Checked messages without nulls. Each one's content is a text, or a list of parts.

    They may hold images only if there is a list of `images` to collect their sources in. If
    that list has some already, a bare part of the type `image` stands for one of those.
    """
    if not value:
        raise InvalidInput(f"{field} is empty")
    # Parquet gives every message the keys of all, as nulls, which templates take for values.
    messages = convert(value, Messages, field)
    messages = [{k: v for k, v in each.items() if v is not None} for each in messages]
    for index, message in enumerate(messages):
        if not isinstance(message.get("role"), str):
            raise InvalidInput(f"{field}[{index}] has no role")
        if message["role"] == "tool" and not _is_content(message.get("content", "")):
            message["content"] = json.dumps(message["content"], ensure_ascii=False, default=str)
        if "content" not in message and message["role"] not in ("assistant", "tool"):
            raise InvalidInput(f"{field}[{index}] has no content")
        message["content"] = _content(
            message.get("content", ""), f"{field}[{index}].content", images
        )
    return messages


def _is_content(value: Any) -> bool:
    """Whether it is a text or a list of parts, and not a tool's own JSON."""
    if not isinstance(value, list) or not value:
        return isinstance(value, str)
    return all(isinstance(part, dict) and part.get("type") in _PART_TYPES for part in value)


def _content(content: Any, field: str, images: list[str] | None) -> Any:
    if isinstance(content, str):
        return content
    parts = convert(content, list[dict[str, Any]], field)
    checked = []
    for part in parts:
        if images is not None and part.get("type") == "image_url":
            source = convert(part.get("image_url"), dict[str, Any], field).get("url")
            images.append(convert(source, str, field))
            checked.append({"type": "image"})
        elif images and part == {"type": "image"}:
            checked.append(part)
        elif part.get("type") in ("text", "input_text") and isinstance(part.get("text"), str):
            checked.append({"type": "text", "text": part["text"]})
        else:
            raise InvalidInput(
                f"{field}: only text parts are supported, and images if the model has vision"
            )
    return checked or ""


def listed_prompts(value: Any) -> list[Any]:
    """One prompt or row, or many. A message has a role, and a row has a prompt."""
    value = value.tolist() if hasattr(value, "tolist") else value
    listed = [value] if isinstance(value, str | Mapping) else list(value)
    first = listed[0] if listed else None
    is_row = isinstance(first, Mapping) and any(find_column(first, key) for key in PROMPT_KEYS)
    is_message = isinstance(first, Mapping) and (
        not is_row or ("content" in first and "role" in first)
    )
    return [listed] if is_message or isinstance(first, int) else listed


def as_prompts(value: Any) -> list[Prompt]:
    return [
        as_prompt(each, f"prompts[{index}]") for index, each in enumerate(listed_prompts(value))
    ]


def column_key(key: object) -> str:
    """Column names match whatever their case and spacing."""
    return str(key).strip().casefold().replace(" ", "_").replace("-", "_")


def find_column(row: Mapping[str, Any], name: str) -> str | None:
    return (
        name if name in row else next((k for k in row if column_key(k) == column_key(name)), None)
    )


def split_row(
    row: Any, prompt_key: str | None = None, takes_placeholders: bool = False
) -> tuple[Prompt, Row]:
    """A row's prompt, and its other columns. A bare prompt is a row with no others."""
    if not isinstance(row, Mapping):
        return as_prompt(row, "the prompt"), {}
    wanted = [prompt_key] if prompt_key else list(PROMPT_KEYS)
    present = [key for name in wanted if (key := find_column(row, name)) is not None]
    if not present:
        raise InvalidInput(
            f"it has no {' or '.join(wanted)}, only {name_some(list(row), 10) or 'nothing'}: "
            "name the column with prompt_key"
        )
    filled = [key for key in present if not _is_blank(row[key])]
    if not filled:
        raise InvalidInput(f"{present[0]} is empty")
    if len(filled) > 1:
        raise InvalidInput(f"it has both {' and '.join(filled)}: choose one with prompt_key")
    others = without_columns(row, present)
    return as_prompt(row[filled[0]], filled[0], takes_placeholders), others


def for_template(
    prompt: Prompt, row: Row, variables: dict[str, Any] | None, is_from_arrow: bool
) -> str | list[int] | Chat:
    """Messages with the row's `tools`, and its `chat_template_kwargs` over `variables`."""
    if isinstance(prompt, str) or isinstance(prompt[0], int):
        return prompt
    if is_from_arrow:
        prompt, row = _without_nulls(prompt), _without_nulls(row)
    own = _parsed(_cell(row, "chat_template_kwargs"), "chat_template_kwargs") or {}
    return Chat(
        convert(prompt, Messages),
        _tools(_cell(row, "tools")),
        (variables or {}) | convert(own, dict[str, Any], "chat_template_kwargs"),
    )


def _cell(row: Row, name: str) -> Any:
    value: Any = None if (key := find_column(row, name)) is None else row[key]
    if _is_blank(value) or isinstance(value, float):  # pandas writes a gap as NaN
        return None
    return value.tolist() if hasattr(value, "tolist") else value


def _parsed(value: Any, name: str) -> Any:
    """Tables store an object, or a list of them, as JSON text."""
    is_json = isinstance(value, str) and re.match(r"\s*(\[\s*)?\"?\{", value)
    return parse_literal(value, name) if is_json else value


def _tools(value: Any) -> list[dict[str, Any]]:
    value = _parsed(value, "tools")
    listed = value if isinstance(value, list | tuple) else [value]
    tools = [_parsed(each, "tools") for each in listed]
    if not any(isinstance(each, Mapping) or callable(each) for each in tools):
        return []  # it is data for the reward, such as a list of names
    return _without_null_properties(convert(tools, list[dict[str, Any]], "tools"))


def _without_null_properties(value: Any, key: str = "") -> Any:
    """No schema has them. Rows that were once in an Arrow table have those of all other rows."""
    if isinstance(value, dict):
        kept = ((k, v) for k, v in value.items() if v is not None or key != "properties")
        return {k: _without_null_properties(v, k) for k, v in kept}
    return list(map(_without_null_properties, value)) if isinstance(value, list) else value


def parse_literal(text: str, field: str) -> Any:
    """A list or an object, as JSON or as pandas prints it."""
    for parse in (json.loads, lambda each: ast.literal_eval(each.replace("}\n {", "}, {"))):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text.strip())  # NumPy prints no commas between objects
    raise InvalidInput(f"{field} is not valid JSON")


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object in a column the keys of all, as nulls. Templates would print them."""
    if isinstance(value, Mapping):
        return {k: _without_nulls(v) for k, v in value.items() if v is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def copy_of(value: Any) -> Any:
    """A row for a user's code to change as it likes. Objects such as clients stay shared."""
    if isinstance(value, dict | list):
        copied: Any = copy.copy(value)
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            copied[key] = copy_of(each)
        return copied
    if type(value) is tuple:
        return tuple(map(copy_of, value))
    is_data = isinstance(value, set | deque | bytearray) or hasattr(value, "tolist")
    return copy.deepcopy(value) if is_data else value


def without_surrogates(value: Any) -> Any:
    """A tool's output may hold half of a surrogate pair, which no encoding can carry."""
    if isinstance(value, str):
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if isinstance(value, dict):
        return {without_surrogates(key): without_surrogates(x) for key, x in value.items()}
    return list(map(without_surrogates, value)) if isinstance(value, list | tuple) else value


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())
