"""The package as a whole: what it exports, what it imports, and what importing it does."""

import ast
import graphlib
import inspect
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest
import torch

import layerstack
from layerstack import private

ROOT = Path(layerstack.__file__).parent
SOURCES = sorted(ROOT.rglob("*.py"))
# A part imports only from those before it.
ORDER = ["errors", "private", "core", "rules", "interpreters", "functions", "ordinary"]
ORDER += ["transforms", "graphs", "passes", "tracing", "control", "inspecting", "exporting"]
ORDER += ["debugging", "layers", "extend", "extras", "__init__", "cli", "__main__"]


def imports_of(path):
    """Those that serve only annotations never run, and are left out."""
    code = re.sub(r"(?m)^if TYPE_CHECKING:\n(    .*\n)+", "if False:\n    pass\n", path.read_text())
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def describe(name, value):
    if inspect.isclass(value) and issubclass(value, BaseException):
        public = [c for c in value.__mro__[1:] if c.__name__ != "Refusal"]
        direct = [c for c in public if not any(o is not c and issubclass(o, c) for o in public)]
        bases = (base.__name__ for base in direct)
        return f"class {name}({', '.join(bases)})"
    if inspect.isclass(value) and hasattr(value, "__members__"):
        return f"enum {name}: {', '.join(value.__members__)}"
    if not callable(value):
        return f"module {name}"
    signature = inspect.signature(value)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return f"{name}{signature.replace(parameters=bare, return_annotation=signature.empty)}"


def test_the_public_names_and_signatures_are_pinned():
    """A released name or argument never goes away, so this file only ever gains."""
    lines = [describe(name, getattr(layerstack, name)) for name in layerstack.__all__]
    extend = layerstack.extend
    lines += [describe(f"extend.{name}", getattr(extend, name)) for name in extend.__all__]
    assert lines == Path(__file__).with_name("public_api.txt").read_text().splitlines()


@pytest.mark.parametrize("name", torch.func.__all__)
def test_a_call_written_for_torch_func_fits(name):
    ours, theirs = (
        inspect.signature(getattr(lib, name)).parameters for lib in (layerstack, torch.func)
    )
    assert [(p.name, p.kind, p.default) for p in list(ours.values())[: len(theirs)]] == [
        (p.name, p.kind, p.default) for p in theirs.values()
    ]


def test_the_reference_names_everything_public():
    reference = (ROOT.parent / "docs" / "api.md").read_text()
    assert [name for name in layerstack.__all__ if not re.search(rf"`{name}\b", reference)] == []


def test_imports_run_one_way():
    def rank(name):
        return ORDER.index(name if name in ORDER else "__init__")

    backward = [
        (str(path.relative_to(ROOT)), name)
        for path in SOURCES
        for name in imports_of(path)
        if name.startswith("layerstack.")
        and rank(name.split(".")[1]) > rank(path.relative_to(ROOT).parts[0].removesuffix(".py"))
    ]
    # The extras are written as a user would write them, against the package's public names.
    assert [pair for pair in backward if not pair[0].startswith("extras")] == []


def test_imports_run_one_way_inside_each_folder():
    """Among the files and subfolders of one folder, none imports itself by way of the others."""
    modules = {".".join(path.relative_to(ROOT.parent).with_suffix("").parts) for path in SOURCES}
    needs = defaultdict(set)
    for path in SOURCES:
        own = path.relative_to(ROOT.parent).with_suffix("").parts
        for name in imports_of(path):
            target = (name if name in modules else name.rpartition(".")[0]).split(".")
            depth = next(
                (i for i, (a, b) in enumerate(zip(own, target, strict=False)) if a != b), 0
            )
            if depth > 1:
                needs[own[: depth + 1]].add(tuple(target[: depth + 1]))
    assert len(needs) > 100
    graphlib.TopologicalSorter(needs).prepare()  # It raises with the cycle.


def test_nothing_outside_a_layer_tests_its_tag_or_guesses_at_its_state():
    tag = re.compile(r"\.key (is|in|not|==|!=)|(getattr|hasattr)\([\w.]+\.(meta|state|handlers),")
    assert [path.name for path in SOURCES if tag.search(path.read_text())] == []


def test_private_torch_names_live_in_one_module():
    def is_private(dotted):
        parts = dotted.split(".")
        hidden = any(part.startswith("_") and not part.endswith("__") for part in parts)
        return parts[0] == "torch" and parts[1:2] != ["ops"] and hidden

    found = []
    for path in SOURCES:
        if "private" not in path.relative_to(ROOT).with_suffix("").parts:
            nodes = ast.walk(ast.parse(path.read_text()))
            names = [ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute)]
            names = [name for name in names if re.fullmatch(r"[\w.]+", name)]
            found += [(path.name, n) for n in (*names, *imports_of(path)) if is_private(n)]
    assert found == []


def test_no_work_is_left_to_torch_func():
    pattern = re.compile(r"import functorch\b|torch\.func\.\w+\(|torch\.vmap\(|_C\._functorch")
    users = [path.name for path in SOURCES if pattern.search(path.read_text())]
    assert users == ["functorch.py"]  # It only asks, so that the layers can run inside.


def test_this_torch_has_every_private_name():
    assert private.moved == []


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)


IMPORT = """
import sys, warnings, torch, torch.utils.checkpoint
from tests.oracles import thread_state

def snapshot():
    modules = [m for name, m in list(sys.modules.items()) if name in before]
    classes = [c for m in modules for c in list(vars(m).values()) if isinstance(c, type)]
    entries = {
        (id(owner), name): id(value)
        for owner in (*modules, *classes)
        for name, value in list(vars(owner).items())
        if callable(value) and type(owner).__name__ != "_OpNamespace"
    }
    return entries, thread_state(), torch.get_rng_state().tolist(), list(warnings.filters)

before = {name for name in sys.modules if name.startswith("torch") and "ops" not in name}
entries, *state = snapshot()
import layerstack
entries_after, *state_after = snapshot()
assert state == state_after
assert all(entries_after[key] == value for key, value in entries.items())
assert "__getattribute__" not in vars(type(torch.autograd.Function))
heavy = {"torch._dynamo", "torch._inductor", "sympy", "layerstack.rules.linalg"}
assert not heavy & set(sys.modules), heavy & set(sys.modules)
"""


@pytest.mark.slow
def test_importing_changes_nothing_in_torch_and_loads_nothing_heavy():
    done = run_python(IMPORT)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_the_first_transform_reports_private_names_that_have_moved():
    done = run_python(
        "import torch\n"
        "del torch._C._ForceDispatchKeyGuard, torch._C._len_torch_dispatch_stack\n"
        "from layerstack import grad\n"
        "print('imported')\n"
        "grad(torch.sin)(torch.ones(()))\n"
    )
    assert done.stdout == "imported\n"
    for part in ("UnsupportedError", "_ForceDispatchKeyGuard", private.SUPPORTED_TORCH):
        assert part in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    ["grad(f)(x)", "jvp(f, (x,), (x,))[1]", "functionalize(torch.cos)(x)", "vmap(torch.cos)(x)"],
)
def test_any_transform_can_be_the_first(call):
    done = run_python(
        "import torch\n"
        "from layerstack import functionalize, grad, jvp, vmap\n"
        "f, x = lambda x: x.sin().sum(), torch.ones(1)\n"
        f"assert torch.allclose({call}, x.cos())\n"
    )
    assert done.returncode == 0, done.stderr
