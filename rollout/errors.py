"""Errors that reach users. Each has a message that names the cause, and an HTTP status."""


class RolloutError(Exception):
    """Something failed on our side. The base of every error that this package raises."""

    status = 500


class InvalidInput(RolloutError, ValueError):
    """A request, setting, checkpoint or file was refused. Nothing has changed."""

    status = 400


class Conflict(RolloutError):
    """The call is valid but cannot run beside what is under way."""

    status = 409


class Unavailable(RolloutError):
    """The engine has stopped."""

    status = 503


def error_for(status: int, message: str) -> RolloutError:
    """Rebuild an error that crossed a process boundary."""
    kinds = {kind.status: kind for kind in (InvalidInput, Conflict, Unavailable)}
    return kinds.get(status, RolloutError)(message)


def name_some(names: list[str], limit: int = 5) -> str:
    """List the first few of many names, for a message."""
    listed = ", ".join(map(repr, names[:limit]))
    return listed if len(names) <= limit else f"{listed} and {len(names) - limit} more"


def printable(text: str) -> str:
    """Escape control characters, so that a message which quotes a file cannot drive a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)
