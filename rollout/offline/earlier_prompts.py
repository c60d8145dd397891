"""The migration for a killed run of an earlier release, which goes on with the prompts that it had.

Its file holds only a digest of all prompts. So the input is read as each release read it, until
the digest matches.
"""

import functools
from typing import Any

from msgspec.structs import replace

from rollout.data.files.reader import Entry
from rollout.data.images import UnseenImages, as_base64
from rollout.data.pipeline import PromptEncoder, ReadRow, RowReader, RowRules
from rollout.data.prompts import as_messages, for_template, split_row
from rollout.data.scoring import Scorer
from rollout.errors import InvalidInput
from rollout.offline.samplers import Sampler
from rollout.protocol.generation import Chat


class _IgnoringImages(RowReader):
    """c86b7c2 sampled a row without the images that the model could not get."""

    def _split(self, entry: Entry, has_vision: bool) -> ReadRow:
        try:
            row = super()._split(entry, has_vision)
            return ReadRow(row.prompt, row.data, as_base64(row.images))
        except UnseenImages:
            prompt, data = split_row(entry.value, self.rules.prompt_key)
            variables = self.rules.template_variables
            return ReadRow(for_template(prompt, data, variables, entry.is_from_arrow), data)


class _IgnoringTools:
    """c86b7c2 let a template drop tools and calls. Without them, such a chat has the same ids."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self.tokenize = sampler.tokenize

    async def tokenize_many(self, prompts: list[str | Chat]) -> list[list[int] | InvalidInput]:
        found = await self._sampler.tokenize_many(prompts)
        for place, chat in enumerate(prompts):
            if isinstance(chat, Chat) and isinstance(found[place], InvalidInput):
                fewer: list[str | Chat] = [
                    replace(
                        chat, tools=tools, messages=[_with_calls(x, calls) for x in chat.messages]
                    )
                    for calls in (None, 1, 0)
                    for tools in (chat.tools, [])
                ]
                encoded = await self._sampler.tokenize_many(fewer)
                found[place] = next((ids for ids in encoded if isinstance(ids, list)), found[place])
        return found


def _with_calls(message: dict[str, Any], most: int | None) -> dict[str, Any]:
    rest = {
        key: each for key, each in message.items() if key not in ("tool_calls", "function_call")
    }
    calls = message.get("tool_calls", [])[:most]
    return rest | {"tool_calls": calls} if calls else rest


class _MessagesAlone(RowReader):
    """71a87a8 read no images and no tools, and gave the template the messages unchanged."""

    def __init__(self, rules: RowRules, scorer: Scorer | None, tokenizer: Any) -> None:
        super().__init__(rules, scorer)
        self._source = tokenizer

    @functools.cached_property
    def _tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        name, revision = self._source.name, self._source.revision
        return AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)

    def _split(self, entry: Entry, has_vision: bool) -> ReadRow:
        prompt: Any
        prompt, data = split_row(entry.value, self.rules.prompt_key)
        if not isinstance(prompt[0], dict):
            return ReadRow(prompt, data)
        for message in (messages := as_messages(prompt, "messages")):
            text = message["content"]
            text = text if isinstance(text, str) else "".join(part["text"] for part in text)
            message["content"] = [{"type": "text", "text": text}] if has_vision else text
        try:
            options = {"add_generation_prompt": True, "return_dict": False}
            return ReadRow(self._tokenizer.apply_chat_template(messages, **options), data)
        except Exception as error:  # templates raise what they like
            raise InvalidInput(str(error)) from None


def earlier_readings(
    rules: RowRules, scorer: Scorer | None, sampler: Sampler
) -> list[tuple[RowReader, PromptEncoder]]:
    """The first also gives today's prompts, for rows that are valid today."""
    return [
        (_IgnoringImages(rules, scorer), _IgnoringTools(sampler)),
        (_MessagesAlone(rules, scorer, sampler.served.tokenizer), sampler),
    ]
