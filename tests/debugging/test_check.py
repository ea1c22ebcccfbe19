import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import layerstack as ls
from layerstack import Batched
from tests.oracles import loop, plain_grad, rand

_names = (f"checked::op{i}" for i in itertools.count())


def cube(slope=lambda x: 3 * x**2, rule=lambda x: Batched(x.value**3, x.dim)):
    """Make a new custom op, whose derivative and batching rule may be wrong."""

    @torch.library.custom_op(next(_names), mutates_args=())
    def op(x: torch.Tensor) -> torch.Tensor:
        return x**3

    op.register_autograd(
        lambda ctx, g: g * slope(ctx.saved_tensors[0]),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    ls.register_batching_rule(op._opoverload, lambda _, x: rule(x))
    return op._opoverload


def caught(f, *args):
    with pytest.raises(ls.RuleMismatchError) as info:
        ls.check(f)(*args)
    return info.value


def negative_at(*shape, at):
    x = rand(*shape).abs() + 1
    x[at] *= -1
    return x


@pytest.mark.parametrize(
    ("nest", "shape", "at", "lane"),
    [
        (ls.vmap, (4, 3), (2, 1), (2,)),
        (lambda f: ls.vmap(f, 1), (3, 4), (2, 1), (1,)),
        (lambda f: ls.vmap(ls.grad(f)), (4, 3), (2, 1), (2,)),
        (lambda f: ls.grad(lambda x: ls.vmap(f)(x).sum()), (4, 3), (2, 1), (2,)),
        (lambda f: ls.vmap(ls.vmap(f)), (2, 3, 4), (1, 2, 0), (1, 2)),
    ],
)
def test_a_wrong_batching_rule_is_named(nest, shape, at, lane):
    op = cube(rule=lambda x: Batched(x.value.abs() ** 3, x.dim))

    def f(x):
        return op(x * 2).sin().sum()

    error = caught(nest(f), negative_at(*shape, at=at))
    assert (error.op, error.lane, error.line.line) == (op, lane, f.__code__.co_firstlineno + 1)
    x = rand(*shape).abs()
    assert_close(ls.check(nest(f))(x), nest(lambda x: ((x * 2) ** 3).sin().sum())(x))


def test_a_wrong_shape_is_named():
    op = cube(rule=lambda x: Batched(x.value[:, None] ** 3))
    assert "shape (1, 3)" in caught(ls.vmap(op), rand(2, 3)).cause


def test_a_wrong_write_is_named():
    @torch.library.custom_op(next(_names), mutates_args=["x"])
    def bump(x: torch.Tensor) -> None:
        x.add_(1)

    ls.register_batching_rule(bump._opoverload, lambda op, x: op(x.at(0)[:2]))
    assert caught(ls.vmap(lambda x: bump(x) or x), rand(3, 2)).lane == (2,)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("nest", [lambda f: f, ls.grad])
def test_a_wrong_derivative_of_a_custom_op_is_named(nest, dtype):
    op = cube(slope=lambda x: 3 * x * x.abs())
    error = caught(ls.vmap(nest(lambda x: op(x).sum())), negative_at(4, 3, at=(2, 1)).to(dtype))
    assert (error.op, error.lane) == (op, (2,))
    assert "backward" in error.what


def test_a_kink_is_no_mismatch():
    @torch.library.custom_op(next(_names), mutates_args=())
    def ramp(x: torch.Tensor) -> torch.Tensor:
        return x.relu()

    ramp.register_autograd(
        lambda ctx, g: g * (ctx.saved_tensors[0] > 0),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    x = torch.tensor([0.0, 0.0, 0.0, 1.0, -1.0])
    assert_close(ls.check(ls.grad(lambda x: ramp(x).sum()))(x), (x > 0).float())


def test_sound_models_pass_and_keep_their_results():
    convolutions = nn.Sequential(
        nn.Conv2d(1, 4, 2), nn.GroupNorm(2, 4), nn.ReLU(inplace=True), nn.MaxPool2d(2)
    )
    encoder = nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True)

    def loss(x):
        tokens = encoder(convolutions(x[None]).flatten(2).mT)
        scores = torch.zeros(4)
        scores[1:] += (tokens - tokens.mean()).sum(1)[0, 1:]
        return F.cross_entropy(scores, torch.tensor(1))

    xs = torch.randn(2, 1, 5, 5)
    expected = loop(lambda x: plain_grad(loss, x), xs)
    assert_close(ls.check(ls.vmap(ls.grad(loss)))(xs), expected, rtol=1e-3, atol=1e-4)


def test_random_draws_are_not_disturbed():
    op = cube()
    f, x = ls.vmap(lambda x: op(F.dropout(x)) + torch.rand(3), randomness="different"), rand(2, 3)
    torch.manual_seed(1)
    expected = f(x)
    torch.manual_seed(1)
    assert_close(ls.check(f)(x), expected)


def test_collectives_pass():
    class Mean(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: ls.pmean(x, "i"))

    def centred(x):
        return (x - Mean.apply(x)) * ls.all_gather(x, "i")[ls.axis_index("i")]

    xs = rand(2, 3, 2)
    got = ls.check(ls.vmap(ls.vmap(centred, axis_name="i")))(xs)
    assert_close(got, (xs - xs.mean(1, keepdim=True)) * xs)
