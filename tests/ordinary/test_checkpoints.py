"""Activation checkpointing and saved-tensor hooks."""

import functools

import pytest
import torch
from torch import nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.testing import assert_close
from torch.utils.checkpoint import (
    checkpoint,
    checkpoint_sequential,
    create_selective_checkpoint_contexts,
)

from layerstack import functional_call, grad, jacrev, vmap
from tests.functions.nestings import ALL, REVERSE, SECOND, check, run
from tests.oracles import OpLog, loop, peak_bytes, plain_grad, rand

aten = torch.ops.aten
recomputed = functools.partial(checkpoint, use_reentrant=False)
reentrant = functools.partial(checkpoint, use_reentrant=True)


def directly(fn, *args):
    return fn(*args)


def selective(fn, *args):
    contexts = functools.partial(create_selective_checkpoint_contexts, [aten.tanh.default])
    return recomputed(fn, *args, context_fn=contexts)


def nested(fn, *args):
    return recomputed(lambda *args: reentrant(fn, *(x * 1 for x in args)), *args)


def under_hooks(pack, unpack):
    def region(fn, *args):
        with saved_tensors_hooks(pack, unpack):
            return fn(*args)

    return region


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x, x.sign())
        return x**3

    @staticmethod
    def backward(ctx, g):
        x, sign = ctx.saved_tensors
        return 3 * g * x * x.abs() * sign


def program(region):
    def f(w, x):
        def block(h):
            return Cube.apply(torch.tanh((h * w).sin() + x)) * w

        return region(block, region(block, (w * x).cos())).square().sum()

    return f


REGIONS = {
    "recomputed": recomputed,
    "reentrant": reentrant,
    "nested": nested,
    "selective": selective,
    "copying hooks": under_hooks(lambda x: x.detach().clone(), lambda x: x.clone()),
    "numpy hooks": under_hooks(
        lambda x: (x.detach().cpu().numpy(), x.device), lambda p: torch.from_numpy(p[0]).to(p[1])
    ),
}


@pytest.mark.parametrize("nesting", ALL)
@pytest.mark.parametrize("region", REGIONS)
def test_region_changes_no_result(region, nesting):
    check(nesting, program(REGIONS[region]), program(directly))


@pytest.mark.parametrize("nesting", REVERSE | SECOND)
def test_hooks_around_the_transform_change_no_result(nesting):
    with save_on_cpu():
        check(nesting, program(directly))


@pytest.mark.parametrize("nesting", ["grad", "vmap(grad)", "grad(vmap)", "backward(vmap)"])
def test_hooks_get_plain_tensors_and_their_results_are_used(nesting):
    seen = []

    def pack(x):
        seen.append(type(x))
        return x.detach()

    gradient = run(
        nesting, lambda w, x: under_hooks(pack, torch.zeros_like)(torch.exp, w * x).sum()
    )
    assert set(seen) == {torch.Tensor}
    assert not gradient.any()


@pytest.mark.parametrize("transform", [grad, jacrev])
def test_transform_inside_a_checkpoint(transform):
    def penalty(w):
        return transform(lambda x: (w * x).sin().sum())(w.cos()).square().sum()

    w = rand(3)
    want = plain_grad(penalty, w)
    assert_close(plain_grad(lambda w: recomputed(penalty, w), w), want)
    assert_close(grad(lambda w: recomputed(penalty, w))(w), want)


@pytest.mark.parametrize("region", [recomputed, reentrant, selective])
@pytest.mark.parametrize(
    "options", [{"randomness": "different"}, {"randomness": "same", "chunk_size": 3}]
)
@pytest.mark.parametrize("nesting", ["vmap(grad)", "grad(vmap)", "jacrev"])
def test_dropout_draws_the_same_mask_again(nesting, options, region):
    def gradient(region):
        def f(x):
            return region(lambda h: nn.functional.dropout(h.sin(), 0.5).tanh(), x).sum()

        torch.manual_seed(1)
        xs = rand(4, 16)
        if nesting == "jacrev":
            return jacrev(f)(xs)
        if nesting == "vmap(grad)":
            return vmap(grad(f), **options)(xs)
        return grad(lambda xs: vmap(f, **options)(xs).sum())(xs)

    assert_close(gradient(region), gradient(directly))


@pytest.mark.parametrize("call", [functional_call, torch.func.functional_call])
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_recomputation_sees_the_tensors_of_functional_call(use_reentrant, call):
    class Net(nn.Sequential):
        def forward(self, x):
            return checkpoint_sequential(list(self), 2, x, use_reentrant=use_reentrant)

    def layers():
        return nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3), nn.Tanh()

    net, other, xs = Net(*layers()).double(), nn.Sequential(*layers()).double(), rand(4, 3)
    params = {name: p.detach() for name, p in other.named_parameters()}
    got = vmap(grad(lambda p, x: call(net, p, (x,)).sum()), (None, 0))(params, xs)
    want = loop(lambda x: torch.autograd.grad(other(x).sum(), list(other.parameters())), xs)
    assert_close(tuple(got.values()), want)


@pytest.mark.parametrize("region", ["recomputed", "copying hooks"])
def test_write_to_a_tensor_that_a_lower_level_saved_is_noticed(region):
    def f(w):
        y = w.cos()
        z = REGIONS[region](lambda y: grad(lambda a: (a * y).sin().sum())(w), y)
        y.add_(1)
        return z.sum()

    w = rand(3)
    if region == "recomputed":
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            grad(f)(w)
    else:  # The hooks took copies.
        assert_close(grad(f)(w), plain_grad(lambda w: (w.cos() * (w * w.cos()).cos()).sum(), w))


def deep(region, blocks=8, depth=8):
    def block(h):
        for _ in range(depth):
            h = h.sin()
        return h

    def f(x):
        for _ in range(blocks):
            x = region(block, x)
        return x.sum()

    return f


MEMORY = {
    "grad": grad,
    "vmap(grad)": lambda f: vmap(grad(f)),
    "grad(vmap)": lambda f: grad(lambda xs: vmap(f)(xs).sum()),
    "backward(vmap)": lambda f: lambda xs: plain_grad(lambda xs: vmap(f)(xs).sum(), xs),
}


@pytest.mark.parametrize("region", [recomputed, reentrant])
@pytest.mark.parametrize("nesting", MEMORY)
def test_checkpoint_saves_as_much_memory_as_in_plain_autograd(nesting, region):
    with torch.device("cpu"):
        xs = rand(8, 2048)
        plain = peak_bytes(lambda: plain_grad(deep(recomputed), xs))
        without = peak_bytes(lambda: MEMORY[nesting](deep(directly))(xs))
        saving = peak_bytes(lambda: MEMORY[nesting](deep(region))(xs))
    assert saving <= 1.2 * plain
    assert saving <= without / 3


@pytest.mark.parametrize("nesting", MEMORY)
def test_hooks_free_what_they_pack(nesting):
    halved = under_hooks(lambda x: x.half(), lambda x: x.double())
    with torch.device("cpu"):
        xs = rand(8, 2048)
        without = peak_bytes(lambda: MEMORY[nesting](deep(directly))(xs))
        assert peak_bytes(lambda: MEMORY[nesting](deep(halved))(xs)) <= without / 2


@pytest.mark.parametrize("nesting", MEMORY)
def test_selective_checkpoint_does_not_recompute_what_it_keeps(nesting):
    def kernels(region):
        def f(x):
            return region(lambda h: h.tanh().sin().cos(), x).sum()

        with OpLog() as mode:
            MEMORY[nesting](f)(rand(2, 3))
        return mode.ops.count(aten.tanh.default)

    assert (kernels(recomputed), kernels(selective)) == (2, 1)
