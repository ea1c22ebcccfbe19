"""Derivatives up to third order, against finite differences, where PyTorch's formulas give out."""

import math
from contextlib import suppress
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.conformance.differences import along_curve, assert_mixed_derivative, mixed_difference
from tests.oracles import rand

aten = torch.ops.aten


def exactly(*values):
    return torch.tensor(values, dtype=torch.float64)


def whole(*values):
    return torch.tensor(values)


def complex_rand(*shape):
    return torch.complex(rand(*shape), rand(*shape))


def of_rank(size, rank, make=rand):
    return make(size, rank) @ make(rank, size) / size**0.5


def eye(size):
    return torch.eye(size, dtype=torch.float64)


def attention(**options):
    return partial(F.scaled_dot_product_attention, **options)


def heads(count=2):
    return rand(1, count, 3, 4), rand(1, 2, 5, 4), rand(1, 2, 5, 4)


def blind_row():
    return torch.ones(3, 5, dtype=torch.bool).tril(-1)


def fused_encoder(x):
    sizes = [(12, 4), (12,), (4, 4), (4,), (4,), (4,), (4,), (4,), (6, 4), (6,), (4, 6), (4,)]
    weights = [torch.arange(math.prod(s), dtype=x.dtype).sin().view(s) for s in sizes]
    return torch._transformer_encoder_layer_fwd(
        x, 4, 2, *weights[:4], True, False, 1e-5, *weights[4:]
    )


def ctc(x):
    labels = whole([1, 1, 2], [2, 0, 0])
    return F.ctc_loss(x.log_softmax(-1), labels, [5, 3], [3, 1], reduction="none")


def bags(mode):
    return lambda table: F.embedding_bag(whole(0, 2, 2, 1), table, whole(0, 0, 3), mode=mode)


def in_place(name, *args):
    return lambda x, *rest: getattr(x.clone(), name)(*args, *rest)


def scattered_product(name):
    return lambda x, src: getattr(x.clone(), name)(0, whole(0, 0, 1, 0, 1, 2), src, "prod")


def zeros_in_factors():
    return exactly(1, 0, 2, 3), exactly(0, 0, 2, 3, 1, 4)


# Each makes a function and the point at which to differentiate it.
def on_the_cpu(*tensors):
    """For a CUDA kernel that rounds doubles to single precision, which differences cannot bear."""
    if not tensors[0].is_cpu:
        pytest.skip("the kernel is too coarse for finite differences")
    return tensors


CASES = {
    "layer norm": lambda: (lambda x, w: F.layer_norm(x, (4,), w, w.sin()), rand(2, 4), rand(4)),
    "batch norm": lambda: (
        lambda x, w: F.batch_norm(x, None, None, w, w, True), rand(5, 2), rand(2)),
    "instance norm": lambda: (F.instance_norm, rand(2, 2, 5)),
    "group norm": lambda: (lambda x, w: F.group_norm(x, 2, w), rand(2, 4, 3), rand(4)),
    "rms norm": lambda: (lambda x, w: F.rms_norm(x, (4,), w), rand(2, 4), rand(4)),
    "fused rms norm": lambda: (
        lambda x, w: aten._fused_rms_norm(x, [4], w, 0.1)[0], rand(2, 4), rand(4)),
    "weight norm": lambda: (torch._weight_norm, *on_the_cpu(rand(3, 4), rand(3, 1))),
    "causal attention": lambda: (attention(is_causal=True, scale=0.3), *heads()),
    "grouped attention": lambda: (attention(enable_gqa=True), *heads(4)),
    "attention with a blind query": lambda: (attention(attn_mask=blind_row()), *heads()),
    "fused encoder": lambda: (fused_encoder, rand(1, 3, 4)),
    "det at the identity": lambda: (torch.det, eye(3)),
    "large det at the identity": lambda: (torch.det, eye(6)),
    "singular det": lambda: (torch.det, of_rank(3, 2)),
    "large singular det": lambda: (torch.det, eye(6).roll(1, 1).triu()),
    "complex singular det": lambda: (torch.det, of_rank(5, 4, complex_rand)),
    "slogdet": lambda: (lambda a: torch.mul(*torch.slogdet(a)), complex_rand(3, 3) + 3 * eye(3)),
    "solve": lambda: (torch.linalg.solve, rand(2, 3, 3) + 3 * eye(3), rand(2, 3)),
    "triangular solve": lambda: (
        lambda b, a: torch.triangular_solve(b, a, False, True, True)[0], rand(3, 2), rand(3, 3)),
    "cholesky inverse": lambda: (lambda a: a.tril().cholesky_inverse(), rand(3, 3) + 4 * eye(3)),
    "householder product": lambda: (torch.orgqr, complex_rand(3, 2), complex_rand(2)),
    "ormqr": lambda: (
        partial(torch.ormqr, left=False), complex_rand(3, 2), complex_rand(2), complex_rand(2, 3)),
    "eigh": lambda: (lambda a: torch.linalg.eigh(a + a.mH)[1].abs(), complex_rand(3, 3)),
    "eigvals": lambda: (lambda a: torch.linalg.eigvals(a).exp().sum(), rand(3, 3)),
    "segment mean": lambda: (
        partial(torch.segment_reduce, reduce="mean", offsets=whole(1, 3, 4)), rand(5, 2)),
    "prod with a zero": lambda: (torch.prod, exactly(1, 0, 2, 3)),
    "cumprod with zeros": lambda: (lambda x: x.cumprod(0), exactly(1, 0, 0, 3, 0)),
    "scattered product": lambda: (scattered_product("scatter_reduce"), *zeros_in_factors()),
    "indexed product in place": lambda: (scattered_product("index_reduce_"), *zeros_in_factors()),
    "part of logcumsumexp": lambda: (lambda x: x.logcumsumexp(0)[:2], rand(4)),
    "sinc at 0": lambda: (torch.sinc, exactly(0, 0.099, 0.5)),
    "i1 at 0": lambda: (torch.special.i1, exactly(0, -0.099, 0.5)),
    "mish far out": lambda: (lambda x: F.mish(x + exactly(800, 0)) / exactly(800, 1), rand(2)),
    "logaddexp far apart": lambda: (lambda x: torch.logaddexp(x, x * exactly(0, 1) - 800), rand(2)),
    "exponent at 0": lambda: (torch.pow, exactly(2, 3), exactly(0, 1)),
    "complex exponent": lambda: (lambda x: x ** (1 + 2j), exactly(2, 3)),
    "negative base": lambda: (lambda z: (-2.0) ** z, complex_rand(2)),
    "real base": lambda: (torch.pow, exactly(2, 3), complex_rand(2)),
    "acosh in place": lambda: (in_place("acosh_"), exactly(2, 3)),
    "floor division": lambda: (lambda x: x * (x // 2) + 5 % x + x.heaviside(x), exactly(1.5, 3.5)),
    "foreach norm": lambda: (lambda x: torch._foreach_norm([x])[0], rand(2, 3)),
    "unpooling": lambda: (
        lambda x: F.max_unpool2d(x, whole([[0, 8], [2, 11]]).mT, 2), rand(1, 2, 2)),
    "complex logcumsumexp": lambda: (lambda z: z.logcumsumexp(0), complex_rand(4)),
    "glu": lambda: (F.glu, rand(2, 4)),
    "hardsigmoid": lambda: (F.hardsigmoid, exactly(-4, 1, 4)),
    "norm": lambda: (torch.norm, rand(3)),
    "masked select": lambda: (lambda x: x.masked_select(whole(True, False, True)), rand(3)),
    "transposed convolution": lambda: (
        partial(F.conv_transpose1d, stride=2, output_padding=1), rand(1, 2, 3), rand(2, 1, 2)),
    "grid sample": lambda: (
        partial(F.grid_sample, align_corners=False), rand(1, 1, 3, 3), exactly([[[0.2, -0.3]]])),
    "cdist of a set with itself": lambda: (lambda x: torch.cdist(x, x, 3), rand(3, 2)),
    "cdist by products": lambda: (aten._euclidean_dist, rand(3, 2), rand(2, 2) + 3),
    "pdist": lambda: (F.pdist, rand(3, 4)),
    "ctc": lambda: (ctc, rand(5, 2, 3)),
    "mean bags": lambda: (bags("mean"), rand(3, 2)),
    "max bags": lambda: (bags("max"), rand(3, 2)),
    "multi margin": lambda: (lambda x: F.multi_margin_loss(x, whole(1, 0), p=2), rand(2, 3)),
    "multilabel margin": lambda: (
        lambda x: F.multilabel_margin_loss(x, whole([2, 0, -1], [1, -1, 2])), rand(2, 3)),
    "cross entropy": lambda: (lambda x: F.cross_entropy(x, whole(1, -100, 0)), rand(3, 3)),
}  # fmt: skip
ORDERS = [
    [["jvp"], ["linearize"], ["idle"]],
    [["jvp", "jvp"], ["grad", "jvp"], ["autograd", "grad"]],
    [["grad", "jvp", "grad"], ["grad", "grad", "grad"]],
]


def smooth_curve(fn, primals, order):
    """Differences may not converge in a direction where the derivative is small."""
    for _ in range(3):
        curve = along_curve(lambda *args: [fn(*args)], primals, order)
        with suppress(AssertionError):
            return curve, mixed_difference(curve, order)
    raise AssertionError("the function is not smooth here")


@pytest.mark.filterwarnings("ignore:.*(deprecated|in beta)")
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_every_order_agrees_with_finite_differences(case):
    if torch.__version__ < "2.12" and case is CASES["grid sample"]:
        pytest.skip("its backward has no derivative yet")
    fn, *primals = case()
    for order, nestings in enumerate(ORDERS, 1):
        curve, estimate = smooth_curve(fn, primals, order)
        for modes in nestings:
            assert_mixed_derivative(curve, modes, estimate)


@pytest.mark.parametrize(
    "name", ["weight norm", "causal attention", "singular det", "ctc", "pdist", "sinc at 0"]
)
def test_plain_autograd_inside_grad_is_differentiated_again(name):
    fn, *primals = CASES[name]()
    curve = along_curve(lambda *args: [fn(*args)], primals, 2)
    assert_mixed_derivative(curve, ["grad", "autograd"])


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers_have_second_derivatives(kind):
    layer = kind(2, 3, bidirectional=True).double().requires_grad_(False)
    curve = along_curve(lambda x: layer(x)[:1], [rand(2, 1, 2)], 2)
    for modes in (["jvp", "grad"], ["grad", "jvp"]):
        assert_mixed_derivative(curve, modes)
