"""Errors that reach users. Each has a message that names the cause, and an HTTP status."""

import difflib
import functools
import inspect
import re
from collections.abc import Callable, Iterable
from typing import ClassVar, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class RolloutError(Exception):
    """Something failed on our side. The base of every error that this package raises."""

    status = 500
    headers: ClassVar[dict[str, str]] = {}


class InvalidInput(RolloutError, ValueError):
    """A request, setting, checkpoint or file was refused. Nothing has changed."""

    status = 400


class TooLarge(InvalidInput):
    status = 413


class Unauthorised(RolloutError):
    status = 401
    headers: ClassVar = {"WWW-Authenticate": "Bearer"}


class Forbidden(RolloutError):
    status = 403


class NotFound(RolloutError):
    status = 404


class Conflict(RolloutError):
    """The call is valid but cannot run beside what is under way."""

    status = 409


class Unavailable(RolloutError):
    """The engine is starting, draining or has stopped."""

    status = 503


class Overloaded(Unavailable):
    """The queue is full for now."""

    headers: ClassVar = {"Retry-After": "1"}


def error_for(status: int, message: str) -> RolloutError:
    """Rebuild an error that crossed a process boundary."""
    kinds = {
        kind.status: kind
        for kind in (InvalidInput, TooLarge, Unauthorised, Forbidden, Conflict, Unavailable)
    }
    return kinds.get(status, RolloutError)(message)


def missing_extra(purpose: str, package: str, extra: str) -> InvalidInput:
    return InvalidInput(f"{purpose} needs `pip install {package}`, or rollout's `{extra}` extra")


def name_some(names: list[str], limit: int = 5) -> str:
    """List the first few of many names, for a message."""
    listed = ", ".join(map(repr, names[:limit]))
    return listed if len(names) <= limit else f"{listed} and {len(names) - limit} more"


def nearest_hint(name: str, known: Iterable[str]) -> str:
    """The end of a message about a misspelt name. It is empty if no known name is near."""
    known = list(known)
    longer = [each for each in known if set(name.split("_")) <= set(each.split("_"))]
    nearest = difflib.get_close_matches(name, longer or known, n=1, cutoff=0 if longer else 0.6)
    return f": did you mean {nearest[0]!r}?" if nearest else ""


def refuse_unknown(given: Iterable[str], known: Iterable[str]) -> None:
    """Raise for the first of the given options that is not known, with the nearest that is."""
    known = list(known)
    for name in given:
        if name not in known:
            raise InvalidInput(f"unknown option {name!r}{nearest_hint(name, known)}")


def checks_keywords(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Make a function refuse an unknown keyword with the nearest of its own."""
    parameters = inspect.signature(function).parameters
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return function  # only its own body can tell
    known = [name for name in parameters if name != "self"]

    @functools.wraps(function)
    def checked(*args: Arguments.args, **options: Arguments.kwargs) -> Result:
        refuse_unknown(options, known)
        return function(*args, **options)

    return checked


def flag_of(option: str) -> str:
    return "--" + option.replace("_", "-")


def as_keywords(message: str, options: Iterable[str]) -> str:
    """Respell the flags of these options for Python: `--tp-size` becomes `tp_size`."""
    names = {flag_of(name): name for name in options}
    return re.sub(r"(?<![\w'\"/-])--[\w-]+", lambda flag: names.get(flag[0], flag[0]), message)


def as_flags(message: str, options: Iterable[str]) -> str:
    """Respell these options for the command line. Quoted text and paths stay as they are."""
    flags = {name: flag_of(name) for name in options}
    words = r"(?<![\w'\"`/.-])\w+(?![\w'\"`/-]|\.\w)"
    return re.sub(words, lambda word: flags.get(word[0], word[0]), message)


def printable(text: str, keep: str = "\n") -> str:
    """Escape control characters, so that a message which quotes a file cannot drive a terminal."""
    return "".join(c if c.isprintable() or c in keep else repr(c)[1:-1] for c in text)
