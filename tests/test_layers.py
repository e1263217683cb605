"""Imports point one way."""

import ast
import subprocess
import sys
from pathlib import Path

import networkx as nx
import pytest

ROOT = Path(__file__).parent.parent
# The compiler's core, from the bottom up. A part may import only those before it, and the ground under them all.
CORE = ["ir", "targets", "rules", "memory", "egraph", "lower", "extract", "report", "passes", "tuning", "pipeline"]
# A part that the rest must not know of: who may import it.
CONFINED = {"egglog": {"egraph"}, "llvmlite": {"lower"}, "highspy": {"extract"}, "eggjit.cli": {"cli", "__main__"}}


def modules():
    return {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in ROOT.glob("eggjit/**/*.py")}


def imported(node, at_load_only):
    """The full names that a piece of code imports. What runs only for a type checker does not count."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert not node.level, "imports are absolute"
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif isinstance(node, ast.If) and "TYPE_CHECKING" in ast.unparse(node.test):
        return
    elif not (at_load_only and isinstance(node, ast.FunctionDef)):
        for child in ast.iter_child_nodes(node):
            yield from imported(child, at_load_only)


def imports(at_load_only=False):
    """(the importing module, the imported name)"""
    trees = {module: ast.parse(path.read_text("utf-8")) for module, path in modules().items()}
    return [(module, name) for module, tree in trees.items() for name in imported(tree, at_load_only)]


def part(name):
    return name.split(".")[1]


def graph_of_parts(edges):
    parts = set(map(part, modules()))
    ours = [(part(a), part(b)) for a, b in edges if b.startswith("eggjit.") and part(b) in parts]
    return nx.DiGraph((a, b) for a, b in ours if a != b)


def test_no_part_imports_itself_by_way_of_others():
    assert list(nx.simple_cycles(graph_of_parts(imports(at_load_only=True)))) == []


@pytest.mark.parametrize("lower", CORE)
def test_the_core_imports_nothing_above_itself_even_lazily(lower):
    graph = graph_of_parts(imports())
    assert not set(graph.successors(lower)) & set(CORE[CORE.index(lower) + 1 :])


@pytest.mark.parametrize("library", CONFINED)
def test_only_its_own_part_imports(library):
    users = {part(module) for module, name in imports() if f"{name}.".startswith(f"{library}.")}
    assert users and users <= CONFINED[library]


def test_private_jax_names_are_in_one_module():
    assert {module for module, name in imports() if name.startswith("jax._src")} == {"eggjit.compat"}


def test_nothing_is_unpickled():
    assert not [pair for pair in imports() if pair[1].split(".")[0] in ("pickle", "marshal", "dill", "cloudpickle")]


def test_importing_eggjit_loads_no_compiler():
    code = "import sys, eggjit; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert not {"egglog", "llvmlite", "highspy", "networkx", "hypothesis"} & set(loaded.split())
