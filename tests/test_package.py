"""The package as a whole: the direction of its imports, and what it needs at import."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def test_imports_point_one_way():
    order = (
        "cli demo workflows evaluation pretrained data families hosts training sampling plans step schedules runtime"
    )
    order = order.split()
    for path in (ROOT / "fastguide").rglob("*.py"):
        if (own := path.relative_to(ROOT).with_suffix("").parts[1]).startswith("__"):
            continue
        for imported in re.findall(r"from fastguide(?:\.| import )(\w+)", path.read_text("utf-8")):
            assert order.index(imported) >= order.index(own), f"{path} imports {imported}"
    assert not any(re.search(r"(from|import) fastguide\b", p.read_text("utf-8")) for p in ROOT.glob("kernels/**/*.py"))


def test_no_modules_import_each_other():
    """Imports inside functions, and those for type checkers, count too."""
    modules = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in ROOT.glob("fastguide/*/**/*.py")
    }
    graph = {}
    for name, path in modules.items():
        imports = [node for node in ast.walk(ast.parse(path.read_text("utf-8"))) if isinstance(node, ast.ImportFrom)]
        named = {
            full for node in imports for alias in node.names for full in (node.module, f"{node.module}.{alias.name}")
        }
        graph[name] = named & modules.keys()
    graphlib.TopologicalSorter(graph).prepare()


def test_a_step_needs_neither_triton_nor_numba_nor_any_optional_package():
    code = """
import sys
sys.modules.update(dict.fromkeys(["triton", "numba", "diffusers", "matplotlib", "accelerate", "click", "PIL"]))
import torch, fastguide as fg
x = torch.ones(2, 3)
assert fg.guided_euler_step(x, x, 0 * x, omega=fg.Constant(1), s=0, t=0.5).mean() == 2
assert "torch._dynamo" not in sys.modules  # which takes seconds to import
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)


def test_the_first_use_may_be_inside_torch_compile():
    code = """
import torch, fastguide as fg
step = lambda x: fg.guided_euler_step(x, x, 0 * x, omega=1.0, s=0.0, t=0.5, backend="triton")
x = torch.ones(2, 3, device="cuda" if torch.cuda.is_available() else "cpu")
assert torch.compile(step, fullgraph=True, backend="aot_eager")(x).mean() == 2
"""
    pytest.importorskip("triton")
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)
