"""The typed call that every chat dialect makes, and its way to a server's `PromptCall`."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from rollout.dialects.chat.forcing import json_list_schema, own_format_grammar
from rollout.dialects.chat.prompt import ChatPrompt
from rollout.dialects.chat.reading import ChatStyle, Delta, ReplyReader, style_of
from rollout.dialects.chat.strict import StrictSchema
from rollout.dialects.common import Endpoint, finish_reason, prompt_call
from rollout.errors import InvalidInput
from rollout.protocol.generation import PromptCall, SampleResult
from rollout.text.detokenizer import Vocabulary
from rollout.text.parsers import opens_reasoning


@dataclass
class ChatReader:
    """Reads each sample of a call with its own copy of one `ReplyReader`."""

    vocabulary: Vocabulary
    fresh: ReplyReader
    readers: dict[int, ReplyReader] = field(default_factory=dict)  # by sample

    def read(self, result: SampleResult) -> Delta:
        request = result.request
        if result.index not in self.readers:
            self.readers[result.index] = dataclasses.replace(self.fresh)
        if grammar := request.grammar:
            is_open = grammar.follows_reasoning
        else:
            is_open = opens_reasoning(self.vocabulary, request.prompt)
        reader = self.readers[result.index]
        return reader.read(result.text or "", finish_reason(result), is_open, bool(grammar))


@dataclass(frozen=True)
class ChatCall:
    prompt: ChatPrompt
    # Only the parameters that the caller set, under the names of `SamplingParams`. A server or a
    # stream fills in the others.
    sampling: dict[str, Any]
    model: str
    is_streamed: bool
    strict_tools: tuple[str, ...] = ()  # for dialects whose `strict` is not shown in the prompt
    separates_reasoning: bool = True
    streams_reasoning: bool = True
    input_ids: list[int] | None = None  # the prompt, in place of the rendered messages
    processor: str | None = None
    top_logprobs: int | None = None  # for an address: show the tokens, with so many alternatives

    def prepare(self, style: ChatStyle) -> tuple[dict[str, Any], ReplyReader]:
        """Return `sampling` with what tools and reasoning need, and the reader for the reply."""
        prompt, sampling = self.prompt, dict(self.sampling)
        prompt.check_thinking_budget(sampling["max_new_tokens"])
        functions = prompt.functions()
        reader = ReplyReader(
            style,
            parser=None,
            tools={function.name: function.parameters for function in functions},
            separates_reasoning=self.separates_reasoning,
            streams_reasoning=self.streams_reasoning,
            allows_several_calls=prompt.parallel_tool_calls,
        )
        if prompt.tool_choice not in ("none", "auto"):
            if not functions:
                raise InvalidInput("tool_choice: it demands a tool that is not among the tools")
            if any(map(sampling.get, ("json_schema", "regex", "ebnf"))):
                raise InvalidInput("tool_choice demands a call, so it excludes response_format")
            several = prompt.parallel_tool_calls and prompt.tool_choice == "required"
            parser, marks = style.tool_parser, style.call_marks
            if grammar := parser and own_format_grammar(functions, several, parser, marks):
                sampling |= {"ebnf": grammar, "skip_special_tokens": False}
                reader.parser = parser
            else:
                sampling["json_schema"] = json_list_schema(functions, several)
                reader.parser = "json"
        elif functions:
            if style.tool_parser is None:
                raise InvalidInput(
                    "tools: start the server with --tool-call-parser, or set tool_choice"
                )
            sampling.setdefault("skip_special_tokens", False)  # some models mark calls with one
            reader.parser = style.tool_parser
            reader.strict = {
                function.name: StrictSchema(function.name, function.parameters or {})
                for function in functions
                if function.strict or function.name in self.strict_tools
            }
        if style.has_special_marks:
            sampling.setdefault("skip_special_tokens", False)
        return sampling, reader

    def for_server(self, endpoint: Endpoint) -> tuple[PromptCall, ChatReader]:
        if (vocabulary := endpoint.vocabulary) is None:
            raise InvalidInput("messages: the server was started with --skip-tokenizer-init")
        sampling, reader = self.prepare(style_of(endpoint.settings, vocabulary))
        sampling = endpoint.sampling_defaults | sampling
        call = prompt_call(sampling, self.model, self.is_streamed, self.processor, endpoint)
        prompt = self.prompt.to_chat() if self.input_ids is None else self.input_ids
        return replace(call, prompt=prompt), ChatReader(vocabulary, reader)
