r"""Compare mathematical answers with math-verify: expressions, equations, sets and matrices.

The library alone decides what is equal. We only find the marked answer, since it knows neither
`<answer>` nor `####`, and takes a corrected box and its correction for one set.
"""

import math
import re
import threading
import unicodedata
from fractions import Fraction
from typing import Any

from rollout.data.answers import MarkedAnswer, marked_answer
from rollout.data.numbers import lone_number

SECONDS = 5  # for each parse and each comparison, after which the answer counts as wrong
_DECIMALS = 6
_FORMULA = re.compile(r"(?<!\\)\$\$?([^$]+)\$|\\\((.{1,1000}?)\\\)")
_E_NOTATION = re.compile(r"^(-?[\d.]+)[eE]\+?(-?)0*(\d+)$")  # the library would see Euler's number
# Outside a box and a formula, words are prose. In the box that we add, they would be variables.
_COUNTED = re.compile(
    r"^(-?[\d.,/]+)\**(?: +(?!(?:and|sqrt|sin|cos|tan|log|thousand|\w+illion)\b)[a-z]{3,})+$",
    re.IGNORECASE,
)
_FULL_WIDTH = re.compile("[\N{FULLWIDTH HYPHEN-MINUS}-\N{FULLWIDTH DIGIT NINE}]")
_VULGAR = re.compile("[¼-¾⅐-⅞]")
_SPACED_THOUSANDS = re.compile(r"-?\d{1,3}(?:(?:\s|\\,)\d{3})+(?:\.\d+)?")
_PROSE = re.compile(r"(?<![\\\w])(?:[A-Za-z]{2,},? ){4}")


def is_expression(text: str) -> bool:
    """Whether a sample could give this as its answer. Prose and broken LaTeX never match."""
    braces = re.sub(r"\\[{}\\]", "", text)
    is_prose = _PROSE.search(re.sub(r"\\text\w*\{[^{}]*\}", "", text))
    return bool(text.strip("$ ")) and braces.count("{") == braces.count("}") and not is_prose


def _typeset(text: str) -> str:
    """The library reads LaTeX, so typographic digits, signs and fractions are spelled in that."""

    def fraction(found: re.Match[str]) -> str:
        top, bottom = unicodedata.normalize("NFKC", found[0]).split("\N{FRACTION SLASH}")
        return rf"\frac{{{top}}}{{{bottom}}}"

    text = _FULL_WIDTH.sub(lambda found: unicodedata.normalize("NFKC", found[0]), text)
    text = _VULGAR.sub(fraction, text).replace("\N{MINUS SIGN}", "-").replace("°", r"^{\circ}")
    text = re.sub(r"\s|\\,", "", text) if _SPACED_THOUSANDS.fullmatch(text) else text
    return _E_NOTATION.sub(r"\1 \\times 10^{\2\3}", text)


def _latex(answer: MarkedAnswer) -> str:
    text = answer.text
    if not answer.is_boxed:
        text = re.split(r"\.\s|,? (?:since|because|as|which) ", text)[0]
        formulas = ["".join(groups) for groups in _FORMULA.findall(text)]
        text = ", ".join(formulas) or text.strip("*$. ").removesuffix(r"\]")
        text = _COUNTED.sub(r"\1", text)
    return _typeset(text)


def _decimals(expected: Fraction | None) -> int:
    """The library rounds decimals before it compares them, which would make a small answer 0."""
    if not expected:
        return _DECIMALS
    zeros = math.log10(expected.denominator) - math.log10(abs(expected.numerator))
    return max(_DECIMALS, int(zeros) + 4)


def gives_expression(reply: str, expected: str) -> bool:
    from math_verify import parse, verify

    # The library's timeout is an alarm signal, which only the main thread can set.
    seconds = SECONDS if threading.current_thread() is threading.main_thread() else None

    def read(answer: MarkedAnswer) -> list[Any]:
        return parse(rf"\boxed{{{_latex(answer)}}}", parsing_timeout=seconds)

    answer = marked_answer(reply)
    given = read(answer) if answer else parse(reply, parsing_timeout=seconds)
    wanted = read(MarkedAnswer(expected, is_boxed=True))
    decimals = _decimals(lone_number(expected))
    return verify(wanted, given, float_rounding=decimals, timeout_seconds=seconds)
