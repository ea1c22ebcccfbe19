import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from layerstack import grad, jacfwd, vmap
from tests.oracles import loop, plain_grad, rand


def masked_assignment(x, index):
    y = x.clone()
    y[index > 0] = x[0] * 2
    return y


@pytest.mark.parametrize("derivative", [grad, jacfwd])
@pytest.mark.parametrize(
    "function",
    [
        masked_assignment,
        lambda x, index: x.index_put((index > 0,), x[:1].cos(), accumulate=True),
        lambda x, index: x.index_fill(0, index, x[1] * 2),
        lambda x, index: x.clone().index_fill_(0, index, x[1] * 2),
        lambda x, index: x * F.one_hot(index, 4),
        lambda x, index: x * 2 if x[0] else x,
    ],
    ids=["assign", "accumulate", "index_fill", "index_fill_", "one_hot", "bool"],
)
def test_a_derivative_needs_no_more_agreement_than_its_function(function, derivative):
    xs, indices = rand(3, 4), torch.tensor([[0, 0, 0, 0], [0, 1, 1, 0], [3, 2, 1, 0]])

    def loss(x, index):
        return function(x, index).sin().sum()

    expected = loop(lambda x, index: plain_grad(lambda x: loss(x, index), x), xs, indices)
    assert_close(vmap(derivative(loss))(xs, indices), expected)


def test_one_hot_checks_its_labels_under_grad():
    with torch.device("cpu"), pytest.raises(RuntimeError, match="out of bounds"):
        grad(lambda x: (x * F.one_hot(torch.tensor(2) + 1, 3)).sum())(rand(3))
