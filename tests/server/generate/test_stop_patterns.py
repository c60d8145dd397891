"""Stop patterns that would hold up other requests, or end a sample for no text."""

import itertools

import pytest

from rollout.errors import InvalidInput
from rollout.text import stop_patterns
from rollout.text.stop_patterns import shared_patterns
from tests.support.models import encode


def post(server, *lists):
    params = [{"stop_regex": patterns, "max_new_tokens": 1} for patterns in lists]
    return server.post("/generate", input_ids=[[5]] * len(lists), sampling_params=params)


@pytest.mark.parametrize(
    "lists",
    [
        [[rf"[\pL\s]{{1,200}}\pL{{{100 + i}}}" for i in range(32)]],
        [[rf"\pL{{{10 + i}}}" for i in range(32)]],
        [[rf"\pL{{{10 + i}}}"] for i in range(32)],
        [["[" + r"\pL" * 1000 + "]"]],
    ],
)
def test_patterns_that_are_costly_to_compile_are_refused(server, lists):
    response = post(server, *lists)
    assert response.status_code == 400 and "stop_regex: the call's patterns" in response.text


def test_ordinary_patterns_and_shared_ones_are_admitted(server):
    assert post(server, [rf"(?s)<a{i}>.{{1,200}}</a>" for i in range(32)]).status_code == 200
    assert post(server, *[[r"\pL{20}", r"\bx$"]] * 32).status_code == 200


@pytest.mark.parametrize("pattern", ["x*", "a|", "$", r"\b", r"^\b", r"\b$", r"\B", r"(?m)^\s*$"])
def test_a_pattern_that_matches_without_text_is_refused(server, pattern):
    response = post(server, ["a", pattern])
    assert response.status_code == 400 and "matches without any text" in response.text


def test_samples_share_their_patterns_time(monkeypatch):
    def matching_takes(seconds):
        monkeypatch.setattr(stop_patterns.time, "thread_time", itertools.count(0, seconds).__next__)

    samples = [shared_patterns(["b"]) for _ in range(1000)]
    matching_takes(0.001)
    assert all(each.find("ab", 0, 1) == [(1, "b")] for each in samples)
    matching_takes(0.1)
    with pytest.raises(InvalidInput, match="too slow"):
        for each in samples[:4]:
            each.find("ab", 0, 1)
    assert shared_patterns(["a"]).find("ab", 0, 0) == [(0, "a")]


def test_patterns_that_are_slow_to_match_fail_alone(server):
    bystander = server.start_endless([5])
    patterns = [f"(?s)[ab].{{{900 + i}}}[^ab]" for i in range(12)]
    params = {"logit_bias": dict.fromkeys(encode("ab"), 99), "max_new_tokens": 5000}
    response = server.post("/generate", **server.body([5], stop_regex=patterns, **params))
    assert response.status_code == 400 and "stop_regex: too slow" in response.text
    assert not bystander.done()
