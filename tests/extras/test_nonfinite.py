import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import layerstack as ls
from layerstack import find_nonfinite
from tests.oracles import loop, plain_grad, rand

aten = torch.ops.aten


def logarithm(x):
    y = x * 2
    z = y.log()
    return z.sin().sum()


def root(x):
    y = x * 2
    z = y.sqrt()
    return z.sin().sum()


def positive(*shape, at, value):
    x = rand(*shape).abs() + 1
    x[at] = value
    return x


def caught(run, *args):
    with pytest.raises(ls.NonFiniteError) as info:
        run(*args)
    return info.value


def is_at(error, op, function, lane):
    """Both functions have their fault on their second line."""
    line = function.__code__.co_firstlineno + 2
    return (error.op, error.line.file, error.line.line, error.lane) == (op, __file__, line, lane)


@pytest.mark.parametrize(("value", "kind"), [(-1.0, "a NaN"), (0.0, "an infinity")])
def test_names_the_op_and_the_line(value, kind):
    error = caught(find_nonfinite(logarithm), positive(3, at=1, value=value))
    assert is_at(error, aten.log.default, logarithm, ())
    assert error.what == f"aten.log made {kind}."


def summed(f):
    return lambda x: f(x).sum()


NESTINGS = {
    "outside vmap": lambda f: find_nonfinite(ls.vmap(ls.grad(f))),
    "between": lambda f: ls.vmap(find_nonfinite(ls.grad(f))),
    "inside grad": lambda f: ls.vmap(ls.grad(find_nonfinite(f))),
    "outside grad of vmap": lambda f: find_nonfinite(ls.grad(summed(ls.vmap(f)))),
    "around vmap in grad": lambda f: ls.grad(summed(find_nonfinite(ls.vmap(f)))),
    "inside vmap in grad": lambda f: ls.grad(summed(ls.vmap(find_nonfinite(f)))),
    "plain autograd": lambda f: lambda x: plain_grad(summed(find_nonfinite(ls.vmap(f))), x),
    "functionalize": lambda f: find_nonfinite(ls.functionalize(ls.vmap(ls.grad(f)))),
}


@pytest.mark.parametrize("nesting", NESTINGS)
def test_names_the_lane_forward_and_backward(nesting):
    nest = NESTINGS[nesting]
    error = caught(nest(logarithm), positive(4, 3, at=(2, 1), value=-1))
    assert is_at(error, aten.log.default, logarithm, (2,))
    error = caught(nest(root), positive(4, 3, at=(3, 1), value=0))
    assert is_at(error, aten.sqrt.default, root, (3,))
    assert error.what == "The backward of aten.sqrt made an infinity in lane 3."
    x = positive(4, 3, at=0, value=2)
    assert_close(nest(root)(x), loop(lambda x: plain_grad(root, x), x))


def test_lanes_of_nested_vmaps_come_outermost_first():
    x = positive(2, 3, 4, at=(1, 0, 3), value=0)
    error = caught(ls.vmap(find_nonfinite(ls.vmap(logarithm)), 2), x)
    assert error.lane == (3, 1)
    error = caught(ls.vmap(ls.grad(summed(find_nonfinite(ls.vmap(root)))), 2), x)
    assert error.lane == (3, 1)


def test_a_lane_that_was_already_bad_hides_no_other():
    x = positive(3, 2, at=(2, 0), value=-1)
    x[0, 0] = torch.nan
    assert caught(find_nonfinite(ls.vmap(logarithm)), x).lane == (2,)


def test_a_tangent_is_checked():
    x = positive(3, at=1, value=0)
    error = caught(find_nonfinite(lambda x: ls.jvp(root, (x,), (torch.ones_like(x),))), x)
    assert is_at(error, aten.sqrt.default, root, ())
    assert error.what.startswith("The tangent of")


def test_a_second_derivative_is_blamed_on_the_forward_op():
    def f(x):
        y = x * 2
        return y.pow(1.5)

    x = torch.zeros(())
    assert find_nonfinite(ls.grad(f))(x) == 0
    assert is_at(caught(find_nonfinite(ls.grad(ls.grad(f))), x), aten.pow.Tensor_Scalar, f, ())


def test_an_in_place_op_is_judged_by_what_it_overwrote():
    assert caught(find_nonfinite(lambda x: (-x).sqrt_()), torch.ones(2)).op is aten.sqrt_.default


def test_masks_and_stale_memory_are_no_fault():
    def f(x):
        scores = x.masked_fill(x < 0, -torch.inf) + torch.full_like(x, -torch.inf).triu(2)
        buffer = torch.empty(3, 3, dtype=x.dtype).fill_(torch.nan)
        buffer.copy_(scores.softmax(1))
        return buffer[0, 0] + (x * 0).norm() + (x * 0).pow(x.abs() + 1).sum()

    x = positive(3, 3, at=(1, 1), value=-1)
    assert_close(find_nonfinite(ls.grad(f))(x), plain_grad(f, x))


def test_a_nan_made_from_a_mask_is_a_fault():
    error = caught(find_nonfinite(lambda x: x.fill_(-torch.inf).softmax(0)), rand(2))
    assert error.op is aten.softmax.int


def test_a_sound_model_is_left_as_it_is():
    model = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.ReLU(inplace=True)).double()

    def loss(x):
        return F.cross_entropy(model(x), torch.tensor(1))

    xs = rand(2, 3)
    expected = loop(lambda x: plain_grad(loss, x), xs)
    assert_close(find_nonfinite(ls.vmap(ls.grad(loss)))(xs), expected)


@pytest.mark.parametrize(
    "nest", [lambda f: ls.jit(find_nonfinite(f)), lambda f: find_nonfinite(ls.jit(f))]
)
def test_a_replay_is_checked_too(nest):
    f = nest(ls.vmap(ls.grad(root)))
    for _ in range(2):
        x = positive(2, 3, at=0, value=2)
        assert_close(f(x), loop(lambda x: plain_grad(root, x), x))
    assert is_at(caught(f, positive(2, 3, at=(1, 1), value=0)), aten.sqrt.default, root, (1,))


def test_a_cast_that_overflows_is_found():
    with pytest.raises(ls.NonFiniteError, match=r"aten\.to.* an infinity in lane 1"):
        ls.find_nonfinite(ls.vmap(lambda x: x.half()))(torch.tensor([1.0, 1e6]))
