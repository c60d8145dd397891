"""Small sums and differences for `rollout train`, which configs/train.yaml names as its inputs."""

import itertools
import random

HELD_OUT = 128


def _rows():
    rows = [
        {"prompt": f"Math fact: {a} {sign} {b} =", "answer": a + b if sign == "+" else a - b}
        for a, b, sign in itertools.product(range(1, 41), range(1, 13), "+-")
        if sign == "+" or a >= b
    ]
    random.Random(0).shuffle(rows)
    return rows


def train():
    return _rows()[HELD_OUT:]


def held_out():
    return _rows()[:HELD_OUT]
