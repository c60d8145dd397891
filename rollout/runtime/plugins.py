"""Functions that the user names on the command line. No request can name one."""

import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

from rollout.errors import InvalidInput


def load_function(name: str, flag: str) -> Callable[..., Any]:
    """`module:function`, with the working folder on the path, or `path/to/file.py:function`."""
    module, _, function = name.rpartition(":")
    folder = os.getcwd()
    if module.endswith(".py"):
        folder, module = os.path.split(os.path.abspath(module.removesuffix(".py")))
    sys.path.insert(0, folder)
    try:
        found = getattr(importlib.import_module(module), function)
    except Exception as error:
        raise InvalidInput(f"{flag} {name!r}: {type(error).__name__}: {error}") from None
    if not callable(found):
        raise InvalidInput(f"{flag} {name!r} is not a function")
    return found
