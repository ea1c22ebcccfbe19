"""A function of torch's that a program has patched runs once, as it does with no transform."""

import subprocess
import sys

import pytest
import torch
from torch.nn import functional as nnf
from torch.testing import assert_close

import layerstack as ls
from tests.tracing.counting import replaying_at_once

USES = {
    "a native method": (torch.Tensor, "sin", lambda x: x.sin()),
    "a method in Python": (torch.Tensor, "norm", lambda x: x.norm()),
    "an operator": (torch.Tensor, "__mul__", lambda x: x * 2),
    "the method behind an operator": (torch.Tensor, "mul", lambda x: x * 2),
    "a native function": (torch, "cos", lambda x: torch.cos(x)),
    "a function in Python": (nnf, "softmax", lambda x: nnf.softmax(x, 0)),
}
WAYS = {
    "plain": lambda f, x, path: f,
    "jit": lambda f, x, path: ls.jit(f),
    "pure": lambda f, x, path: ls.jit(f, pure=True),
    "check": lambda f, x, path: ls.check(f),
    "export": lambda f, x, path: (ls.export(f, (x,), path), ls.load(path))[1],
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("use", USES)
def test_a_patch_that_calls_the_original_runs_once(use, way, monkeypatch, tmp_path):
    owner, name, f = USES[use]
    original, xs = getattr(owner, name), torch.randn(2, 3)
    monkeypatch.setattr(owner, name, lambda *a, **k: torch.add(original(*a, **k), 100))
    with replaying_at_once():
        mapped = WAYS[way](ls.vmap(f), xs, tmp_path / "f.pt2")
        for _ in range(4):
            assert_close(mapped(xs), torch.stack([f(x) for x in xs]))


@pytest.mark.slow
def test_an_operator_may_be_patched_before_the_first_transform():
    program = """
import torch
original = torch.Tensor.__mul__
torch.Tensor.__mul__ = lambda a, b: original(a, b) + 100
import layerstack
f = layerstack.jit(layerstack.vmap(lambda x: x * 2))
print([f(torch.ones(1)).item() for _ in range(3)])
"""
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed.strip() == str([102.0] * 3)
