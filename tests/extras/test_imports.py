import ast
import sys
from pathlib import Path

import pytest

import layerstack

FILES = sorted(Path(layerstack.__file__).parent.glob("extras/*.py"))


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_extras_use_only_the_public_api(path):
    public = {"layerstack": layerstack.__all__, "layerstack.extend": layerstack.extend.__all__}
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            assert {alias.name for alias in node.names} <= {
                *sys.stdlib_module_names,
                "torch",
                *public,
            }
        elif isinstance(node, ast.ImportFrom):
            assert not node.level
            if node.module.startswith("layerstack") and ".extras." not in node.module:
                assert {alias.name for alias in node.names} <= set(public[node.module])
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "layerstack":
            assert node.attr in layerstack.__all__
