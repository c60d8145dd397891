r"""Find the answer that a text marks as final.

The last of `\boxed{...}`, `<answer>...</answer>` and GSM8K's `#### ...` counts. Without any of
them, the last label does, as in "Answer: ..." or "the answer is ...".
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

_BRACES = re.compile(r"(?P<box>\\(?:boxed|fbox|framebox) ?\{)|\\.|[{}]")
_BARE_BOX = re.compile(r"\\boxed +([^\s${][^\s$]*)")
_BETWEEN_BOXES = re.compile(r"(?:[\s$,;]|\\[()\[\] ]|\\q?quad|\\text\{|\}|and|or){0,20}")
_TAG = re.compile(r"<answer>(.*?)(?=</?answer>|\Z)", re.DOTALL | re.IGNORECASE)
_HASHES = re.compile(r"(?<!#)####(?!#)\s*((?:(?!####).)*)")
_LABEL = re.compile(
    r"(?P<sentence>final answer(?: is)?|answer is)\b[*_:]*|answer[*_]*:[*_]*", re.IGNORECASE
)
_LABELLED = re.compile(r"[\s:]{0,20}(?:(?:\$\$|\\\[)\s{0,20})?(.{0,1000})")
_WORD = re.compile(r"(?<![\\\w{])[^\W\d_]{2,}")
_TITLE = re.compile(r"[*_ ]*(?:[^\W\d_]{2}|\d+(?:\.\d+)*(?:[.):][*_]* +\S|[*_]* +[*_]*[A-Z][a-z]))")
_VALUE = re.compile(r"[*_ $]*[-+\N{MINUS SIGN}]?[$€£]?[\d.\\]")
_UNIT_ALONE = re.compile(r"[*_ ]*[\d.]+[*_]* +\w+\W*")


@dataclass(frozen=True)
class MarkedAnswer:
    text: str
    is_boxed: bool = False  # a box holds the answer alone, and other marks may hold prose too


def _box_spans(text: str) -> list[tuple[int, int, int]]:
    """Where each box begins, and its content's range. One that is left open ends with the text."""
    spans = []
    opened: list[re.Match[str]] = []
    for token in _BRACES.finditer(text):
        if token["box"] or token[0] == "{":
            opened.append(token)
        elif token[0] == "}" and opened and (start := opened.pop())["box"]:
            spans.append((*start.span(), token.start()))
    return sorted(spans + [(*start.span(), len(text)) for start in opened if start["box"]])


def _last_box(text: str) -> Iterator[tuple[int, MarkedAnswer]]:
    """Boxes side by side are one list, so that a model gains nothing from offering several."""
    contents: list[str] = []
    position = following = 0
    for start, first, last in reversed(_box_spans(text)):
        if contents and not (
            last < following and _BETWEEN_BOXES.fullmatch(text, last + 1, following)
        ):
            break
        if content := text[first:last].strip():  # an empty box only repeats the instructions
            contents.append(content)
            position = max(position, start)
        following = start
    if contents:
        yield position, MarkedAnswer(", ".join(dict.fromkeys(reversed(contents))), is_boxed=True)


def _is_heading(hashes: re.Match[str], text: str) -> bool:
    """Markdown's headings begin with the same `####`, and go on with a word or a numbered title."""
    begins_line = text[max(hashes.start() - 4, 0) : hashes.start()].rstrip(" ")[-1:] in ("", "\n")
    ends_with_unit = hashes.end() == len(text) and _UNIT_ALONE.fullmatch(hashes[1])
    leads_a_section = hashes.end() < len(text) and not _VALUE.match(hashes[1])
    return begins_line and (leads_a_section or bool(_TITLE.match(hashes[1]))) and not ends_with_unit


def _marks(text: str) -> Iterator[tuple[int, MarkedAnswer]]:
    yield from _last_box(text)
    for box in _BARE_BOX.finditer(text):
        yield box.start(), MarkedAnswer(box[1], is_boxed=True)
    for tag in _TAG.finditer(text):
        yield tag.start(), MarkedAnswer(tag[1].strip())
    for hashes in _HASHES.finditer(text):
        if not _is_heading(hashes, text):
            yield hashes.start(), MarkedAnswer(hashes[1].strip())


def _labels(text: str) -> Iterator[tuple[int, MarkedAnswer]]:
    for label in _LABEL.finditer(text):
        line = _LABELLED.match(text, label.end())
        assert line is not None
        # A base model also writes "Answer:" before its reasoning.
        is_short = len(_WORD.findall(line[1])) <= 2
        is_last_word = line.end() == len(text) and len(line[1].split()) == 1
        if is_last_word or (not _TITLE.match(line[1]) and (label["sentence"] or is_short)):
            yield label.start(), MarkedAnswer(line[1].strip())


def marked_answer(text: str) -> MarkedAnswer | None:
    text = text.strip()
    for find in (_marks, _labels):
        if found := {position: answer for position, answer in find(text) if answer.text}:
            return found[max(found)]
    return None
