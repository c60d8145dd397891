"""Functions that the user names on the command line. No request can name one."""

import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

from rollout.errors import InvalidInput


def module_of(name: str) -> tuple[str, str]:
    """The folder to import from, and the module, of a function's name."""
    module = name.rpartition(":")[0]
    if module.endswith(".py"):
        return os.path.split(os.path.abspath(module.removesuffix(".py")))
    return os.getcwd(), module


def load_function(name: str, flag: str) -> Callable[..., Any]:
    """`module:function`, with the working folder on the path, or `path/to/file.py:function`."""
    folder, module = module_of(name)
    function = name.rpartition(":")[2]
    sys.path.insert(0, folder)
    try:
        found = getattr(importlib.import_module(module), function)
    except Exception as error:
        raise InvalidInput(f"{flag} {name!r}: {type(error).__name__}: {error}") from None
    if not callable(found):
        raise InvalidInput(f"{flag} {name!r} is not a function")
    return found
