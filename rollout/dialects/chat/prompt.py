"""The fields of a chat that decide its prompt and its tools. `/tokenize` reads them too."""

import math
from itertools import product
from typing import Any, Literal

import msgspec
from msgspec import Struct

from rollout.data.prompts import Messages
from rollout.errors import InvalidInput
from rollout.protocol.generation import Chat
from rollout.protocol.validation import convert

Effort = str | float


class Function(Struct, omit_defaults=True):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Struct):
    function: Function


ToolChoice = Literal["none", "auto", "required"] | Tool


class Thinking(Struct):
    type: str | None = None  # `disabled`, or a way of being on
    enabled: bool | None = None
    effort: Effort | None = None
    budget_tokens: int | None = None
    max_tokens: int | None = None  # OpenRouter's name for the budget


class NamedSchema(Struct):
    schema: dict[str, Any] = {}


class ResponseFormat(Struct, frozen=True):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None
    schema: dict[str, Any] | None = None  # in place of `json_schema`

    def as_json_schema(self, field: str) -> str | None:
        if self.type != "json_schema":
            return '{"type": "object"}' if self.type == "json_object" else None
        if (schema := self.json_schema.schema if self.json_schema else self.schema) is None:
            raise InvalidInput(f"{field}.json_schema is missing")
        return msgspec.json.encode(schema).decode()


class ChatPrompt(Struct, kw_only=True):
    messages: Messages | None = None
    tools: list[dict[str, Any]] = []  # as they were sent, since templates print all their keys
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    reasoning_effort: Effort | None = None
    reasoning: Thinking | None = None
    thinking: Thinking | None = None

    def check_thinking_budget(self, max_tokens: object) -> None:
        """Nothing ends the reasoning early, so a budget must leave it all but the last token."""
        least = max_tokens - 1 if isinstance(max_tokens, int) else math.inf
        for field, name in product(("reasoning", "thinking"), ("budget_tokens", "max_tokens")):
            budget = getattr(getattr(self, field), name, None)
            if budget is not None and budget < least:
                raise InvalidInput(
                    f"{field}.{name}: a budget below the reply's max_tokens - 1 is not supported. "
                    'Leave it out, as in {"type": "adaptive"}'
                )

    def functions(self) -> list[Function]:
        """Return the functions that the model may call."""
        return [tool.function for tool in convert(self._offered(), list[Tool], "tools")]

    def _offered(self) -> list[dict[str, Any]]:
        if not isinstance(choice := self.tool_choice, Tool):
            return [] if choice == "none" else self.tools
        pairs = zip(self.tools, convert(self.tools, list[Tool], "tools"), strict=True)
        return [sent for sent, tool in pairs if tool.function.name == choice.function.name]

    def _variables(self) -> dict[str, Any]:
        """Templates have three names for whether and how hard the model thinks."""
        effort = self.reasoning_effort
        thinks = None
        for given in filter(None, (self.reasoning, self.thinking)):
            effort = effort if given.effort is None else given.effort
            thinks = given.enabled if given.type is None else given.type != "disabled"
        found: dict[str, Any] = {}
        if effort is not None:
            found["reasoning_effort"] = effort
            thinks = effort not in ("none", "off") if thinks is None else thinks
        if thinks is not None:
            found |= {"thinking": thinks, "enable_thinking": thinks}
        return found | self.chat_template_kwargs

    def to_chat(self) -> Chat:
        if self.messages is None:
            raise InvalidInput("messages is missing")
        is_open = (
            self.continue_final_message
            and self.messages[-1:]
            and self.messages[-1].get("role") == "assistant"
        )
        ending: Any = (
            "continued" if is_open else "new_turn" if self.add_generation_prompt else "closed"
        )
        return Chat(self.messages, self._offered(), self._variables(), ending=ending)
