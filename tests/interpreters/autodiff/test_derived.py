"""When an op is decomposed or transposed, and that nothing else about it changes."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

from layerstack import (
    UnsupportedError,
    grad,
    hessian,
    jacfwd,
    jvp,
    linearize,
    vjp,
    vmap,
)
from tests.oracles import OpLog, central_difference, loop, plain_grad, rand

aten = torch.ops.aten


def kernels_of(run):
    with OpLog() as log:
        run()
    return log.names


def block(x):
    x = F.layer_norm(x, x.shape[-1:])
    return F.scaled_dot_product_attention(x, x.sin(), x.cos()).square().sum()


@pytest.mark.parametrize("transform", [grad, lambda f: vmap(grad(lambda x: f(x[None])))])
def test_one_level_keeps_the_fused_kernels(transform):
    names = kernels_of(lambda: transform(block)(torch.randn(2, 2, 4, 8)))
    assert "native_layer_norm_backward" in names
    assert any(name.startswith("_scaled_dot_product") and "backward" in name for name in names)


def test_parameters_that_autograd_will_not_see_keep_the_fused_kernels():
    x = torch.randn(1, 2, 4, 8, requires_grad=True)
    with torch.no_grad():
        assert "native_layer_norm_backward" in kernels_of(lambda: grad(block)(x))


def test_plain_forward_ad_differentiates_a_gradient_through_fused_kernels():
    x, v = rand(1, 2, 3, 4), rand(1, 2, 3, 4)
    with forward_ad.dual_level():
        slope = forward_ad.unpack_dual(grad(block)(forward_ad.make_dual(x, v))).tangent
    assert_close(slope, central_difference(partial(plain_grad, block), x, v), atol=1e-6, rtol=1e-5)


def test_jvp_differentiates_a_plain_gradient_that_keeps_no_graph():
    def f(x):
        return F.silu(F.group_norm(x, 1, x[0, :, 0, 0])).square().sum() + block(x)

    def gradient(x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(f(x), x)[0]

    x, v = rand(1, 2, 3, 4), rand(1, 2, 3, 4)
    expected = central_difference(gradient, x, v)
    assert_close(jvp(gradient, (x,), (v,))[1], expected, atol=1e-6, rtol=1e-5)


def test_a_pullback_made_at_first_order_is_differentiated_later():
    x, v = rand(1, 2, 3, 4), rand()
    _, pull = vjp(block, x)
    assert_close(jvp(pull, (rand(),), (v,))[1][0], v * plain_grad(block, x))


def test_running_statistics_are_updated_once():
    layer, x = nn.BatchNorm1d(3).double(), rand(5, 3)
    twin = copy.deepcopy(layer)
    jvp(grad(lambda x: layer(x).sin().sum()), (x,), (x,))
    twin(x)
    assert_close(layer.state_dict(), twin.state_dict())


@pytest.mark.parametrize(
    "draw", [torch._standard_gamma, lambda x: F.rrelu(-x, training=True, inplace=True)]
)
def test_a_transposed_random_op_draws_once(draw):
    x, v = rand(5).exp(), rand(5)
    torch.manual_seed(1)
    actual = *jvp(draw, (x,), (v,)), torch.rand(1)
    torch.manual_seed(1)
    y = draw(x.requires_grad_())
    assert_close(actual, (y, torch.autograd.grad(y, x, v)[0], torch.rand(1)))


def test_a_transposed_result_can_be_written_without_touching_the_tangent():
    def f(a):
        return torch.ormqr(a, torch.ones(2, dtype=a.dtype), a).mul_(a)

    a, v = rand(3, 2), rand(3, 2)
    kept = v.clone()
    assert_close(jvp(f, (a,), (v,))[1], central_difference(f, a, v))
    assert_close(v, kept)


def test_a_decomposed_result_has_the_layout_and_dtype_of_the_kernels():
    x = torch.randn(2, 3, 2, 8, dtype=torch.bfloat16).transpose(1, 2)
    expected = F.scaled_dot_product_attention(x, x, x)
    actual, slope = jvp(lambda x: F.scaled_dot_product_attention(x, x, x), (x,), (x,))
    assert (actual.stride(), slope.dtype) == (expected.stride(), torch.bfloat16)
    assert_close(actual, expected, atol=2e-2, rtol=2e-2)


def test_the_fused_lstm_has_a_tangent():
    layer, x, v = nn.LSTM(2, 3, 2), torch.randn(4, 2, 2), torch.randn(4, 2, 2)
    exact = copy.deepcopy(layer).double()
    expected = central_difference(lambda x: exact(x)[0], x.double(), v.double()).float()
    assert_close(jvp(lambda x: layer(x)[0], (x,), (v,))[1], expected, atol=1e-3, rtol=1e-3)
    assert_close(linearize(lambda x: layer(x)[0], x)[1](v), expected, atol=1e-3, rtol=1e-3)


def test_the_gradient_of_det_is_the_cofactors_whatever_each_lanes_rank():
    def cofactors(a):
        minors = [
            (-1) ** (i + j) * torch.det(a[torch.arange(6) != i][:, torch.arange(6) != j])
            for i in range(6)
            for j in range(6)
        ]
        return torch.stack(minors).view(6, 6)

    matrices = rand(4, 6, 6)
    matrices[1, 2], matrices[2] = 0, 0
    matrices[3, 0] *= 1e12
    matrices[3, :, 1] *= 1e-12
    assert_close(vmap(grad(torch.det))(matrices), loop(cofactors, matrices), rtol=1e-7, atol=1e-12)


def test_the_hessian_of_det_two_ranks_short_is_not_zero():
    a = torch.diag(torch.tensor([2.0, 3, 1, 1, 0, 0], dtype=torch.float64))
    curvature = hessian(torch.det)(a)
    assert_close(curvature[4, 4, 5, 5].item(), 6.0)
    assert_close(curvature[4, 5, 5, 4].item(), -6.0)
    assert_close(curvature.abs().sum().item(), 24.0)


def test_an_impossible_alignment_leaves_the_other_sequences_their_tangents():
    def loss(x):
        labels, lengths = torch.tensor([1, 1, 1, 2]), torch.tensor([3, 1])
        return F.ctc_loss(x.log_softmax(-1), labels, torch.tensor([3, 3]), lengths, 0, "none", True)

    x = rand(3, 2, 3)
    assert_close(jacfwd(loss)(x), torch.autograd.functional.jacobian(loss, x))


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: torch.igamma(x, x), "cannot differentiate aten.igamma"),
        (lambda x: torch.geqrf(x)[0], "cannot differentiate aten.geqrf"),
        (lambda x: x.to_sparse().to_dense(), "result is sparse"),
    ],
)
def test_an_op_with_no_derivative_at_all_is_refused(fn, message):
    with pytest.raises(UnsupportedError, match=message):
        jvp(fn, (rand(2, 2).exp(),), (rand(2, 2),))


CUDA_KERNELS = {
    "flash": lambda x: aten._scaled_dot_product_flash_attention(x, x, x, 0.1, True)[0],
    "efficient": lambda x: aten._scaled_dot_product_efficient_attention(x, x, x, None, True)[0],
    "cudnn": lambda x: aten._scaled_dot_product_cudnn_attention(x, x, x, None, True)[0],
}


@pytest.mark.parametrize("kernel", CUDA_KERNELS.values(), ids=CUDA_KERNELS)
def test_cuda_attention_decomposes_on_tensors_without_data(kernel):
    with FakeTensorMode():
        x = torch.empty(2, 2, 8, 16, device="meta", dtype=torch.float16)
        slope = jvp(grad(lambda x: kernel(x).sum()), (x,), (x,))[1]
    assert (slope.shape, slope.dtype) == (x.shape, x.dtype)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
@pytest.mark.parametrize("causal", [False, True])
def test_cuda_attention_has_a_transpose(backend, causal):
    def attend(x):
        return F.scaled_dot_product_attention(x, x.sin(), x.cos(), is_causal=causal)

    x, v = torch.randn(2, 2, 2, 12, 16, device="cuda", dtype=torch.float16)
    expected = central_difference(attend, x.double(), v.double()).half()
    with sdpa_kernel(getattr(SDPBackend, backend)):
        assert_close(linearize(attend, x)[1](v), expected, atol=2e-2, rtol=2e-2)
        assert_close(jvp(attend, (x,), (v,))[1], expected, atol=2e-2, rtol=2e-2)


@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("align", [False, True])
@pytest.mark.skipif(torch.__version__ < "2.12", reason="its backward has no derivative yet")
def test_the_tangent_of_grid_sample_is_the_transpose_of_its_gradient(mode, padding, align):
    sample = partial(F.grid_sample, mode=mode, padding_mode=padding, align_corners=align)
    sizes = (3, 4) if mode == "bicubic" else (3, 1, 4)
    primals = rand(2, 2, *sizes), 2 * rand(2, *sizes, len(sizes))
    tangents = tuple(map(torch.randn_like, primals))
    expected = torch.autograd.functional.jvp(sample, primals, tangents)
    assert_close(jvp(sample, primals, tangents), expected)


@pytest.mark.parametrize("lazily", [torch.conj, lambda z: z.conj().imag])
def test_a_lazily_conjugated_primal_takes_an_ordinary_tangent(lazily):
    def f(x):
        return x.mT.sin() * x.mT.conj()

    x = lazily(torch.complex(rand(2, 3), rand(2, 3)))
    v = torch.randn(x.shape, dtype=x.dtype)
    assert_close(jvp(f, (x,), (v,))[1], central_difference(f, x, v))


def test_logaddexp_keeps_its_gradient_at_an_infinity_under_a_second_level():
    x = torch.tensor([torch.inf, -torch.inf, 1.0])
    gradient, _ = vjp(grad(lambda x: x.logaddexp(torch.ones(3)).sum()), x)
    assert_close(gradient, torch.tensor([1.0, 0.0, 0.5]))
