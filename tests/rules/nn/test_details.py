"""What the laws of `test_layers.py` leave out: state, layout, randomness and bad input."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from layerstack import grad, jvp, vmap
from layerstack.errors import RandomnessError
from tests.oracles import plain_grad
from tests.rules.nn.lanes import SIZE, Layer, index, looped, mapped, real
from tests.rules.nn.layers import LAYERS, attention, visible

aten = torch.ops.aten


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("map_input", [True, False])
@pytest.mark.parametrize(
    "norm", [partial(F.batch_norm, training=True), F.instance_norm], ids=["batch", "instance"]
)
def test_running_statistics_are_updated_wherever_they_are_mapped(norm, map_input, dim):
    xs = torch.randn(SIZE, 2, 4, 5) if map_input else torch.randn(2, 4, 5).expand(SIZE, -1, -1, -1)
    expected = torch.rand(SIZE, 4), torch.rand(SIZE, 4)
    actual = [x.movedim(0, dim).clone(memory_format=torch.contiguous_format) for x in expected]
    outputs = torch.stack([norm(*lane) for lane in zip(xs, *expected, strict=True)])
    in_dims = (0 if map_input else None, dim, dim)
    assert_close(vmap(norm, in_dims)(xs if map_input else xs[0], *actual), outputs)
    assert_close([x.movedim(dim, 0) for x in actual], expected)


def test_max_norm_rescales_the_rows_that_each_lane_reads():
    tables, indices = 3 * torch.randn(SIZE, 4, 2), torch.tensor([[0, 1], [3, 3], [2, 0]])
    embed, expected = partial(F.embedding, max_norm=0.5), tables.clone()
    outputs = torch.stack([embed(*lane) for lane in zip(indices, expected, strict=True)])
    assert_close(vmap(embed)(indices, tables), outputs)
    assert_close(tables, expected)


@pytest.mark.parametrize("name", ["conv2d", "batch_norm", "group_norm", "avg_pool2d", "nearest"])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1)], ids=["dense", "channels_last"])
def test_each_lane_has_the_layout_of_the_plain_result(name, order):
    plain = LAYERS[name]

    def run(x, *rest):
        return plain.fn(x.permute(order).contiguous().movedim((0, 1, 2, 3), order), *rest)

    layout = run(*(make() for make in plain.makers)).dim_order()
    Layer(lambda *args: run(*args).permute(layout).view(-1), *plain.makers).check_vmap()


@pytest.mark.parametrize("name", ["layer_norm", "group_norm", "rms_norm", "conv2d", "batch_norm"])
def test_per_sample_gradients_can_be_differentiated(name):
    layer = LAYERS[name]
    xs, weight, *rest = layer.draw((0,) + (None,) * (len(layer.makers) - 1))

    def loss(weight, x):
        return layer.fn(x, weight, *rest).sin().sum()

    def penalty(xs):
        return vmap(grad(loss), (None, 0))(weight, xs).square().sum()

    leaves = xs.clone().requires_grad_(), weight.clone().requires_grad_()
    slopes = [
        torch.autograd.grad(loss(leaves[1], x), leaves[1], create_graph=True) for x in leaves[0]
    ]
    (expected,) = torch.autograd.grad(sum(g.square().sum() for (g,) in slopes), leaves[0])
    tangent = torch.randn_like(xs)
    assert_close(grad(penalty)(xs), expected)
    assert_close(jvp(penalty, (xs,), (tangent,))[1], (expected * tangent).sum())


def test_a_padding_row_has_a_tangent_as_in_plain_forward_mode():
    tables, tangents, indices = torch.randn(2, 3, 2), torch.randn(2, 3, 2), torch.tensor([1, 2])
    embed = vmap(partial(F.embedding, indices, padding_idx=1))
    assert_close(jvp(embed, (tables,), (tangents,))[1], tangents[:, 1:])


@pytest.mark.parametrize("name", ["layer_norm", "group_norm", "nll ignored", "attention mask"])
def test_half_precision_keeps_its_dtype(name):
    def halved(make):
        return lambda: x.bfloat16() if (x := make()).is_floating_point() else x

    layer = LAYERS[name]
    makers, rest = map(halved, layer.makers[:2]), [halved(make)() for make in layer.makers[2:]]
    half = Layer(lambda *args: layer.fn(*args, *rest), *makers, tolerance=0.1)
    half.check_vmap()
    half.check_vmap_of_vjp()


def lookup_in_bags(table, indices):
    return F.embedding_bag(indices, table, torch.tensor([0]))


def bags_starting_at(table, offsets):
    return F.embedding_bag(torch.tensor([0, 1]), table, offsets)


def label(scores, target):
    return F.ctc_loss(scores.unsqueeze(1), target.unsqueeze(0), [3], [2])


@pytest.mark.parametrize("bad", [3, -1])
@pytest.mark.parametrize(
    "lookup",
    [torch.embedding, lookup_in_bags, bags_starting_at, label, lambda x, y: F.nll_loss(x[:2], y)],
)
def test_an_index_out_of_range_never_reaches_another_lane(lookup, bad):
    with torch.device("cpu"):  # A failed assertion would end the GPU's context.
        tables, indices = torch.randn(3, 3, 3), torch.tensor([[0, 1], [0, bad], [0, 1]])
        with pytest.raises((IndexError, RuntimeError), match=r"out of (range|bounds)"):
            vmap(lookup)(tables, indices)


@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        (partial(F.avg_pool2d, kernel_size=1), [(3, 3)]),
        (lambda x: torch.native_layer_norm(x, (3, 3), None, None, 1e-5), [(3,)]),
        (lambda x, w: F.layer_norm(x, (3,), w), [(2, 3), (1,)]),
        (F.conv1d, [(1, 2, 3), (2, 1, 3)]),
        (lambda x, w: F.nll_loss(x, torch.tensor([0]), w), [(1, 2), (3,)]),
        (attention(), [(3,), (3,), (3,)]),
        (torch.cdist, [(3,), (3,)]),
    ],
)
def test_shapes_that_one_example_could_not_pass_are_refused(fn, shapes):
    with pytest.raises((RuntimeError, IndexError)):
        fn(*map(torch.randn, shapes))
    with pytest.raises((RuntimeError, IndexError)):
        vmap(fn)(*(torch.randn(3, *shape) for shape in shapes))


def test_a_kernel_reports_the_shapes_of_one_example():
    with pytest.raises(RuntimeError, match=r"weight of size \[4, 3, 2\]"):
        vmap(F.conv1d)(torch.randn(SIZE, 1, 2, 5), torch.randn(SIZE, 4, 3, 2))


def test_asking_for_the_attention_kernel_is_not_random():
    xs = torch.randn(SIZE, 2, 2, 3, 8)
    choices = vmap(lambda x: torch.tensor(aten._fused_sdp_choice(x, x, x)))(xs)
    assert choices.tolist() == [aten._fused_sdp_choice(x, x, x) for x in xs]


def dropping_attention():
    key = torch.randn(2, 2, 6, 4)
    return lambda x: attention(dropout_p=0.5)(x, key, key), torch.randn(2, 2, 5, 4)


def dropping_network():
    module = nn.GRU(4, 8, num_layers=2, dropout=0.5)
    return lambda x: module(x)[0], torch.randn(5, 2, 4)


@pytest.mark.parametrize("build", [dropping_attention, dropping_network])
@pytest.mark.parametrize("map_input", [True, False])
def test_dropout_follows_the_randomness(build, map_input):
    fn, x = build()

    def run(randomness):
        torch.manual_seed(1)
        lanes = x.expand(SIZE, *x.shape)
        return vmap(lambda lane: fn(lane if map_input else x), randomness=randomness)(lanes)

    same, different = run("same"), run("different")
    assert_close(same[0], same[1])
    assert not torch.allclose(different[0], different[1])
    if x.device.type == "cpu":
        torch.manual_seed(1)
        assert_close(same[0], fn(x))
    with pytest.raises(RandomnessError):
        run("error")


@pytest.mark.parametrize(
    ("mask_type", "shape"),
    [(0, (3, 3)), (1, (2, 3)), (2, (2, 2, 3, 3))],
    ids=["all", "keys", "each"],
)
@pytest.mark.parametrize("norm_first", [False, True])
def test_the_fused_inference_kernels(mask_type, shape, norm_first):
    shapes = [(12,), (4, 4), (4,), (4,), (4,), (4,), (4,), (5, 4), (5,), (4, 5), (4,)]
    fixed = [real(*shape)() for shape in shapes]

    def run(x, weight, mask):
        projections = 4, 2, weight, *fixed[:3]
        options = norm_first, norm_first, 1e-5
        return (
            aten._transformer_encoder_layer_fwd(
                x, *projections, *options, *fixed[3:], ~mask, mask_type
            ),
            *aten._native_multi_head_attention(
                x, x, x, *projections, ~mask, True, norm_first, mask_type
            ),
        )

    Layer(run, real(2, 3, 4), real(12, 4), visible(*shape)).check_vmap()


def test_an_expanded_attention_bias_gets_a_gradient_for_each_element():
    xs, bias = real(SIZE, 2, 2, 3, 4)(), real(3)().expand(2, 2, 3, 3).requires_grad_()

    def score(x, bias):
        return attention()(x, x, x, bias).sin().sum()

    (expected,) = torch.autograd.grad(sum(score(x, bias) for x in xs), bias)
    assert_close(grad(lambda bias: vmap(score, (0, None))(xs, bias).sum())(bias.detach()), expected)


def test_a_sparse_gradient_comes_back_dense():
    table, indices = real(4, 2)(), index(4, SIZE, 3)()

    def slope(indices, sparse):
        return grad(lambda table: F.embedding(indices, table, sparse=sparse).sin().sum())(table)

    expected = looped(partial(slope, sparse=False), [0])(indices)
    assert_close(mapped(partial(slope, sparse=True), [0])(indices), expected)


def test_per_sample_gradients_through_packed_sequences():
    module, xs = nn.LSTM(2, 3, bidirectional=True).double(), real(SIZE, 4, 2, 2)()

    def score(x):
        packed = nn.utils.rnn.pack_padded_sequence(x, [2, 4], enforce_sorted=False)
        return nn.utils.rnn.pad_packed_sequence(module(packed)[0])[0].sin().sum()

    leaf, tangent = xs.clone().requires_grad_(), torch.randn_like(xs)
    (expected,) = torch.autograd.grad(sum(map(score, leaf)), leaf)
    assert_close(vmap(grad(score))(xs), expected)
    assert_close(jvp(vmap(score), (xs,), (tangent,))[1], (expected * tangent).sum((1, 2, 3)))


@pytest.mark.parametrize("padding", [None, 0, 5])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_embedding_gradients_too_large_for_small_pages(padding, dtype):
    table, tokens = torch.randn(4096, 64).double(), torch.randint(7, (3, 2, 9), dtype=dtype)

    def loss(table, tokens):
        return F.embedding(tokens, table, padding).sin().sum()

    expected = [plain_grad(partial(loss, tokens=row), table) for row in tokens]
    assert_close(vmap(grad(loss), (None, 0))(table, tokens), torch.stack(expected))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("convolve", [F.conv2d, F.conv_transpose2d])
def test_weight_gradients_for_a_channels_last_image_of_one_position(convolve, dtype):
    weight, images = torch.randn(6, 6, 3, 3, dtype=dtype), torch.randn(3, 1, 1, 1, 6, dtype=dtype)

    def loss(weight, image):
        return convolve(image.movedim(-1, 1), weight, padding=1).sin().sum()

    expected = [plain_grad(partial(loss, image=image), weight) for image in images]
    assert_close(vmap(grad(loss), (None, 0))(weight, images), torch.stack(expected))


IMAGES = {
    "channels last": lambda: torch.randn(2, 3, 6, 8, 4).permute(0, 1, 4, 2, 3),
    "one channels-last image": lambda: torch.randn(2, 1, 6, 8, 4).permute(0, 1, 4, 2, 3),
    "an image with a late batch dim": lambda: torch.randn(2, 6, 8, 4).movedim(3, 1).unsqueeze(1),
    "columns before rows": lambda: torch.randn(2, 3, 8, 6, 4).permute(0, 1, 4, 3, 2),
    "one channel repeated": lambda: torch.randn(2, 3, 1, 6, 8).expand(2, 3, 4, 6, 8),
}
IMAGE_OPS = {
    "cat": lambda x: torch.cat([x[:, :2], x[:, 2:]], 1),
    "conv": lambda x: torch.conv2d(x, torch.eye(4).view(4, 4, 1, 1).repeat(1, 1, 2, 2)),
    "pool": lambda x: torch.max_pool2d(x, 2),
    "norm": lambda x: torch.nn.functional.group_norm(torch.max_pool2d(x, 2), 2),
}


@pytest.mark.parametrize("op", IMAGE_OPS)
@pytest.mark.parametrize("images", IMAGES)
def test_a_result_is_contiguous_exactly_when_the_loops_is(images, op):
    def f(x):
        y = IMAGE_OPS[op](x)
        y.reshape(-1).neg_()  # It writes `y` only if that is contiguous.
        return y

    xs = IMAGES[images]()
    assert_close(vmap(f)(xs), torch.stack([f(x) for x in xs]), rtol=1e-4, atol=1e-4)
