"""Rows, a reward and a reader for the tests of `rollout run`."""

import json

ROWS = [
    {"prompt": "plain", "topic": "a"},
    {"prompt": [{"role": "user", "content": "chat"}]},
    {"messages": [{"role": "user", "content": "chat"}]},
    {"input_ids": [5, 6, 7], "nested": {"x": [1]}},
]


def odd(sample, row):
    return sample.output_ids[0] % 2


def lines_of(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]
