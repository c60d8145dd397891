"""The migration for `configs/grpo-*.yaml`, which the example trainer of earlier releases read.

Such a file names a `task` in place of its inputs. The task's rows are written into the run's
folder, in the order that they had, so a run that the example began goes on with the same prompts.
"""

import itertools
import json
import operator
import os
import random
import shlex
from pathlib import Path
from typing import Any

from rollout.data.sample import Sample
from rollout.errors import InvalidInput
from rollout.runtime.plugins import load_function

Rows = list[dict[str, Any]]

_DEFAULTS = {
    **{"dtype": "float32", "max_staleness": 2, "zero_stage": 3, "save_every": 0, "eval_every": 0},
    **{"algorithm": "dapo", "dynamic_sampling": False, "overlong_share": 0, "warmup_steps": 0},
    "colocated": False,
}
_INSTRUCTION = "\nThink step by step, and end with the answer after ####."
_STORIES = {
    "A shop has {} apples and gets {} more. How many has it now?": operator.add,
    "A shop has {} apples and sells {}. How many are left?": operator.sub,
    "A shop has {} boxes with {} apples in each. How many apples is that?": operator.mul,
}


def successor_reward(sample: Sample, row: dict[str, Any]) -> float:
    return sample.output_ids.count(row["answer"]) / len(sample.output_ids)


async def calculator_agent(url: str, row: dict[str, Any]) -> float:
    result, reply = await load_function("examples/agent.py:solve", "task")(
        f"{url}/v1", row["question"]
    )
    return (result == row["answer"]) * (1 + (str(result) in reply)) / 2


def _made_rows(task: str, model: Any) -> tuple[Rows, dict[str, Any]]:
    """A task's rows, and its settings."""
    rows: Rows
    if task == "successor":
        size = model["vocab_size"]
        prompts = itertools.product(range(size), repeat=3)
        rows = [{"input_ids": list(ids), "answer": (ids[0] + 1) % size} for ids in prompts]
        return rows, {"reward": [f"{__name__}:successor_reward"], "ignore_eos": True}
    if task == "arithmetic":
        rows = [
            {"prompt": f"Math fact: {a} {sign} {b} =", "answer": a + b if sign == "+" else a - b}
            for a, b, sign in itertools.product(range(1, 41), range(1, 13), "+-")
            if sign == "+" or a >= b
        ]
        return rows, {"reward": ["numeric"], "stop": ["\n"]}
    if task != "agent":
        raise InvalidInput(f"task {task!r} must be successor, arithmetic, agent or files")
    rows = [
        {"question": story.format(a, b), "answer": operation(a, b)}
        for story, operation in _STORIES.items()
        for a, b in itertools.product(range(11, 60), range(2, 10))
    ]
    return rows, {"agent": f"{__name__}:calculator_agent", "chat_template": "examples/agent.jinja"}


def _gsm8k_rows(path: str) -> Rows:
    lines = filter(str.strip, Path(path).read_text("utf-8-sig").split("\n"))
    return [
        {
            "messages": [{"role": "user", "content": x["question"] + _INSTRUCTION}],
            "answer": x["answer"],
        }
        for x in map(json.loads, lines)
    ]


def _write(path: Path, values: Rows) -> str:
    """Every rank writes the same file, so each renames a copy of its own."""
    path.parent.mkdir(parents=True, exist_ok=True)
    (own := path.with_name(f".{path.name}.{os.getpid()}")).write_text(
        "\n".join(map(json.dumps, values))
    )
    if path.exists() and path.read_bytes() == own.read_bytes():
        own.unlink()  # another rank may be reading it
    else:
        own.replace(path)
    return str(path)


def _migrated(old: dict[str, Any]) -> dict[str, Any]:
    folder, task, model = Path(old["output"]), old.pop("task"), old.pop("model")
    held_out, files = (
        old.pop("held_out", 256),
        [old.pop(k, None) for k in ("train_file", "held_out_file")],
    )
    if task == "files":
        train, evaluated = (_gsm8k_rows(path) if path else [] for path in files)
        new = {"reward": ["numeric"]}
    else:
        evaluated, new = _made_rows(task, model)
        random.Random(0).shuffle(evaluated)
        train = evaluated[held_out:]
    found: dict[str, Any] = new | {"input": _write(folder / "rows" / "train.jsonl", train)}
    if evaluated[:held_out]:
        found["eval_input"] = _write(folder / "rows" / "held_out.jsonl", evaluated[:held_out])
    if isinstance(model, dict):
        model = os.path.dirname(_write(folder / "random" / "config.json", [model]))
        found |= {"random_weights": True, "skip_tokenizer_init": True}
    if board := old.pop("wandb", None):
        found |= {"wandb": True} | ({"wandb_options": board} if isinstance(board, dict) else {})
    flags = old.pop("server_flags", [])
    if old.get("servers"):
        found.pop("chat_template", None)
    else:
        found["server_flags"] = flags if isinstance(flags, str) else shlex.join(flags)
    old.pop("micro_batch", None)  # micro-batches no longer change an update
    clip = old.pop("clip", 0.2)
    found |= {"model_path": model, "clip_low": clip, "clip_high": clip}
    return _DEFAULTS | {"transport": "distributed"} | found | old


def migrated(values: dict[str, Any]) -> dict[str, Any]:
    try:
        return _migrated(dict(values))
    except (KeyError, TypeError, OSError, json.JSONDecodeError) as error:
        raise InvalidInput(f"a config with a `task` lacks or cannot use this: {error}") from None
