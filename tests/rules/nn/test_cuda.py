"""Programs that reach CUDA's fused kernels, against loops. They need a GPU."""

import copy
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

from layerstack import (
    export,
    functional_call,
    grad,
    jacrev,
    jit,
    jvp,
    load,
    stack_module_state,
    vmap,
)
from layerstack.errors import RandomnessError
from tests.oracles import plain_grad
from tests.rules.nn.lanes import SIZE, Layer, constant, looped, real
from tests.rules.nn.layers import LAYERS, attention, network, visible
from tests.tracing.counting import Counted, replayed

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

CHECKS = ["check_vmap", "check_nested_vmap", "check_vmap_of_vjp", "check_vjp_of_vmap"]
TOLERANCE = {torch.float32: 2e-3, torch.float16: 2e-2, torch.bfloat16: 1.5e-1}
BACKENDS = [
    (SDPBackend.FLASH_ATTENTION, torch.float16),
    (SDPBackend.FLASH_ATTENTION, torch.bfloat16),
    (SDPBackend.EFFICIENT_ATTENTION, torch.float32),
    (SDPBackend.EFFICIENT_ATTENTION, torch.bfloat16),
    (SDPBackend.CUDNN_ATTENTION, torch.float16),
]
each_backend = pytest.mark.parametrize(
    ("backend", "dtype"), BACKENDS, ids=[f"{b.name}-{dtype}" for b, dtype in BACKENDS]
)
each_check = pytest.mark.parametrize("check", CHECKS)


@pytest.fixture(autouse=True)
def on_the_gpu():
    with torch.device("cuda"):
        yield


def close(actual, expected, dtype=torch.float32):
    assert_close(actual, expected, rtol=TOLERANCE[dtype], atol=TOLERANCE[dtype], check_dtype=False)


@each_check
@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_every_layer(layer, check):
    getattr(layer, check)()


def heads(dtype):
    return [real(2, 2, length, 16, dtype=dtype) for length in (12, 20, 20)]


@each_check
@each_backend
@pytest.mark.parametrize("mask", ["none", "causal", "visible", "padding", "bias"])
def test_attention(backend, dtype, mask, check):
    masks = {
        "visible": [visible(12, 20)],
        "padding": [visible(2, 1, 1, 20)],
        "bias": [real(1, 2, 12, 20, dtype=dtype)],
    }.get(mask, [])
    if masks and backend is SDPBackend.FLASH_ATTENTION:
        pytest.skip("flash attention takes no mask")
    if backend is SDPBackend.CUDNN_ATTENTION:
        masks = list(map(constant, masks))
    inputs = heads(dtype)[1:2] * 3 if mask == "causal" else heads(dtype)

    def attend(*args):  # The fused kernels are only chosen for a dense last dim.
        return attention(is_causal=mask == "causal")(*(x.contiguous() for x in args))

    layer = Layer(attend, *inputs, *masks, tolerance=TOLERANCE[dtype])
    with sdpa_kernel(backend):
        getattr(layer, check)()


@each_backend
def test_forward_mode_and_second_order_of_attention(backend, dtype):
    query, key, value = (make() for make in heads(dtype))
    tangent = torch.randn_like(query)

    def loss(query):
        return attention()(query, key.to(query), value.to(query)).square().sum() / 16

    with sdpa_kernel(SDPBackend.MATH):
        exact = query.double().requires_grad_()
        (first,) = torch.autograd.grad(loss(exact), exact, create_graph=True)
        slope = (first * tangent).sum()
        (second,) = torch.autograd.grad(slope, exact)
    with sdpa_kernel(backend):
        close(jvp(loss, (query,), (tangent,))[1], slope, dtype)
        close(jvp(grad(loss), (query,), (tangent,))[1], second, dtype)
        close(grad(lambda x: (grad(loss)(x) * tangent).sum())(query), second, dtype)


def dropped_attention(backend, dtype):
    """Return a function of the value, in which it is linear, and the same value for each lane."""
    query, key, value = (make() for make in heads(dtype))

    def attend(value):
        with sdpa_kernel(backend):
            return attention(dropout_p=0.5)(query, key, value)

    return attend, value.expand(SIZE, *value.shape)


@each_backend
@pytest.mark.parametrize("randomness", ["same", "different"])
@pytest.mark.parametrize("inside", [False, True], ids=["forward", "grad"])
def test_attention_dropout_follows_the_randomness(backend, dtype, randomness, inside):
    attend, values = dropped_attention(backend, dtype)

    def with_gradient(value):
        gradient, output = grad(lambda v: ((y := attend(v)).float().sum(), y), has_aux=True)(value)
        return output, gradient

    if inside:
        outputs, gradients = vmap(with_gradient, randomness=randomness)(values)
        # By linearity, this holds only if the backward dropped what the forward did.
        close(
            (gradients.float() * values).sum((3, 4)) / 16, outputs.float().sum((3, 4)) / 16, dtype
        )
    else:
        outputs = vmap(attend, randomness=randomness)(values)
    assert torch.equal(outputs[0], outputs[1]) == (randomness == "same")
    with pytest.raises(RandomnessError):
        vmap(with_gradient if inside else attend)(values)


@each_backend
@pytest.mark.parametrize("randomness", ["same", "different"])
def test_a_replay_of_attention_drops_what_the_function_drops(backend, dtype, randomness):
    attend, values = dropped_attention(backend, dtype)
    slopes = vmap(grad(lambda v: attend(v).float().sin().sum()), randomness=randomness)
    fast, results = Counted(slopes), []
    fast(values)
    for fn in (fast, slopes):
        torch.manual_seed(1)
        results.append(fn(values))
    close(*results, dtype)
    assert fast.runs == 1


@each_backend
@pytest.mark.filterwarnings("error:.*Python reads a value")
def test_attention_is_replayed_and_exported(backend, dtype, tmp_path):
    def loss(*args):
        with sdpa_kernel(backend):
            return attention()(*args).float().sin().sum()

    args = tuple(torch.stack([make(), make()]) for make in heads(dtype))
    expected = looped(lambda q, *rest: plain_grad(lambda q: loss(q, *rest), q), [0, 0, 0])(*args)
    close((replayed(vmap(grad(loss)), *args),), expected, dtype)
    export(vmap(grad(loss)), args, tmp_path / "slopes.pt2")
    close((load(tmp_path / "slopes.pt2")(*args),), expected, dtype)


@each_backend
@pytest.mark.filterwarnings("ignore:.*batching rule")
def test_jacrev_repeats_the_dropout_of_attention(backend, dtype):
    attend, (value, *_) = dropped_attention(backend, dtype)
    jacobian, output = jacrev(lambda v: (attend(v)[0, 0, :3, 0],) * 2, has_aux=True)(value)
    close((jacobian.float() * value).flatten(1).sum(1), output, dtype)


@each_check
@pytest.mark.parametrize("cudnn", [True, False], ids=["cudnn", "native"])
@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
def test_recurrent_networks(kind, cudnn, check, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", cudnn)
    make = partial(real, dtype=torch.float32)
    getattr(network(kind, make, num_layers=2, bidirectional=True), check)()


@pytest.mark.parametrize(
    "options", [{}, {"bias": False, "batch_first": True}, {"num_layers": 2, "bidirectional": True}]
)
@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM, partial(nn.LSTM, proj_size=2)])
def test_vmap_over_the_backward_of_a_cudnn_network(kind, options):
    module, x = kind(3, 4, **options), torch.randn(5, 2, 3, requires_grad=True)
    output = module(x)[0]

    def pull_back(cotangent):
        return torch.autograd.grad(output, [x, *module.parameters()], cotangent, retain_graph=True)

    cotangents = torch.randn(SIZE, *output.shape)
    close(vmap(pull_back)(cotangents), looped(pull_back, [0])(cotangents))


MODULES = {
    "lstm": (lambda: nn.LSTM(4, 6, 2, bidirectional=True), (5, 2, 4)),
    "gru": (lambda: nn.GRU(4, 6, batch_first=True), (2, 5, 4)),
    "lstm_cell": (lambda: nn.LSTMCell(4, 6), (2, 4)),
    "gru_cell": (lambda: nn.GRUCell(4, 6), (2, 4)),
    "conv": (lambda: nn.Conv2d(4, 8, 3, padding=1), (2, 4, 6, 6)),
    "depthwise": (lambda: nn.Conv2d(4, 4, 3, groups=4), (2, 4, 6, 6)),
    "batch_norm": (lambda: nn.BatchNorm2d(4, track_running_stats=False), (3, 4, 5, 5)),
    "batch_norm eval": (lambda: nn.BatchNorm2d(4).eval(), (3, 4, 5, 5)),
    "group_norm": (lambda: nn.GroupNorm(2, 4), (3, 4, 5, 5)),
    "layer_norm": (lambda: nn.LayerNorm(8), (3, 8)),
    "rms_norm": (lambda: nn.RMSNorm(8), (3, 8)),
    "encoder": (lambda: nn.TransformerEncoderLayer(16, 2, 16, 0.0, "gelu"), (5, 2, 16)),
}
each_module = pytest.mark.parametrize(("build", "shape"), MODULES.values(), ids=MODULES)


def score(output):
    return (output[0] if isinstance(output, tuple) else output).float().sin().sum()


def plain_gradients(module, x):
    return torch.autograd.grad(score(module(x)), list(module.parameters()))


@each_module
@pytest.mark.parametrize("precision", ["float32", "float16", "autocast"])
def test_per_sample_gradients(build, shape, precision):
    dtype = torch.float16 if precision == "float16" else torch.float32
    module, xs = build().to(dtype), torch.randn(SIZE, *shape, dtype=dtype)
    parameters = {name: p.detach() for name, p in module.named_parameters()}
    per_sample = vmap(grad(lambda p, x: score(functional_call(module, p, (x,)))), (None, 0))
    with torch.autocast("cuda") if precision == "autocast" else nullcontext():
        expected = looped(partial(plain_gradients, module), [0])(xs)
        results = per_sample(parameters, xs), replayed(per_sample, parameters, xs)
    for actual in results:
        tolerance = torch.float32 if precision == "float32" else torch.bfloat16
        close(tuple(actual.values()), expected, tolerance)


@each_module
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_a_replay_of_a_plain_module(build, shape, autocast, training):
    module, x = build(), torch.randn(shape)
    with torch.autocast("cuda", enabled=autocast), torch.set_grad_enabled(training):
        results = replayed(lambda x: score(module(x)), x), score(module(x))
    if training:
        results = [torch.autograd.grad(y, list(module.parameters())) for y in results]
    close(*results, torch.float16 if autocast else torch.float32)


@each_module
@pytest.mark.parametrize("differentiate", [False, True])
def test_an_exported_module(build, shape, differentiate, tmp_path):
    module, xs = build(), torch.randn(2, SIZE, *shape)

    def f(x):
        return score(module(x))

    export(vmap(grad(f) if differentiate else f), (xs[0],), tmp_path / "module.pt2")
    expected = looped(partial(plain_grad, f) if differentiate else f, [0])(xs[1])
    close((load(tmp_path / "module.pt2")(xs[1]),), expected)


@each_module
def test_the_gradient_of_an_ensemble(build, shape):
    models, x = [build() for _ in range(SIZE)], torch.randn(shape)
    parameters, buffers = stack_module_state(models)
    scores = vmap(lambda *state: score(functional_call(models[0], state, (x,))))
    expected = tuple(map(torch.stack, zip(*(plain_gradients(m, x) for m in models), strict=True)))
    close(tuple(grad(lambda p: scores(p, buffers).sum())(parameters).values()), expected)


@each_module
def test_hessian_vector_products(build, shape):
    module, x, tangent = build(), torch.randn(shape), torch.randn(shape)
    exact = copy.deepcopy(module).double()
    with sdpa_kernel(SDPBackend.MATH), torch.backends.cudnn.flags(enabled=False):
        y = x.double().requires_grad_()
        (first,) = torch.autograd.grad(score(exact(y)), y, create_graph=True)
        (expected,) = torch.autograd.grad(first, y, tangent.double())
    slope = grad(lambda x: score(module(x)))
    close(jvp(slope, (x,), (tangent,))[1], expected)
    close(grad(lambda x: (slope(x) * tangent).sum())(x), expected)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_an_ensemble_updates_its_running_statistics(layout):
    models = [nn.Sequential(nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8)) for _ in range(SIZE)]
    x = torch.randn(3, 4, 6, 6).contiguous(memory_format=layout)
    parameters, buffers = stack_module_state(models)
    outputs = vmap(lambda *state: functional_call(models[0], state, (x,)))(parameters, buffers)
    close(outputs, torch.stack([model(x) for model in models]))
    close(buffers, stack_module_state(models)[1])


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_the_gradient_of_dropout_is_its_mask(randomness):
    def total(x):
        y = F.dropout(x, 0.5)
        return y.sum(), y

    masks, outputs = vmap(grad(total, has_aux=True), randomness=randomness)(torch.ones(SIZE, 64))
    close(masks, outputs)
    assert torch.equal(masks[0], masks[1]) == (randomness == "same")


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_dropout_between_recurrent_layers(randomness):
    module, xs = nn.LSTM(4, 16, 2, dropout=0.5), torch.randn(5, 2, 4).expand(SIZE, -1, -1, -1)
    for fn in (lambda x: module(x)[0], grad(lambda x: score(module(x)))):
        results = vmap(fn, randomness=randomness)(xs)
        assert torch.allclose(results[0], results[1], atol=1e-6) == (randomness == "same")


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
@pytest.mark.parametrize("borrowed", [False, True], ids=["own", "borrowed"])
def test_a_network_may_flatten_its_parameters_in_forward(kind, borrowed):
    class Flattening(kind):
        def forward(self, x):
            self.flatten_parameters()
            return super().forward(x)

    module, xs = Flattening(4, 6, 2), torch.randn(SIZE, 5, 2, 4)
    expected = looped(lambda x: plain_grad(lambda x: score(module(x)), x), [0])(xs)
    state = {name: p.detach().clone() for name, p in module.named_parameters() if borrowed}
    slopes = vmap(grad(lambda x: score(functional_call(module, state, (x,)))))
    for fn in (slopes, jit(slopes)):
        for _ in range(3):
            close((fn(xs),), expected)
    close(looped(lambda x: plain_grad(lambda x: score(module(x)), x), [0])(xs), expected)
    assert len({p.untyped_storage().data_ptr() for p in module.parameters()}) == 1


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("mapped", ["input", "weights"])
def test_a_network_under_autocast_has_the_dtype_of_the_plain_call(kind, dtype, mapped):
    models, xs = [kind(4, 6, 2) for _ in range(SIZE)], torch.randn(SIZE, 5, 2, 4)
    with torch.autocast("cuda", dtype):
        if mapped == "input":
            actual = vmap(lambda x: models[0](x)[0])(xs)
            expected = torch.stack([models[0](x)[0] for x in xs])
        else:
            parameters, _ = stack_module_state(models)
            actual = vmap(lambda p: functional_call(models[0], p, (xs[0],))[0])(parameters)
            expected = torch.stack([model(xs[0])[0] for model in models])
    assert actual.dtype == expected.dtype
    close(actual, expected, dtype)


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_per_sample_gradients_of_packed_sequences(kind):
    module, xs = kind(4, 6, bidirectional=True), torch.randn(SIZE, 5, 2, 4)
    parameters = {name: p.detach() for name, p in module.named_parameters()}

    def loss(parameters, x):
        packed = nn.utils.rnn.pack_padded_sequence(x, torch.tensor([5, 3], device="cpu"))
        return score(functional_call(module, parameters, (packed,))[0].data)

    def plain(x):
        return torch.autograd.grad(loss({}, x), list(module.parameters()))

    actual = vmap(grad(loss), (None, 0))(parameters, xs)
    close(tuple(actual.values()), looped(plain, [0])(xs))


def test_the_cudnn_kernel_of_ctc_loss():
    # It is chosen for int32 targets on the CPU and inputs of full length.
    targets = torch.tensor([1, 2, 3, 2, 1], dtype=torch.int32, device="cpu")

    def loss(x):
        return F.ctc_loss(x.log_softmax(-1), targets, (8, 8), (3, 2))

    xs = torch.randn(SIZE, 8, 2, 4)
    (expected,) = looped(partial(plain_grad, loss), [0])(xs)
    close(vmap(grad(loss))(xs), expected)
    close(grad(lambda xs: vmap(loss)(xs).sum())(xs), expected)
    close(jvp(loss, (xs[0],), (xs[1],))[1], (expected[0] * xs[1]).sum())
