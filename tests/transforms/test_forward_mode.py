"""Forward mode among the state that plain autograd keeps: levels, flags, grad mode and hooks."""

import threading

import pytest
import torch
import torch.utils.checkpoint
from torch.autograd import forward_ad
from torch.testing import assert_close

import layerstack as ls
from tests.nestings import mlp
from tests.oracles import rand


@pytest.mark.parametrize(
    "f", [lambda x: x.mul_(2), lambda x: x[1:].sin_(), lambda x: x.view(3, 1).zero_()]
)
@pytest.mark.parametrize("mapped", [False, True])
def test_writing_a_primal_spares_the_callers_tangent(f, mapped):
    x, vs = rand(3), rand(2, 3)
    kept = vs.clone()

    def slope(v):
        return ls.jvp(lambda x: f(x).sum() * v, (x.clone(),), (v,))[1]

    jacobian = torch.autograd.functional.jacobian(lambda x: f(x.clone()).sum(), x)
    got = ls.vmap(slope)(vs)[1] if mapped else slope(vs[1])
    assert_close((got, vs), (jacobian @ kept[1] * kept[1], kept))


def test_a_hook_that_writes_its_gradient_spares_the_callers_cotangent():
    def f(x):
        y = x.sin()
        y.register_hook(lambda g: g.mul_(2))
        return y

    x, u = rand(3), torch.ones(3, dtype=torch.float64)
    pull = ls.vjp(f, x)[1]
    assert_close((pull(u)[0], pull(u)[0]), (2 * x.cos(), 2 * x.cos()))


def test_forward_mode_runs_no_gradient_hook_and_gives_the_true_derivative():
    def f(x):
        y = x.sin()
        assert x.grad_fn is None
        y.grad_fn.register_prehook(lambda grads: (grads[0] * 3,))
        y[1:].grad_fn.register_hook(lambda *_: None)
        y.register_hook(lambda g: g * 2)
        return y.mul_(2)

    x = rand(3)
    assert_close(ls.jacfwd(f)(x), 2 * x.cos().diag())


def test_jvp_keeps_a_level_that_another_thread_leaves():
    opened, may_close = threading.Event(), threading.Event()

    def hold():
        with forward_ad.dual_level():
            opened.set()
            may_close.wait()

    def f(x):
        y = x.sin()
        may_close.set()
        thread.join()
        return y * 2

    thread, x = threading.Thread(target=hold, daemon=True), rand(3)
    thread.start()
    opened.wait()
    assert_close(ls.jvp(f, (x,), (x,))[1], 2 * x * x.cos())
    with forward_ad.dual_level():  # It would refuse to nest.
        pass


@pytest.mark.parametrize("mapped", [False, True])
def test_a_copying_saved_tensor_hook_keeps_a_tangent_from_outside(mapped):
    def f(x):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t):
            return x.sin().sum()

    x, v = rand(2, 3)
    with forward_ad.dual_level():
        slope = (ls.vmap(ls.grad(f)) if mapped else ls.grad(f))(forward_ad.make_dual(x, v))
        assert_close(forward_ad.unpack_dual(slope).tangent, -x.sin() * v)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, g):
        return 3 * g * ctx.saved_tensors[0] ** 2


def scaled_by_a_constant(x):
    with torch.no_grad():
        scale = x.norm()
    return x**3 / scale


def clamped_straight_through(x):
    y = x.sin()
    with torch.no_grad():
        y.clamp_(-0.3, 0.3)
        y[0] += x[1]
    return y * x


def viewed(x):
    with torch.no_grad():
        first, rest = x[0], x.unbind()
    return x * x * first * rest[1]


def switched_on_again(x):
    with torch.no_grad():
        constant = Cube.apply(x)
        with torch.enable_grad():
            moving = Cube.apply(x)
    return constant * moving


def branching(x):
    with torch.no_grad():
        constant = ls.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
    return ls.cond(x.sum() > 0, scaled_by_a_constant, scaled_by_a_constant, (x,)) * constant


def recomputed(x):
    return torch.utils.checkpoint.checkpoint(scaled_by_a_constant, x, use_reentrant=False).sin()


def with_an_inner_transform(x):
    with torch.no_grad():
        slope = ls.jvp(torch.sin, (x,), (x,))[1] + ls.laplacian(torch.exp)(x)
    return slope * x * x


@pytest.mark.parametrize("outside", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "f",
    [
        scaled_by_a_constant,
        clamped_straight_through,
        viewed,
        switched_on_again,
        branching,
        recomputed,
        with_an_inner_transform,
    ],
)
def test_every_derivative_heeds_no_grad_inside_and_not_outside(f, outside):
    x, w = rand(3), rand(3).requires_grad_()

    def total(x):
        return (f(x) * w).sum()

    jacobian = torch.autograd.functional.jacobian(f, x)
    hessian = torch.autograd.functional.hessian(total, x)
    with outside():
        firsts = [ls.jacfwd(g)(x) for g in (f, ls.functionalize(f))]
        seconds = [d(total)(x) for d in (ls.hessian, lambda f: ls.jacfwd(ls.jacfwd(f)))]
        laplacian = ls.laplacian(total)(x)
    assert_close((firsts, seconds, laplacian), ([jacobian] * 2, [hessian] * 2, hessian.trace()))
    assert {y.requires_grad for y in (*seconds, laplacian)} == {outside is torch.enable_grad}


def test_jvp_under_no_grad_saves_nothing_unless_its_function_asks():
    net, x, saved = mlp(3, 4, 1), rand(3), []

    def weight_gradient(x):
        with torch.enable_grad():
            return torch.autograd.grad(net(x).sum(), net[0].weight, create_graph=True)[0]

    want = torch.autograd.functional.jacobian(weight_gradient, x)
    with torch.no_grad():
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda t: t):
            ls.jacfwd(net)(x)
        assert not saved
        assert_close(ls.jacfwd(weight_gradient)(x), want)


def test_tangents_follow_a_plain_backward_pass_that_makes_no_graph():
    def force(x):
        return torch.autograd.grad(x.requires_grad_().sin().sum(), x)[0]

    x, v = rand(2, 3)
    assert_close(ls.jvp(force, (x,), (v,))[1], -x.sin() * v)


FORWARD = {
    "jacfwd": ls.jacfwd,
    "twice": lambda f: ls.jacfwd(ls.jacfwd(f)),
    "around vmap": lambda f: lambda x: ls.jacfwd(ls.vmap(f))(x[None]),
    "around functionalize": lambda f: ls.jacfwd(ls.functionalize(f)),
    "around grad": lambda f: ls.jacfwd(lambda x: ls.grad(lambda s: f(x).sum() * s)(torch.ones(()))),
    "under no_grad": lambda f: torch.no_grad()(ls.jacfwd(f)),
    "under jit": lambda f: ls.jit(ls.jacfwd(f)),
    "laplacian": ls.laplacian,
}


@pytest.mark.parametrize("transform", FORWARD.values(), ids=FORWARD)
def test_a_tensor_with_a_tangent_says_that_it_requires_grad(transform):
    constant, flags = rand(3), []

    def f(x):
        filled = torch.zeros(3, dtype=x.dtype)
        filled[0] = x[1]
        with torch.no_grad():
            frozen = x * 2
        tensors = x, x.sin(), filled, constant, x.detach(), frozen, x > 0, torch.ones_like(x)
        flags[:] = [t.requires_grad for t in tensors]
        return x * filled

    transform(f)(rand(3))
    assert flags == [True] * 3 + [False] * 5


def marks_unless_marked(x):
    if not x.requires_grad:
        x.requires_grad_()
    return torch.autograd.grad((x.sin() * x).sum(), x, create_graph=True)[0]


def takes_a_plain_jacobian(x):
    return torch.autograd.functional.jacobian(torch.sin, x * x, create_graph=True)


def asks_and_then_writes(x):
    y = x.exp() + 1
    z = y[1:]
    assert y.requires_grad and z.requires_grad
    z.mul_(x[0])
    y.sin_()
    if y.requires_grad:
        y.register_hook(lambda g: None)
        y.retain_grad()
    return y[1:] * z


@pytest.mark.parametrize("name", ["jacfwd", "twice", "around vmap", "under no_grad", "under jit"])
@pytest.mark.parametrize("f", [marks_unless_marked, takes_a_plain_jacobian, asks_and_then_writes])
def test_code_can_rely_on_that_answer(f, name):
    def plain(f):
        return lambda x: torch.autograd.functional.jacobian(f, x, create_graph=True)

    x = rand(3)
    want = plain(plain(f) if name == "twice" else f)(x)
    assert_close(FORWARD[name](f)(x).reshape(want.shape), want)


def test_a_primal_can_be_written_after_it_was_asked():
    def f(x):
        assert x.requires_grad
        tail = x[1:]
        x.mul_(2)
        return tail.sin()

    x, v = rand(2, 3)
    assert_close(ls.jvp(f, (x.clone(),), (v,))[1], (2 * v * (2 * x).cos())[1:])


def test_a_backward_pass_that_would_miss_an_earlier_use_is_refused():
    def f(x):
        y = x.sin()
        assert x.requires_grad
        return torch.autograd.grad((x * y).sum(), x, create_graph=True)[0]

    with pytest.raises(ls.UnsupportedError, match="requires_grad_"):
        ls.jacfwd(f)(rand(3))


def test_elements_that_share_memory_have_their_own_tangents():
    windows, tangent = rand(7).unfold(0, 3, 2), rand(3, 3)
    assert_close(ls.jvp(torch.sin, (windows,), (tangent,))[1], windows.cos() * tangent)
    assert_close(ls.jacfwd(torch.sum)(windows), torch.ones_like(tangent))


def test_hessian_names_itself_when_there_is_no_aux():
    with pytest.raises(ls.TransformError, match="hessian got has_aux"):
        ls.hessian(torch.sum, has_aux=True)(rand(2))
