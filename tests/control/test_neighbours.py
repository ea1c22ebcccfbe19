"""Control flow and collectives beside Functions, checkpoints and other transforms."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import layerstack
from layerstack import cond, find_nonfinite, grad, hessian, jit, laplacian, psum, vmap
from tests.control import programs
from tests.control.programs import Python, composed, expected, inputs
from tests.oracles import loop, plain_grad


class SteepRoot(torch.autograd.Function):
    """Its backward is not the derivative of its forward, so a test can tell which was used."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sqrt()

    @staticmethod
    def backward(ctx, g):
        return 3 * g / ctx.saved_tensors[0].sqrt()


def with_function(c, w, x):
    s = x.sum() * w
    return c.cond(s[0] > 0, lambda: SteepRoot.apply(s) * w, lambda: SteepRoot.apply(-s))


def checkpoint_inside(c, w, x):
    def root():
        return checkpoint(lambda w: (x.sum() * w).sqrt().sin(), w, use_reentrant=False)

    return c.cond(x.sum() > 0, root, lambda: w * x)


def checkpoint_around(c, w, x):
    return checkpoint(lambda w: programs.countdown(c, w, x), w, use_reentrant=False)


def grad_inside(c, w, x):
    return c.cond(x[0] > 0, lambda: c.grad(lambda w: (x[0] * w).sqrt().sum())(w), lambda: w * x)


@pytest.mark.parametrize("wrap", [lambda f: f, jit], ids=["eager", "jit"])
@pytest.mark.parametrize("composition", ["per_sample_grad", "grad_vmap"])
@pytest.mark.parametrize(
    "program", [with_function, checkpoint_inside, checkpoint_around, grad_inside]
)
def test_other_constructs_in_and_around_a_branch(program, composition, wrap):
    (w, xs), run = inputs(), wrap(composed(layerstack, composition, program))
    for batch in (xs, -xs):
        assert_close(run(w, batch), expected(composition, program, w, batch))


@pytest.mark.parametrize("wrap", [lambda f: f, jit], ids=["eager", "jit"])
@pytest.mark.parametrize("program", [programs.captured_roots, programs.countdown])
def test_hessian_and_laplacian(program, wrap):
    w, xs = inputs()
    ours, plain = (lambda x, c=c: program(c, w, x).sum() for c in (layerstack, Python))
    wanted = loop(lambda x: torch.autograd.functional.hessian(plain, x), xs)
    assert_close(wrap(vmap(laplacian(ours)))(xs), wanted.diagonal(0, 1, 2).sum(1))
    assert_close(vmap(hessian(ours))(xs), wanted)


@pytest.mark.parametrize("name", ["swapped", "Function"])
def test_a_transform_of_any_name_sees_the_ops_of_a_staged_branch(name):
    swapped = layerstack.extend.Transform(name)
    swapped.handler(torch.ops.aten.sin.default)(lambda op, x: x.cos())
    x = torch.tensor(0.5)
    assert_close(jit(swapped(lambda x: cond(x > 0, torch.sin, torch.neg, (x,))))(x), x.cos())


def test_no_nan_is_made_even_in_passing():
    w, xs = inputs()
    program = programs.nested_conds
    result = find_nonfinite(composed(layerstack, "per_sample_grad", program))(w, xs)
    assert_close(result, expected("per_sample_grad", program, w, xs))


def test_control_flow_in_a_function():
    class Folded(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return cond(x > 0, torch.sqrt, torch.neg, (x,))

        @staticmethod
        def backward(ctx, g):
            (x,) = ctx.saved_tensors
            return cond(x > 0, lambda: g * x.log(), lambda: 7 * g)

    xs = torch.tensor([2.0, -1.0])
    wanted = torch.stack([xs[0].log(), torch.tensor(7.0)])
    assert_close(vmap(grad(Folded.apply))(xs), wanted)
    assert_close(grad(lambda xs: vmap(Folded.apply)(xs).sum())(xs), wanted)
    jitted = jit(vmap(grad(Folded.apply)))
    assert_close([jitted(xs), jitted(xs.flip(0))], [wanted, wanted.flip(0)])


class SummedCotangent(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return psum(x, "i")

    @staticmethod
    def backward(ctx, g):
        return psum(g, "i")


@pytest.mark.parametrize(
    "add",
    [
        SummedCotangent.apply,
        jit(lambda x: psum(x, "i")),
        find_nonfinite(lambda x: psum(x, "i")),
        lambda x: checkpoint(lambda x: psum(x.exp().log(), "i"), x, use_reentrant=False),
        lambda x: layerstack.scan(lambda c, u: (c, psum(u, "i")), None, x)[1],
    ],
)
def test_a_collective_passes_through(add):
    xs = inputs()[1]
    wanted = plain_grad(lambda xs: (xs.sum(0) * xs).sin().sum(), xs)
    f = lambda x: (add(x) * x).sin().sum()  # noqa: E731
    inside = vmap(grad(f), axis_name="i")
    assert_close(inside(xs), wanted)
    assert_close(grad(lambda xs: vmap(f, axis_name="i")(xs).sum())(xs), wanted)
    jitted = jit(inside)
    assert_close([jitted(-xs), jitted(xs)], [-wanted, wanted])
