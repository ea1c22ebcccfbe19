import gc
import itertools
import weakref

import pytest
import torch
from torch.testing import assert_close

import layerstack as ls
from layerstack import extend
from layerstack.extend import Paired, Transform
from tests.oracles import central_difference, loop, plain_grad, rand

aten = torch.ops.aten


def doubling_sines():
    """A transform with no payloads, under which `sin(x)` means `sin(2 * x)`."""
    transform = Transform("double")
    transform.handler(aten.sin)(lambda op, x: op(2 * x))
    return transform


def counting_depth():
    """A transform whose payload is the longest chain of products behind a value."""
    transform = Transform("depth", payloads=True)

    @transform.fallback
    def count(op, *args, **kwargs):
        depths = []

        def value_of(x):
            if isinstance(x, Paired):
                depths.append(x.payload)
                return x.value
            return x

        result = op(*extend.map_leaves(value_of, args), **kwargs)
        depth = max(depths) + (op is aten.mul.Tensor)
        return extend.map_leaves(lambda y: Paired(y, depth), result)

    return transform


def program(x, sin=torch.sin):
    y = torch.zeros_like(x)
    y[1:] = sin(x)[:-1]
    y.view(-1).mul_(x.flatten())
    return (y + x.exp()).square().sum()


def with_payloads(f):
    return lambda x: counting_depth()(f)(Paired(x, 0)).value


# Each turns a function of a vector into another, by a transform and by its definition.
LAYERS = {
    "vmap": (
        lambda f: lambda x: ls.vmap(f)(torch.stack([x, x.cos()])).prod(),
        lambda f: lambda x: loop(f, torch.stack([x, x.cos()])).prod(),
    ),
    "grad": (
        lambda f: lambda x: ls.grad(f)(x).cumsum(0).sum(),
        lambda f: lambda x: plain_grad(f, x, create_graph=True).cumsum(0).sum(),
    ),
    "jvp": (
        lambda f: lambda x: ls.jvp(f, (x,), (x.cos(),))[1],
        lambda f: lambda x: plain_grad(f, x, create_graph=True) @ x.cos(),
    ),
    "functionalize": (ls.functionalize, lambda f: f),
}


@pytest.mark.parametrize(("outer", "inner"), list(itertools.product(LAYERS, repeat=2)))
def test_a_transform_with_payloads_nests_in_any_order(outer, inner):
    (outer, plain_outer), (inner, plain_inner) = LAYERS[outer], LAYERS[inner]
    x = rand(3)
    assert_close(outer(with_payloads(inner(program)))(x), plain_outer(plain_inner(program))(x))


@pytest.mark.parametrize(
    ("outer", "inner"), list(itertools.product(LAYERS, ["vmap", "functionalize"]))
)
def test_a_rewrite_nests_in_any_order(outer, inner):
    (outer, plain_outer), (inner, plain_inner) = LAYERS[outer], LAYERS[inner]
    x = rand(3)
    expected = plain_outer(plain_inner(lambda x: program(x, lambda x: torch.sin(2 * x))))(x)
    assert_close(outer(doubling_sines()(inner(program)))(x), expected)


@pytest.mark.parametrize("transform", [with_payloads, doubling_sines()])
def test_a_transform_nests_with_jit(transform):
    def expected(x):
        return program(x) if transform is with_payloads else program(x, lambda x: (2 * x).sin())

    inside = ls.jit(program)
    inside(rand(3))
    for f in ls.jit(transform(program)), transform(inside):
        for x in rand(2, 3):
            assert_close(f(x), expected(x))


def test_a_rewrite_outside_a_derivative_sees_its_ops():
    x = rand(3)
    assert_close(doubling_sines()(ls.grad(lambda x: x.cos().sum()))(x), -(2 * x).sin())
    assert_close(doubling_sines()(ls.jvp)(torch.cos, (x,), (x,))[1], -(2 * x).sin() * x)


def test_a_handler_covers_the_in_place_and_out_forms():
    x, y, out = rand(3), rand(2, 3), torch.empty(3, dtype=torch.float64)
    expected = torch.stack([y[0], (2 * y[1]).sin()])
    doubling_sines()(lambda: (y[1].sin_(), torch.sin(x, out=out)))()
    assert_close((y, out), (expected, (2 * x).sin()))


def test_a_result_never_aliases_an_operand():
    skip = Transform("skip")
    skip.handler(aten.relu)(lambda op, x: x[:])
    x = rand(3)
    before = x.clone()
    assert_close(skip(lambda x: x.relu().add_(1))(x), before + 1)
    assert_close(x, before)


def test_the_ways_are_tried_in_order():
    transform, tried = Transform("ways"), []

    def declining(name):
        def way(op, *args, **kwargs):
            tried.append((name, op))
            return NotImplemented

        return way

    transform.handler(aten.addmm)(declining("handler"))
    transform.decomposition(aten.addmm)(declining("decomposition"))
    transform.fallback(declining("fallback"))
    a, b = rand(2, 2), rand(2)
    assert_close(transform(torch.nn.functional.linear)(a, a, b), a @ a.t() + b)
    assert tried[:3] == [(n, aten.addmm.default) for n in ("handler", "decomposition", "fallback")]
    assert ("fallback", aten.mm.default) in tried


def test_the_layer_sees_the_ops_of_a_decomposition():
    transform = doubling_sines()
    transform.decomposition(aten.tan)(lambda op, x: x.sin() / x.cos())
    x = rand(3)
    assert_close(transform(torch.tan)(x), (2 * x).sin() / x.cos())


def test_a_payload_follows_writes_through_views():
    def f(x):
        out = torch.zeros(2, 3, dtype=x.dtype)
        stale = out[1]
        out[1] = x * x
        out.mul_(x)
        return {"row": stale, "constant": torch.ones(1), "size": len(x)}

    x = rand(3)
    result = counting_depth()(f)(Paired(x, 0))
    assert_close(result["row"].value, x**3)
    assert (result["row"].payload, type(result["constant"]), result["size"]) == (2, torch.Tensor, 3)


@pytest.mark.parametrize("write", [lambda x, c: x[0].zero_(), lambda x, c: c[:].add_(x)])
def test_a_write_that_would_lose_a_payload_is_refused(write):
    x, captured = torch.ones(3), torch.ones(3)
    with pytest.raises(ls.UnsupportedError, match="depth cannot run"):
        counting_depth()(write)(Paired(x, 0), captured)
    assert x.sum() == captured.sum() == 3


def test_an_op_with_no_way_is_an_error_only_if_it_meets_a_payload():
    def f(x, y):
        return x.new_ones(2) * y.erf() + x.item() + x.tolist() + torch.zeros_like(x)

    transform, x = Transform("bare", payloads=True), torch.tensor(2.0)
    assert_close(transform(f)(Paired(x, None), x), f(x, x))
    with pytest.raises(ls.UnsupportedError, match=r"bare cannot run aten\.erf"):
        transform(f)(x, Paired(x, None))


@pytest.mark.parametrize(
    ("op", "payloads"), [(aten.linear, False), (aten.view.default, False), (aten.add_, True)]
)
def test_a_handler_that_could_never_run_is_refused(op, payloads):
    with pytest.raises(ls.ArgumentError, match="never see"):
        Transform("t", payloads=payloads).handler(op)


@pytest.mark.parametrize("result", [None, Paired(torch.ones(1, device="cpu"), 0)])
def test_a_malformed_result_is_refused(result):
    transform = Transform("t")
    transform.handler(aten.sin)(lambda op, x: result)
    with pytest.raises(ls.TransformError, match=r"handler for aten\.sin"):
        transform(torch.sin)(rand(1))


def test_payloads_are_freed_without_the_collector():
    payload = torch.zeros(())
    reference = weakref.ref(payload)
    gc.disable()
    try:
        counting_depth()(lambda x: x.sin().add_(1))(Paired(rand(3), payload))
        del payload
        assert reference() is None
    finally:
        gc.enable()


def test_repr_and_the_stack_show_the_layers():
    def f(x):
        seen.extend([repr(x), [layer.key.value for layer in ls.current_stack()]])
        return x.sin().sum()

    seen = []
    ls.vmap(with_payloads(ls.grad(f)))(torch.ones(2, 1, device="cpu"))
    assert seen[0].startswith("grad(depth(vmap[dim=0](tensor([[1.],")
    assert seen[1] == ["vmap", "custom", "functionalize", "grad"]


def test_a_watcher_hears_each_layer_but_not_itself():
    heard = []

    def watcher(step):
        doubled = step.args[0] * 2
        parent = step.parent and step.parent.layer.key.value
        return lambda y: heard.append((step.op, parent, tuple(doubled.shape), extend.lane_dims(y)))

    x = rand(2, 3)
    assert_close(extend.watch(ls.vmap(torch.sin), watcher)(x), x.sin())
    assert heard == [(aten.sin.default, "vmap", (2, 3), ()), (aten.sin.default, None, (3,), (0,))]


class AddsInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.add_(100)

    @staticmethod
    def backward(ctx, g):
        return g


@pytest.mark.parametrize("watchers", [1, 2])
def test_under_a_watcher_a_function_still_writes_through_a_mapped_position(watchers):
    def f(x, i):
        y = x.clone()
        AddsInPlace.apply(y[i])
        return y

    watched, heard = ls.vmap(f), []
    for _ in range(watchers):
        watched = extend.watch(watched, lambda step: heard.append((step.op, step.layer.name)))
    xs, positions = rand(2, 3), torch.tensor([0, 2])
    assert_close(watched(xs, positions), loop(f, xs, positions))
    assert heard.count((aten.add_.Tensor, "vmap")) == watchers


def test_a_layer_that_is_seated_again_is_no_longer_watched():
    heard = []
    x, v = rand(3), rand(3)
    _, pull = extend.watch(lambda x: ls.vjp(torch.sin, x), heard.append)(x)
    count = len(heard)
    assert_close(pull(v)[0], central_difference(torch.sin, x, v))
    assert len(heard) == count > 0


def test_lanes_are_found_through_every_layer():
    found = []

    def f(x):
        found.extend([extend.lane_dims(x), extend.find_lane(x > 0), extend.find_lane(x > 1)])
        return x.sum()

    x = torch.zeros(2, 3, 4)
    x[1, 2, 3] = 1
    ls.vmap(ls.functionalize(ls.vmap(ls.grad(f))), 2)(x)
    assert found == [(2, 0), (3, 1, 2), None]


class DoublesSums(torch.Tensor):
    def __add__(self, other):
        return self.add(other) * 2


def test_a_handler_gets_plain_tensors():
    transform, c, x = Transform("sums"), rand(2).as_subclass(DoublesSums), rand(2)
    transform.handler(aten.add)(lambda op, a, b: a + b)
    result = transform(lambda x: c + x)(x)
    assert type(result) is DoublesSums
    assert_close(result, c + x)


@pytest.mark.parametrize("is_captured", [False, True])
def test_a_subclass_does_not_reach_the_payloads(is_captured):
    c = torch.ones(1).as_subclass(DoublesSums)

    def f(x):
        u = c * x if is_captured else x
        return (u + u) ** 2

    x = torch.ones(1) if is_captured else c
    assert ls.laplacian(f)(x).item() == 32
    assert type(ls.jet(f, (x,), ([x],))[0]) is DoublesSums
