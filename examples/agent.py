"""An ordinary agent on OpenAI's client. configs/agent.yaml trains it unchanged."""

import json
import operator

import openai

OPERATIONS = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul}
NUMBER = {"type": "integer", "minimum": 0, "maximum": 99}
PAIR = {"properties": {"a": NUMBER, "b": NUMBER}, "required": ["a", "b"]}
PAIR |= {"type": "object", "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": x, "parameters": PAIR}} for x in OPERATIONS]
SYSTEM = "Call add, subtract or multiply. Then give the result."


async def solve(base_url, question):
    """The calculator's result, and the final reply."""
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]
    async with openai.AsyncOpenAI(base_url=base_url, api_key="none") as client:

        async def ask(**options):
            reply = await client.chat.completions.create(
                model="policy", messages=messages, tools=TOOLS, **options
            )
            return reply.choices[0].message

        message = await ask(tool_choice="required", parallel_tool_calls=False)
        if not message.tool_calls:  # it ran out of tokens
            return None, ""
        call = message.tool_calls[0]
        result = OPERATIONS[call.function.name](*json.loads(call.function.arguments).values())
        messages += [message, {"role": "tool", "tool_call_id": call.id, "content": str(result)}]
        return result, (await ask(tool_choice="none", max_tokens=12)).content or ""


async def scored(url, row):
    """Half the reward is for the right call, and half for reporting its result."""
    result, reply = await solve(f"{url}/v1", row["question"])
    return (result == row["answer"]) * (1 + (str(result) in reply)) / 2


def _rows(firsts):
    story = "A shop has {} apples and gets {} more. How many has it now?"
    return [{"question": story.format(a, b), "answer": a + b} for a in firsts for b in range(2, 10)]


def train():
    return _rows(range(15, 60))


def held_out():
    return _rows(range(11, 15))
