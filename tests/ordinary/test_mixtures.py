"""Programs that mix custom functions, checkpoints, writes, reads and plain autograd."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import layerstack as ls
from tests.nestings import (
    ALL,
    FORWARD,
    FUNCTIONAL,
    MAPPED,
    REVERSE,
    mlp,
    program,
    under,
)
from tests.oracles import loop, plain_grad, rand

F64 = torch.float64


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, g):
        (x,) = ctx.saved_tensors
        return g * x.sigmoid() * (1 + x * (1 - x.sigmoid()))


class Peak(torch.autograd.Function):
    """The square of the largest entry, with a backward that fills in a fresh tensor."""

    @staticmethod
    def forward(ctx, x):
        ctx.place = x.argmax()
        ctx.save_for_backward(x)
        return x[ctx.place].square()

    @staticmethod
    def backward(ctx, g):
        (x,) = ctx.saved_tensors
        grad = torch.zeros(x.shape, dtype=x.dtype, device=x.device)
        grad[ctx.place] += 2 * g * x[ctx.place]
        return grad


class FixedPoint(torch.autograd.Function):
    """Solves z = tanh(z / 4 + x), and differentiates implicitly, with autograd in its backward."""

    @staticmethod
    def forward(ctx, x):
        z = torch.zeros(x.shape, dtype=x.dtype)
        for _ in range(15):
            z.copy_(torch.tanh(z / 4 + x))
        ctx.save_for_backward(x, z)
        return z

    @staticmethod
    def backward(ctx, g):
        x, z = (t.detach().requires_grad_() for t in ctx.saved_tensors)
        with torch.enable_grad():
            step = torch.tanh(z / 4 + x)
        u = g
        for _ in range(15):
            u = g + torch.autograd.grad(step, z, u, retain_graph=True)[0]
        return torch.autograd.grad(step, x, u)[0]


class Recomputed(torch.autograd.Function):
    """A checkpoint written by hand, as many libraries have."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin() * x.sum()

    @staticmethod
    def backward(ctx, g):
        x = ctx.saved_tensors[0].detach()
        x.requires_grad = True
        with torch.enable_grad():
            torch.autograd.backward(x.sin() * x.sum(), g)
        return x.grad


class NumpyExp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y = torch.from_numpy(np.exp(x.detach().cpu().numpy())).to(x.device)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0]


@program(ALL)
def test_a_function_that_indexes_at_its_own_argmax(x):
    out = torch.ones(2, dtype=F64)
    out[1] = Peak.apply(Swish.apply(x))
    return out * x[0]


@program(MAPPED + FUNCTIONAL + REVERSE)
def test_an_implicit_layer_with_autograd_in_its_backward(x):
    return FixedPoint.apply(x.sin()) * x


@program(MAPPED + FUNCTIONAL + REVERSE)
def test_a_hand_written_checkpoint(x):
    return Recomputed.apply(x.cos()) * x


@pytest.mark.filterwarnings("ignore:NumpyExp has no batching rule")
@program(ALL)
def test_a_function_of_a_tensor_that_was_filled_in(x):
    m = torch.zeros(2, 2, dtype=F64)
    row = m[0]
    m[0], m[1, 1] = x[:2], x[3]
    return NumpyExp.apply(m) * Swish.apply(row) * Swish.apply(m[x[:2].argmax()])


@pytest.mark.parametrize("nesting", ALL)
@pytest.mark.parametrize("function", [Swish, Peak, NumpyExp])
@pytest.mark.filterwarnings("ignore:NumpyExp has no batching rule")
def test_forces_through_a_function(function, nesting):
    net = mlp(4, 4)

    def force(x):
        r = (x * 1).requires_grad_()
        return torch.autograd.grad(function.apply(net(r)).sum(), r, create_graph=True)[0]

    assert_close(*nesting(force), rtol=1e-5, atol=1e-6)


@under(MAPPED + REVERSE)
def test_per_example_parameter_gradients_through_a_function_and_a_checkpoint():
    net = mlp(4, 3, 2)

    def f(x):
        out = checkpoint(lambda h: Swish.apply(net(h)), x.detach(), use_reentrant=False)
        return torch.autograd.grad(Peak.apply(out), net[0].weight)[0] @ x

    return f


@pytest.mark.parametrize("nesting", MAPPED + REVERSE)
@pytest.mark.parametrize("reentrant", [False, True])
def test_saliency_through_a_checkpoint(reentrant, nesting):
    net = mlp(4, 3, 2)

    def saliency(x):
        leaf = x.detach().requires_grad_()
        checkpoint(net, leaf.sin(), use_reentrant=reentrant).max().backward()
        return leaf.grad * x

    assert_close(*nesting(saliency))


@under(MAPPED + REVERSE + FORWARD)
def test_a_checkpoint_that_fills_and_indexes():
    table = rand(4, 4).requires_grad_()

    def block(x, scratch):
        m = torch.eye(4, dtype=F64)
        m[x.argmin()] += table[x.argmax()] * x
        assert torch.isfinite(m).all()
        return (m @ scratch).tanh()

    def f(x):
        scratch = torch.zeros(4, dtype=F64)
        scratch += x.cos()
        return checkpoint(block, x, scratch, use_reentrant=False)

    return f


@under(MAPPED + REVERSE + FORWARD)
def test_a_checkpoint_that_takes_a_derivative():
    net = mlp(4, 3, 1)

    def force(r):
        r = (r * 1).requires_grad_()
        return torch.autograd.grad(net(r).sum(), r, create_graph=True)[0]

    return lambda x: checkpoint(force, x.sin(), use_reentrant=False)


@under(MAPPED + REVERSE)
def test_backward_hooks_of_a_module_apply_to_each_example():
    net = mlp(4, 3, 2)
    net[1].register_full_backward_hook(lambda m, gin, gout: (gin[0] * gout[0][gout[0].argmax()],))
    return net


@under(MAPPED + REVERSE)
def test_meta_learning_on_a_copy():
    net = mlp(4, 3, 1)

    def f(x):
        local = copy.deepcopy(net)
        Swish.apply(local(x.detach())).sum().backward()
        for p in local.parameters():
            p.data -= 0.1 * p.grad
        return local(x)

    return f


def test_splitting_around_functions_and_checkpoints():
    def f(x):
        y = checkpoint(Swish.apply, x, use_reentrant=False)
        while y.abs().sum() > 1:
            y = checkpoint(lambda y: y.sin() / 2 if y[0] > 0 else y / 3, y, use_reentrant=False)
        return Peak.apply(y)

    xs = rand(5, 3) * 2
    want = loop(lambda x: plain_grad(f, x), xs)
    assert_close(ls.vmap(ls.grad(f), divergence="split")(xs), want)
    assert_close(ls.grad(lambda xs: ls.vmap(f, divergence="split")(xs).sum())(xs), want)


def test_an_ensemble_of_pinns_trains():
    nets = [mlp(1, 3, 1) for _ in range(3)]
    params, _ = ls.stack_module_state(nets)
    times = rand(4, 1)

    def loss(net):
        t = times.detach().requires_grad_()
        u = Swish.apply(net(t))
        return (torch.autograd.grad(u.sum(), t, create_graph=True)[0] + u).square().mean()

    ls.vmap(lambda p: loss(lambda t: ls.functional_call(nets[0], p, t)))(params).sum().backward()
    for net in nets:
        loss(net).backward()
    assert_close(params["0.weight"].grad, torch.stack([net[0].weight.grad for net in nets]))


def test_an_ensemble_of_pinns_on_one_grid_that_requires_grad():
    weights, t = rand(3, 2).requires_grad_(), rand(4, 1).requires_grad_()

    def loss(w):
        (slope,) = torch.autograd.grad((t * w).sin().sum(), t, create_graph=True)
        return slope.square().sum()

    want = plain_grad(lambda ws: loop(loss, ws).sum(), weights)
    assert_close(plain_grad(lambda ws: ls.vmap(loss)(ws).sum(), weights), want)
    assert_close(ls.grad(lambda ws: ls.vmap(loss)(ws).sum())(weights), want)
    assert_close(ls.vmap(ls.grad(loss))(weights), want)
    assert_close(ls.jacfwd(lambda ws: ls.vmap(loss)(ws).sum())(weights), want)


@pytest.mark.parametrize("outer", [ls.grad, ls.jacfwd])
@pytest.mark.parametrize("inner", [ls.grad, ls.jacfwd])
def test_plain_autograd_under_two_transforms(outer, inner):
    def slope(a, b):
        t = (a * b).requires_grad_()
        return torch.autograd.grad(t.sin() * b, t, create_graph=True)[0]

    a, b = rand(2)
    got = outer(lambda a: inner(lambda b: slope(a, b))(b))(a)
    assert_close(got, -2 * b * (a * b).sin() - a * b * b * (a * b).cos())


def test_a_gradient_penalty_on_a_critic_with_spectral_norm():
    critic = nn.Sequential(nn.utils.spectral_norm(nn.Linear(3, 4)), nn.Tanh(), nn.Linear(4, 1))
    critic.double()
    twin, real, fake = copy.deepcopy(critic), rand(4, 3), rand(4, 3)

    def penalty(critic):
        mixed = torch.autograd.Variable((real + fake) / 2, requires_grad=True)
        out = critic(mixed)
        (g,) = torch.autograd.grad(out, mixed, torch.ones(out.shape), create_graph=True)
        return (g.norm(dim=1) - 1).square().mean()

    params = {name: p.detach() for name, p in critic.named_parameters()}
    got = ls.grad(lambda p: penalty(lambda x: ls.functional_call(critic, p, x)))(params)
    penalty(twin).backward()
    assert_close(got["0.weight_orig"], twin[0].weight_orig.grad)


@program(MAPPED + REVERSE)
def test_truncated_backpropagation_with_detach_in_place(x):
    h = x.sin()
    h = h * x
    h.detach_()
    leaf = (x * 2).detach_().requires_grad_()
    (leaf * h).sum().backward()
    return h * x * leaf.grad


def test_lbfgs_under_split():
    def solve(x):
        z = torch.zeros(2, dtype=F64, requires_grad=True)
        steps = torch.optim.LBFGS([z], max_iter=3)

        def closure():
            steps.zero_grad()
            loss = (z - x).cosh().sum()
            loss.backward()
            return loss

        steps.step(closure)
        return z.detach()

    xs = rand(3, 2)
    assert_close(ls.vmap(solve, divergence="split")(xs), loop(solve, xs))


def test_plain_autograd_on_an_empty_batch():
    net = mlp(2, 1)

    def f(x):
        x = x.detach().requires_grad_()
        return *torch.autograd.grad(net(x).sum(), (x, net[0].weight)), x[x.argmax()]

    assert [t.shape for t in ls.vmap(f)(rand(0, 2))] == [(0, 2), (0, 1, 2), (0,)]


def test_a_transform_that_carries_payloads_refuses_plain_autograd():
    def f(x):
        r = (x * 1).requires_grad_()
        return torch.autograd.grad(r.sin().sum(), r, create_graph=True)[0].sum()

    with pytest.raises(ls.UnsupportedError):
        ls.laplacian(f)(rand(3))


@program(ALL)
def test_complex_numbers_as_operands(x):
    return (torch.exp(1j * x) / (2 - 1j) + x.sum() * 0.5j).real


def test_linearize_and_third_order_with_a_complex_number():
    x, v = rand(3), rand(3)
    assert_close(ls.linearize(lambda x: torch.exp(1j * x), x)[1](v), 1j * torch.exp(1j * x) * v)
    third = ls.grad(ls.grad(ls.grad(lambda t: torch.exp(2j * t).imag)))
    assert_close(ls.vmap(third)(x), -8 * torch.cos(2 * x))


@program(FUNCTIONAL)
def test_parts_of_a_number_that_was_written_through_its_conjugate(x):
    z = torch.complex(x, x.sin())
    z.conj().mul_(2j + 1)
    z.imag.add_(x)
    return z.real * z.imag


@program(FUNCTIONAL)
def test_foreach_with_its_factors_in_a_tensor(x):
    totals = [x.clone(), x.sin()]
    torch._foreach_addcmul_(totals, [x, x], [x, x], torch.tensor([2.0, 3.0], device="cpu"))
    return torch.stack(totals)


@program(FORWARD)
def test_group_norm_of_a_channels_last_image(x):
    image = torch.outer(x, torch.cat([x.sin(), x.exp()])).view(2, 2, 2, 4).permute(0, 3, 1, 2)
    return nn.functional.group_norm(image, 2, x, x.cos())


def test_derivatives_that_sparse_tensors_would_lose_are_refused():
    x, places = rand(2), torch.tensor([[0, 1], [1, 0]])

    def f(values):
        matrix = torch.sparse_coo_tensor(places, values, (2, 2), check_invariants=True)
        return (matrix @ torch.eye(2, dtype=F64)).sin().sum()

    assert_close(ls.grad(f)(x), x.cos())
    with pytest.raises(ls.UnsupportedError, match="sparse_coo_tensor"):
        ls.linearize(f, x)
    with pytest.raises(ls.UnsupportedError, match="sparse_coo_tensor"):
        ls.grad(lambda x: ls.grad(f)(x).sum())(x)
    with pytest.raises(ls.UnsupportedError, match="sparse"):
        ls.jvp(lambda y: (y * x.to_sparse()).to_dense(), (x,), (x,))


def adjacency(weights, *size):
    places = torch.tensor([[0, 1, 1], [1, 0, 2]])
    return torch.sparse_coo_tensor(places, weights, *size, check_invariants=True)


@program(ALL)
def test_a_sparse_constant_whose_size_is_inferred(x):
    return adjacency(torch.arange(3, dtype=x.dtype)).mm(x[:3, None]).sin()


def test_a_sparse_tensor_is_still_validated():
    with pytest.raises(RuntimeError, match="size is inconsistent with indices"):
        ls.grad(lambda w: adjacency(w, (2, 2)).sum())(rand(3))


def test_a_sparse_tensor_of_mapped_values_is_looped():
    weights, features = rand(2, 3), rand(3, 4)

    def f(w):
        return adjacency(w, (2, 3)) @ features

    with pytest.warns(ls.LoopWarning):
        assert_close(ls.vmap(f)(weights), torch.stack([f(w) for w in weights]))
