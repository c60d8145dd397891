"""The ways that models mark and write an answer, for the numeric and math rewards."""

import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollout.data import expressions
from rollout.data.numbers import final_number
from rollout.data.rewards import find_reward
from rollout.errors import InvalidInput
from trainer_bridge import RolloutStream

BOXED = {
    "42": [
        *(r"\mathbf{42}", r"\textbf{42}", r"\text{42}", r"\mathbf{\text{42}}", "{42}", "(42)"),
        *("42.", "+42", "042", "42.00", r"\$42", r"42\%", r"42^\circ", "42°", "**42**", r"\bf 42"),
        *(r"42 \text{ cm}^2", r"42\,\mathrm{m/s}", "42 apples", r"\text{42 apples}", "42cm²"),
        *(r"\color{red}{42}", "x = 42", r"x \approx 42", r"6 \times 7 = 42", "f(1, 2) = 42"),
        *(r"\boxed{42}", r"\displaystyle 42", "\N{FULLWIDTH DIGIT FOUR}\N{FULLWIDTH DIGIT TWO}"),
    ],
    "1/2": [
        *(r"\frac12", r"\frac1{2}", r"\frac{1}2", r"\frac 1 2", r"\dfrac{ 1 }{ 2 }", "½", ".5"),
        *(r"1 \over 2", r"\frac{1.5}{3}", r"-\frac{-1}{2}", r"\left(\frac{1}{2}\right)", "1 / 2"),
        r"\mathbf{\frac{1}{2}}",
    ],
    "5/2": [r"2\frac{1}{2}", r"2\,\tfrac12", r"2 \frac{1}{2} \text{ cups}", "2 1/2", "2½"],
    "-5/2": [r"-2\frac{1}{2}", r"\frac{5}{-2}", r"- \frac52", r"-\$2.50", "\N{MINUS SIGN}2.5"],
    "-3/4": ["-¾"],
    "1000000": [
        *("1,000,000", "1{,}000{,}000", r"1\,000\,000", "1 000 000", "1e6", "10^6", "10⁶"),
        *(r"1 \times 10^{6}", r"0.1\cdot10^7", r"1 \text{ million}"),
    ],
    None: [
        *(r"2\pi", "2 pi", "2x", r"2\mathrm{i}", r"\sqrt{2}", "2^3", "2**3", "3, 4", "(3, 4)"),
        *(r"3 \text{ or } 4", "x = 1, y = 2", "x <= 5", r"x \le 5", r"\pm 2", "3:30", "5!"),
        *(r"\frac{1}{0}", r"\frac{x}{2}", r"\frac123", r"2\frac{3}{2}", "1.2.3", "1e9999"),
    ],
}
REPLIES = [
    ("#### Step 1: Add\n3 + 4 = 7", "7"),
    ("#### 1. Add them\nThat gives 7.", "7"),
    ("#### 2.1 Adding up\nThat gives 7.", "7"),
    ("#### **2. Sum**\nThat gives 7.", "7"),
    ("#### \N{PUSHPIN} Step 1: set up\nTotal 7", "7"),
    ("#### (1) Setup\nTotal 7", "7"),
    ("#### $x = 3$ case\nSo the answer is 7", "7"),
    ("##### 2\nThat gives 7.", "7"),
    ("\\boxed{7}\n#### Check\n7 - 4 = 3", "7"),
    ("That gives 7.\n#### Step 3: Done", "7"),
    ("#### Final Answer\n7 apples, from 2 trees", "7"),
    ("#### 7 apples\nThat took 3 steps", "7"),
    ("In 3 steps:\n#### 7 Apples", "7"),
    ("####\n7\nin 3 steps", "7"),
    ("In 3 steps, #### $7 ####", "7"),
    ("#### 3 + 4 = 7", "7"),
    ("#### 2\\sqrt{3}", None),
    ("#### 3 or 4", None),
    ("<answer>\n7 apples on 2 trees\n</answer> 3", "7"),
    ("<answer>With 2 trees, the answer is 7.</answer>", "7"),
    ("<answer>\\boxed{7}</answer>", "7"),
    ("<answer>7", "7"),
    ("<answer>none</answer> 7", None),
    ("$\\boxed 7$ in 3 steps", "7"),
    ("\\fbox{7} in 3 steps", "7"),
    ("\\boxed{7}, in \\boxed{} as 1 asked", "7"),
    ("\\boxed{3} is wrong. It is \\boxed{7}", "7"),
    ("$\\boxed{3}$ or $\\boxed{7}$", None),
    ("\\boxed{7}\n\\boxed{7}", "7"),
    ("The answer is 7, since 14 / 2 leaves 0.", "7"),
    ("The answer is 7 because x = 3.", "7"),
    ("**Answer:** 7\nThat took 3 steps", "7"),
    ("Final answer:\n\\[\n7\n\\]\nin 3 steps", "7"),
    ("Answer: 3 apples are red and 4 green.\nThat makes 7.", "7"),
    ("The answer is not 3 but 7.", "7"),
    ("She earns **$7** in 2 days.", "7"),
    ("The area is 7 m^2.", "7"),
    ("It holds 7 tons of CO2", "7"),
    ("It costs Rs.700", "700"),
    ("答案是-7", "-7"),
    ("- 7", "7"),
    ("- 1/2", "1/2"),
    ("It is $2\\frac{1}{2}$.", "5/2"),
    ("It is $2\\sqrt{3}$.", None),
    ("1" + ",000" * 2000, None),
]


def score(name, text, answer):
    return find_reward(name)(SimpleNamespace(text=text), {"answer": answer})


def test_the_ways_to_write_a_number():
    wanted = {text: value and Fraction(value) for value, texts in BOXED.items() for text in texts}
    assert {text: final_number(rf"Of 9, $\boxed{{{text}}}$ in 8") for text in wanted} == wanted


def test_the_ways_to_mark_a_number():
    wanted = {text: value and Fraction(value) for text, value in REPLIES}
    assert {text: final_number(text) for text in wanted} == wanted


PIECES = [
    *(r"\boxed{", r"\frac", r"\text{", "<answer>", "</answer>", "####", "</think>", "Answer:"),
    *"{}()$*^/.,-=e 0123\n½²٣\ud800\0",
    *("10", "000", ",000" * 140, "9" * 5000, r"\times", " million"),
]
OUTPUTS = st.lists(st.sampled_from(PIECES), max_size=12).map("".join)


@settings(max_examples=1500)
@given(OUTPUTS)
def test_no_output_makes_the_numeric_reward_raise(text):
    assert score("numeric", text, 987654) == 0


@given(OUTPUTS.filter(lambda text: len(text) < 100 and "^" not in text))
def test_no_output_makes_the_math_reward_raise(text):
    assert score("math", text, r"\sqrt{7}") == 0


@pytest.mark.parametrize(
    ("text", "answer", "expected"),
    [
        (r"\boxed{\sqrt{12}}", r"2\sqrt3", 1),
        (r"\boxed{\sqrt{13}}", r"2\sqrt3", 0),
        (r"#### 2\sqrt{3}", r"\sqrt{12}", 1),
        (r"#### 2\sqrt{3}", 2, 0),
        (r"<answer>\pi/2</answer>", r"So it is $\boxed{\frac{\pi}{2}}$, as the figure shows.", 1),
        ("Answer: $(x+1)^2$.", "$x^2+2x+1$", 1),
        ("The answer is $(1, 2]$, since $x > 1$.", "(1,2]", 1),
        (r"\boxed{[1, 2]}", "(1,2]", 0),
        (r"So we get $\frac{\pi}{2}$.", r"\pi/2", 1),
        (r"\boxed{5} and \boxed{3}", "3,5", 1),
        (r"\boxed{3} or \boxed{5}", 5, 0),
        (r"\boxed{3}. No, it is \boxed{\sqrt{25}}", 5, 1),
        ("#### 18 eggs\nThat took 3 steps", "9 * 2 = 18\n#### 18", 1),
        (r"\boxed{\frac{1}{10^7}}", 1e-7, 1),
        (r"\boxed{0.0}", "0.0000001", 0),
        (r"\boxed{\text{Yes}}", "yes", 1),
        (r"\boxed{-1.5}", "\N{MINUS SIGN}\N{FULLWIDTH DIGIT ONE}\N{FULLWIDTH FULL STOP}5", 1),
        (r"\boxed{x-y=7}", "3x+2y=7", 0),
        (r"\boxed{2½}", 2.5, 1),
        (r"\boxed{42}", "42°", 1),
        (r"\boxed{1\,000}", "1 000", 1),
        (r"\boxed{1000}", "1 000", 1),
        ("", 0, 0),
    ],
)
def test_math(text, answer, expected):
    assert score("math", text, answer) == expected


def test_math_gives_up_on_an_answer_that_it_cannot_compute(monkeypatch):
    monkeypatch.setattr(expressions, "SECONDS", 1)
    assert score("math", r"\boxed{9^{9^{9^9}}}", 5) == 0


def test_math_survives_pickling_and_runs_on_any_thread():
    reward = pickle.loads(pickle.dumps(find_reward("math", "gold")))
    sample = SimpleNamespace(text=r"\boxed{\sqrt{8}}")
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(reward, sample, {"gold": r"2\sqrt{2}"}).result() == 1
    assert reward.needs_process


@pytest.mark.parametrize("answer", [r"\frac{1", "$ $", "We add the two sides and get 5."])
def test_math_rows_are_checked_up_front(client, answer):
    rows = [{"prompt": "a", "answer": r"\pi"}, {"prompt": "b", "answer": answer}]
    with pytest.raises(InvalidInput, match=r"row 1: its answer .* is no formula"):
        RolloutStream(client, rows, "math")


def test_math_without_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify", None)
    with pytest.raises(InvalidInput, match=r"pip install math-verify.*`math` extra"):
        find_reward("math")


@pytest.mark.parametrize("answer", ["3x+2y=7", "7", "x=7", "y = 2x + 7", "7 i", "7 xy"])
@pytest.mark.parametrize("given", ["x-y=7", "7", "3x+2y=7", "7 xy", "3+3=7", r"7\%"])
def test_math_verify_alone_decides_what_is_equal(answer, given):
    from math_verify import parse, verify

    theirs = verify(*(parse(rf"\boxed{{{each}}}") for each in (answer, given)))
    assert score("math", rf"\boxed{{{given}}}", answer) == theirs


@pytest.mark.parametrize("name", ["math", "numeric", "exact_match"])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r"<think>Perhaps \boxed{31}.</think>", 0),
        (r"<think>Perhaps \boxed{31}.", 0),
        ("31</think>\n", 0),
        (r"<think>a</think><think>\boxed{31}", 0),
        (r"[THINK]\boxed{31}", 0),
        (r"<|channel|>analysis<|message|>\boxed{31}<|end|>", 0),
        ("<think>7</think>\n31", 1),
        ("7</think>31", 1),
        (r"<think>\boxed{3}</think>31", 1),
        (
            "<|channel|>analysis<|message|>7<|end|><|start|>assistant<|channel|>final<|message|>31",
            1,
        ),
    ],
)
def test_only_the_reply_is_scored(name, text, expected):
    assert score(name, text, "31") == expected
