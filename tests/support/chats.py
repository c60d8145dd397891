"""Messages and tools for the tests of chat, and a way to dictate the model's reply."""

import importlib.util
from pathlib import Path

from tests.support.models import END_TURN, encode

TEMPLATES = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
ASK = [{"role": "user", "content": "weather?"}]
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "東京"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": CITY}}
    for name in ("weather", "time")
]


def chat(api, extra=None, **options):
    return api.chat.completions.create(model="any", **{"messages": ASK} | options, extra_body=extra)


def saying(text):
    return {
        "custom_logit_processor": "recite",
        "custom_params": {"script": [*encode(text), END_TURN]},
    }


def said(role, content, **more):
    return {"role": role, "content": content} | more
