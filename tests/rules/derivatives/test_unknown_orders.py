"""Orders that an op's formula does not expect: plain double backward inside grad, and the fifth."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from layerstack import grad


@pytest.mark.parametrize(
    ("f", "point", "expected"),
    [
        (lambda v: v[0] ** v[1], [2.0, 0.0], [0.5, 0.5 + math.log(2) ** 2]),
        (lambda v: F.mish(v).sum(), [800.0, 0.0], [0.0, 0.64]),
    ],
    ids=["exponent at 0", "mish far out"],
)
def test_plain_autograd_inside_grad(f, point, expected):
    def total_slope(v):
        return torch.autograd.grad(f(v), v, create_graph=True)[0].sum()

    assert_close(grad(total_slope)(torch.tensor(point)), torch.tensor(expected))


def test_det_of_a_matrix_of_rank_zero_beyond_fourth_order():
    direction = torch.randn(5, 5, dtype=torch.float64)

    def derivative(t):
        return torch.det(t * direction)

    for _ in range(6):  # One more than its degree.
        derivative = grad(derivative)
    assert abs(derivative(torch.zeros((), dtype=torch.float64))) < 1e-9
