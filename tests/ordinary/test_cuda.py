"""What only a GPU shows: its generator, autograd's device threads, and programs on two devices.

As in most programs, the CPU stays the default device and each tensor is put on the GPU by name.
"""

import io
import pickle
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import layerstack
from layerstack import (
    DivergenceError,
    RandomnessError,
    functional_call,
    functionalize,
    grad,
    hessian,
    jacrev,
    jit,
    jvp,
    vmap,
)
from tests.oracles import loop, plain_grad
from tests.tracing.counting import Counted, replayed

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

GPU = "cuda"
each_backend = pytest.mark.parametrize(
    "backend", ["replay", pytest.param("inductor", marks=pytest.mark.slow)]
)


@pytest.fixture(autouse=True)
def with_no_default_device(seeded_and_clean):
    default = torch.get_default_device()
    torch.set_default_device(None)
    yield
    if default.type != "cpu":
        torch.set_default_device(default)


def rand(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, device=GPU)


def seeded(fn, *args):
    """Return the result, and the next draws, which tell where the generators were left."""
    torch.manual_seed(1)
    return fn(*args), rand(2), torch.rand(2)


# Randomness

DRAWS = {
    "randn": lambda x: x + torch.randn(x.shape, dtype=x.dtype, device=GPU),
    "randn on the cpu": lambda x: x + torch.randn(x.shape).to(x),
    "rand_like": lambda x: x + torch.rand_like(x),
    "normal_": lambda x: x.clone().normal_(),
    "dropout": lambda x: F.dropout(x, 0.5),
}
each_draw = pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)


@each_draw
def test_different_is_one_draw_for_the_batch(draw):
    xs = rand(5, 16)
    assert_close(seeded(vmap(draw, randomness="different"), xs), seeded(draw, xs))
    with pytest.raises(RandomnessError):
        vmap(draw)(xs)


@each_draw
@pytest.mark.parametrize("chunk_size", [None, 2])
def test_same_is_one_draw_for_an_example(draw, chunk_size):
    xs = rand(5, 16)
    results, *after = seeded(vmap(draw, randomness="same", chunk_size=chunk_size), xs)
    assert_close(results, loop(lambda x: seeded(draw, x)[0], xs))
    assert_close(after, seeded(draw, xs[0])[1:])


def test_chunks_share_draws_however_the_device_is_spelled():
    def draw(x):
        return x + torch.rand(4, device=GPU) + torch.rand_like(x) + torch.rand(4, device=x.device)

    xs = rand(5, 4)
    results = seeded(vmap(draw, randomness="same", chunk_size=2), xs)[0]
    assert_close(results, loop(lambda x: seeded(draw, x)[0], xs))


def test_chunks_share_a_draw_that_leaves_the_device_of_its_argument():
    def draw(x):
        return x + torch.rand_like(x, device="cpu").to(x) + torch.rand_like(x.cpu(), device=GPU)

    xs = rand(5, 4)
    results = seeded(vmap(draw, randomness="same", chunk_size=2), xs)[0]
    assert_close(results, loop(lambda x: seeded(draw, x)[0], xs))


# Checkpoints, and backward passes that run on autograd's thread for the device

NESTINGS = {
    "vmap(grad)": lambda f, xs, **options: vmap(grad(f), **options)(xs),
    "grad(vmap)": lambda f, xs, **options: grad(lambda xs: vmap(f, **options)(xs).sum())(xs),
    "backward(vmap)": lambda f, xs, **options: plain_grad(
        lambda xs: vmap(f, **options)(xs).sum(), xs
    ),
    "vmap(backward)": lambda f, xs, **options: vmap(partial(plain_grad, f), **options)(xs),
}
each_nesting = pytest.mark.parametrize("nesting", NESTINGS.values(), ids=NESTINGS)


def dropped(h):
    return F.dropout(h.sin(), 0.5).tanh().sum()


@each_nesting
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    "options",
    [{"randomness": "different"}, {"randomness": "same"}, {"randomness": "same", "chunk_size": 3}],
    ids=["different", "same", "same in chunks"],
)
def test_a_checkpoint_draws_the_same_mask_again(nesting, reentrant, options):
    xs, region = rand(4, 16), partial(checkpoint, dropped, use_reentrant=reentrant)
    run = partial(nesting, **options)
    assert_close(seeded(run, region, xs), seeded(run, dropped, xs))


@each_nesting
def test_a_checkpoint_is_recomputed_under_its_autocast(nesting):
    weight, xs = rand(16, 16, dtype=torch.float32) / 4, rand(4, 16, dtype=torch.float32)

    def block(x):
        return F.linear(F.linear(x, weight).tanh(), weight).float().sum()

    def f(x):
        with torch.autocast(GPU):
            return checkpoint(block, x, use_reentrant=False)

    assert_close(nesting(f, xs), loop(partial(plain_grad, f), xs), rtol=2e-2, atol=2e-2)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, g):
        return g * vmap(grad(lambda x: x**3))(*ctx.saved_tensors)


def with_a_hook(x):
    y = x.sin()
    y.register_hook(lambda g: 2 * g)
    return y.square().sum()


def offloaded(x):
    with torch.autograd.graph.save_on_cpu(pin_memory=x.is_cuda):
        return x.sin().exp().sum()


def written_by_index(x):
    y = torch.zeros(6, dtype=x.dtype, device=GPU)
    y[torch.tensor([4, 0, 2, 1])] = x
    return y.cumsum(0).sin().sum()


PROGRAMS = {
    "a Function": lambda x: Cube.apply(x).sin().sum(),
    "a hook": with_a_hook,
    "offloaded": offloaded,
    "there and back": lambda x: (x.sin().cpu().square().to(GPU) * x).sum(),
    "a shared cpu scalar": lambda x: (x * torch.tensor(3.0)).sin().sum(),
    "a mapped cpu scalar": lambda x: (x * x.sum().cpu()).sin().sum(),
    "a cpu index": lambda x: x[torch.tensor([2, 0])].prod() + x[[1, 3]].prod(),
    "a mapped cpu index": lambda x: x[x.argsort().cpu()[:2]].prod() + x[x.argmax().cpu()],
    "a cpu mask": lambda x: x[torch.tensor([True, False, True, True])].prod(),
    "a cpu fill": lambda x: x.masked_fill(x > 0, x.sum().cpu()).sin().sum(),
    "a cpu branch": lambda x: torch.where(x > 0, x, x.sum().cpu()).sin().sum(),
    "a write by a cpu index": written_by_index,
}
each_program = pytest.mark.parametrize("f", PROGRAMS.values(), ids=PROGRAMS)


@each_nesting
@each_program
def test_gradients_equal_those_of_a_loop(nesting, f):
    xs = rand(3, 4)
    assert_close(nesting(f, xs), loop(partial(plain_grad, f), xs))


def test_an_error_on_the_thread_of_the_device_reaches_the_caller():
    class Failing(Cube):
        @staticmethod
        def backward(ctx, g):
            raise KeyError("from backward")

    xs, f = rand(3, 4), PROGRAMS["a Function"]
    with pytest.raises(KeyError, match="from backward"):
        plain_grad(lambda xs: vmap(Failing.apply)(xs).sum(), xs)
    assert_close(NESTINGS["backward(vmap)"](f, xs), loop(partial(plain_grad, f), xs))


# jit


@each_program
def test_a_replay_equals_a_loop(f):
    xs = rand(3, 4)
    fast = jit(vmap(grad(f)))
    fast(rand(3, 4))
    assert_close(fast(xs), loop(partial(plain_grad, f), xs))


@each_backend
@pytest.mark.parametrize("autocast", [False, True])
def test_jit_of_per_sample_gradients(backend, autocast):
    model = nn.Sequential(nn.Linear(16, 16), nn.TransformerEncoderLayer(16, 2, 16, 0.0, "gelu"))
    model, xs = model.to(GPU), rand(3, 5, 16, dtype=torch.float32)
    parameters = {name: p.detach() for name, p in model.named_parameters()}

    def loss(parameters, x):
        with torch.autocast(GPU) if autocast else nullcontext():
            return functional_call(model, parameters, (x,)).float().sin().mean()

    def plain(x):
        leaves = dict(model.named_parameters())
        return torch.autograd.grad(loss(leaves, x), list(leaves.values()))

    got = replayed(vmap(grad(loss), (None, 0)), parameters, xs, backend=backend)
    tolerance = 1e-2 if autocast else 1e-4
    assert_close(tuple(got.values()), loop(plain, xs), rtol=tolerance, atol=tolerance)


@each_backend
def test_jit_of_higher_derivatives(backend):
    def f(x):
        return (x.sin() * x.roll(1)).sum()

    def derivatives(x):
        return hessian(f)(x), jacrev(grad(f))(x), jvp(grad(f), (x,), (x,))[1]

    x = rand(5)
    want = torch.autograd.functional.hessian(f, x)
    assert_close(replayed(derivatives, x, backend=backend), (want, want, want @ x))


@each_backend
@pytest.mark.parametrize("randomness", ["same", "different"])
def test_jit_draws_what_the_function_draws(backend, randomness):
    region = partial(checkpoint, dropped, use_reentrant=False)
    f, xs = vmap(grad(region), randomness=randomness, chunk_size=3), rand(4, 16)
    fast = Counted(f, backend)
    fast(xs)
    assert_close(seeded(fast, xs), seeded(f, xs))
    assert fast.runs == 1


@each_backend
def test_a_failed_guard_takes_back_the_draws(backend):
    def f(x):
        noise = torch.rand_like(x)
        return (x + noise).sin() if x[0] > 0 else (x * noise).cos()

    def calls(f):
        return [f(torch.full((3,), value, device=GPU)) for value in (1.0, -1.0, 2.0, -2.0)]

    assert_close(seeded(calls, jit(f, backend)), seeded(calls, f))


@each_backend
def test_each_device_has_its_trace(backend):
    def f(x):
        return (x * torch.tensor(2.0) + torch.arange(3, device=x.device)).sin()

    fast = Counted(f, backend)
    for x in (rand(3), rand(3).cpu(), rand(3), rand(3).cpu()):
        assert_close(fast(x), f(x))
    assert fast.runs == 2


@each_backend
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_jit_of_a_cudnn_network(kind, backend):
    module, x = kind(4, 8, 2).to(GPU), rand(5, 2, 4, dtype=torch.float32)

    def f(x):
        return module(x.sin() * 2)[0].sin() * 2

    results = replayed(f, x, backend=backend), f(x)
    got, want = ((y, *torch.autograd.grad(y.sum(), list(module.parameters()))) for y in results)
    assert_close(got, want, rtol=2e-3, atol=2e-3)


@pytest.mark.filterwarnings("ignore::layerstack.RetraceWarning")
@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_jit_of_plain_autograd_through_a_cudnn_network(dropout):
    module, xs = nn.LSTM(4, 8, 2, dropout=dropout).to(GPU), rand(3, 5, 2, 4, dtype=torch.float32)
    slope = partial(plain_grad, lambda x: module(x)[0].sin().sum())
    assert_close(seeded(loop, jit(slope), xs), seeded(loop, slope, xs))


# Export


@pytest.mark.parametrize("native", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_exported_function_runs_on_its_device(native, tmp_path):
    net = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1)).double().to(GPU)

    def energy(x):
        return net(x).sum() * torch.tensor(2.0)

    path, shapes = tmp_path / "forces.pt2", [{0: torch.export.Dim("n", max=100)}]
    layerstack.export(vmap(grad(energy)), (rand(4, 3),), path, dynamic_shapes=shapes, native=native)
    loaded, xs = layerstack.load(path), rand(7, 3)
    assert_close(loaded(xs), loop(partial(plain_grad, energy), xs))
    with pytest.raises(layerstack.ArgumentError, match="cpu"):
        loaded(xs.cpu())
    assert_close(layerstack.inspect(path).values("net.0.weight"), net[0].weight.cpu())


# Native code that takes the addresses of tensors


def saved_and_loaded(x):
    file = io.BytesIO()
    torch.save(x, file)
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("copy", [saved_and_loaded, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_tensor_can_be_saved_and_loaded(copy):
    def f(x):
        return x @ copy(x.detach() * 2)

    x = rand(3)
    assert_close(grad(f)(x), 2 * x)
    assert_close(jvp(f, (x,), (x,))[1], 2 * x @ x)
    assert_close(functionalize(f)(x), 2 * x @ x)
    assert_close(vmap(grad(f))(x.expand(2, 3)), 2 * x.expand(2, 3))
    fast = jit(grad(f))
    assert_close([fast(x), fast(x + 1)], [2 * x, 2 * x + 2])


@pytest.mark.filterwarnings("ignore::layerstack.LoopWarning")
def test_a_kernel_of_the_jiterator():
    times = torch.cuda.jiterator._create_jit_fn("template <class T> T f(T a, T b) { return a*b; }")

    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return times(x, x)

        @staticmethod
        def backward(ctx, g):
            return 2 * times(g, *ctx.saved_tensors)

    xs = rand(3, 4)
    with pytest.raises(DivergenceError, match="custom op"):
        vmap(times)(xs, xs)
    assert_close(functionalize(times)(xs, xs), xs * xs)
    for slopes in (vmap(grad(lambda x: Square.apply(x).sum())), lambda x: times(x, x * 0 + 2)):
        fast = jit(slopes)
        assert_close([slopes(xs), fast(xs), fast(xs + 1)], [2 * xs, 2 * xs, 2 * xs + 2])


# Streams


def test_transforms_run_on_the_current_stream():
    f, xs, stream = PROGRAMS["a Function"], rand(3, 4), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        got = vmap(grad(f))(xs)
    torch.cuda.current_stream().wait_stream(stream)
    assert_close(got, loop(partial(plain_grad, f), xs))


@pytest.mark.parametrize("wrap", [lambda f: f, jit], ids=["eager", "jit"])
def test_a_cuda_graph_captures_a_transformed_function(wrap):
    def f(x):
        return (x.sin() * x.roll(1)).softmax(0).square().sum()

    forces, xs, graph = wrap(vmap(grad(f))), rand(3, 4), torch.cuda.CUDAGraph()
    forces(xs)
    with torch.cuda.graph(graph):
        got = forces(xs)
    xs.normal_()
    graph.replay()
    assert_close(got, loop(partial(plain_grad, f), xs))
