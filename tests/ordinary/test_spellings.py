"""Less usual ways to write a program, which must work as the usual ones do."""

import collections

import pytest
import torch
from torch import nn
from torch.autograd import Function
from torch.autograd.function import FunctionCtx
from torch.testing import assert_close

from layerstack import (
    DivergenceError,
    EscapedTensorError,
    TransformError,
    functionalize,
    grad,
    jvp,
    linearize,
    vmap,
)
from tests.oracles import loop, plain_grad, rand


def skip_init(x):
    layer = nn.utils.skip_init(nn.Linear, 3, 2, bias=False, dtype=x.dtype, device=x.device)
    nn.init.constant_(layer.weight, 2)
    return layer(x)


def split_by_keyword(x):
    points = torch.ones_like(x[:1], dtype=torch.long, device="cpu")
    return torch.tensor_split(x, tensor_indices_or_sections=points)[1]


def drawn_leaf(x):
    leaf = torch.normal(0.0, 1.0, (3,), dtype=x.dtype, device=x.device, requires_grad=True)
    (leaf * x).sum().backward()
    return leaf.grad


@pytest.mark.parametrize(
    ("f", "randomness"),
    [
        (lambda x: torch.full(size=(2,), fill_value=x[0]), "error"),
        (lambda x: x.new_full(size=(2,), fill_value=x[0]), "error"),
        (skip_init, "error"),
        (split_by_keyword, "error"),
        (drawn_leaf, "different"),
    ],
)
def test_vmap_equals_the_loop(f, randomness):
    xs = rand(4, 3)
    assert_close(vmap(f, randomness=randomness)(xs), loop(f, xs))


def test_a_tensor_subclass_can_be_an_operand():
    class Tagged(torch.Tensor):
        unit = "m"

    class Clipped(torch.Tensor):
        def sum(self):
            return super().sum().clamp(max=0)

    xs, weight = rand(4, 3), rand(3)
    got = vmap(grad(lambda x: (x * weight.as_subclass(Tagged)).sin().sum()))(xs)
    assert_close(got.as_subclass(torch.Tensor), weight * (xs * weight).cos())
    clipped = lambda x: (x * weight.as_subclass(Clipped)).sum()  # noqa: E731
    assert_close(vmap(clipped)(xs).as_subclass(torch.Tensor), (xs @ weight).clamp(max=0))


def test_a_subclass_of_defaultdict_keeps_its_factory():
    class Counts(collections.defaultdict):
        pass

    xs = rand(4, 3)
    assert_close(vmap(lambda counts: counts["a"] + counts["b"])(Counts(int, a=xs)), xs)


def test_jvp_follows_writes_to_the_parts_of_a_new_complex_tensor():
    def f(x):
        z = torch.zeros(3, dtype=x.dtype.to_complex())
        z.real, z.imag = x**2, x
        return z

    x, v = rand(3), rand(3)
    assert_close(jvp(f, (x,), (v,))[1], torch.complex(2 * x * v, v))


@pytest.mark.parametrize(
    "doubled", [torch.no_grad()(lambda g: 2 * g), lambda g: 2 * g.detach(), lambda g: 2 * g.data]
)
def test_linearize_follows_a_backward_that_records_nothing(doubled):
    class Double(Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, g: doubled(g))

    x, v = rand(3), rand(3)
    _, push = linearize(lambda x: Double.apply(x.sin()) + x, x)
    assert_close(push(v), (2 * x.cos() + 1) * v)


@pytest.mark.skipif(not hasattr(FunctionCtx, "set_output_grad_dtype"), reason="needs a newer torch")
def test_a_function_gets_cotangents_of_the_dtype_that_it_declares():
    seen = []

    class Narrow(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.set_output_grad_dtype(torch.float64, torch.float64)
            return x.float(), x.float()

        @staticmethod
        def backward(ctx, g, unused):
            seen.append((g.dtype, unused.dtype))
            return g + unused

    def f(x):
        return Narrow.apply(x)[0].square().sum()

    xs = rand(4, 3).double()
    expected = loop(lambda x: plain_grad(f, x), xs)
    plain = seen[0]
    assert_close(vmap(grad(f))(xs), expected)
    assert_close(grad(lambda xs: vmap(f)(xs).sum())(xs), expected)
    assert set(seen) == {plain}
    assert plain[0] is torch.float64


def by_elements(x):
    scale = x.detach().clone().apply_(lambda a: 2 * a)
    return x * scale.map_(x.detach(), lambda a, b: a + b)


def test_python_functions_of_the_elements_run_on_the_values():
    x, v = rand(3).cpu(), rand(3).cpu()
    assert_close(grad(lambda x: by_elements(x).sum())(x), 3 * x)
    assert_close(jvp(by_elements, (x,), (v,))[1], 3 * x * v)
    assert_close(functionalize(by_elements)(x), 3 * x * x)
    assert_close(vmap(by_elements)(x.expand(2, 3)), 3 * x.expand(2, 3) ** 2)


def test_python_functions_of_the_elements_are_refused_where_there_is_no_one_value():
    xs, escaped = rand(2, 3).cpu(), []
    with pytest.raises(DivergenceError):
        vmap(lambda x: escaped.append(x) or by_elements(x))(xs)
    with pytest.raises(EscapedTensorError):
        xs[0].map_(escaped[0], max)
    with pytest.raises(TransformError, match="requires grad"):
        grad(lambda x: x.clone().apply_(abs).sum())(xs)


def test_a_shape_stays_a_size():
    xs = rand(4, 3)
    assert vmap(lambda x: (x, x.shape))(xs)[1].numel() == 3
    assert vmap(lambda x, shape: x * shape.numel(), (0, None))(xs, xs.shape).equal(xs * 12)
