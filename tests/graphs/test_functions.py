"""Custom Functions and custom ops under jit."""

import numpy as np
import pytest
import torch
from torch.autograd import Function
from torch.testing import assert_close

from layerstack import grad, jvp, vmap
from tests.oracles import plain_grad, rand
from tests.tracing.counting import Counted, ops_of, pure_jit, replayed

pytestmark = pytest.mark.filterwarnings("ignore::layerstack.LoopWarning")


def to_torch(array, like):
    return torch.from_numpy(np.asarray(array)).to(like.device)


class Steep(Function):
    """Its backward is not the derivative of its forward."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.cos())
        return x.sin()

    @staticmethod
    def backward(ctx, g):
        return 3 * g * ctx.saved_tensors[0]


class NumpyForward(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return to_torch(np.sin(x.detach().cpu().numpy()), x)

    @staticmethod
    def backward(ctx, g):
        return 3 * g * ctx.saved_tensors[0].cos()


class NumpyBoth(NumpyForward):
    @staticmethod
    def backward(ctx, g):
        slope = np.cos(ctx.saved_tensors[0].detach().cpu().numpy())
        return to_torch(3 * g.detach().cpu().numpy() * slope, g)


class KeepsArray(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = np.cos(x.detach().cpu().numpy())
        return x.sin()

    @staticmethod
    def backward(ctx, g):
        return 3 * g * torch.tensor(ctx.slope, device=g.device)


USES = {
    "plain": (lambda f: f, lambda x: (2 * x).sin()),
    "grad": (lambda f: grad(lambda x: f(x).sum()), lambda x: 6 * (2 * x).cos()),
    "vmap of grad": (lambda f: vmap(grad(lambda x: f(x).sum())), lambda x: 6 * (2 * x).cos()),
}


@pytest.mark.parametrize("function", [Steep, NumpyForward, NumpyBoth])
@pytest.mark.parametrize("use", USES)
def test_a_function_is_replayed_on_new_values(function, use):
    transform, expected = USES[use]
    x = rand(2, 3)
    assert_close(replayed(transform(lambda x: function.apply(2 * x)), x), expected(x))


@pytest.mark.parametrize("function", [Steep, NumpyForward, NumpyBoth, KeepsArray])
@pytest.mark.parametrize("mapped", [False, True])
def test_ordinary_autograd_uses_the_functions_own_backward(function, mapped):
    f = vmap(function.apply) if mapped else function.apply
    x = rand(2, 3)
    got = plain_grad(lambda x: replayed(lambda x: f(2 * x) + x, x).sum(), x)
    assert_close(got, 6 * (2 * x).cos() + 1)


@pytest.mark.filterwarnings("ignore::layerstack.RetraceWarning")
def test_python_values_on_the_ctx_are_not_baked_in():
    fast = pure_jit(grad(lambda x: KeepsArray.apply(x).sum()))
    for x in rand(3, 2):
        assert_close(fast(x), 3 * x.cos())


def test_a_function_of_torch_ops_dissolves_into_the_graph():
    assert ops_of(grad(lambda x: Steep.apply(x).sum()), rand(3)) == ["cos", "mul"]
    x, v = rand(3), rand(3)
    assert_close(replayed(lambda x: jvp(Steep.apply, (x,), (v,))[1], x), 3 * x.cos() * v)


def test_native_code_that_gets_no_tensor_is_called_each_time():
    class Noise(Function):
        @staticmethod
        def forward(ctx, x):
            return x + float(np.zeros(1).sum() + next(offsets))

    offsets, counted, x = iter(range(9)), Counted(Noise.apply), rand(2)
    assert_close([counted(x) for _ in range(3)], [x, x + 1, x + 2])
    assert counted.runs == 1


def test_a_result_of_another_shape_takes_another_path():
    class Positives(Function):
        @staticmethod
        def forward(ctx, x):
            array = x.cpu().numpy()
            return to_torch(array[array > 0], x)

    def f(x):
        kept = Positives.apply(x)
        return kept / len(kept)

    counted = Counted(f)
    for x in torch.tensor([[1.0, 2.0], [-1.0, 3.0], [4.0, 5.0], [6.0, -1.0]]):
        assert_close(counted(x), x[x > 0] / (x > 0).sum())
    assert counted.runs == 2


def test_a_function_can_write_its_input():
    class Doubled(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mark_dirty(x)
            return x.copy_(to_torch(x.detach().cpu().numpy() * 2, x))

        @staticmethod
        def backward(ctx, g):
            return 2 * g

    def f(x):
        y = x.clone()
        return y.sin().detach() + Doubled.apply(y).sin()

    x = rand(3)
    assert_close(replayed(f, x), x.sin() + (2 * x).sin())
    assert_close(plain_grad(lambda x: replayed(f, x).sum(), x), 2 * (2 * x).cos())


def test_a_body_that_closes_over_a_traced_tensor_is_not_baked_in():
    def f(x):
        scale = x.sum()

        class Scaled(Function):
            @staticmethod
            def forward(ctx, y):
                return to_torch(y.cpu().numpy() * scale.cpu().numpy(), y)

        return Scaled.apply(x)

    fast = pure_jit(f)
    for x in rand(2, 3):
        assert_close(fast(x), x * x.sum())


@torch.library.custom_op("layerstack_jit_tests::sine", mutates_args=())
def sine(x: torch.Tensor) -> torch.Tensor:
    return to_torch(np.sin(x.cpu().numpy()), x)


sine.register_autograd(
    lambda ctx, g: 3 * g * ctx.saved_tensors[0].cos(),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def test_a_custom_op_is_called_each_time():
    x = rand(3)
    assert_close(replayed(sine, x), x.sin())
    assert_close(replayed(grad(lambda x: sine(x).sum()), x), 3 * x.cos())
    assert_close(plain_grad(lambda x: replayed(sine, x).sum(), x), 3 * x.cos())
