"""A task of reasoning-gym (`pip install reasoning-gym`), which configs/gym.yaml trains."""

import reasoning_gym

TASK, OPTIONS = "chain_sum", {"min_terms": 2, "max_terms": 2, "min_digits": 1, "max_digits": 2}
score_answer = reasoning_gym.get_score_answer_fn(TASK)


def _rows(size, seed):
    entries = reasoning_gym.create_dataset(TASK, size=size, seed=seed, **OPTIONS)
    return [{"prompt": entry["question"], "entry": entry} for entry in entries]


def held_out():
    return _rows(128, seed=0)


def train():
    unseen = {row["prompt"] for row in held_out()}
    return [row for row in _rows(2000, seed=1000) if row["prompt"] not in unseen]


def reward(sample, row):
    return score_answer(sample.text.strip(), row["entry"])
