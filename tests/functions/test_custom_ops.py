"""Ops made with torch.library."""

import numpy as np
import pytest
import torch
from torch import Tensor
from torch.testing import assert_close

from layerstack import LoopWarning, UnsupportedError, grad, jvp, vmap
from tests.functions.nestings import ALL, FIRST, VALUES, check, run
from tests.oracles import loop, rand


def save_inputs(ctx, inputs, output):
    ctx.save_for_backward(*inputs)


@torch.library.custom_op("layerstack_tests::sine", mutates_args=())
def sine(x: Tensor) -> Tensor:
    return x.new_tensor(np.sin(x.detach().cpu().numpy()))


sine.register_autograd(lambda ctx, g: g * sine(ctx.saved_tensors[0] + 1), setup_context=save_inputs)
sine.register_vmap(lambda info, in_dims, x: (sine(x), in_dims[0]))


@torch.library.custom_op("layerstack_tests::products", mutates_args=())
def products(xs: list[Tensor], y: Tensor, power: int = 2, *, scale: float = 1.0) -> list[Tensor]:
    return [scale * x * y**power for x in xs]


def save_products(ctx, inputs, keyword_only_inputs, output):
    xs, y, ctx.power = inputs
    ctx.scale = keyword_only_inputs["scale"]
    ctx.save_for_backward(y, *xs)


def products_backward(ctx, grads):
    y, *xs = ctx.saved_tensors
    of_y = sum(g * x for g, x in zip(grads, xs, strict=True)) * ctx.power * y ** (ctx.power - 1)
    return [ctx.scale * g * y**ctx.power for g in grads], ctx.scale * of_y, None


products.register_autograd(products_backward, setup_context=save_products)

library = torch.library.Library("layerstack_tests", "FRAGMENT")
library.define("cube(Tensor x) -> (Tensor, Tensor)")
library.impl("cube", lambda x: (x**3, x.argmax(-1)), "CompositeExplicitAutograd")
cube = torch.ops.layerstack_tests.cube
torch.library.register_autograd(
    cube.default,
    lambda ctx, g, _: g * ctx.saved_tensors[0] ** 2,
    setup_context=save_inputs,
    lib=library,
)
torch.library.register_vmap(
    cube.default, lambda info, in_dims, x: (cube(x.movedim(in_dims[0], 0)), (0, 0)), lib=library
)


@torch.library.custom_op("layerstack_tests::no_formula", mutates_args=())
def no_formula(x: Tensor) -> Tensor:
    return x * 2


@torch.library.custom_op("layerstack_tests::add_into", mutates_args=["total"])
def add_into(total: Tensor, x: Tensor) -> None:
    total.add_(x)


@torch.library.custom_op("layerstack_tests::fused", mutates_args=())
def fused(x: Tensor) -> Tensor:
    return x.square()


fused.register_autograd(
    lambda ctx, g: no_formula(g * ctx.saved_tensors[0]), setup_context=save_inputs
)

loops = pytest.mark.filterwarnings("ignore::layerstack.LoopWarning")


@pytest.mark.parametrize("nesting", ALL)
@pytest.mark.parametrize("op", [sine, lambda x: cube(x)[0]], ids=["custom_op", "Library"])
def test_registered_autograd_and_vmap(op, nesting):
    check(nesting, lambda w, x: op(w * x).square().sum())


@loops
@pytest.mark.parametrize("nesting", ALL)
def test_lists_defaults_and_keywords(nesting):
    def f(products):
        return lambda w, x: torch.stack(products([w * x, x], w.sin(), 3, scale=3.0)).square().sum()

    check(nesting, f(products), f(lambda xs, y, n, scale: [scale * x * y**n for x in xs]))


@loops
@pytest.mark.parametrize("nesting", FIRST)
def test_backward_that_is_another_kernel(nesting):
    check(nesting, lambda w, x: fused(w * x).sin().sum())


@loops
@pytest.mark.parametrize("nesting", [name for name in ALL if name not in VALUES])
@pytest.mark.parametrize("writes", [False, True])
def test_op_without_a_formula_never_gives_zero(writes, nesting):
    def f(w, x):
        if not writes:
            return (no_formula(w * x) + w).square().sum()
        total = w * x
        add_into(total, w.sin())
        return total.square().sum()

    if writes and ("backward(vmap" in nesting or "functionalize" in nesting):
        pytest.skip("plain autograd, or a copy, sees the write")
    with pytest.raises(RuntimeError, match=r"[Nn]o autograd formula"):
        run(nesting, f)


@loops
@pytest.mark.parametrize("nesting", VALUES)
def test_op_that_writes(nesting):
    def f(w, x):
        total = torch.ones(3, dtype=w.dtype)
        add_into(total, w * x)
        return total.square().sum()

    check(nesting, f)


def test_op_may_write_statistics_outside_the_function():
    total, x = torch.zeros(3, dtype=torch.float64), rand(3)

    def f(x):
        add_into(total, x)
        return x.square().sum()

    assert_close(grad(f)(x), 2 * x)
    assert_close(jvp(f, (x,), (x,))[1], 2 * x @ x)
    assert_close(total, 2 * x)


def test_rule_registered_after_the_first_call_is_used():
    @torch.library.custom_op("layerstack_tests::late", mutates_args=())
    def late(x: Tensor, y: Tensor, *, shift: float) -> Tensor:
        return x + y + shift

    xs, y, told = rand(3, 2), rand(3), []
    mapped = vmap(lambda x: late(x, y, shift=1.0), 1, randomness="same")
    with pytest.warns(LoopWarning, match="batching rule"):
        want = mapped(xs)

    @late.register_vmap
    def rule(info, in_dims, x, y, *, shift):
        told.append((*info, in_dims, x.shape))
        return x + y[:, None] + shift, -1

    assert_close(mapped(xs), want)
    assert_close(want, loop(lambda x: x + y + 1, xs.T))
    assert told == [(2, "same", (1, None), (3, 2))]


def test_missing_formula_is_an_unsupported_error():
    with pytest.raises(UnsupportedError, match="register_autograd"):
        jvp(no_formula, (rand(2),), (rand(2),))
