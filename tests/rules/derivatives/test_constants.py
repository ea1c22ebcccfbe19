"""Operands and results that PyTorch's formulas take for constants, against finite differences."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from layerstack import grad, jacfwd, jacrev, jit, vmap

torch.manual_seed(0)
SCORES, IMAGES = torch.randn(4, 3).double(), torch.randn(2, 3, 2, 2).double()
SHARES, LABELS = torch.rand(4, 3).double(), torch.tensor([0, 2, 1, 2])

# Functions of three positive numbers.
RESULTS = {
    "lstsq": lambda v: torch.linalg.lstsq(SCORES * v, SHARES, driver="gelsd").singular_values,
    "view as itself": lambda v: F.softplus(v.view(v.dtype)),
    "view as complex": lambda v: (SCORES * v).flatten().view(torch.complex128).abs(),
    "view as real": lambda v: (v * (2 + 1j)).view(torch.float64),
    "layer statistics": lambda v: torch.cat(
        torch.native_layer_norm(SCORES * v, [3], None, None, 0.1)[1:]
    ),
    "group statistics": lambda v: torch.cat(
        torch.native_group_norm(SCORES * v, None, None, 4, 3, 1, 1, 0.1)[1:]
    ),
    "batch statistics": lambda v: torch.cat(
        torch.native_batch_norm(SCORES * v, None, None, None, None, True, 0.1, 0.1)[1:]
    ),
}
OPERANDS = {}


def differences(f, v):
    steps = torch.eye(len(v), dtype=v.dtype) * 1e-5
    return torch.stack([(f(v + step) - f(v - step)) / 2e-5 for step in steps], -1)


@pytest.mark.parametrize("name", [*RESULTS, *OPERANDS])
def test_first_and_second_derivatives(name):
    def f(v):
        return (RESULTS | OPERANDS)[name](v).sin().sum()

    vs = torch.rand(2, 3).double() + 0.5
    slopes = torch.stack([differences(f, v) for v in vs])
    for derivative in (grad, jacfwd):
        assert_close(vmap(derivative(f))(vs), slopes)
        assert_close(derivative(lambda vs: vmap(f)(vs).sum())(vs), slopes)
        jitted = jit(derivative(f))
        assert_close(torch.stack([jitted(v) for v in vs]), slopes)
        for outer in (jacrev, jacfwd):
            curvature = differences(derivative(f), vs[0])
            assert_close(outer(derivative(f))(vs[0]), curvature, atol=1e-6, rtol=1e-6)
