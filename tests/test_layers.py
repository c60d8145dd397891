"""Imports point only the way that docs/architecture.md draws."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PLAIN_ENGINE = "core scheduler speculation sequence taps plan pages prefix_cache grammars"
# What each layer may import besides itself and the shared modules.
ALLOWED = {
    "cli": {"server", "offline", "api", "frontend"},
    "server": {"frontend"},
    "offline": {"api", "frontend", "trainer_bridge"},
    "api": {"frontend"},
    "frontend": set(),
    "engine": {"plain engine", "kernels"},
    "plain engine": set(),
    "kernels": set(),
    "trainer_bridge": set(),
    "shared": set(),
}
WITHOUT_TORCH = {"server", "frontend", "plain engine"}


def layer_of(module):
    match module.split("."):
        case ["trainer_bridge", *_]:
            return "trainer_bridge"
        case ["rollout"] | ["rollout", "cli" | "__main__" | "__init__"]:
            return "cli"
        case ["rollout", "engine", name] if name in PLAIN_ENGINE.split():
            return "plain engine"
        case ["rollout", name, *_]:
            return name if name in ALLOWED else "shared"
    return module.partition(".")[0]


def imports_of(source):
    """Also those inside functions. `from a import b` counts as `a.b` if that is a module."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "a relative import"
            for alias in node.names:
                path = ROOT.joinpath(*node.module.split("."), alias.name)
                is_module = path.is_dir() or path.with_suffix(".py").exists()
                yield f"{node.module}.{alias.name}" if is_module else node.module


def wrong_imports(module, source):
    own = layer_of(module)
    forbidden = ALLOWED.keys() - ALLOWED[own] - {own, "shared"}
    forbidden |= {"torch", "numba", "triton"} if own in WITHOUT_TORCH else set()
    return [name for name in imports_of(source) if layer_of(name) in forbidden]


def test_imports_point_down():
    paths = [*ROOT.glob("rollout/**/*.py"), *ROOT.glob("trainer_bridge/**/*.py")]
    modules = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in paths}
    assert {layer_of(module) for module in modules} == ALLOWED.keys()
    wrong = {name: wrong_imports(name, path.read_text()) for name, path in modules.items()}
    assert {name: found for name, found in wrong.items() if found} == {}


@pytest.mark.parametrize(
    ("module", "source"),
    [
        ("rollout.kernels.reference", "from rollout.engine import cuda"),
        ("rollout.engine.scheduler", "from rollout.engine import runner"),
        ("rollout.frontend.intake", "def later():\n    import torch.nn"),
        ("trainer_bridge.sync", "from rollout.engine.core import Core"),
        ("rollout.messages", "import rollout.server.app"),
    ],
)
def test_an_import_that_points_up_is_found(module, source):
    assert wrong_imports(module, source)
