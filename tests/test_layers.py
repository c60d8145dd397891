"""Imports point only the way that docs/design/architecture.md draws."""

import ast
import graphlib
import re
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BASE = {"errors", "protocol", "runtime"}  # any folder may import these
# What each folder may import besides itself and those.
ALLOWED = {
    "trainer_bridge": {"client", "checkpoint", "models", "kernels", "data", "dialects"}
    | {"cli", "offline", "text"},
    "__init__": {"api", "data"},
    "__main__": {"cli"},
    "cli": {"server", "offline", "frontend", "view"},
    "view": {"server", "dialects", "text", "data"},
    "server": {"dialects", "frontend", "checkpoint", "text", "data"},
    "dialects": {"text", "data"},
    "offline": {"api", "frontend", "client", "text", "data"},
    "api": {"frontend", "text", "data"},
    "frontend": {"checkpoint", "models", "text", "data"},
    "engine": {"engine.scheduling", "engine.execution", "engine.weights", "checkpoint", "models"}
    | {"kernels", "text"},
    "engine.execution": {"engine.scheduling", "engine.weights", "checkpoint", "models", "kernels"},
    "engine.weights": {"checkpoint", "models", "kernels"},
    "engine.scheduling": {"text"},
    "client": {"data"},
    "checkpoint": {"models", "kernels"},
    "models": {"kernels"},
    "kernels": set(),
    "text": {"data"},
    "data": set(),
    "protocol": set(),
    "runtime": set(),
    "errors": set(),
}
WITHOUT_TORCH = {"cli", "server", "dialects", "frontend", "engine.scheduling", "client", "text"}
WITHOUT_TORCH |= {"data", "protocol", "view"}
MOST_FILES = 13  # in one folder


def folder_of(module):
    match module.split("."):
        case ["rollout"]:
            return "__init__"
        case ["rollout", "engine", name, *_] if f"engine.{name}" in ALLOWED:
            return f"engine.{name}"
        case ["rollout", name, *_] | [name, *_]:
            return name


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
    own = folder_of(module)
    forbidden = ALLOWED.keys() - ALLOWED[own] - {own} - BASE
    forbidden |= {"torch", "numba", "triton"} if own in WITHOUT_TORCH else set()
    return [name for name in imports_of(source) if folder_of(name) in forbidden]


@pytest.fixture(scope="module")
def sources():
    paths = [*ROOT.glob("rollout/**/*.py"), *ROOT.glob("trainer_bridge/**/*.py")]
    names = (".".join(path.relative_to(ROOT).with_suffix("").parts) for path in paths)
    return {
        name.removesuffix(".__init__"): path.read_text()
        for name, path in zip(names, paths, strict=True)
    }


def test_imports_point_down(sources):
    graphlib.TopologicalSorter(ALLOWED).prepare()  # raises on a cycle
    assert set(map(folder_of, sources)) == ALLOWED.keys()
    wrong = {name: wrong_imports(name, source) for name, source in sources.items()}
    assert {name: found for name, found in wrong.items() if found} == {}


def test_no_modules_import_each_other(sources):
    imports = {name: set(imports_of(source)) - {name} for name, source in sources.items()}
    graphlib.TopologicalSorter(imports).prepare()


def test_folders_stay_small_and_only_the_public_surface_is_loose(sources):
    loose = {path.stem for path in ROOT.glob("rollout/*.py")}
    assert loose == {"__init__", "__main__", "api", "errors"}
    files = Counter(
        path.parent
        for name in ("rollout", "trainer_bridge")
        for path in (ROOT / name).rglob("[!_]*.py")
    )
    assert {folder: count for folder, count in files.items() if count > MOST_FILES} == {}


def test_no_two_classes_share_a_name(sources):
    nodes = (node for source in sources.values() for node in ast.walk(ast.parse(source)))
    names = Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_every_folder_of_tests_has_its_like_in_the_source():
    apart = {"checks", "compatibility", "soak", "support"}
    folders = {path.relative_to(ROOT / "tests").parts[:-1] for path in ROOT.glob("tests/*/**/*.py")}
    homes = {parts[:2]: ROOT.joinpath("rollout", *parts[:2]) for parts in folders}
    missing = [parts for parts, home in homes.items() if not home.is_dir()]
    assert {parts[0] for parts in missing} == apart | {"trainer_bridge"}


def borrowed_names(path, source):
    """Return what a file of tests, checks or benchmarks imports, and should not."""
    tree, ours = ast.parse(source), ("rollout", "trainer_bridge", "tests", "checks", "benchmarks")
    bound = {}  # each imported name's full path
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            bound |= {alias.asname or alias.name: prefix + alias.name for alias in node.names}
    attributes = (
        f"{bound[node.value.id]}.{node.attr}"
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in bound
    )
    forbidden = r"\.(_[A-Za-z]|test_|conftest\b)"
    forbidden += "" if path.startswith("tests/") else r"|^tests\b"
    names = (*bound.values(), *attributes)
    return [name for name in names if name.split(".")[0] in ours and re.search(forbidden, name)]


def test_tests_import_neither_each_other_nor_private_names():
    paths = (x for name in ("tests", "checks", "benchmarks") for x in (ROOT / name).rglob("*.py"))
    sources = {str(path.relative_to(ROOT)): path.read_text() for path in paths}
    found = {path: names for path, text in sources.items() if (names := borrowed_names(path, text))}
    assert found == {}


@pytest.mark.parametrize(
    ("path", "source"),
    [
        ("tests/test_a.py", "from tests.server.test_process import helper"),
        ("tests/test_a.py", "from tests.models import test_experts"),
        ("tests/test_a.py", "from tests.conftest import PROMPT"),
        ("tests/test_a.py", "from rollout.cli import _parser"),
        ("tests/test_a.py", "from rollout import cli; cli._parser()"),
        ("checks/a.py", "from tests.support.models import gap"),
    ],
)
def test_a_borrowed_name_is_found(path, source):
    assert borrowed_names(path, source)


@pytest.mark.parametrize(
    ("module", "source"),
    [
        ("rollout.models.decoder", "from rollout.engine.scheduling import plan"),
        ("rollout.engine.scheduling.core", "from rollout.engine.execution import runner"),
        ("rollout.frontend.builder", "def later():\n    import torch.nn"),
        ("rollout.offline.run", "from trainer_bridge import RolloutClient"),
        ("trainer_bridge.log", "from rollout.engine.scheduling.core import EngineCore"),
        ("rollout.protocol.messages", "import rollout.server.app"),
    ],
)
def test_an_import_that_points_up_is_found(module, source):
    assert wrong_imports(module, source)
