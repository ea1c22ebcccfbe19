"""Where a ragged size would reach Python, the examples diverge. The padded size never does."""

import pytest
import torch
from torch.testing import assert_close

import layerstack as ls
from tests.oracles import DoubledSlope, loop

XS = [[1.0, -2.0, -3.0, -4.0], [1.0, 2.0, 3.0, -4.0], [-1.0, 2.0, -3.0, 4.0]]


def hooked(h):
    h = h.detach().requires_grad_()
    h.register_hook(lambda g: g * len(g))
    return torch.autograd.grad(h.sum(), h)[0].sum()


READS = {
    "len": len,
    "shape": lambda h: h.shape[0],
    "unpacking": lambda h: sum([*h[:, None].shape]),
    "joined shapes": lambda h: ((2,) + h.shape + (3,))[1],  # noqa: RUF005
    "size": lambda h: h.size(-1),
    "unbound size": lambda h: torch.Tensor.size(h)[0],
    "numel": torch.numel,
    "nbytes": lambda h: h.nbytes,
    "stride": lambda h: torch.stack([h, h]).stride(0),
    "a factory": lambda h: torch.ones(h.shape).sum(),
    "iteration": lambda h: sum(h),
    "tolist": lambda h: len((h * 0).tolist()),
    "a rank": lambda h: h.squeeze().ndim,
    "a hook": hooked,
    "a reshape in place": lambda h: h.unsqueeze_(0).sum(),
    "a Function": lambda h: DoubledSlope.apply(h).sum(),
    "an inner vmap": lambda h: ls.vmap(torch.sin)(h).sum(),
    "an inner grad": lambda h: ls.grad(lambda h: h.sin().sum())(h).sum(),
    "a subclass": lambda h: h.as_subclass(type("Own", (torch.Tensor,), {})).numel(),
}


@pytest.mark.parametrize("name", READS)
def test_a_read_diverges_and_can_be_split(name):
    def f(x):
        return x * READS[name](x[x > 0])

    xs = torch.tensor(XS)
    with pytest.raises(ls.DivergenceError, match="1, 3, 2"):
        ls.vmap(f)(xs)
    assert_close(ls.vmap(f, divergence="split")(xs), loop(f, xs))


def test_a_selection_is_not_split_unless_python_reads_its_size():
    starts = []
    ls.vmap(lambda x: starts.append(1) or x[x > 0].sum(), divergence="split")(torch.tensor(XS))
    assert starts == [1]


def test_a_result_must_be_dense():
    with pytest.raises(ls.DivergenceError, match="number of selected elements"):
        ls.vmap(lambda x: x[x > 0])(torch.tensor(XS))


def test_a_selection_that_escapes_cannot_be_used():
    stored = []
    ls.vmap(lambda x: stored.append(x[x > 0]) or x)(torch.tensor(XS))
    with pytest.raises(ls.EscapedTensorError):
        stored[0].sum()


@pytest.mark.filterwarnings("ignore::layerstack.LoopWarning")
@pytest.mark.parametrize(
    "f",
    [
        lambda x: x[x > 0][1],
        lambda x: x[x > 0][-2],
        lambda x: x[x > 0][torch.tensor([0, 1])].sum(),
        lambda x: x[x > 0].index_add(0, torch.tensor([1]), x[:1]).sum(),
        lambda x: x[x > 1].max(),
        lambda x: (x[x > 0] + x[:3]).sum(),
        lambda x: x[x > 0] @ x[x < 0],
        lambda x: x[x > 0].view(-1, 3).sum(),
        lambda x: x.index_put(((x > 0).nonzero()[:, 0] + 1,), x[x > 0]),
        lambda x: x.masked_scatter(x < 0, x[x > 0]),
    ],
)
def test_what_fails_for_one_example_does_not_use_the_padding(f):
    xs = torch.tensor(XS)
    for run in lambda: loop(f, xs), lambda: ls.vmap(f)(xs):
        with pytest.raises((RuntimeError, IndexError)):
            run()


def test_an_error_that_only_some_examples_would_catch_diverges():
    def f(x):
        try:
            return x[x > 1].amax()
        except (RuntimeError, IndexError):
            return x[0]

    xs = torch.tensor(XS)
    with pytest.raises(ls.DivergenceError):
        ls.vmap(f)(xs)
    assert_close(ls.vmap(f, divergence="split")(xs), loop(f, xs))


def test_examples_that_draw_different_amounts_cannot_draw_the_same():
    with pytest.raises(ls.DivergenceError):
        ls.vmap(lambda x: torch.rand_like(x[x > 0]).sum(), randomness="same")(torch.tensor(XS))


def test_a_collective_needs_one_shape():
    with pytest.raises(ls.DivergenceError):
        ls.vmap(lambda x: ls.psum(x[x > 0], "i").sum(), axis_name="i")(torch.tensor(XS))
