"""Transforms inside and around the rest of PyTorch's modes and tools."""

import contextlib

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import layerstack
from layerstack import functional_call, functionalize, grad, hessian, jvp, vmap
from tests.oracles import loop, plain_grad, rand

W = torch.linspace(-1, 1, 9, dtype=torch.float64).view(3, 3)


def f(x):
    y = x @ W.to(x.device)
    y[0] *= 2
    return y.sin().sum()


# Each maps a function of one row to a function of a batch, by the library or by the oracle.
TRANSFORMS = {
    "vmap": (vmap, lambda g, xs: loop(g, xs)),
    "vmap(grad)": (lambda g: vmap(grad(g)), lambda g, xs: loop(lambda x: plain_grad(g, x), xs)),
    "grad(vmap)": (
        lambda g: grad(lambda xs: vmap(g)(xs).sum()),
        lambda g, xs: loop(lambda x: plain_grad(g, x), xs),
    ),
    "jvp": (
        lambda g: lambda xs: jvp(g, (xs[0],), (xs[1],))[1],
        lambda g, xs: plain_grad(g, xs[0]) @ xs[1],
    ),
    "hessian": (
        lambda g: lambda xs: hessian(g)(xs[0]),
        lambda g, xs: torch.autograd.functional.hessian(g, xs[0]),
    ),
    "functionalize": (lambda g: lambda xs: functionalize(g)(xs[0]), lambda g, xs: g(xs[0])),
    "jit": (
        lambda g: layerstack.jit(vmap(grad(g))),
        lambda g, xs: loop(lambda x: plain_grad(g, x), xs),
    ),
}
CONTEXTS = {
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "no inference_mode": lambda: torch.inference_mode(False),
    "autocast": lambda: torch.autocast(W.device.type),
    "profiler": lambda: torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]),
    "flop counter": lambda: FlopCounterMode(display=False),
    "device": lambda: torch.device(torch.get_default_device()),
    "anomaly mode": torch.autograd.detect_anomaly,
}
transforms = pytest.mark.parametrize("name", TRANSFORMS)
pytestmark = pytest.mark.filterwarnings("ignore:Anomaly Detection", "ignore:.*Profiler clears")


@transforms
@pytest.mark.parametrize("context", CONTEXTS)
def test_inside_a_context(name, context):
    (ours, oracle), xs = TRANSFORMS[name], rand(4, 3)
    want = oracle(f, xs)
    with CONTEXTS[context]():
        got = ours(f)(xs)
    assert_close(got, want)


@transforms
@pytest.mark.parametrize("context", CONTEXTS)
def test_around_a_context(name, context):
    def g(x):
        inner = x.detach() if context == "inference_mode" else x
        with CONTEXTS[context]():
            y = f(inner)
        return y.clone() * x.sum()

    (ours, oracle), xs = TRANSFORMS[name], rand(4, 3)
    assert_close(ours(g)(xs), oracle(g, xs))


def test_the_flop_counter_sees_the_whole_batch():
    with FlopCounterMode(display=False) as counter:
        vmap(lambda x: x @ W.to(x.device))(rand(5, 4, 3))
    assert counter.get_total_flops() == 2 * 5 * 4 * 3 * 3


@transforms
def test_meta_tensors_get_the_right_shapes(name):
    (ours, oracle), xs = TRANSFORMS[name], rand(4, 3)
    got = ours(f)(xs.to("meta"))
    assert (got.device.type, got.shape) == ("meta", oracle(f, xs).shape)


@transforms
def test_fake_tensors_get_the_right_shapes(name):
    (ours, oracle), xs = TRANSFORMS[name], rand(4, 3)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        got = ours(f)(mode.from_tensor(xs))
    assert (type(got), got.shape) == (FakeTensor, oracle(f, xs).shape)


def test_a_fake_mode_inside_a_transform_can_work_out_a_shape():
    def g(x):
        with FakeTensorMode():
            size = torch.ones(2, 5).flatten().shape[0]
        return (x * size).sum()

    assert_close(vmap(grad(g))(rand(4, 3)), torch.full((4, 3), 10.0, dtype=torch.float64))


@transforms
@pytest.mark.parametrize("mode", ["real", "symbolic"])
def test_make_fx_traces_a_transform(name, mode):
    (ours, oracle), xs = TRANSFORMS[name], rand(4, 3)
    graph = make_fx(lambda xs: ours(f)(xs), tracing_mode=mode, _allow_non_fake_inputs=True)(xs + 1)
    assert_close(graph(xs), oracle(f, xs))


def test_make_fx_traces_the_gradient_of_a_scan_on_real_tensors():
    def product(x):
        return layerstack.scan(lambda carry, item: (carry * item, carry), x[0], x[1:])[0]

    xs = rand(4, 3)
    graph = make_fx(lambda xs: vmap(grad(product))(xs))(xs + 1)
    assert_close(graph(xs), xs.prod(1, keepdim=True) / xs)


def test_control_flow_runs_on_fake_tensors():
    def g(x):
        (y,) = layerstack.while_loop(lambda y: y.sum() < 3, lambda y: (y + 1,), (x,))
        return layerstack.cond(y[0] > 0, torch.sum, torch.mean, (y,))

    with FakeTensorMode():
        assert vmap(g)(torch.ones(4, 3)).shape == (4,)


def test_torch_export_traces_tensors_made_inside_a_transform():
    def g(x):
        scale = torch.ones(3, dtype=x.dtype)
        scale[0] = x[1]
        return (scale * x.sin()).sum()

    class Forces(nn.Module):
        def forward(self, xs):
            return vmap(grad(g))(xs)

    xs = rand(4, 3)
    assert_close(
        torch.export.export(Forces(), (xs + 1,)).module()(xs), loop(lambda x: plain_grad(g, x), xs)
    )


@transforms
def test_a_transform_runs_inside_torch_compile(name):
    (ours, oracle), xs = TRANSFORMS[name], rand(4, 3)
    torch.compiler.reset()
    compiled = torch.compile(lambda xs: ours(f)(xs.cos()) * 2, backend="aot_eager")
    for batch in (xs, xs + 1):
        assert_close(compiled(batch), 2 * oracle(f, batch.cos()))


@transforms
def test_a_compiled_function_runs_inside_a_transform(name):
    (ours, oracle), xs = TRANSFORMS[name], rand(4, 3)
    torch.compiler.reset()
    compiled = torch.compile(f, backend="aot_eager")
    compiled(xs[0])
    assert_close(ours(compiled)(xs), oracle(f, xs))


@transforms
@pytest.mark.parametrize("inner", ["vmap", "grad", "functionalize", "jvp"])
def test_torch_func_inside_gives_the_right_value_or_a_clear_error(name, inner):
    theirs, plain = {
        "vmap": (lambda x: torch.vmap(f)(x[None])[0], f),
        "grad": (lambda x: torch.func.grad(lambda a: a * f(x))(x[0]), f),
        "functionalize": (torch.func.functionalize(f), f),
        "jvp": (lambda x: torch.func.jvp(lambda a: a * f(x), (x[0],), (x.new_ones(()),))[1], f),
    }[inner]
    (ours, oracle), xs = TRANSFORMS[name], rand(4, 3)
    refusal = contextlib.nullcontext()
    if inner == "jvp" and name in ("jvp", "hessian"):
        refusal = pytest.raises(RuntimeError, match="Nested forward mode AD is not supported")
    with refusal:
        assert_close(ours(theirs)(xs), oracle(plain, xs))


@transforms
@pytest.mark.parametrize("outer", [torch.vmap, torch.func.jacrev, torch.func.jacfwd])
def test_torch_func_around(name, outer):
    xs, ours = rand(2, 4, 3) if outer is torch.vmap else rand(4, 3), TRANSFORMS[name][0](f)
    assert_close(outer(ours)(xs), getattr(layerstack, outer.__name__)(ours)(xs))


@pytest.fixture
def one_rank():
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    yield
    torch.distributed.destroy_process_group()


class Force(nn.Module):
    def __init__(self, slope):
        super().__init__()
        self.energy, self.slope = nn.Linear(3, 2, device="cpu").double(), slope

    def forward(self, xs):
        return self.slope(lambda x: self.energy(x).sin().sum(), xs)


def test_ddp_trains_a_module_that_uses_transforms(one_rank):
    ours = Force(lambda g, xs: vmap(grad(g))(xs))
    plain = Force(lambda g, xs: loop(lambda x: plain_grad(g, x, create_graph=True), xs))
    plain.load_state_dict(ours.state_dict())
    parallel, xs = nn.parallel.DistributedDataParallel(ours), rand(4, 3).cpu()
    for net in (parallel, parallel, plain, plain):
        net(xs).square().sum().backward()
    assert_close(ours.energy.weight.grad, plain.energy.weight.grad)


def test_per_sample_gradients_of_a_ddp_module(one_rank):
    net, xs = nn.Linear(3, 1, device="cpu").double(), rand(4, 3).cpu()
    parallel = nn.parallel.DistributedDataParallel(net)
    params = {name: p.detach() for name, p in parallel.named_parameters()}
    per_sample = vmap(grad(lambda p, x: functional_call(parallel, p, x).sum()), (None, 0))
    for _ in range(2):
        assert_close(per_sample(params, xs)["module.weight"], xs[:, None])
    parallel(xs).sum().backward()
    assert_close(net.weight.grad, xs.sum(0, keepdim=True))


@pytest.mark.slow
def test_vmap_maps_the_backward_of_compiled_code():
    def g(x):
        return x.sin() * x.sum()

    x = rand(3).requires_grad_()
    y = torch.compile(g, backend="aot_eager")(x)
    rows = vmap(lambda v: torch.autograd.grad(y, x, v, retain_graph=True)[0])
    with pytest.warns(layerstack.LoopWarning):
        got = rows(torch.eye(3, dtype=x.dtype))
    assert_close(got, torch.autograd.functional.jacobian(g, x))
