"""Imports run one way, and `import minidl` stays light."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "minidl"
METHODS = PACKAGE / "tensor" / "methods.py"  # the one file that may name what lies above it
CORE = [
    {"backend", "support"},
    {"tensor"},
    {"ops"},
    {"autograd", "linalg", "cuda"},
    {"layers", "optim"},
    {"serialization", "speed"},
    {"func"},
]
TOOLS = [{"data", "explain", "onnx"}, {"training", "utils", "vision"}, {"compat"}, {"lab"}, {"cli"}]
LEVELS = [*CORE, {"fast"}, *TOOLS, {"__init__", "__main__"}]
LEVEL = {name: level for level, names in enumerate(LEVELS) for name in names}


def imported_modules(path):
    tree = ast.parse(path.read_text(encoding="utf-8"))
    tree.body = [node for node in tree.body if not ast.unparse(node).startswith("if TYPE_CHECKING")]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("part", sorted(LEVEL))
def test_a_part_imports_only_what_lies_below_it(part):
    for path in [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/**/*.py")]:
        for module in imported_modules(path):
            top, other, *_ = [*module.split("."), None]
            assert top != "torch", path
            if top == "minidl" and other not in (part, "__version__", None) and path != METHODS:
                assert other != "fast", f"{path} imports {module}, and not through the seam"
                assert LEVEL[other] < LEVEL[part], f"{path} imports {module}"


def test_every_part_has_a_level():
    parts = {path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("*.py")}
    assert parts | {"fast"} == set(LEVEL)


def test_importing_minidl_loads_nothing_heavier_than_numpy():
    code = "import sys, numpy; known = set(sys.modules); import minidl; print(*set(sys.modules) - known)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    packages = {name.partition(".")[0] for name in loaded if not name.startswith(("_", "cython"))}
    assert packages - sys.stdlib_module_names - {"numpy"} == {"minidl"}


def test_no_files_import_each_other():
    paths = {
        ".".join(p.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): p
        for p in PACKAGE.rglob("*.py")
    }
    needs = {
        name: {each if each in paths else each.rpartition(".")[0] for each in imported_modules(path)} & paths.keys()
        for name, path in paths.items()
        if path != METHODS
    }
    order = graphlib.TopologicalSorter({name: others - {name} for name, others in needs.items()}).static_order()
    assert len(list(order)) == len(paths)  # it raises CycleError, which names the files
