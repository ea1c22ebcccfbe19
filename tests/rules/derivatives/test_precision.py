"""Formulas that PyTorch computes in float32, whatever the dtype."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from layerstack import grad, jvp


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "f",
    [F.glu, lambda x: x.frexp().mantissa, lambda x: x.clone().renorm_(2, 0, 0.5)],
    ids=["glu", "frexp", "renorm"],
)
def test_tangents_in_half_precision(f, dtype):
    x, v = torch.randn(2, 3, 4).to(dtype)
    expected = torch.autograd.functional.jvp(f, x.double(), v.double())[1]
    assert_close(jvp(f, (x,), (v,))[1], expected.to(dtype), atol=0.03, rtol=0.03)


def test_slope_of_a_mantissa_beyond_the_range_of_float32():
    x = torch.tensor([1e-200, 3.0, 1e200], dtype=torch.float64)
    slopes = grad(lambda x: x.frexp().mantissa.sum())(x)
    assert_close(slopes * x, x.frexp().mantissa)
