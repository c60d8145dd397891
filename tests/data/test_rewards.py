from itertools import combinations
from types import SimpleNamespace

import pytest

from rollout.data.rewards import find_reward
from rollout.data.scoring import pass_at
from rollout.errors import InvalidInput


@pytest.mark.parametrize(
    ("text", "answer", "score"),
    [
        ("3 + 4 = 7.", 7, 1),
        ("7 is wrong, it is 8", 7, 0),
        ("It costs $1,234.50", "1234.5", 1),
        ("#### 18\nThat took 3 steps", "9 * 2 = 18\n#### 18", 1),
        (r"so \boxed{\frac{1}{2}} of 10", 0.5, 1),
        ("<answer>-5</answer>", "-5", 1),
        (r"\boxed{2\sqrt{3}}", 2, 0),
        (r"\boxed{x = 10,\!000 \text{ km}}", 10000.0, 1),
        ("pages 3-5", 5, 1),
        ("1,2,3", 3, 1),
        ("10000001", 10000000, 0),
        ("no number", 0, 0),
        ("1/0", 1, 0),
        ("9" * 5000, 9, 0),
    ],
    ids=lambda value: str(value)[:20],
)
def test_numeric(text, answer, score):
    assert find_reward("numeric")(SimpleNamespace(text=text), {"Answer": answer}) == score


def test_exact_match_and_where_answers_are_found():
    sample = SimpleNamespace(text=" Paris\n")
    assert find_reward("exact_match")(sample, {"reward_model": {"ground_truth": "Paris"}}) == 1
    assert find_reward("exact_match", "a.b")(sample, {"a": {"b": "paris"}}) == 0
    for row, cause in [
        ({}, "with answer_key"),
        ({"answer": "3,5"}, "not one number"),
        ({"answer": r"2\pi"}, "not one number"),
        ({"answer": float("nan")}, "no answer"),
    ]:
        with pytest.raises(InvalidInput, match=cause):
            find_reward("numeric")(sample, row)
    with pytest.raises(InvalidInput, match="no_such_module"):
        find_reward("no_such_module:score")


def test_pass_at_k_is_the_share_of_subsets_with_a_pass():
    subsets = list(combinations([1, 1, 0, 0, 0, 0, 0], 3))
    assert pass_at(3, passed=2, n=7) == pytest.approx(sum(map(any, subsets)) / len(subsets))
