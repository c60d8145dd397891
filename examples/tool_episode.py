"""An episode of several turns with a tool, and its training record rescored by transformers.

python examples/tool_episode.py http://localhost:30000 HuggingFaceTB/SmolLM2-135M-Instruct
"""

import json
import sys

import torch
from transformers import AutoModelForCausalLM

from trainer_bridge import RolloutClient, RolloutStream

NUMBER = {"type": "integer", "minimum": 0, "maximum": 99}
CALL = {
    "type": "object",
    "properties": {"a": NUMBER, "b": NUMBER},
    "required": ["a", "b"],
    "additionalProperties": False,
}
ROWS = [
    {
        "messages": [
            {"role": "user", "content": f'What is {a} * {b}? Call the tool: {{"a": {a}, "b": {b}}}'}
        ],
        "answer": a * b,
    }
    for a, b in [(12, 7), (9, 31)]
]


async def episode(conversation, row):
    """A small model cannot be trusted with JSON, so a grammar shapes its call."""
    call = json.loads((await conversation.generate(json_schema=json.dumps(CALL))).text)
    await conversation.append(
        [{"role": "tool", "content": f"The result is {call['a'] * call['b']}."}]
    )
    await conversation.generate(max_new_tokens=24)


def main(url, model_path):
    with (
        RolloutClient(url) as client,
        RolloutStream(
            client, ROWS, "numeric", episode=episode, n=2, unmasked_logprobs=True
        ) as stream,
    ):
        batch = stream.next_batch(groups=2)
    model = AutoModelForCausalLM.from_pretrained(model_path, dtype=torch.float32)
    with torch.no_grad():
        table = model(batch.input_ids).logits[:, :-1].log_softmax(-1)
    logprobs = torch.nn.functional.pad(
        table.gather(2, batch.input_ids[:, 1:, None])[..., 0], (1, 0)
    )
    for group in batch.groups:
        for sample, reward in zip(group.samples, group.rewards, strict=True):
            print(f"reward {reward}, {sum(sample.loss_mask)} sampled tokens: {sample.text!r}")
    print(f"largest gap to transformers: {batch.compare(logprobs):.1e}")


if __name__ == "__main__":
    main(*sys.argv[1:])
