"""Every kind of Function, under every nesting, against loops and plain autograd."""

import numpy as np
import pytest
import torch
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from layerstack import UnsupportedError
from tests.functions.nestings import ALL, FIRST, REVERSE, SECOND, check, run


# The backwards are not the true derivatives, so differentiating `forward` instead would show.
class OldStyle(Function):
    @staticmethod
    def forward(ctx, x, scale, y):
        ctx.save_for_backward(x, y)
        ctx.scale = scale
        return x.sin() * y

    @staticmethod
    def backward(ctx, g):
        x, y = ctx.saved_tensors
        return ctx.scale * g * x.cos() * y, None, g * x.sin() if ctx.needs_input_grad[2] else None


class NewStyle(Function):
    @staticmethod
    def forward(x, scale=3.0):
        return x.exp(), "label", x.argmax(), x.sum()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output[0])
        ctx.scale = inputs[1]

    @staticmethod
    def backward(ctx, g, _, __, g_sum):
        return ctx.scale * g * ctx.saved_tensors[0] + g_sum, None


class KeepsOnContext(Function):
    @staticmethod
    def forward(ctx, x):
        y = x.tanh()
        ctx.x, ctx.pair, ctx.table = x, (y, x > 0), {"x": [x]}
        ctx.save_for_backward(x.sign(), None)
        return y

    @staticmethod
    def backward(ctx, g):
        (y, mask), (sign, _) = ctx.pair, ctx.saved_tensors
        return g * (ctx.x * y + mask + sign * ctx.table["x"][0])


class Reverses(Function):
    @staticmethod
    def forward(ctx, x, y):
        return x, y.view(1, -1)

    @staticmethod
    def backward(ctx, g, h):
        return -g, 2 * h[0]


class InPlace(Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.mark_dirty(x.add_(y).exp_())
        ctx.save_for_backward(x)
        return x

    @staticmethod
    def backward(ctx, g):
        return 2 * g * ctx.saved_tensors[0], g


class Sparing(Function):
    @staticmethod
    def forward(ctx, x):
        constant = x * 3
        ctx.mark_non_differentiable(constant)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x)
        return x.square(), constant, x.cos()

    @staticmethod
    def backward(ctx, g, of_constant, of_unused):
        assert of_constant is None
        return g * ctx.saved_tensors[0] + (0 if of_unused is None else of_unused)


class Nested(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return OldStyle.apply(x, 1.0, x)

    @staticmethod
    def backward(ctx, g):
        return OldStyle.apply(ctx.saved_tensors[0], 1.0, g)


class WithJvp(Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x, y):
        return x.sinh() + y

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0])
        ctx.save_for_forward(inputs[0])

    @staticmethod
    def backward(ctx, g):
        return 2 * g * ctx.saved_tensors[0].cosh(), g

    @staticmethod
    def jvp(ctx, dx, dy):
        return 2 * dx * ctx.saved_tensors[0].cosh() + dy


class WithVmap(Function):
    @staticmethod
    def forward(x):
        return torch.from_numpy(np.sin(x.detach().cpu().numpy())).to(x.device)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, g):
        return 2 * g * ctx.saved_tensors[0].cos()

    @staticmethod
    def vmap(info, in_dims, x):
        return WithVmap.apply(x), in_dims[0]


class StraightThrough(Function):
    """The ops of its vmap rule have another derivative than its backward gives."""

    forward = staticmethod(lambda x: x.round())
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, g: g)
    vmap = staticmethod(lambda info, in_dims, x: (x.round(), in_dims[0]))


class OldStraightThrough(StraightThrough):
    forward = staticmethod(lambda ctx, x: x.round())
    setup_context = Function.setup_context
    jvp = staticmethod(lambda ctx, t: t)


class NumpyForward(WithVmap):
    vmap = Function.vmap


class Branches(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin() if x[0] > 0 else x.cos()

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0]


class AllNumpy(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.array = x.detach().cpu().numpy().copy()
        ctx.save_for_backward(x, x[x > 0])
        return x.new_tensor(np.cumsum(ctx.array**2))

    @staticmethod
    def backward(ctx, g):
        sums = np.cumsum(g.detach().cpu().numpy()[::-1])[::-1]
        return g.new_tensor(sums * ctx.array) + g * ctx.saved_tensors[1].sum()


class Once(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.cos())
        return x.sin()

    @staticmethod
    @once_differentiable
    def backward(ctx, g):
        return 2 * g * ctx.saved_tensors[0]


class WritesWithNumpy(Function):
    @staticmethod
    def forward(ctx, x):
        array = x.detach().numpy()
        np.tanh(array, out=array)
        ctx.mark_dirty(x)
        ctx.save_for_backward(x)
        return x

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0]


class UsesAutograd(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, g):
        with torch.enable_grad():
            x = ctx.saved_tensors[0].detach().requires_grad_()
            return torch.autograd.grad(x.exp(), x, g)[0]


class Clips(Function):
    """Its backward is not linear, so it shows whether each lane's cotangent is seen alone."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, g):
        return g / g.norm()


def closing_over(w, x):
    factor = (w * x).cos()

    class Scales(Function):
        @staticmethod
        def forward(ctx, y):
            return y * factor

        @staticmethod
        def backward(ctx, g):
            return g * factor

    return Scales.apply(w.sin()).square().sum()


def several_outputs(w, x):
    y, label, index, total = NewStyle.apply(w * x)
    assert label == "label"
    return y[index] * total


def in_place(w, x):
    y = w * x
    assert InPlace.apply(y, w.sin()) is y
    return y.square().sum()


def reverses(w, x):
    y, z = Reverses.apply(w * x, w.sin())
    return (y * z).square().sum()


def sparing(w, x):
    y, constant, _ = Sparing.apply(w * x)
    return (y * constant).sum()


def written_later(w, x):
    return OldStyle.apply(w, 2.0, x * w).add_(x).square().sum()


def through(function):
    return lambda w, x: function.apply(w * x).square().sum()


bound_early = OldStyle.apply
PROGRAMS = {
    "old style": lambda w, x: bound_early(w * x, 2.0, w).square().sum(),
    "shared inputs": lambda w, x: (OldStyle.apply(w, 2.0, w) * x).square().sum(),
    "broadcast input": lambda w, x: OldStyle.apply(x, 2.0, w[0]).square().sum(),
    "several outputs": several_outputs,
    "tensors on ctx": through(KeepsOnContext),
    "inputs as outputs": reverses,
    "mark_dirty": in_place,
    "non-differentiable": sparing,
    "output written later": written_later,
    "nested": through(Nested),
    "closure": closing_over,
    "jvp": lambda w, x: WithJvp.apply(w * x, x).square().sum(),
    "vmap": through(WithVmap),
    "vmap rule of ops": through(StraightThrough),
    "old style with a vmap rule": through(OldStraightThrough),
}
loops = pytest.mark.filterwarnings("ignore::layerstack.LoopWarning")


@pytest.mark.parametrize("nesting", ALL)
@pytest.mark.parametrize("program", PROGRAMS)
def test_function_equals_plain_autograd(program, nesting):
    if program == "closure" and nesting in ("grad(jvp)", "jvp(jvp)"):
        pytest.skip("forward ignores what it closes over, so the two orders of derivative differ")
    check(nesting, PROGRAMS[program])


@loops
@pytest.mark.parametrize("nesting", ALL)
@pytest.mark.parametrize("function", [NumpyForward, Branches])
def test_forward_that_cannot_be_batched(function, nesting):
    check(nesting, through(function))


@loops
@pytest.mark.parametrize("nesting", FIRST)
@pytest.mark.parametrize("function", [AllNumpy, Once, UsesAutograd])
def test_function_with_one_derivative(function, nesting):
    check(nesting, through(function))


@loops
@pytest.mark.parametrize("nesting", FIRST)
def test_write_through_numpy(nesting):
    with torch.device("cpu"):
        check(nesting, through(WritesWithNumpy))


@loops
@pytest.mark.parametrize("nesting", SECOND)
@pytest.mark.parametrize("function", [AllNumpy, Once])
def test_second_derivative_that_does_not_exist_raises(function, nesting):
    if function is AllNumpy and nesting == "backward(grad)":
        pytest.skip("no transform takes the second derivative, so torch's own rules apply")
    with pytest.raises(UnsupportedError, match="differentiate twice"):
        run(nesting, lambda w, x: function.apply(w * x).sum())


@pytest.mark.parametrize("nesting", REVERSE)
def test_backward_sees_the_cotangent_of_one_lane(nesting):
    check(nesting, lambda w, x: (Clips.apply(w) * x).square().sum())
