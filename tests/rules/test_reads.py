import pytest
import torch
from torch.testing import assert_close

from layerstack import vmap
from layerstack.errors import DivergenceError
from tests.rules.looping import check_against_loop
from tests.rules.samples import cases, mask, real

READS = {  # A read, lanes that agree on it, its outcome, and lanes that do not agree.
    "item": (lambda x: x.item(), [2.0, 2.0], 2.0, [2.0, 3.0]),
    "bool": (bool, [2.0, 3.0], True, [2.0, 0.0]),
    "bool of one element": (bool, [[0.0], [0.0]], False, [[2.0], [0.0]]),
    "equal": (lambda x: x.equal(x.abs()), [[-1, 2], [3, -4]], False, [[1, 2], [3, -4]]),
    "allclose": (lambda x: x.allclose(x + 1, atol=0, rtol=0.1), [20.0, 30.0], True, [20.0, 1.0]),
    "nonzero": (lambda x: len(x.nonzero()), [[0, 1], [2, 0]], 1, [[0, 1], [2, 3]]),
}


@pytest.mark.parametrize("name", READS)
def test_a_read_succeeds_exactly_when_the_lanes_agree_on_its_outcome(name):
    read, agreeing, outcome, differing = READS[name]
    seen = []

    def function(x):
        seen.append(read(x))
        return x

    vmap(function)(torch.tensor(agreeing))
    vmap(vmap(function))(torch.tensor([agreeing, agreeing[::-1]]))
    assert seen == [outcome, outcome]
    with pytest.raises(DivergenceError):
        vmap(function)(torch.tensor(differing))


@cases(
    {
        "matrix": (torch.nonzero, mask(2, 3, count=2)),
        "0-d": (torch.nonzero, real()),
        "where": (torch.where, mask(2, 3, count=4)),
    }
)
def test_nonzero(function, makers):
    check_against_loop(function, makers)


def test_distributions_check_the_arguments_of_every_lane():
    def variance(scale):
        return torch.distributions.Normal(0.0, scale, validate_args=True).variance

    assert_close(vmap(variance)(torch.tensor([2.0, 3.0])), torch.tensor([4.0, 9.0]))
    with pytest.raises(ValueError, match="scale"):
        vmap(variance)(torch.tensor([2.0, -3.0]))


def test_an_assertion_fails_if_it_fails_in_any_lane():
    def checked(x):
        torch._assert_async(x, "found a zero")
        return x

    valid = torch.tensor([1.0, 2.0], device="cpu")
    assert_close(vmap(checked)(valid), valid)
    with pytest.raises(RuntimeError, match="found a zero"):
        vmap(checked)(valid - 2)
