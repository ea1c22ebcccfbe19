"""A second derivative through a backward is the true one, or raises. It is never silently wrong."""

import math
import warnings
from collections import deque
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from layerstack import (
    UnsupportedError,
    functionalize,
    grad,
    hessian,
    jacfwd,
    jacrev,
    jit,
    laplacian,
    vmap,
)
from tests.functions.nestings import FIRST, SECOND, check, run
from tests.functions.test_protocol import function, loops
from tests.oracles import rand


def saving(compute, backward, forward=torch.sin):
    """A Function that saves `compute(x)`, and whose backward is `backward(g, saved)`."""
    return function(
        lambda ctx, x: ctx.save_for_backward(compute(x)) or forward(x),
        lambda ctx, g: backward(g, *ctx.saved_tensors),
    )


def holding(compute, backward):
    """The same for a sine, with an attribute of the ctx."""
    return function(
        lambda ctx, x: setattr(ctx, "held", compute(x)) or x.sin(),
        lambda ctx, g: backward(g, ctx.held),
    )


def from_input(backward):
    return saving(lambda x: x, backward)


def adjoint(g, x):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        # The detach must still stop this inner gradient.
        return torch.autograd.grad(x.sin() + x.detach().exp(), x, g)[0]


def of_saved_input(g, x):
    with torch.enable_grad():
        return torch.autograd.grad(x.sin(), x, g)[0]


def filled_in_place(x):
    slope = torch.zeros(x.shape, dtype=x.dtype)
    slope[:] = x
    return slope.cos_()


def as_extra_output(marks):
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output[1])
        if marks:
            ctx.mark_non_differentiable(output[1])

    both = function(
        lambda x: (x.sin(), x.cos()),
        lambda ctx, g, _: g * ctx.saved_tensors[0],
        setup_context=setup_context,
    )
    return lambda x: both(x)[0]


def numpy_sin(x):
    return x.new_tensor(np.sin(x.detach().double().cpu().numpy()))


def own_graph(x):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return x.sin(), x


@torch.library.custom_op("layerstack_tests::saved_slope", mutates_args=())
def saved_slope(x: torch.Tensor) -> torch.Tensor:
    return numpy_sin(x)


saved_slope.register_autograd(
    lambda ctx, g: g * ctx.saved_tensors[0].detach(),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0].cos()),
)
attach = function(
    lambda ctx, x, y: ctx.save_for_backward(y) or y,
    lambda ctx, g: (g * ctx.saved_tensors[0], None),
)


def assigned(value):
    result = torch.zeros_like(value)
    result.data = value
    return result


def assigned_over_gradient(g, x):
    result = g.clone()
    result.data = result.data * x.cos()
    return result


def assigned_to_buffer(g, x):
    buffer = OUTSIDE.buffer
    buffer.data = x.cos()
    return g * buffer


def in_inference_mode(g, x):
    with torch.inference_mode():
        slope = x.cos()
    return g * slope.clone()


def by_function_under_no_grad(g, x):
    with torch.no_grad():
        slope = RIGHT["detach"](x + math.pi / 2)
    return g * slope


def scripted(g, x):
    return g * x.detach().cos()


with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    if hasattr(torch.jit, "script"):  # Torch 2.16 has removed it.
        scripted = torch.jit.script(scripted)

OUTSIDE = SimpleNamespace(buffer=torch.zeros(3, dtype=torch.float64))


def through(store, backward):
    """A sine whose `forward` calls `store(box, x)`, on an object that the ctx never sees."""

    def sine(x):
        box = SimpleNamespace(tensor=torch.zeros(x.shape, dtype=x.dtype, device=x.device))
        return function(lambda ctx, x: (store(box, x), x.sin())[1], lambda _, g: backward(g, box))(
            x
        )

    return sine


def with_argument(make, store, read):
    def forward(ctx, x, space):
        store(space, x.cos())
        ctx.space = space
        return x.sin()

    sine = function(forward, lambda ctx, g: (g * read(ctx.space), None))
    return lambda x: sine(x, make(x))


def recomputed(g, x):
    """As a checkpoint written by hand does it."""
    leaf = x.detach()
    leaf.requires_grad = x.requires_grad
    with torch.enable_grad():
        return torch.autograd.grad(leaf.sin(), leaf, g)[0] if leaf.requires_grad else None


def of_operator(g, operator):
    """As linear_operator does it, which asks its tensors whether to differentiate them."""
    return adjoint(g, operator.x) if operator.x.requires_grad else None


# Each computes a sine.
RIGHT = {
    "saved slope": saving(torch.cos, torch.mul),
    "slope as an attribute": holding(torch.cos, torch.mul),
    "slope in a tuple": holding(lambda x: (2, x.cos()), lambda g, held: g * held[1]),
    "slope made in place": saving(filled_in_place, torch.mul),
    "slope from a Function": saving(
        lambda x: from_input(lambda g, x: g * x.cos())(x + math.pi / 2), torch.mul
    ),
    "saved detached input": saving(torch.detach, lambda g, x: g * x.cos()),
    "non-differentiable output": as_extra_output(marks=True),
    "output with an ignored gradient": as_extra_output(marks=False),
    "slope from setup_context": function(
        numpy_sin,
        lambda ctx, g: g * ctx.saved_tensors[0],
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0].cos()),
    ),
    "custom op": saved_slope,
    "detach": from_input(lambda g, x: g.detach() * x.detach().cos()),
    "data": from_input(lambda g, x: g * x.data.cos()),
    "no_grad": from_input(torch.no_grad()(lambda g, x: g * x.cos())),
    "data assigned": from_input(assigned_over_gradient),
    "data assigned unread": from_input(lambda g, x: assigned(g * x.cos())),
    "data assigned in forward": saving(lambda x: assigned(x.cos()), torch.mul),
    "set_": from_input(lambda g, x: torch.empty_like(g).set_(g * x.cos())),
    "inference_mode": from_input(in_inference_mode),
    "Function under no_grad": from_input(by_function_under_no_grad),
    "scripted detach": from_input(scripted),
    "input in an object": holding(lambda x: SimpleNamespace(x=x), lambda g, o: g * o.x.cos()),
    "input that is asked for its flag": holding(lambda x: SimpleNamespace(x=x), of_operator),
    "input beside the ctx": through(lambda b, x: setattr(b, "x", x), lambda g, b: g * b.x.cos()),
    "saved input that is asked for its flag": from_input(recomputed),
    "adjoint": from_input(adjoint),
    "autograd on the saved input": from_input(of_saved_input),
    "transform in backward": from_input(lambda g, x: g * grad(lambda x: x.sin().sum())(x.detach())),
    "cut in jvp": function(
        lambda ctx, x: ctx.save_for_forward(x.cos()) or ctx.save_for_backward(x) or x.sin(),
        lambda ctx, g: g * ctx.saved_tensors[0].cos(),
        jvp=lambda ctx, t: t.detach() * ctx.saved_tensors[0],
    ),
}


@dataclass(slots=True)
class Slots:
    value: object


def slopes(x):
    return x.detach().cos().cpu().numpy()


REFUSED = {
    "slope in a list": holding(lambda x: [x.cos()], lambda g, held: g * held[0]),
    "slope in an object": holding(lambda x: SimpleNamespace(s=x.cos()), lambda g, o: g * o.s),
    "slope in a closure": holding(
        lambda x: (lambda s: lambda g: g * s)(x.cos()), lambda g, f: f(g)
    ),
    "array in slots": holding(lambda x: Slots(slopes(x)), lambda g, o: g * g.new_tensor(o.value)),
    "array in a deque": holding(lambda x: deque([slopes(x)]), lambda g, q: g * g.new_tensor(q[0])),
    "array deep in lists": holding(
        lambda x: [[[[[slopes(x)]]]]], lambda g, held: g * g.new_tensor(held[0][0][0][0][0])
    ),
    "array as a default": holding(
        lambda x: lambda s=slopes(x): s,  # noqa: B008
        lambda g, get: g * g.new_tensor(get()),
    ),
    "slope beside the ctx": through(lambda b, x: setattr(b, "s", x.cos()), lambda g, b: g * b.s),
    "view beside the ctx": through(lambda b, x: setattr(b, "x", x[:]), lambda g, b: g * b.x.cos()),
    "graph beside the ctx": through(
        lambda b, x: setattr(b, "graph", own_graph(x)),
        lambda g, b: torch.autograd.grad(*b.graph, g, retain_graph=True)[0],
    ),
    "slope in a dict argument": with_argument(
        lambda x: {}, lambda d, s: d.update(s=s), lambda d: d["s"]
    ),
    "slope in a workspace": with_argument(
        lambda x: torch.empty_like(x.detach()), torch.Tensor.copy_, lambda w: w
    ),
    "slope as numbers": holding(
        lambda x: tuple(math.cos(v.item()) for v in x), lambda g, held: g * g.new_tensor(held)
    ),
    "slope from NumPy": saving(lambda x: numpy_sin(x + math.pi / 2), torch.mul),
    "graph on the ctx": holding(
        own_graph, lambda g, held: torch.autograd.grad(*held, g, retain_graph=True)[0]
    ),
    "item in backward": from_input(
        lambda g, x: torch.stack([a * math.cos(v.item()) for a, v in zip(g, x, strict=True)])
    ),
    "tensor of items": from_input(lambda g, x: g * x.new_tensor([v.item() for v in x]).cos()),
    "tolist in backward": from_input(lambda g, x: g * x.new_tensor(x.tolist()).cos()),
    "NumPy in backward": from_input(lambda g, x: g * numpy_sin(x + math.pi / 2)),
}


def program(f):
    return lambda w, x: f(w * x).square().sum()


@loops
@pytest.mark.parametrize("nesting", [*SECOND, "vmap(grad)", "grad(vmap)", "jacfwd"])
@pytest.mark.parametrize("name", RIGHT)
def test_true_derivative(name, nesting):
    check(nesting, program(RIGHT[name]), program(torch.sin))


@loops
@pytest.mark.parametrize("nesting", SECOND)
@pytest.mark.parametrize("name", REFUSED)
def test_lost_derivative_is_refused(name, nesting):
    with pytest.raises(UnsupportedError, match="differentiate twice"):
        run(nesting, program(REFUSED[name]))


@loops
@pytest.mark.parametrize("nesting", ["grad", "vmap(grad)", "jacrev", "jvp", "jacfwd"])
@pytest.mark.parametrize("name", RIGHT | REFUSED)
def test_first_derivative_with_parameters_that_require_grad(name, nesting):
    f, weight = (RIGHT | REFUSED)[name], rand(3).requires_grad_()
    ours, oracle = FIRST[nesting]
    w, xs = rand(3), rand(2, 3)
    expected = oracle(program(lambda x: (x * weight).sin()))(w, xs)
    assert_close(ours(program(lambda x: f(x * weight)))(w, xs), expected)


@pytest.mark.parametrize("nesting", SECOND)
def test_what_forward_leaves_elsewhere_does_no_harm_if_constant_or_unused(nesting):
    def store(box, x):
        box.mean, box.mask = x.mean(), (x > -9).to(x.dtype)
        box.x = x

    check(nesting, program(through(store, lambda g, b: g * b.mask * b.x.cos())), program(torch.sin))


@pytest.mark.parametrize("nesting", ["grad(grad)", "backward(grad)", "jvp(grad)", "vmap(hessian)"])
def test_slope_that_forward_assigns_to_an_outside_tensor(nesting):
    f = through(lambda b, x: setattr(b.tensor, "data", x.cos()), lambda g, b: g * b.tensor)
    check("vmap(grad)", program(f), program(torch.sin))
    with pytest.raises(UnsupportedError, match="differentiate twice"):
        run(nesting, program(f))


@pytest.mark.parametrize("nesting", SECOND)
def test_input_in_an_object_beside_a_tensor_that_backward_closes_over(nesting):
    def sine(x):
        half = x.cos() / 2
        return holding(lambda x: SimpleNamespace(x=x), lambda g, o: g * (half + o.x.cos() / 2))(x)

    check(nesting, program(sine), program(torch.sin))


@pytest.mark.parametrize(
    "name", ["input in an object", "input that is asked for its flag", "slope beside the ctx"]
)
def test_tensor_of_forward_whose_layer_has_left_by_backward(name):
    second, x = hessian(functionalize(lambda x: (RIGHT | REFUSED)[name](x).sum())), rand(3)
    if name in RIGHT:
        assert_close(second(x), -x.sin().diag())
        assert not second(x).requires_grad
    else:
        with pytest.raises(UnsupportedError, match="differentiate twice"):
            second(x)


def test_value_assigned_to_an_outside_tensor_in_backward():
    f, x = from_input(assigned_to_buffer), rand(3)
    assert_close(jacfwd(f)(x), x.cos().diag())
    with pytest.raises(UnsupportedError, match="differentiate twice"):
        hessian(lambda x: f(x).sum())(x)


@pytest.mark.parametrize("transform", [jacfwd, jacrev])
def test_set_outside_a_function_is_refused(transform):
    with pytest.raises(UnsupportedError, match="set_"):
        transform(lambda x: torch.empty_like(x).set_(x.sin()))(rand(3))


def test_first_derivative_runs_forward_once():
    runs, weight = [], rand(3).requires_grad_()
    f = saving(lambda x: runs.append(1) or x.cos(), torch.mul)
    vmap(grad(lambda x: f(x * weight).sum()))(rand(2, 3))
    assert len(runs) == 1


@pytest.mark.parametrize("nesting", SECOND)
def test_constant_that_is_handed_on_as_the_output(nesting):
    check(nesting, program(lambda x: attach(x, x.detach().exp())), program(torch.exp))


@pytest.mark.parametrize("nesting", SECOND)
@pytest.mark.parametrize(
    "relu",
    [
        saving(lambda x: (x > 0).to(x.dtype), torch.mul, torch.relu),
        saving(lambda x: x.sign(), lambda g, s: g * s.relu(), torch.relu),
        saving(lambda x: x, lambda g, x: g * (x.detach() > 0), torch.relu),
        saving(lambda x: x, torch.no_grad()(lambda g, x: g.where(x > 0, 0)), torch.relu),
    ],
)
def test_masks(relu, nesting):
    check(nesting, program(relu), program(torch.relu))


def test_number_that_only_steers_the_backward():
    def backward(g, x):
        term = total = g * x.cos() / 2
        while term.norm().item() > 1e-13:
            term = term / 2
            total = total + term
        return total

    for nesting in ("jvp(grad)", "grad(grad)", "backward(grad)"):
        check(nesting, program(from_input(backward)), program(torch.sin))


@pytest.mark.parametrize("outer", [jacrev, lambda f: jacfwd(f, randomness="same")])
def test_second_run_of_forward_neither_draws_nor_writes(outer):
    count, x = torch.zeros(()), rand(8)

    def forward(ctx, x):
        count.add_(1)
        ctx.mask = (torch.rand(x.shape) < 0.5).to(x.dtype)
        return x * ctx.mask

    dropout = function(forward, lambda ctx, g: g * ctx.mask)
    torch.manual_seed(0)
    mask, after = torch.rand(8) < 0.5, torch.rand(())
    torch.manual_seed(0)
    got = outer(grad(lambda x: dropout(x).square().sum()))(x)
    assert_close(got, torch.diag(2.0 * mask).to(x))
    assert (count, torch.rand(())) == (1, after)


def test_intermediate_that_cannot_be_computed_again():
    noisy = saving(lambda x: x.cos() * torch.rand_like(x), torch.mul)

    def overwrites(x):
        y = RIGHT["saved slope"](x)
        x.mul_(2)
        return y

    for f in (noisy, overwrites):
        with pytest.raises(UnsupportedError, match="cannot be computed again"):
            run("grad(grad)", program(f))


@loops
@pytest.mark.parametrize(
    "name",
    ["saved slope", "adjoint", "no_grad", "custom op", "data assigned"],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_other_transforms_and_dtypes(name, dtype):
    def f(x):
        return RIGHT[name](x).sum()

    fast = jit(hessian(f))
    for x in rand(3, 4).to(dtype):
        assert_close(fast(x), torch.diag(-x.sin()))
    assert_close(grad(lambda x: hessian(f)(x).sum())(x), -x.cos())
    assert_close(laplacian(f)(x), -x.sin().sum(), atol=0.05, rtol=0.02)
