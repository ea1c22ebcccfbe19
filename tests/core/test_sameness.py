"""Wherever one value stands for another, -0.0 is not 0.0, and NaN is NaN."""

import dataclasses
import math
from fractions import Fraction

import pytest
import torch
from torch.testing import assert_close

import layerstack as ls
from layerstack.core.sameness import same_elements
from tests.oracles import loop


@pytest.mark.parametrize("dtype", [torch.half, torch.double, torch.cfloat, torch.float8_e5m2])
def test_each_element_is_the_same_only_as_itself(dtype):
    x = torch.tensor([0.0, -0.0, 1.0, math.inf, math.nan]).to(dtype)
    assert torch.equal(same_elements(x[:, None], x), torch.eye(5, dtype=torch.bool))


def test_branches_may_return_zeros_of_either_sign():
    got = ls.vmap(lambda p: 1 / ls.cond(p, lambda: 0.0, lambda: -0.0))(torch.tensor([True, False]))
    assert got.tolist() == [math.inf, -math.inf]


def test_chunks_agree_on_a_python_nan():
    _, number = ls.vmap(lambda x: (x, float("nan")), chunk_size=1)(torch.ones(2))
    assert math.isnan(number)


def test_a_write_through_numpy_may_change_only_the_sign_of_a_zero():
    def f(x):
        zeros = torch.zeros(2, device="cpu")
        zeros.numpy()[0] = -0.0
        return x / zeros

    xs = torch.ones(3, 2, device="cpu")
    assert_close(ls.vmap(f)(xs), loop(f, xs))


@pytest.mark.filterwarnings("ignore::layerstack.LoopWarning")
def test_lanes_that_hold_the_two_zeros_disagree_on_a_number():
    xs, zeros = torch.ones(2, 3), torch.tensor([0.0, -0.0])
    got = ls.vmap(lambda x, zero: 1 / torch.nn.functional.threshold(x, 100.0, zero))(xs, zeros)
    assert got[:, 0].tolist() == [math.inf, -math.inf]
    with pytest.raises(ls.DivergenceError):
        ls.vmap(lambda x, zero: x / zero.item())(xs, zeros)


@dataclasses.dataclass
class Gain:
    value: float = dataclasses.field(compare=False)


@pytest.mark.filterwarnings("ignore::layerstack.RetraceWarning")
@pytest.mark.parametrize("pure", [False, True])
def test_equal_objects_that_can_be_told_apart_stay_with_their_branches(pure):
    def f(x):
        y, gain = ls.cond(x > 0, lambda: (x * 1, Gain(2.0)), lambda: (x * 1, Gain(3.0)))
        return y * gain.value

    xs, fast = torch.tensor([1.0, -1.0]), ls.jit(ls.grad(f), pure=pure)
    assert [fast(x).item() for x in (*xs, *xs)] == [2.0, 3.0, 2.0, 3.0]
    with pytest.raises(ls.DivergenceError, match="no tensor can hold"):
        ls.vmap(f)(xs)


def test_chunks_agree_on_an_object_by_its_own_equality():
    _, half = ls.vmap(lambda x: (x, Fraction(1, 2)), chunk_size=1)(torch.ones(2))
    assert half == 0.5
