"""What a user's project would hold: rewards, algorithms, an agent and a curriculum."""

import itertools
import os
import signal
import threading

import openai


def successor(sample, row):
    return sample.output_ids.count(row["answer"]) / len(sample.output_ids)


def constant(sample, row):
    return 1


def reinforce(x):
    return -x.centred_rewards * x.logprobs


CALLS = []


def breaks_once(x):
    """On the last rank only, in its second micro-batch."""
    CALLS.append(None)
    is_last_rank = int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1
    return reinforce(x) * (float("nan") if is_last_rank and len(CALLS) == 2 else 1)


def curriculum(progress):
    """It reacts to the run, so a second reading would give other rows."""
    while True:
        level = progress.state["level"] = progress.state.get("level", 0) + 1
        first = (level + round(100 * (progress.reward or 0))) % 8
        yield {"input_ids": [first, progress.step % 8], "answer": (first + 1) % 8, "level": level}


def stalling_curriculum(progress):
    yield from itertools.islice(curriculum(progress), 8)
    threading.Event().wait()


async def agent(url, row):
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"maxProperties": 0}}}]
    messages = [{"role": "user", "content": row["question"]}]
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none") as client:
        options = {"model": "m", "tools": tools, "parallel_tool_calls": False}
        reply = await client.chat.completions.create(
            messages=messages, tool_choice="required", **options
        )
        call = reply.choices[0].message
        messages += [call, {"role": "tool", "tool_call_id": call.tool_calls[0].id, "content": "1"}]
        reply = await client.chat.completions.create(
            messages=messages, tool_choice="none", max_tokens=2, **options
        )
    return len(reply.choices[0].message.content)


async def episode(conversation, row):
    await conversation.generate()
    await conversation.append([{"role": "tool", "content": "1"}])
    return (await conversation.generate()).output_ids[0] % 2


def kill_in_the_next_save():
    import torch

    def save(state, file, **options):
        real(state, file, **options)
        if state.get("next_step") == 4:
            os.kill(os.getpid(), signal.SIGKILL)

    real, torch.save = torch.save, save
