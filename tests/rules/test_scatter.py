import pytest
import torch
from torch.nn import functional as F

from layerstack import vmap
from tests.rules.looping import check_against_loop, check_rule
from tests.rules.samples import cases, distinct, ints, real

pytestmark = pytest.mark.filterwarnings("ignore:index_reduce")

UPDATES = {
    "scatter": ("scatter", distinct(4, 2, 2), real(3, 3)),
    "scatter_add": ("scatter_add", ints(0, 4, 2, 3), real(3, 3)),
    "scatter_reduce": ("scatter_reduce", ints(0, 4, 3, 3), real(3, 3), "mean"),
    "index_add": ("index_add", ints(0, 4, 3), real(3, 3)),
    "index_add at one": ("index_add", ints(0, 4), real(3, 1)),
    "index_copy": ("index_copy", distinct(4, 3), real(3, 3)),
    "index_reduce": ("index_reduce", ints(0, 4, 3), real(3, 3), "amax"),
    "index_fill": ("index_fill", ints(-4, 4, 3), real()),
}


@pytest.mark.parametrize("suffix", ["", "_"])
@pytest.mark.parametrize("name", UPDATES)
def test_update_along_a_dim(name, suffix):
    method, index, source, *options = UPDATES[name]

    def update(x, index, source):
        return getattr(x.clone(), method + suffix)(-1, index, source, *options)

    check_rule(update, [real(3, 4), index, source])


@cases(
    {
        "gather": (lambda x, i: x.gather(1, i), real(3, 4), ints(0, 4, 2, 3)),
        "gather one": (lambda x, i: x.gather(0, i), real(3), ints(0, 3)),
        "index_select": (lambda x, i: x.index_select(1, i), real(3, 4, 2), ints(0, 4, 3)),
        "index_select one": (lambda x, i: x.index_select(0, i), real(3, 3), ints(0, 3)),
        "scatter a number": (lambda x, i: x.scatter(0, i, 2.0), real(3, 3), ints(0, 3, 1, 3)),
        "fill with a number": (lambda x, i: x.index_fill(0, i, 2.0), real(3, 3), ints(-3, 3, 2)),
        "add scaled": (
            lambda x, i, v: x.index_add(0, i, v, alpha=0.1),
            *(real(3), ints(0, 3, 4), real(4)),
        ),
    }
)
def test_along_a_dim(function, makers):
    check_rule(function, makers)


@pytest.mark.parametrize("method", ["scatter", "index_add", "index_copy", "index_fill"])
def test_a_0d_example_is_updated_as_one_element(method):
    def update(x, index, source):
        return getattr(x, method)(0, index, source)

    check_against_loop(update, [real(), ints(0, 1), real()])


@pytest.mark.skipif(torch.empty(0).is_cuda, reason="a bad index ends the CUDA context")
@pytest.mark.parametrize("bad", [3, -4])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x[i],
        lambda x, i: x.index_put((i,), x[:1]),
        lambda x, i: x.gather(0, i),
        lambda x, i: x.scatter(0, i, x),
        lambda x, i: x.index_select(0, i),
        lambda x, i: x.index_add(0, i, x[:1]),
        lambda x, i: x.index_fill(0, i, 0.0),
        lambda x, i: x.take(i),
        lambda x, i: x.put(i, x[:1]),
        lambda x, i: F.one_hot(i, 3),
    ],
)
def test_an_index_out_of_range_never_reaches_another_lane(function, bad):
    failure = pytest.raises((IndexError, RuntimeError), match=r"out of (bounds|range)")
    with torch.device("cpu"), failure:  # A failed assertion would end the GPU's context.
        vmap(function)(torch.randn(3, 3), torch.tensor([[0], [bad], [0]]))


@pytest.mark.parametrize("dim", [0, 1])
def test_the_source_of_index_select_may_be_written_before_the_backward_pass(dim):
    def f(x, index):
        y = x * 2
        chosen = y.index_select(dim, index)
        y.zero_()
        return chosen.square().sum()

    xs, indices = torch.randn(2, 3, 4, requires_grad=True), torch.tensor([[0, 2], [1, 1]])
    got = torch.autograd.grad(vmap(f)(xs, indices).sum(), xs)
    torch.testing.assert_close(got, torch.autograd.grad(sum(map(f, xs, indices)), xs))
    with pytest.raises(IndexError):
        vmap(f)(xs, -indices)
