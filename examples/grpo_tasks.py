"""Tasks with verifiable answers for grpo.py."""

import itertools
import json
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

INSTRUCTION = "\nThink step by step, and end with the answer after ####."


@dataclass
class Task:
    train: list[dict]
    held_out: list[dict]
    reward: Callable | str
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
    return {"successor": successor, "arithmetic": arithmetic, "files": files}[config.task](config)
