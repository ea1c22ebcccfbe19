"""Ops that write several arguments: fused optimisers, the loss scaler's kernels, custom ops."""

import pytest
import torch
from torch.testing import assert_close

from layerstack import SharedWriteError, UnsupportedError, functionalize, grad, vmap
from tests.rules.looping import looped
from tests.tracing.counting import pure_jit

pytestmark = pytest.mark.filterwarnings("ignore::layerstack.LoopWarning")

OPTIMIZERS = {
    "sgd": lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, fused=True),
    "adam": lambda p: torch.optim.Adam(p, 0.1, amsgrad=True, fused=True),
    "adamw": lambda p: torch.optim.AdamW(p, torch.tensor(0.1), fused=True),
    "adagrad": lambda p: torch.optim.Adagrad(p, 0.1, lr_decay=0.1, fused=True),
}


def replayed(function):
    jitted = pure_jit(function)
    return lambda x: (jitted(x + 1), jitted(x))[1]


NESTINGS = {
    "vmap": vmap,
    "lanes last": lambda f: lambda x: vmap(f, -1)(x.movedim(0, -1).contiguous()),
    "vmap_vmap": lambda f: lambda x: vmap(vmap(f))(x.unflatten(0, (2, 2))).flatten(0, 1),
    "vmap_functionalize": lambda f: vmap(functionalize(f)),
    "functionalize_vmap": lambda f: functionalize(vmap(f)),
    "jit_vmap": lambda f: replayed(vmap(f)),
}


@pytest.mark.parametrize("nesting", NESTINGS)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_fused_optimizer_keeps_its_state_between_steps(optimizer, nesting):
    def fit(target):
        weights = [torch.zeros(2, 3), torch.ones(3)]
        stepper = OPTIMIZERS[optimizer](weights)
        for _ in range(3):
            weights[0].grad, weights[1].grad = weights[0] - target, weights[1] * target[0]
            stepper.step()
        return weights[0] + weights[1]

    targets = torch.randn(4, 2, 3)
    assert_close(NESTINGS[nesting](fit)(targets), looped(fit, [0])(targets)[0])


def adagrad_step(weight, gradient, total, count, **options):
    settings = {"lr": 0.1, "lr_decay": 0.5, "weight_decay": 0.1, "eps": 1e-10, "maximize": False}
    torch._fused_adagrad_([weight], [gradient], [total], [count], **settings, **options)
    return weight


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_examples_may_share_what_a_step_only_reads(dtype):
    weights, gradient, totals = torch.rand(3, 4, 5, dtype=dtype)
    arguments, in_dims = [weights, gradient[0], totals, torch.tensor(2.0)], (0, None, 0, None)
    expected = [x.clone() for x in arguments]
    looped(adagrad_step, in_dims, dense=False)(*expected)
    vmap(adagrad_step, in_dims)(*arguments)
    assert_close(arguments, expected)


def test_scaled_gradients_are_written_back():
    weights, gradients, totals = torch.rand(3, 4, 5)
    expected = gradients / 4
    scale = torch.tensor(4.0)
    vmap(adagrad_step)(weights, gradients, totals, torch.ones(4), grad_scale=scale)
    assert_close(gradients, expected)


def test_shared_state_has_no_room_for_mapped_gradients():
    weights, gradients = torch.rand(2, 4, 5)
    with pytest.raises(SharedWriteError):
        vmap(adagrad_step, (0, 0, None, None))(weights, gradients, torch.ones(5), torch.ones(()))


def test_step_inside_grad_updates_the_state():
    def loss(x, gradient):
        total = torch.zeros(5)
        adagrad_step(torch.zeros(5), gradient, total, torch.ones(()))
        return (x * total).sum()

    xs, gradients = torch.rand(2, 4, 5)
    assert_close(vmap(grad(loss))(xs, gradients), gradients.square())


def test_loss_scaler_kernels_write_their_flags():
    def unscale(gradient):
        gradient, found = gradient.clone(), torch.zeros(1)
        torch._amp_foreach_non_finite_check_and_unscale_([gradient], found, torch.tensor(0.5))
        scale, streak = torch.full((1,), 8.0), torch.ones(1, dtype=torch.int32)
        torch._amp_update_scale_(scale, streak, found, 2.0, 0.5, 5)
        return gradient, found, scale, streak

    gradients = torch.tensor([[1.0, 2.0], [torch.inf, 3.0]])
    for form in (unscale, functionalize(unscale)):
        assert_close(vmap(form)(gradients), looped(unscale, [0])(gradients))


@torch.library.custom_op("test_optimizers::swap", mutates_args=())
def _swap(x: torch.Tensor, y: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return y.clone(), x.clone()


@torch.library.custom_op("test_optimizers::swap_", mutates_args=("x", "y"))
def swap_(x: torch.Tensor, y: torch.Tensor) -> None:
    for target, value in zip((x, y), _swap(x, y), strict=True):
        target.copy_(value)


def test_custom_op_with_a_pure_twin_writes_all_its_arguments():
    xs, ys = torch.randn(2, 3, 4)
    expected = ys.clone(), xs.clone()
    vmap(swap_, out_dims=None)(xs, ys)
    assert_close((xs, ys), expected)


def test_a_looped_op_may_not_resize_what_it_writes():
    def observe(x, low, high, scale, zero):
        on = torch.ones(1, dtype=torch.long)
        settings = 0.01, 0, 255, 0, True
        return torch.fused_moving_avg_obs_fake_quant(x, on, on, low, high, scale, zero, *settings)

    state = torch.empty(3, 0), torch.empty(3, 0), torch.ones(3, 1), torch.zeros(3, 1).int()
    with pytest.raises(UnsupportedError, match="resizes"):
        vmap(observe)(torch.randn(3, 2, 4), *state)
