"""Tasks with verifiable answers for grpo.py."""

import itertools
import json
import operator
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

INSTRUCTION = "\nThink step by step, and end with the answer after ####."


@dataclass
class Task:
    train: list[dict]
    held_out: list[dict]
    reward: Callable | str | None
    sampling: dict = field(default_factory=dict)


def _split(rows, config):
    random.Random(0).shuffle(rows)
    return rows[config.held_out :], rows[: config.held_out]


def successor(config):
    """Repeat the token that follows the prompt's first one in the vocabulary. No tokenizer."""
    size = config.model["vocab_size"]
    prompts = itertools.product(range(size), repeat=3)
    rows = [{"input_ids": list(ids), "answer": (ids[0] + 1) % size} for ids in prompts]

    def reward(sample, row):
        return sample.output_ids.count(row["answer"]) / len(sample.output_ids)

    return Task(*_split(rows, config), reward, {"ignore_eos": True})


def arithmetic(config):
    """Small sums and differences. The last number on the line must be the result."""
    rows = [
        {"prompt": f"Math fact: {a} {sign} {b} =", "answer": a + b if sign == "+" else a - b}
        for a, b, sign in itertools.product(range(1, 41), range(1, 13), "+-")
        if sign == "+" or a >= b
    ]
    return Task(*_split(rows, config), "numeric", {"stop": "\n"})


def agent(config):
    """Word problems for the agent of agent.py. Half the reward is for the right call, and half
    for then naming its result.
    """
    from agent import solve

    stories = {
        "A shop has {} apples and gets {} more. How many has it now?": operator.add,
        "A shop has {} apples and sells {}. How many are left?": operator.sub,
        "A shop has {} boxes with {} apples in each. How many apples is that?": operator.mul,
    }
    rows = [
        {"question": story.format(a, b), "answer": operation(a, b)}
        for story, operation in stories.items()
        for a, b in itertools.product(range(11, 60), range(2, 10))
    ]

    async def episode(conversation, row):
        result, reply = await solve(f"{conversation.url}/v1", row["question"])
        return (result == row["answer"]) * (1 + (str(result) in reply)) / 2

    # Its call is written under a grammar, which the trainer does not apply.
    return Task(*_split(rows, config), None, {"episode": episode, "unmasked_logprobs": True})


def files(config):
    """JSONL as GSM8K has it: a `question`, and an `answer` that ends with `#### NUMBER`."""

    def read(path):
        rows = map(json.loads, filter(str.strip, Path(path).read_text("utf-8-sig").split("\n")))
        return [
            {
                "messages": [{"role": "user", "content": row["question"] + INSTRUCTION}],
                "answer": row["answer"],
            }
            for row in rows
        ]

    held_out = read(config.held_out_file)[: config.held_out] if config.held_out_file else []
    return Task(read(config.train_file), held_out, "numeric")


def load_task(config):
    tasks = {"successor": successor, "arithmetic": arithmetic, "agent": agent, "files": files}
    return tasks[config.task](config)
