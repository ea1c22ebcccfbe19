"""What a Function's methods are given, and what happens when they are misused."""

import gc
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import Function, forward_ad
from torch.testing import assert_close

from layerstack import (
    CapturedWriteError,
    LoopWarning,
    RandomnessError,
    functionalize,
    grad,
    jacfwd,
    jacrev,
    jvp,
    vmap,
)
from tests.functions.nestings import ALL, FIRST, REVERSE, check, run
from tests.oracles import loop, plain_grad, rand

loops = pytest.mark.filterwarnings("ignore::layerstack.LoopWarning")


def function(forward, backward=None, **methods):
    methods = {"forward": forward, **({"backward": backward} if backward else {}), **methods}
    members = {name: staticmethod(m) if callable(m) else m for name, m in methods.items()}
    return type("Custom", (Function,), members).apply


def new_style(forward, backward=None, **methods):
    return function(forward, backward, setup_context=lambda ctx, inputs, output: None, **methods)


@pytest.mark.parametrize("nesting", ALL)
def test_forward_and_setup_context_run_once_with_ad_off(nesting):
    log = []
    f = function(
        lambda x: log.append(torch.is_grad_enabled()) or x * 2,
        lambda ctx, g: g * 2,
        setup_context=lambda ctx, inputs, output: log.append("setup"),
    )
    run(nesting, lambda w, x: f(w * x).sin().sum())
    assert log == [False, "setup"]


def test_under_grad_both_methods_get_plain_tensors():
    types = []
    f = function(
        lambda ctx, x: types.append(type(x)) or x * 2, lambda ctx, g: types.append(type(g)) or g
    )
    grad(lambda x: f(x).sum())(rand(3))
    assert types == [torch.Tensor] * 2


@pytest.mark.parametrize("nesting", [name for name in FIRST if "d" in name or "j" in name])
def test_forward_hears_which_inputs_any_level_differentiates(nesting):
    def forward(ctx, a, b, c):
        assert ctx.needs_input_grad == (True, False, False)
        assert (a.requires_grad, b.requires_grad) == (True, False)
        return a * b

    f = function(forward, lambda ctx, g: (g, None, None))
    check(nesting, lambda w, x: f(w, x, 1).sum())


@pytest.mark.skipif(torch.__version__ < "2.12", reason="its nodes of Functions give no name")
def test_grad_fn_has_the_functions_name():
    names = []
    f = function(lambda ctx, x: x * 2, lambda ctx, g: g)
    grad(lambda x: names.append(f(x).grad_fn.name()) or x.sum())(rand(3))
    assert names == ["CustomBackward"]


def test_unused_output_gets_zeros_and_no_grad_inside_makes_a_constant():
    f = function(lambda ctx, x: (x * 1, x.sum()), lambda ctx, g, h: g + h + 1)
    assert_close(grad(lambda x: f(x)[0].sum())(rand(3)), torch.full((3,), 2.0).double())
    x = rand(3)
    assert_close(grad(lambda x: (torch.no_grad()(f)(x)[0] * x).sum())(x), x)


def test_autocast_reaches_forward():
    f = function(lambda ctx, x: x @ x, lambda ctx, g: g.float())
    x = torch.randn(2, 3, 3)
    with torch.autocast(x.device.type, dtype=torch.bfloat16):
        _, y = vmap(grad(lambda x: ((y := f(x)).sum(), y), has_aux=True))(x)
        assert_close(y, loop(f, x))


def test_inference_mode():
    f, xs = function(lambda ctx, x: x.sin(), lambda ctx, g: 2 * g), rand(2, 3)
    with torch.inference_mode():
        assert_close(vmap(f)(xs.clone()), xs.sin())
        assert_close(vmap(grad(lambda x: f(x).sum()))(xs.clone()), torch.full_like(xs, 2))


def test_plain_forward_ad_around_vmap():
    f, xs, vs = function(lambda ctx, x: x.sin(), lambda ctx, g: 2 * g), rand(2, 3), rand(2, 3)
    with forward_ad.dual_level():
        assert_close(forward_ad.unpack_dual(vmap(f)(forward_ad.make_dual(xs, vs))).tangent, 2 * vs)


def test_transposed_backward_on_complex_numbers():
    c, z, v = (torch.randn(3, dtype=torch.complex128) for _ in range(3))
    f = function(lambda ctx, z: z * c, lambda ctx, g: g * c.conj())
    assert_close(jvp(f, (z,), (v,))[1], v * c)
    opaque = function(
        lambda ctx, z: z * c, lambda ctx, g: g.new_tensor(g.detach().cpu().numpy()) * c.conj()
    )
    with pytest.warns(LoopWarning, match="once for each element"):
        assert_close(jvp(opaque, (z,), (v,))[1], v * c)


def test_transposition_is_not_cut_by_detach_or_no_grad():
    f = function(lambda ctx, x: x * 5, torch.no_grad()(lambda ctx, g: 2 * g.detach() + g.data))
    assert_close(jacfwd(f)(rand(2)), 3 * torch.eye(2).double())


def test_write_to_an_output_leaves_the_inputs_tangent_alone():
    straight_through = function(lambda ctx, x: x.round(), lambda ctx, g: g, jvp=lambda ctx, t: t)
    x, v = rand(3), rand(3)
    assert_close(jvp(lambda x: straight_through(x).mul_(2) + x, (x,), (v.clone(),))[1], 3 * v)


@pytest.mark.parametrize("nesting", ["grad", "vmap(grad)", "grad(vmap)", "backward(vmap)"])
def test_writes_that_plain_autograd_refuses(nesting):
    same = function(lambda ctx, x: x, lambda ctx, g: -g)
    with pytest.raises(RuntimeError, match="modified inplace"):
        run(nesting, lambda w, x: same(w * x).mul_(2).sum())

    saving = function(
        lambda ctx, x: ctx.save_for_backward(x) or x * 2, lambda ctx, g: ctx.saved_tensors[0]
    )
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        run(nesting, lambda w, x: (saving(y := w * x) + y.add_(1)).sum())


add_into = function(lambda ctx, t, x: ctx.mark_dirty(t.add_(x)) or t, lambda ctx, g: (g, 2 * g))


@pytest.mark.parametrize(
    "nesting", ["vmap", "functionalize", "grad", "vmap(grad)", "jvp", "backward(vmap)"]
)
def test_dirty_tensor_made_inside_the_function(nesting):
    def f(w, x):
        total = torch.ones(3, dtype=w.dtype)
        add_into(total, w * x)
        return total.square().sum()

    check(nesting, f)


def test_dirty_view_and_dirty_captured_tensor():
    def f(w, x):
        y = w * x
        add_into(y[1:], w[:2])
        return y.square().sum()

    for nesting in ALL:
        check(nesting, f)
    outside = rand(3)
    with pytest.raises(CapturedWriteError):
        grad(lambda x: add_into(outside, x).sum())(rand(3))


def test_undeclared_write_reaches_the_caller_of_functionalize():
    counting = function(lambda ctx, x, n: (n.add_(1), x * n)[1], lambda ctx, g: (g, None))
    n, x = torch.zeros(()), rand(3).requires_grad_()
    assert_close(functionalize(lambda x, n: counting(x, n) + n)(x, n), x + 1)
    assert n == 1


def test_vmap_staticmethod_gets_physical_tensors_and_backward_gives_the_derivative():
    told = []

    def rule(info, in_dims, x, y, n):
        told.append((*info, in_dims, x.shape))
        return (x * 3, y), (1, None)

    f = new_style(lambda x, y, n: (x * 3, y), lambda ctx, g, h: (g, None, None), vmap=rule)
    xs, y = rand(3, 2), rand(3)
    assert_close(vmap(lambda x: f(x, y, 1), 1, (0, None))(xs), (3 * xs.T, y))
    assert_close(vmap(lambda x: f(y, y, 1)[0] + x, 1)(xs), 3 * y + xs.T)
    assert told == [(2, "error", (1, None, None), (3, 2))]
    assert grad(lambda xs: vmap(lambda x: f(x, y, 1)[0], 1)(xs).sum())(xs).eq(1).all()
    assert vmap(grad(lambda x: f(x, y, 1)[0].sum()), 1)(xs).eq(1).all()


def test_vmap_staticmethod_gives_the_derivative_of_a_function_that_has_none():
    f = new_style(lambda x: x.sin(), vmap=lambda info, in_dims, x: (x.sin(), in_dims[0]))
    xs = rand(2, 3)
    assert_close(grad(lambda xs: vmap(f)(xs).sum())(xs), xs.cos())


@pytest.mark.parametrize(
    "methods",
    [
        {"vmap": lambda info, in_dims, x: x},
        {"vmap": lambda info, in_dims, x: (x, (0, 0))},
        {"vmap": lambda info, in_dims, x: (x, 1)},
        {"vmap": lambda info, in_dims, x: (x, 0), "generate_vmap_rule": True},
    ],
)
def test_malformed_vmap_rule(methods):
    with pytest.raises(RuntimeError, match="Custom"):
        vmap(new_style(lambda x: x * 1, **methods))(rand(2, 3))


@pytest.mark.parametrize(
    "backward", [lambda ctx, g: (g, g), lambda ctx, g: g[:2], lambda ctx, g: 1]
)
def test_malformed_backward(backward):
    with pytest.raises(RuntimeError, match=r"Custom\.backward"):
        vmap(grad(lambda x: function(lambda ctx, x: x * 1, backward)(x).sum()))(rand(2, 3))


def test_no_derivative_at_all():
    f = function(lambda ctx, x: x * 1)
    for transform in (jacrev, jacfwd):
        with pytest.raises(NotImplementedError):
            transform(f)(rand(2))


def numpy_sort(x):
    return x.new_tensor(np.sort(x.cpu().numpy()))


def test_loop_warns_once_and_handles_closures_and_empty_batches():
    xs = rand(3, 4)

    def f(x):
        closing = function(lambda ctx, y: numpy_sort(y) + numpy_sort(x) + x)
        return closing(closing(-x))

    with pytest.warns(LoopWarning, match="batching rule") as warnings:
        assert_close(vmap(f)(xs), loop(f, xs))
    assert len(warnings) == 1
    with pytest.warns(LoopWarning):
        assert vmap(f)(xs[:0]).shape == (0, 4)


@loops
def test_randomness_in_a_looped_forward():
    noisy = function(lambda ctx, x: numpy_sort(x) + torch.rand_like(x))
    xs = torch.zeros(2, 5)
    assert torch.equal(*vmap(noisy, randomness="same")(xs))
    assert not torch.equal(*vmap(noisy, randomness="different")(xs))
    with pytest.raises(RandomnessError):
        vmap(noisy)(xs)


def native_double(x):
    """As a C extension would, take the pointers with no Python hook in the way."""
    import ctypes

    x = x.contiguous()
    y = torch.empty_like(x)
    with torch._C.DisableTorchFunction():
        pointers = [torch._C.TensorBase.data_ptr(t) for t in (y, x)]
    ctypes.memmove(*pointers, x.numel() * x.element_size())
    return y * 2


@loops
@pytest.mark.parametrize("nesting", FIRST)
def test_native_kernel(nesting):
    f = function(lambda ctx, x: native_double(x), lambda ctx, g: native_double(g))
    with torch.device("cpu"):
        check(nesting, lambda w, x: f(w * x).sin().sum())


def test_write_before_an_opaque_read_is_not_repeated():
    f = function(lambda ctx, x: numpy_sort(x.add_(1)))
    with pytest.raises(RuntimeError, match="written one of them"):
        vmap(f)(rand(2, 3))


def test_backward_that_differentiates_its_saved_input():
    def backward(ctx, g):
        with torch.enable_grad():
            return torch.autograd.grad(ctx.saved_tensors[0].exp(), ctx.saved_tensors[0], g)[0]

    f = function(lambda ctx, x: ctx.save_for_backward(x) or x.sin(), backward)
    for nesting in REVERSE:
        check(nesting, lambda w, x: f(w * x).square().sum())


@pytest.mark.parametrize("nesting", ALL)
def test_module_backward_hooks(nesting):
    module = nn.Tanh()
    if "jvp" not in nesting and "jacfwd" not in nesting and "hessian" not in nesting:
        module.register_full_backward_pre_hook(lambda module, grads: (grads[0] * 3,))
        module.register_full_backward_hook(lambda module, grads, outer: (grads[0] - outer[0],))
        check(nesting, lambda w, x: module(w * x).square().sum())
    else:  # A hook that changes nothing must not get in the way of forward mode.
        module.register_full_backward_hook(lambda *_: None)
        check(nesting, lambda w, x: module(w * x).square().sum())


@pytest.mark.parametrize("nesting", ALL)
def test_nothing_outlives_the_call_with_the_collector_off(nesting):
    class Marker:
        pass

    def forward(ctx, x):
        ctx.y, ctx.marker = x.exp(), Marker()
        ctx.save_for_backward(x, x.sign())
        alive.add(ctx.marker)
        return ctx.y

    alive, f = weakref.WeakSet(), function(forward, lambda ctx, g: g * ctx.y)
    gc.disable()
    try:
        run(nesting, lambda w, x: f(w * x).sum())
        assert not alive
    finally:
        gc.enable()


def test_error_in_a_method_leaves_the_stack_usable():
    f = function(lambda ctx, x: x * 1, lambda ctx, g: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        vmap(grad(lambda x: f(x).sum()))(rand(2, 3))
    with pytest.raises(ZeroDivisionError):
        vmap(grad(function(lambda ctx, x: 1 / 0)))(rand(2, 3))
    assert_close(grad(torch.sin)(x := rand()), plain_grad(torch.sin, x))
