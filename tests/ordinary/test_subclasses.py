"""Tensor subclasses under the transforms, against a loop and plain autograd."""

import copy

import pytest
import torch
from torch import Tensor, nn
from torch.nn import functional as nnf
from torch.nn.attention.bias import causal_lower_right
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

import layerstack as ls
from tests import nestings
from tests.nestings import ALL, program, under
from tests.oracles import loop, plain_grad, rand


def plain(x):
    return Tensor.as_subclass(x, Tensor)


class Degrees(Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func in (Tensor.sin, torch.sin):
            return plain(args[0]).deg2rad().sin()
        if func is Tensor.__getitem__:  # A call that the layers rewrite too.
            return 2 * plain(args[0])[args[1]]
        return super().__torch_function__(func, types, args, kwargs or {})


class Scaled(Tensor):
    """It has the names that a wrapper uses, and keeps them through ops."""

    @staticmethod
    def __new__(cls, data, value):
        return super().__new__(cls, data)

    def __init__(self, data, value):
        self.value = value

    def like(self, data):
        return type(self)(data, self.value)

    @property
    def token(self):
        return plain(self) * self.value

    def __matmul__(self, other):
        return self.like(plain(self) * other.token)

    def sum(self):
        return self.value * plain(super().sum())


class Slotted(Tensor):
    __slots__ = ("gain",)


class Halving(Tensor):
    """A wrapper subclass, which computes in its own way."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, half):
        return Tensor._make_wrapper_subclass(cls, half.shape, half.stride(), dtype=half.dtype)

    def __init__(self, half):
        self.half_of = half

    def __repr__(self):
        return f"Halving({self.half_of})"

    def squared(self):
        return self * self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda x: 2 * x.half_of, (args, kwargs or {}))
        return tree_map_only(Tensor, lambda y: cls(y / 2), func(*args, **kwargs))


class Cubed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.like(plain(x) ** 3 * x.value)

    @staticmethod
    def backward(ctx, g):
        (x,) = ctx.saved_tensors
        return 3 * plain(g) * plain(x) * x.token


@program(ALL)
def test_an_override_sees_each_call(x):
    angles = (40 * x).as_subclass(Degrees)
    return torch.sin(angles + 1) + (x * angles).sin() + angles[1]


@under(ALL)
def test_a_captured_operand_passes_its_class_on():
    weight = (40 * rand(4)).as_subclass(Degrees)
    return lambda x: (x * weight).sin() + (weight * x.as_subclass(Degrees)).sin()


@program(ALL)
def test_methods_operators_and_attributes(x):
    a = Scaled(x.cos(), 3.0)
    assert isinstance(a, Scaled) and isinstance(a, type(Scaled(x, 1.0))) and a.value == 3.0
    return (a @ a).token + a.sum()


@program(ALL)
def test_a_subclass_of_a_tensor_made_inside_can_be_written(x):
    angles = torch.zeros(4, dtype=x.dtype).as_subclass(Degrees)
    angles += 40 * x
    return angles.sin()


@program(ALL)
def test_a_function_gets_saves_and_returns_the_subclass(x):
    return Cubed.apply(Scaled(x * 1, 0.5)).token


@program([nestings.vmap, nestings.vmap_grad, nestings.jit_vmap, nestings.late_vmap])
def test_a_leaf_of_a_subclass(x):
    return x * Tensor._make_subclass(Degrees, 40 * x).sin()


@program([nestings.vmap, nestings.vmap_grad, nestings.jvp_vmap])
def test_torchs_attention_bias(x):
    rows = x.view(1, 1, 4, 1)
    return nnf.scaled_dot_product_attention(rows[:, :, :2], rows, rows, causal_lower_right(2, 4))


def energy(x):
    return (x @ x).token.sin().sum()


def of_plain(f):
    return lambda x: f(Scaled(x, 3.0))


@pytest.mark.parametrize("wrap", [lambda f: f, ls.jit])
@pytest.mark.parametrize(
    "transform",
    [
        ls.grad,
        ls.jacrev,
        ls.jacfwd,
        ls.hessian,
        ls.functionalize,
        ls.laplacian,
        lambda f: ls.grad(ls.functionalize(f)),
        lambda f: lambda x: ls.jvp(f, (x,), (x,))[1],
        lambda f: lambda x: ls.linearize(f, x)[1](x),
        lambda f: ls.vmap(ls.grad(f), chunk_size=2),
        lambda f: ls.vmap(ls.vmap(f), 1),
    ],
)
def test_an_argument_keeps_its_class_and_its_derivatives_are_plain(transform, wrap):
    transformed = wrap(transform(energy))
    for _ in range(3):
        x = rand(3, 2)
        got = transformed(Scaled(x, 3.0))
        assert type(got) is Tensor
        assert_close(got, transform(of_plain(energy))(x))


@pytest.mark.parametrize(
    "run",
    [
        lambda f, x: ls.vmap(f)(x),
        lambda f, x: ls.vmap(f, chunk_size=1, out_dims=(0,))(x),
        lambda f, x: ls.jit(ls.vmap(f))(x),
        lambda f, x: ls.vjp(f, x)[0],
        lambda f, x: ls.jvp(f, (x,), (x,))[0],
        lambda f, x: ls.functionalize(f)(x),
        lambda f, x: ls.grad(lambda x: (x.sum(), f(x)), has_aux=True)(x)[1],
        lambda f, x: ls.jacfwd(lambda x: (x.sum(), f(x)), has_aux=True)(x)[1],
    ],
)
def test_a_result_keeps_its_class(run):
    x = rand(3, 2).requires_grad_()
    got = run(lambda x: Scaled(x.sin(), 3.0), x)
    assert type(got) is Scaled and vars(got) == {"value": 3.0}
    assert_close(torch.autograd.grad(got.sum(), x)[0], 3 * x.cos())


def test_slots_travel_too():
    x = rand(3, 2).as_subclass(Slotted)
    x.gain = 2.0

    def f(x):
        y = x * x.gain
        y.gain = x.gain + 1
        return y

    got = ls.vmap(f)(x)
    assert type(got) is Slotted and got.gain == 3.0
    assert_close(plain(got), 2 * plain(x))


def test_a_write_reaches_the_argument():
    x = torch.zeros(3, 2).as_subclass(Degrees)
    ls.vmap(lambda x: x.add_(1))(x)
    ls.functionalize(lambda x: x.add_(1))(x)
    assert plain(x).eq(2).all()


def test_a_tensor_that_outlives_grad_keeps_its_override():
    kept, x = [], 40 * rand(3)
    ls.grad(lambda x: kept.append(x * 1) or x.sum())(x.as_subclass(Degrees))
    assert_close(kept[0].sin(), x.deg2rad().sin())


def test_printing_and_copying_inside():
    def f(x):
        assert "vmap" in repr(x) and "vmap" in Tensor.__repr__(x)
        return copy.copy(x).sin() + copy.deepcopy(x).sin() + x.data.sin()

    xs = 40 * rand(3, 2)
    assert_close(ls.vmap(f)(xs.as_subclass(Degrees)), 3 * xs.deg2rad().sin())


def test_a_parameter_of_a_subclass():
    class Gain(nn.Parameter):
        def doubled(self):
            return 2 * self

    class Amplifier(nn.Module):
        def forward(self, x):
            return (self.gain.doubled() * x).sin().sum()

    model, xs = Amplifier(), rand(4, 3)
    model.gain = Gain(rand(3))
    per_sample = ls.vmap(ls.grad(lambda p, x: ls.functional_call(model, p, x)), (None, 0))
    want = loop(lambda x: torch.autograd.grad(model(x), model.gain)[0], xs)
    assert_close(per_sample(dict(model.named_parameters()), xs)["gain"], want)


@pytest.mark.parametrize("wrap", [lambda f: f, ls.jit])
@pytest.mark.parametrize("transform", [ls.grad, ls.vmap, lambda f: ls.vmap(ls.grad(f)), ls.jacrev])
def test_a_wrapper_subclass(transform, wrap):
    def f(x):
        assert isinstance(x.sin(), Halving) and x.half_of.shape == x.shape
        return x.sin().squared().sum()

    x = rand(3, 2)
    got = [wrap(transform(f))(Halving(x / 2)) for _ in range(2)][-1]
    assert type(got) is Halving
    assert_close(2 * got.half_of, transform(lambda x: x.sin().square().sum())(x))


def test_the_inner_tensor_of_a_mapped_wrapper_subclass_is_one_examples():
    x = rand(3, 3)
    assert_close(ls.vmap(lambda x: x.half_of.cumsum(0), 1)(Halving(x)), x.T.cumsum(1))


def jagged(*lengths):
    return torch.nested.nested_tensor([rand(n, 4) for n in lengths], layout=torch.jagged)


def attended(batch, w):
    heads = nnf.linear(batch, w).unflatten(-1, (2, 2)).transpose(1, 2)
    return nnf.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).flatten(2)


@pytest.mark.parametrize(
    "layer",
    [
        nnf.linear,
        lambda batch, w: nnf.layer_norm(batch @ w, (4,)).relu() * batch,
        lambda batch, w: nnf.dropout(nnf.gelu(batch * w[0]), 0.0).softmax(-1),
        attended,
    ],
)
def test_gradients_through_a_jagged_batch(layer):
    batch, w = jagged(2, 5, 3), rand(4, 4)
    loss = lambda batch, w: layer(batch, w).values().sin().sum()  # noqa: E731
    leaves = batch.detach().requires_grad_(), w.detach().requires_grad_()
    want = torch.autograd.grad(loss(*leaves), leaves)
    assert_close(ls.grad(loss, 1)(batch, w), want[1])
    assert_close(ls.jit(ls.grad(loss))(batch, w).values(), want[0].values())


def test_a_jagged_batch_made_inside():
    def loss(values):
        batch = torch.nested.nested_tensor_from_jagged(values, torch.tensor([0, 2, 5]))
        return batch.sin().to_padded_tensor(0.0).sum(1).square().sum()

    values = rand(5, 4)
    assert_close(ls.grad(loss)(values), plain_grad(loss, values))


def test_vmap_over_a_jagged_batch():
    batch, gains, w = jagged(2, 5, 2, 0), rand(4), rand(4)
    rows = list(zip(batch.unbind(), gains, strict=True))
    f = lambda x, gain: (x.cumsum(0) * gain, x.sum(0))  # noqa: E731
    ragged, dense = ls.vmap(f)(batch, gains)
    assert ragged.layout is torch.jagged
    assert_close(ragged.unbind(), [f(*row)[0] for row in rows])
    assert_close(dense, torch.stack([f(*row)[1] for row in rows]))
    loss = lambda w, x: (x @ w).sin().sum()  # noqa: E731
    want = torch.stack([plain_grad(lambda w: loss(w, x), w) for x, _ in rows])  # noqa: B023
    assert_close(ls.vmap(ls.grad(loss), (None, 0))(w, batch), want)
    total = lambda w: ls.vmap(lambda x: (x @ w).sin())(batch).values().sum()  # noqa: E731
    assert_close(ls.grad(total)(w), want.sum(0))
    with pytest.raises(ValueError, match="only its dim 0"):
        ls.vmap(torch.sin, 2)(batch)


def test_a_jagged_batch_that_all_examples_share():
    batch, w, xs = jagged(2, 3), rand(4, 4), rand(3, 5, 4)
    f = lambda x: nnf.linear(batch, w).values() * x  # noqa: E731
    assert_close(ls.vmap(f)(xs), loop(f, xs))
    with pytest.raises(ls.UnsupportedError, match="nested tensor for each example"):
        ls.vmap(lambda w: nnf.linear(batch, w).values())(xs)


def test_a_selection_takes_a_subclass_only_if_its_size_is_shared():
    f = lambda x: Scaled(x[x > 0], 2.0).sum()  # noqa: E731
    xs = torch.tensor([[1.0, -1.0], [-1.0, 3.0], [2.0, 2.0]])
    assert_close(ls.vmap(f)(xs[:2]), loop(f, xs[:2]))
    assert_close(ls.vmap(lambda x: plain(x[x > 0]).sum())(xs), xs.relu().sum(1))
    with pytest.raises(ls.DivergenceError):
        ls.vmap(f)(xs)
