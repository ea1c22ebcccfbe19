"""autograd.Function under users' transforms and the debugging tools."""

import pytest
import torch
from torch.testing import assert_close

import layerstack as ls
from layerstack.extend import Paired, Transform, map_leaves
from tests.oracles import loop, plain_grad, rand


def function(value, slope, tangent=None, batched=None):
    """Make a Function that gives `value(x)`, whose rules need not fit that."""

    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(x):
            return value(x)

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(*inputs)
            ctx.save_for_forward(*inputs)

        @staticmethod
        def backward(ctx, g):
            return g * slope(*ctx.saved_tensors)

    if tangent:
        Custom.jvp = staticmethod(lambda ctx, t: t * tangent(*ctx.saved_tensors))
    if batched:
        Custom.vmap = staticmethod(lambda info, dims, x: (batched(x), dims[0]))
    return Custom


@pytest.mark.parametrize("tangent", [None, torch.sin])
def test_laplacian_follows_the_rules_of_a_function_not_its_forward(tangent):
    rounded = function(torch.round, torch.sin, tangent)

    def f(x):
        return (rounded.apply(2 * x) * x).sum()

    def expected(x):
        return torch.autograd.functional.hessian(f, x, create_graph=True).trace()

    xs = rand(2, 3)
    assert_close(ls.vmap(ls.laplacian(f))(xs), loop(expected, xs))
    third = plain_grad(expected, xs[0])
    assert_close(ls.grad(ls.laplacian(f))(xs[0]), third)
    assert_close(ls.laplacian(ls.grad(f))(xs[0]), third)
    with torch.inference_mode():
        inferred = ls.laplacian(f)(xs[0])
    assert_close(inferred, expected(xs[0]))


def test_layers_below_a_rewrite_keep_the_backward():
    double = Transform("double")
    double.handler(torch.ops.aten.sin)(lambda op, x: op(2 * x))
    custom, xs = function(torch.sin, torch.exp), rand(2, 3)
    gradient, value = ls.vmap(ls.grad_and_value(double(lambda x: custom.apply(x).sum())))(xs)
    assert_close((gradient, value), (xs.exp(), (2 * xs).sin().sum(1)))


def test_a_payload_goes_through_the_ops_of_forward():
    trail = Transform("trail", payloads=True)

    @trail.fallback
    def note(op, x, *args):
        names = x.payload if op.is_view else [*x.payload, op.__name__]
        return map_leaves(lambda y: Paired(y, names), op(x.value, *args))

    custom, trails = function(lambda x: x.sin().cos(), torch.exp), []

    def f(x):
        y = trail(custom.apply)(Paired(x, []))
        trails.append(y.payload)
        return y.value.sum()

    x = rand(3)
    assert_close((f(x), ls.grad(f)(x)), (x.sin().cos().sum(), x.exp()))
    assert trails == [["sin.default", "cos.default"]] * 2


def test_a_function_with_no_fallback_is_refused():
    bare = Transform("bare", payloads=True, differentiates=True)
    with pytest.raises(ls.UnsupportedError, match="bare cannot run Custom"):
        bare(function(torch.sin, torch.cos).apply)(Paired(rand(2), None))


def wrong_if_negative(right):
    return lambda x: right(x) + (x < 0)


NESTINGS = [
    ls.vmap,
    lambda f: ls.vmap(ls.grad(f)),
    lambda f: ls.grad(lambda x: ls.vmap(f)(x).sum()),
]


@pytest.mark.parametrize("nest", NESTINGS)
@pytest.mark.parametrize("rule", ["backward", "jvp", "batching rule"])
def test_check_names_the_wrong_rule_of_a_function(rule, nest):
    rules = {"backward": torch.cos, "jvp": torch.cos, "batching rule": torch.sin}
    rules[rule] = wrong_if_negative(rules[rule])
    custom, xs = function(torch.sin, *rules.values()), rand(3, 2).abs()
    checked = ls.check(nest(lambda x: custom.apply(x).sum()))
    assert_close(checked(xs), nest(lambda x: x.sin().sum())(xs))
    xs[1, 0] = -1
    with pytest.raises(ls.RuleMismatchError, match=f"The {rule} of Custom") as info:
        checked(xs)
    assert (info.value.op, info.value.lane) == (custom, (1,))


@pytest.mark.parametrize("nest", NESTINGS[1:])
def test_find_nonfinite_names_a_function(nest):
    xs = rand(3, 2).abs()
    xs[2, 0] = -1
    for custom, what in (
        (function(torch.log, torch.cos), "Custom"),
        (function(torch.sin, torch.log), "The backward of Custom"),
    ):
        with pytest.raises(ls.NonFiniteError) as info:
            ls.find_nonfinite(nest(lambda x, f=custom.apply: f(x).sum()))(xs)
        assert info.value.what == f"{what} made a NaN in lane 2."


def test_explain_shows_a_function_as_one_call():
    custom = function(torch.sin, torch.cos)
    report = ls.explain(ls.vmap(ls.grad(lambda x: custom.apply(x).sum())))(rand(2, 3))
    assert report.filter(op="aten.sin").calls[0].op == "Custom"
    assert report.filter(op="aten.cos").calls[0].backward_of == "Custom"
