"""Each tensor has a tangent of its own, and one that is known to be zero stays so."""

import pytest
import torch
from torch.testing import assert_close

from layerstack import jacfwd, jacrev, jvp

# Their forward formulas hand on the operand's tangent.
PASSING_ON = {
    "sub": lambda y: y - 1.5,
    "remainder": lambda y: y % 5,
    "fmod": lambda y: y.fmod(5),
    "frac": torch.frac,
    "twice": lambda y: y.frac() - 1.5,
    "a view of it": lambda y: y[1:] - 1.5,
}


@pytest.mark.parametrize("written", [0, 1])
@pytest.mark.parametrize("is_input", [False, True])
@pytest.mark.parametrize("name", PASSING_ON)
def test_a_write_changes_only_the_tangent_of_its_target(name, is_input, written):
    def f(x):
        y = x if is_input and written else x * 2 - 0.1
        pair = y, PASSING_ON[name](y)
        pair[written].mul_(3)
        return pair

    x = torch.tensor([0.2, 0.7, 1.1])
    assert_close(jacfwd(f)(x), jacrev(f)(x))


def test_a_whole_view_that_is_written_shares_its_tangent_with_its_base():
    def f(x):
        base = torch.zeros(2)
        view = base.view(2).copy_(x)
        base.mul_(3)
        return view

    assert_close(jvp(f, (torch.ones(2),), (torch.ones(2),))[1], torch.full((2,), 3.0))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_constant_of_another_dtype_gives_no_nan_at_infinity(dtype):
    x, scale = torch.tensor([1.0, -torch.inf], dtype=dtype), torch.tensor(2.0, dtype=torch.float64)
    assert_close(jvp(lambda y: y * scale, (x,), (torch.ones_like(x),))[1], torch.full_like(x, 2))


@pytest.mark.parametrize("whole", [slice(None), ...])
def test_a_copy_from_another_dtype_gives_a_tangent_of_the_targets(whole):
    def f(x):
        y = torch.zeros(2)
        y[whole] = x.bfloat16()
        return y.add_(x / 1024)

    assert_close(jvp(f, (torch.ones(2),), (torch.ones(2),))[1], torch.full((2,), 1 + 1 / 1024))
