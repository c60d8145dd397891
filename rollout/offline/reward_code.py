"""A digest of a user's reward code, so that one file never mixes the scores of two versions.

It covers the reward's module and what that imports, directly or not, from its own package or from
outside the installed libraries. Comments and layout do not count, and nothing is imported here.
"""

import ast
import contextlib
import hashlib
import importlib.util
import site
import sysconfig
from collections.abc import Iterable, Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from rollout.runtime.plugins import module_of

_OURS = ("rollout", "trainer_bridge")
_LIBRARIES = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())


def _specs(name: str) -> Iterator[ModuleSpec]:
    """The packages on the way to a module, and then the module, as far as they exist."""
    top, *parts = name.split(".")
    with contextlib.suppress(ImportError, ValueError):
        spec = importlib.util.find_spec(top)
        while spec:
            yield spec
            if not parts or not (folders := spec.submodule_search_locations):
                return
            # The finder would look a dotted name's parent up among the imported modules.
            parent, spec = spec.name, PathFinder.find_spec(parts.pop(0), list(folders))
            if spec:
                spec.submodule_search_locations = list(spec.submodule_search_locations or ())
                spec.name = f"{parent}.{spec.name}"


def _imports(tree: ast.AST, package: str) -> Iterator[str]:
    """Also those inside functions. In `from a import b`, `b` may be a module."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            with contextlib.suppress(ImportError):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{base}.{alias.name}" for alias in node.names)


def code_digest(rewards: Iterable[str]) -> str | None:
    """`rewards` are as the command line names them, and are loaded. None if all are built in."""
    waiting = [module_of(name)[1] for name in rewards if ":" in name]
    packages = {name.partition(".")[0] for name in waiting}
    sources: dict[str, bytes] = {}
    while waiting:
        top = (name := waiting.pop()).partition(".")[0]
        for spec in _specs(name):
            if spec.name in sources or not spec.has_location or not spec.origin:
                continue
            path = Path(spec.origin)
            is_library = top in _OURS or any(map(path.is_relative_to, _LIBRARIES))
            if (is_library and top not in packages) or not path.is_file():
                break
            sources[spec.name] = path.read_bytes()
            with contextlib.suppress(SyntaxError, ValueError):  # a compiled module counts whole
                tree = ast.parse(sources[spec.name])
                sources[spec.name] = ast.unparse(tree).encode()
                is_package = path.stem == "__init__"
                waiting += _imports(tree, spec.name if is_package else spec.name.rpartition(".")[0])
    if not packages:
        return None
    return hashlib.sha256(repr(sorted(sources.items())).encode()).hexdigest()[:16]
