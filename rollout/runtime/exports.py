"""A package's public names, imported on first use, so that each process loads only its own part."""

from collections.abc import Callable
from importlib import import_module
from typing import Any


def on_first_use(package: str, modules: dict[str, str]) -> Callable[[str], Any]:
    """A `__getattr__` for `package`. `modules` has each name's module."""

    def find(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(modules[name]), name)

    return find
