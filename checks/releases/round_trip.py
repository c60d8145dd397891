"""A chat through a real server and OpenAI's client: a dictated reply, and the turn after it."""

import contextlib
import json
import subprocess
import sys

import openai

from checks.releases.facts import ARGUMENTS, THOUGHT
from checks.releases.folders import byte_tokenizer, template_of

QUESTION = {"role": "user", "content": "What is the weather in Oslo?"}
_CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
_WEATHER = {"name": "weather", "description": "Today's weather.", "parameters": _CITY}
TOOLS = [{"type": "function", "function": _WEATHER}]


def recite(logits, tokens, params):
    """A logit processor that makes the model say `script`, and then its first token again."""
    script = params["script"]
    logits[script[(len(tokens) - params["prompt_length"]) % len(script)]] += 1000


@contextlib.contextmanager
def _serving(folder, *flags):
    command = [sys.executable, "-m", "rollout", "serve", "--model-path", str(folder), "--port=0"]
    command += ["--max-total-tokens=8192", "--log-level=error", "--sampling-defaults=openai"]
    command += [f"--logit-processors=recite={__name__}:recite", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().split()[-1]
            with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as api:
                yield api
        finally:
            server.terminate()


def _as_the_template_takes(message, chat):
    """What a caller of transformers would pass for the reply."""
    own = {"role": "assistant", "content": message.content or ""}
    if chat.reasoning_parser:
        own["thinking" if chat.reasoning_parser == "gpt-oss" else "reasoning_content"] = THOUGHT
    if message.tool_calls:
        arguments = ARGUMENTS if "deepseek" in chat.template else json.loads(ARGUMENTS)
        function = {"name": "weather", "arguments": arguments}
        own["tool_calls"] = [
            {"id": message.tool_calls[0].id, "type": "function", "function": function}
        ]
    return own


def check_round_trip(chat, folder):
    tokenizer, template, tools = byte_tokenizer(chat), template_of(chat), None
    flags = [f"--reasoning-parser={chat.reasoning_parser}"] * bool(chat.reasoning_parser)
    if chat.tool_parser:
        tools, flags = TOOLS, [*flags, f"--tool-call-parser={chat.tool_parser}"]
    if not chat.shows_tools:
        template = "{{ tools | tojson if tools }}" + template
        (folder / "with_tools.jinja").write_text(template)
        flags.append(f"--chat-template={folder / 'with_tools.jinja'}")
    script = tokenizer.encode(chat.reply, add_special_tokens=False)

    def ask(api, sent, expected):
        text = tokenizer.apply_chat_template(
            expected, tools, None, template, True, tokenize=False, **chat.variables
        )
        prompt = tokenizer.encode(text, add_special_tokens=False)
        extra = {"custom_logit_processor": "recite", "return_token_ids": True}
        extra["custom_params"] = {"script": script, "prompt_length": len(prompt)}
        reply = api.chat.completions.create(
            model="any",
            messages=sent,
            tools=tools or openai.omit,
            max_tokens=len(script) + 5,
            extra_body=extra | {"chat_template_kwargs": chat.variables},
        )
        assert tokenizer.decode(reply.prompt_token_ids) == text, "the prompt is not transformers'"
        assert reply.prompt_token_ids == prompt, "the prompt has other tokens"
        assert reply.usage.completion_tokens == len(script), "the end token did not end the reply"
        return reply.choices[0].message, text

    with _serving(folder, *flags) as api:
        message, _ = ask(api, [QUESTION], [QUESTION])
        following = QUESTION
        if tools:
            (call,) = message.tool_calls
            assert (call.function.name, call.function.arguments) == ("weather", ARGUMENTS), call
            following = {"role": "tool", "tool_call_id": call.id, "content": "Sunny."}
        assert (message.content or "") == ("" if tools else "Sunny."), message
        reasoning = getattr(message, "reasoning_content", None)
        assert reasoning == (THOUGHT if chat.reasoning_parser else None), message
        sent = [QUESTION, message.model_dump(exclude_none=True), following]
        _, text = ask(api, sent, [QUESTION, _as_the_template_takes(message, chat), following])
        assert (THOUGHT in text) == (bool(reasoning) and chat.keeps_reasoning), "the reasoning"
