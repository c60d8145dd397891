"""What vLLM adds to OpenAI's bodies and replies."""

import json
from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from rollout.dialects.common import Endpoint
from rollout.errors import InvalidInput
from rollout.protocol.generation import SampleResult
from rollout.protocol.messages import Token
from rollout.protocol.validation import convert


class StructuredOutputs(Struct, forbid_unknown_fields=True):
    json: str | dict[str, Any] | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    disable_any_whitespace: bool = False  # our JSON never has free whitespace

    def as_sampling(self) -> dict[str, Any]:
        choices = " | ".join(json.dumps(each, ensure_ascii=False) for each in self.choice or ())
        given = [
            ("json_schema", json.dumps(self.json) if isinstance(self.json, dict) else self.json),
            ("json_schema", self.json_object and '{"type": "object"}'),
            ("regex", self.regex),
            ("ebnf", choices and f"%llguidance {{}}\nstart: {choices}"),
            ("ebnf", self.grammar),
        ]
        if len(chosen := [pair for pair in given if pair[1]]) != 1:
            raise InvalidInput("structured_outputs: give one kind of constraint")
        return dict(chosen)


def respelt(fields: dict[str, Any]) -> dict[str, Any]:
    """The same fields, with vLLM's own names for sampling parameters replaced by ours."""
    fields, ours = dict(fields), dict[str, Any]()
    if (structured := fields.pop("structured_outputs", None)) is not None:
        ours |= convert(structured, StructuredOutputs, "structured_outputs").as_sampling()
    if (keeps_stop := fields.pop("include_stop_str_in_output", None)) is not None:
        ours["no_stop_trim"] = convert(keeps_stop, bool, "include_stop_str_in_output")
    if fields.get("top_k") == 0:
        fields["top_k"] = -1
    for name, value in ours.items():
        if fields.get(name) not in (None, value):
            raise InvalidInput(f"{name} is also given under vLLM's name, and differs: give one")
    return fields | ours


def require_known_model(model: str, endpoint: Endpoint) -> None:
    """vLLM's clients name an adapter this way, and must not get the base model in its place."""
    served = endpoint.settings.served_model_name or endpoint.settings.model_path
    if model and model != served and not endpoint.adapter_named_by(model):
        raise InvalidInput(f"model: {model[:200]!r} is neither {served!r} nor a loaded adapter")


def spelt_as_id(token: int) -> str:
    return f"token_id:{token}"


def ranked(token: Token, count: int) -> dict[int, tuple[float, int]]:
    """By id, the log-probability and rank of this token and then of the `count` best.

    A token that is not among those has a rank just after them, since its own is not known.
    """
    best = token.top_logprobs()[:count]
    others = {other: (value, rank) for rank, (value, other) in enumerate(best, 1)}
    return {token.id: (token.logprob, len(best) + 1)} | others


def prompt_logprobs(result: SampleResult, count: int, endpoint: Endpoint) -> Iterator[Any]:
    """An entry for each token of the prompt, of which the first is null."""
    text_of = endpoint.vocabulary.text_of if endpoint.vocabulary else lambda _: None
    for token in result.scored_prompt:
        yield (
            None
            if token.logprob is None
            else {
                str(other): {"logprob": value, "rank": rank, "decoded_token": text_of(other)}
                for other, (value, rank) in ranked(token, count).items()
            }
        )
