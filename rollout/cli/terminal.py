"""What all commands share: short errors, safe log lines, and exit statuses."""

import argparse
import logging
import os
import sys
import textwrap
from collections.abc import Callable
from typing import Any, NoReturn

import msgspec

from rollout.errors import InvalidInput, RolloutError, flag_of, nearest_hint, printable


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Leave out the usage, whose hundred flags would bury the message."""
        self.exit(2, f"{self.prog}: {printable(message)} (see --help)\n")

    def refuse(self, unknown: list[str], *kinds: type[msgspec.Struct]) -> None:
        """Name only flags, where there are any: the value of a misspelt one may be a key."""
        if unknown:
            flags = [each.partition("=")[0] for each in unknown if each.startswith("-")]
            known = [flag_of(x) for kind in kinds for x in kind.__struct_fields__]
            hint = nearest_hint(flags[0], set(known) - {flags[0]}) if flags else ""
            self.error(f"unrecognized arguments: {' '.join(flags or unknown)}{hint}")


class OneLineFormatter(logging.Formatter):
    """Escapes control characters, so that quoted input cannot forge a line or drive a terminal."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record), keep="")

    def formatException(self, ei: Any) -> str:
        return textwrap.indent(printable(super().formatException(ei)), "  ")


def exit_status(command: Callable[[], int | None]) -> int:
    """Run a command. One of our errors becomes a line on stderr."""
    handler = logging.StreamHandler()
    handler.setFormatter(OneLineFormatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(handlers=[handler])
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    try:
        return command() or 0
    except RolloutError as error:
        print(f"rollout: {printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, InvalidInput) else 1
    except KeyboardInterrupt:
        return 130
