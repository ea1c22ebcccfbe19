"""The interpreter and the stack that it sits on."""

import dataclasses
import itertools

import pytest
import torch
from torch.testing import assert_close

import layerstack
from layerstack import (
    FunctionalizeInterpreterMeta,
    GradInterpreterMeta,
    Interpreter,
    JvpInterpreterMeta,
    RandomnessType,
    TransformType,
    VmapInterpreterMeta,
    current_stack,
    functionalize,
    grad,
    jvp,
    vjp,
    vmap,
)
from layerstack.core.mode_stack import swap_mode
from tests.oracles import loop, plain_grad, rand

aten = torch.ops.aten


def test_current_stack_lists_the_live_layers_outermost_first():
    seen = []

    def innermost(x):
        seen.extend((layer.level, layer.key, layer.meta) for layer in current_stack())
        return x.sum()

    def slope(x):
        return jvp(functionalize(innermost, remove="mutations_and_views"), (x,), (x,))[1]

    with torch.no_grad():
        vmap(grad(slope), randomness="same")(rand(4, 3))
    assert seen == [
        (1, TransformType.VMAP, VmapInterpreterMeta(4, RandomnessType.SAME)),
        (2, TransformType.GRAD, GradInterpreterMeta(prev_grad_mode=False)),
        (3, TransformType.JVP, JvpInterpreterMeta(prev_fwd_grad_mode=True)),
        (4, TransformType.FUNCTIONALIZE, FunctionalizeInterpreterMeta(add_back_views=False)),
    ]
    assert current_stack() == ()


def test_there_is_one_slotted_interpreter_class_with_frozen_metadata():
    assert dataclasses.is_dataclass(Interpreter)
    assert Interpreter.__subclasses__() == []
    layer = Interpreter.vmap(3, "different")
    assert not hasattr(layer, "__dict__")
    with pytest.raises(dataclasses.FrozenInstanceError):
        layer.meta.batch_size = 4


def test_keys_are_saved_while_a_layer_is_seated_and_cleared_after():
    before = torch._C._dispatch_tls_local_exclude_set()
    layers = []

    def f(x):
        layers.extend(current_stack())
        assert torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.ADInplaceOrView)
        assert layers[0].get_saved_keys().floor.excluded.raw_repr() == before.raw_repr()
        return x

    vmap(f)(rand(2))
    with pytest.raises(layerstack.TransformError, match="not seated"):
        layers[0].get_saved_keys()


def test_process_and_send_to_next_can_be_called_from_user_code():
    xs = rand(4, 3)

    def f(x):
        (layer,) = current_stack()
        return layer.process(aten.sum.default, (x,)), layer.send_to_next(aten.sin.default, (xs,))

    assert_close(vmap(f, out_dims=(0, None))(xs), (xs.sum(1), xs.sin()))


def test_vmap_sends_a_mapped_tensor_on():
    xs = rand(4, 3)
    got = vmap(lambda x: current_stack()[0].send_to_next(aten.sum.default, (x,)))(xs)
    assert_close(got, xs.sum(1))


def test_a_live_wrapper_that_reaches_the_floor_is_caught():
    def f(x):
        (layer,) = current_stack()
        return swap_mode(None, lambda: layer.saved_keys.floor, x.sin)

    with pytest.raises(layerstack.EscapedTensorError, match="not around this code"):
        vmap(f)(rand(2))


def test_each_seating_of_a_closure_is_a_new_interpreter_with_the_same_token():
    seatings = []

    def f(x):
        seatings.append(current_stack()[-1])
        y = x.sin()
        y.register_hook(lambda g: seatings.append(current_stack()[-1]))
        return y

    x = rand(3)
    _, pull = vjp(f, x)
    assert_close(vmap(pull)(torch.eye(3, dtype=x.dtype))[0], x.cos().diag())
    first, second = seatings
    assert (first.level, second.level) == (1, 2)
    assert first is not second
    assert first.token is second.token


# Each maps a function from (3,) to (3,) to another, by the library or by the oracle.
V, ROWS = torch.tensor([0.5, -1.0, 2.0]), torch.tensor([[1.0], [-0.5]])


def plain_jvp(f, x, v):
    x, u = x if x.requires_grad else x.clone().requires_grad_(), torch.ones_like(x).requires_grad_()
    (pulled,) = torch.autograd.grad(f(x), x, u, create_graph=True)
    return torch.autograd.grad(pulled, u, v, create_graph=True)[0]


LAYERS = {
    "vmap": (
        lambda f: lambda x: vmap(f)(ROWS.to(x) * x).prod(0),
        lambda f: lambda x: loop(f, ROWS.to(x) * x).prod(0),
    ),
    "grad": (
        lambda f: grad(lambda x: f(x) @ V.to(x)),
        lambda f: lambda x: plain_grad(lambda x: f(x) @ V.to(x), x, create_graph=True),
    ),
    "jvp": (
        lambda f: lambda x: jvp(f, (x,), (V.to(x),))[1],
        lambda f: lambda x: plain_jvp(f, x, V.to(x)),
    ),
    "functionalize": (functionalize, lambda f: f),
}


@pytest.mark.parametrize("names", list(itertools.product(LAYERS, repeat=3)), ids="-".join)
def test_layers_nest_in_any_order(names):
    def body(x):
        y = x.sin()
        y[1:].mul_(x[:2])
        return (y * 2).tanh() + y.sum()

    ours = plain = body
    for name in names:
        ours, plain = LAYERS[name][0](ours), LAYERS[name][1](plain)
    x = rand(3)
    assert_close(ours(x), plain(x))
