"""Check users' data against msgspec types, with errors that lead with the field's name."""

import re
from typing import Any, TypeVar

import msgspec

from rollout.errors import InvalidInput

Kind = TypeVar("Kind")


def _explain(error: Exception, within: str) -> InvalidInput:
    problem = str(error)
    path = ""
    if located := re.fullmatch(r"(.*) - at (?:`key` in )?`\$(.*)`", problem, re.DOTALL):
        problem, path = located.groups()
    field = (within + path).lstrip(".")
    return InvalidInput(f"{field}: {problem}" if field else problem)


def convert(data: Any, kind: type[Kind], within: str = "", strict: bool = True) -> Kind:
    try:
        return msgspec.convert(data, kind, strict=strict, str_keys=True)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise _explain(error, within) from None


def parse_json(text: bytes | str, what: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InvalidInput(f"{what} is not valid JSON: {error}") from None


def refuse_fields(fields: dict[str, Any], names: tuple[str, ...]) -> None:
    """Refuse any of `names` that is set, since ignoring it would change the answer."""
    for name in names:
        value = fields.get(name)
        if any(value) if isinstance(value, list) else value:
            raise InvalidInput(f"{name} is not supported")


def without_nulls(fields: dict[str, Any], keep: tuple[str, ...] = ()) -> dict[str, Any]:
    """Clients send null for a field's default."""
    return {name: value for name, value in fields.items() if value is not None or name in keep}


class ContextFull(InvalidInput):
    """Agents know this error by its code or its words, and shorten their history."""

    def __init__(self, tokens: int, most: int, cause: str, message: str | None = None) -> None:
        self.as_agents_know_it = (
            f"prompt is too long: {tokens} tokens > {most} maximum. "
            f"This model's maximum context length is {most} tokens ({cause})"
        )
        super().__init__(message or self.as_agents_know_it)

    def __reduce__(self) -> tuple[Any, ...]:
        return InvalidInput, self.args  # for errors that a worker process hands back
