"""Operands and results that PyTorch's formulas take for constants, against finite differences."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from layerstack import grad, jacfwd, jacrev, jvp, vmap
from tests.tracing.counting import pure_jit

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
OPERANDS = {
    "class weights": lambda v: F.cross_entropy(SCORES, LABELS, v, ignore_index=1),
    "smoothed": lambda v: F.cross_entropy(SCORES * v, LABELS, v, label_smoothing=0.1),
    "one sample": lambda v: F.nll_loss(SCORES[0], LABELS[1], v, reduction="none"),
    "pixels": lambda v: F.nll_loss(IMAGES, LABELS.view(2, 2).expand(2, 2, 2), v, reduction="none"),
    "binary": lambda v: F.binary_cross_entropy(SCORES.sigmoid(), SHARES, v),
    "logits": lambda v: F.binary_cross_entropy_with_logits(SCORES, SHARES, v, pos_weight=v * v),
    "soft margin": lambda v: F.soft_margin_loss(SCORES[0], v, reduction="sum"),
    "multi-margin": lambda v: F.multi_margin_loss(SCORES, LABELS, weight=v),
    "running statistics": lambda v: F.batch_norm(IMAGES, v, v * v),
    "instance statistics": lambda v: F.instance_norm(IMAGES, v, v * v, use_input_stats=False),
}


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
        jitted = pure_jit(derivative(f))
        assert_close(torch.stack([jitted(v) for v in vs]), slopes)
        for outer in (jacrev, jacfwd):
            curvature = differences(derivative(f), vs[0])
            assert_close(outer(derivative(f))(vs[0]), curvature, atol=1e-6, rtol=1e-6)


def test_an_outer_level_differentiates_the_weights_of_an_inner_loss():
    def step(weights):
        return grad(lambda scores: F.cross_entropy(scores, LABELS, weights))(SCORES)

    weights, direction = torch.rand(2, 3).double() + 0.5
    expected = differences(step, weights)
    assert_close(jacrev(step)(weights), expected)
    assert_close(jvp(step, (weights,), (direction,))[1], expected @ direction)
