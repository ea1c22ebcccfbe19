"""Torch's own constructs, called inside a transform."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch._higher_order_ops import scan, while_loop
from torch._higher_order_ops.map import map as torch_map
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close

import layerstack
from layerstack import jit, vmap
from tests import nestings
from tests.control.programs import PROGRAMS, composed, expected, inputs
from tests.oracles import rand

TORCH = SimpleNamespace(cond=torch.cond, while_loop=while_loop, scan=scan)
ops = torch.ops.higher_order
OPS = SimpleNamespace(
    cond=lambda pred, if_true, if_false: ops.cond(pred, if_true, if_false, ()),
    while_loop=lambda test, body, carry: ops.while_loop(test, body, carry, ()),
)


@pytest.mark.parametrize("program", [p for p in PROGRAMS if p.__name__ != "tree_operands"])
def test_they_do_what_ours_do(program):
    w, xs = inputs()
    result = composed(layerstack, "per_sample_grad", program, TORCH)(w, xs)
    assert_close(result, expected("per_sample_grad", program, w, xs))


@pytest.mark.parametrize("constructs", [TORCH, OPS])
def test_under_jit_and_as_the_ops_that_a_loaded_program_calls(constructs):
    program = next(p for p in PROGRAMS if p.__name__ == "cond_in_loop")
    (w, xs), jitted = inputs(), jit(composed(layerstack, "vmap", program, constructs))
    for batch in (xs, -2 * xs):
        assert_close(jitted(w, batch), expected("vmap", program, w, batch))


def test_containers_and_options_come_through():
    def f(x):
        start = ({"y": x},)
        idle = while_loop(lambda d: d["y"].sum() > 99, lambda d: (d,), start)
        step = lambda c, u: ({"sum": c["sum"] + u[0]}, [c["sum"] + u[0]])  # noqa: E731
        last, ys = scan(step, {"sum": x[0] * 0}, (idle[0]["y"],), reverse=True)
        return last["sum"], ys[0]

    xs = inputs()[1]
    assert_close(vmap(f)(xs), (xs.sum(1), xs.flip(1).cumsum(1).flip(1)))


def test_the_scan_op_takes_constants():
    def f(x):
        return ops.scan(lambda c, u, k: (c + k * u, c), [x[0] * 0], [x], (x[0],))[0]

    xs = inputs()[1]
    assert_close(vmap(f)(xs), xs[:, 0] * xs.sum(1))


@pytest.mark.slow
def test_outside_a_transform_torch_runs_them_itself():
    vmap(torch.sin)(torch.ones(1))
    branch = lambda x: x + torch.compiler.is_dynamo_compiling()  # noqa: E731
    assert torch.cond(torch.tensor(True), branch, torch.sin, (torch.zeros(()),)) == 1


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(
    "nesting",
    [nestings.vmap_grad, nestings.jit_vmap, nestings.vmap_functionalize, nestings.jvp_vmap],
)
def test_flex_attention_gives_what_attention_with_a_bias_does(nesting):
    base, lag = rand(1, 4, 3, 4), torch.arange(3)[:, None] - torch.arange(3)
    block_mask = create_block_mask(lambda b, h, i, j: i > j, 1, 1, 3, 3, device=base.device)

    def flex(x, slopes):
        q = base * x
        return flex_attention(
            *(q, q[:, :2], q[:, 2:].sin()),
            score_mod=lambda score, b, h, i, j: score + slopes[h] * (i - j),
            block_mask=block_mask,
            enable_gqa=True,
        )

    def dense(x, slopes):
        q, bias = base * x, (slopes[:, None, None] * lag).masked_fill(lag <= 0, -torch.inf)
        return scaled_dot_product_attention(q, q[:, :2], q[:, 2:].sin(), bias, enable_gqa=True)

    assert_close(*nesting(lambda x: (flex if layerstack.current_stack() else dense)(x, x)))
    x, slopes = rand(2, 4)
    want = torch.autograd.functional.jacobian(partial(dense, x), slopes)
    assert_close(layerstack.jacrev(partial(flex, x))(slopes), want)


def test_any_other_higher_order_operator_is_refused():
    with pytest.raises(layerstack.UnsupportedError, match="hints_wrapper"):
        vmap(lambda x: ops.hints_wrapper(torch.sin, (x,), {}, {}))(rand(2, 3))


@pytest.mark.parametrize("nesting", [nestings.vmap_grad, nestings.jit_vmap, nestings.jvp_vmap])
def test_map_is_a_scan_with_no_carry(nesting):
    rows = rand(5, 4)

    def f(x):
        def one(row, options):
            return [(row["a"] * options[0]).sin() + row["b"] * x]

        if not layerstack.current_stack():
            return one({"a": rows, "b": rows[:, :1]}, (x,))[0]
        by_op = ops.map_impl(lambda row, x: (row * 0 * x,), [rows], [x])[0]
        return torch_map(one, {"a": rows, "b": rows[:, :1]}, (x,))[0] + by_op

    assert_close(*nesting(f))
