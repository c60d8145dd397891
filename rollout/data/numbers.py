r"""Read a number exactly, however a model writes it: `**$1,250**`, `2\frac12`, `3 \times 10^8`.

LaTeX and Markdown are first rewritten to plain text. A number that is only a part of an
expression, such as the 2 of `2\pi`, is no answer.
"""

import re
import unicodedata
from fractions import Fraction

from rollout.data.answers import marked_answer

_LONGEST = 400  # characters of a number: Python refuses to convert very long ones
_DEEPEST = 6  # nested styles, such as \mathbf{\text{...}}
_SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}

# (regex, replacement) pairs, applied in this order.
_SPELLINGS = [
    (r"[\N{MINUS SIGN}\N{EN DASH}\N{FULLWIDTH HYPHEN-MINUS}]", "-"),
    (r"\{,\}", ","),
    (r"\\[,!]|[\N{THIN SPACE}\N{NARROW NO-BREAK SPACE}]|(?<=-)\\?[$€£¥₹]", ""),
    (r"\\(?:left|right|displaystyle|textstyle|bf|rm|[lL]arge)\b|\\(?:text)?color\{\w+\}", ""),
    (r"\^\{?\\circ\}?|\\degree|°|\\?[$€£¥₹%]|\\[ ;:()\[\]]|\\q?quad|[~`]", " "),
    (r"(?<![\d*])\*++|(?<!\*)\*++(?! ?\d)|__", ""),  # emphasis, but no product or power
    (r"\\times|\\cdot|[\N{MULTIPLICATION SIGN}·]", "*"),
    (r"\\approx|≈", "="),
    (r"\\over\b", "/"),
    (r"[^\S\n]+", " "),
]
_STYLE = re.compile(
    r"\\(?:text(?:bf|it|rm|sf|tt|normal)?|math(?:bf|it|rm|sf|tt)|mbox|bm|boldsymbol|underline)"
    r" ?\{([^{}]*)\}"
)
_VULGAR = re.compile("[¼-¾⅐-⅞]")
_SUPERSCRIPT = re.compile("[⁻⁰¹²³⁴-⁹]+")
_ARGUMENT = r" ?(?:\{ ?(-?[\d.,]+) ?\}|(\d))"  # without braces, TeX takes one digit
_LATEX_FRACTION = re.compile(rf"\\[cdt]?frac{_ARGUMENT}{_ARGUMENT}")
_UNIT_POWER = re.compile(r"(?<=[^\W\d_xyzn])\^(?:\{-?\d\}|-?\d)")

_DECIMAL = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![A-Za-z.])\.\d+"
_NUMBER = re.compile(
    rf"""(?<![A-Za-z_\d])(?<!\d\.)
    (?P<minus>(?<![)}}])-)?
    (?:(?P<whole>\d+)\ (?=\d+/\d))?
    (?P<top>{_DECIMAL})
    (?:\ ?/\ ?(?P<bottom>-?(?:{_DECIMAL})))?
    (?:(?:[eE]|\ ?[*x]\ ?10\^|(?<=(?<![\d.,/])10)(?P<is_power>\^))
       (?P<exponent>[-+]?\d{{1,3}}(?!\d)|\{{[-+]?\d{{1,3}}\}}))?
    (?:\ (?P<scale>{"|".join(_SCALES)})\b)?""",
    re.VERBOSE,
)
# What makes a number a part of an expression or a list, before it and after it.
_BEFORE = re.compile(r"(?:[\^{/√]|\d:|sqrt ?\(?|\\pm ?)\Z")
_AFTER = re.compile(
    r" ?(?:[\^{}π√]|\\[A-Za-z]|(?:pi|sqrt|[xyzni])\b|[-+*/]+ ?(?:[\d\\(]|[a-z]\b))|[:.]\d"
)
_ALTERNATIVE = re.compile(r"(?:,? (?:or|and) |[,;] ?)(?:\w ?= ?)?-?[\d./]+ ?(?:[,;]|$)", re.M)
_UNIT = re.compile(r"(?: ?[^\W\d_]{2}| [^\W\d_])(?:[^\W\d_]|[ ./])*")
_LEFT_SIDE = re.compile(r"(?:(?![A-Za-z]{2}|\. )[^=,;<>\n])*= ?")
_BOLD = re.compile(r"(?<=.)\*\*([^*\n]+)\*\*")
_NUMBERING = re.compile(r"^#+ [* ]*(?:Step \d+|\d+[.)](?= ))", re.M)


def _set_apart(found: re.Match[str], fraction: str) -> str:
    """A space keeps the whole part of a mixed number from joining the numerator."""
    return " " * found.string[found.start() - 1 : found.start()].isalnum() + fraction


def _fraction(found: re.Match[str]) -> str:
    is_factor = found.string[found.end() : found.end() + 1].isdigit()
    return _set_apart(found, "/".join(filter(None, found.groups()))) + "*" * is_factor


def _unstyled(found: re.Match[str]) -> str:
    return " " * found[1][:1].isalpha() + found[1]  # the space sets a unit apart from its number


def _in_ascii(found: re.Match[str]) -> str:
    text = unicodedata.normalize("NFKC", found[0])
    return text.replace("\N{FRACTION SLASH}", "/").replace("\N{MINUS SIGN}", "-")


def _plain(text: str) -> str:
    text = _VULGAR.sub(lambda found: _set_apart(found, _in_ascii(found)), text)
    text = _SUPERSCRIPT.sub(lambda found: f"^{_in_ascii(found)}", text)
    for spelling in _SPELLINGS:
        text = re.sub(*spelling, text)
    for _ in range(_DEEPEST):
        text = _STYLE.sub(_unstyled, _LATEX_FRACTION.sub(_fraction, text))
    text = re.sub(r"(?<![\w-])--(?=[\d.]+/)", "", re.sub(" +", " ", text))
    return _UNIT_POWER.sub("", text).strip()


def _value(number: re.Match[str]) -> Fraction | None:
    text = number.string
    if (
        len(number[0]) > _LONGEST
        or _BEFORE.search(text, max(number.start() - 8, 0), number.start())
        or _AFTER.match(text, number.end())
    ):
        return None
    top, bottom = (Fraction((number[part] or "1").replace(",", "")) for part in ("top", "bottom"))
    if not bottom or (number["whole"] and top >= bottom):
        return None
    value = int(number["whole"] or 0) + (1 if number["is_power"] else top) / bottom
    value *= Fraction(10) ** int((number["exponent"] or "0").strip("{}"))
    return value * _SCALES.get(number["scale"], 1) * (-1 if number["minus"] else 1)


def lone_number(text: str) -> Fraction | None:
    """The number that the text is, perhaps as the last side of an equation and with a unit."""
    *sides, text = _plain(text).split("=")
    if any(side.endswith(("<", ">", "!")) for side in sides):
        return None
    if any(re.search(r"[,;]\D|\b(?:or|and)\b", side) for side in sides[1:]):
        return None
    text = text.strip().removesuffix(".").strip()
    for _ in range(_DEEPEST):
        text = text[1:-1].strip() if text[:1] + text[-1:] in ("()", "{}") else text
    text = re.sub(r"^\+ ?|(?<=^-) |(?<=\d) (?=\d{3}(?![\d/]))", "", text)
    if not (number := _NUMBER.match(text)):
        return None
    rest = text[number.end() :]
    return _value(number) if not rest or _UNIT.fullmatch(rest) else None


def _first_number(text: str) -> Fraction | None:
    text = _plain(text)
    start = 0
    while side := _LEFT_SIDE.match(text, start):
        start = side.end()
    if not (number := _NUMBER.search(text, start)) or _ALTERNATIVE.match(text, number.end()):
        return None
    return _value(number)


def _last_number(text: str) -> Fraction | None:
    """In the last line that has any, a number in bold counts before a later one."""
    for line in reversed(_NUMBERING.sub("", text).splitlines()):
        if numbers := list(_NUMBER.finditer(_plain(line))):
            bold = [n for n in map(lone_number, _BOLD.findall(line)) if n is not None]
            return bold[-1] if bold else _value(numbers[-1])
    return None


def marked_number(text: str) -> Fraction | None:
    if not (answer := marked_answer(text)):
        return None
    if answer.is_boxed:
        return lone_number(answer.text)
    return _first_number((marked_answer(answer.text) or answer).text)


def final_number(text: str) -> Fraction | None:
    """The number that a reply marks as its answer, or its last one if it marks nothing."""
    return marked_number(text) if marked_answer(text) else _last_number(text)


def is_close(given: Fraction | None, expected: Fraction) -> bool:
    """A whole number must be exact. Any other may be rounded, by up to a millionth of itself."""
    slack = 0 if expected.denominator == 1 else abs(expected) / 10**6
    return given is not None and abs(given - expected) <= slack
