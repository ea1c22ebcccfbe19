"""What can be traced, and what the graph looks like."""

import collections
import copy
import dataclasses
import gc
import pickle
import threading
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils import _pytree as pytree

import layerstack
from layerstack import functional_call, functionalize, grad, hessian, jacfwd, jacrev, jit, jvp, vmap
from tests.oracles import loop, peak_bytes, plain_grad, rand
from tests.tracing.counting import Counted, pure_jit, replayed


def energy(x):
    return (x.sin() * x.roll(1)).sum() + x.square().mean()


def edits_a_copy(x):
    y = x.clone()
    row = y[0]
    y.t()[1:].mul_(3)
    y.diagonal().add_(row.sum())
    z = torch.zeros(3, 3, dtype=x.dtype)
    z[1] = row.exp()
    z.t_()
    torch.add(z, y, out=z)
    return z, row


PROGRAMS = {
    "several results": lambda x: (*torch.sort(x), *x.unbind(), torch.linalg.eigh(x @ x.T)[0]),
    "writes and views": edits_a_copy,
    "keywords": lambda x: torch.sub(x, x.T, alpha=2).sum(dim=0, keepdim=True, dtype=torch.float32),
    "indexing": lambda x: x[torch.tensor([2, 0]), None, 1:] + x[..., 0:1].sum(),
    "complex": lambda x: (torch.fft.fft(x).conj() * torch.fft.fft(x.T)).imag,
    "empty": lambda x: (x[:0].sum(0), x[:, :0] * 2),
    "foreach": lambda x: torch._foreach_mul([x, x.T], 2.0),
    "grad": grad(energy),
    "vmap of grad": vmap(grad(energy)),
    "jvp": lambda x: jvp(energy, (x,), (x.cos(),)),
    "jacrev": jacrev(lambda x: x.cumsum(0).tanh()),
    "jacfwd": jacfwd(lambda x: x.softmax(0)),
    "hessian": hessian(energy),
    "functionalize": functionalize(edits_a_copy),
    "torch.func inside": torch.func.vmap(torch.func.grad(energy)),
    "torch.func forward": torch.func.jacfwd(energy),
    "chunks": vmap(energy, chunk_size=2),
    "plain autograd": lambda x: plain_grad(lambda x: (x.exp() * x).sum(), x),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_replay_gives_what_the_function_gives(name):
    x = rand(3, 3)
    assert_close(replayed(PROGRAMS[name], x), PROGRAMS[name](x), check_stride=False)


def test_per_sample_gradients_of_a_module_equal_a_loop():
    model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.GroupNorm(2, 4), nn.ReLU(True), nn.Linear(3, 2))
    params = {name: p.detach().double() for name, p in model.named_parameters()}
    xs = rand(5, 1, 2, 5)

    def loss(params, x):
        return functional_call(model, params, (x,)).square().sum()

    def one(x):
        leaves = {name: p.clone().requires_grad_() for name, p in params.items()}
        return dict(
            zip(leaves, torch.autograd.grad(loss(leaves, x), [*leaves.values()]), strict=True)
        )

    assert_close(replayed(vmap(grad(loss), in_dims=(None, 0)), params, xs), loop(one, xs))


@dataclasses.dataclass
class Batch:
    x: torch.Tensor
    scale: float


class Pair:
    def __init__(self, first, second):
        self.first, self.second = first, second


pytree.register_pytree_node(Pair, lambda p: ((p.first, p.second), None), lambda xs, _: Pair(*xs))
Named = collections.namedtuple("Named", "total label")


def test_containers_of_any_registered_type_go_in_and_out():
    def f(batch, *, extra):
        total = batch.x * batch.scale + extra["pair"].first - extra["pair"].second[0]
        return {"named": Named(total, "sum"), "pair": Pair(total * 2, None)}

    counted = Counted(f)
    for _ in range(2):
        a, b, c = rand(3), rand(3), rand(3)
        got = counted(Batch(a, 2.0), extra=collections.OrderedDict(pair=Pair(b, [c])))
        assert type(got["named"]) is Named and got["named"].label == "sum"
        assert_close(got["pair"].first, (a * 2 + b - c) * 2)
    assert counted.runs == 1


def test_jit_is_a_decorator_of_functions_and_methods():
    class Scaled(nn.Module):
        def __init__(self, scale):
            super().__init__()
            self.scale = scale

        @jit
        def forward(self, x):
            return x * self.scale

    @jit(backend="replay")
    def double(x):
        """Twice."""
        return x * 2

    x = rand(3)
    for scale in (2, 3, 2):
        assert_close(Scaled(scale)(x), x * scale)
    assert_close(Scaled(4).forward.graph(x)(x), x * 4)
    assert (double.__name__, double.__doc__) == ("double", "Twice.")


def test_a_jitted_function_can_be_copied_and_pickled():
    fast, x = pure_jit(energy), rand(3)
    fast(x)
    for other in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        assert_close(other(x), energy(x))


def test_bad_arguments_are_refused():
    with pytest.raises(layerstack.TransformError, match="'replay', 'inductor'"):
        jit(energy, backend="xla")
    with pytest.raises(TypeError, match="not a function"):
        jit("inductor")


def test_the_graph_is_a_module_of_flat_ops_with_source_lines():
    weight = rand(3)

    def loss(x):
        return (x * weight).sin().sum()

    module = jit(lambda batch: {"g": vmap(grad(loss))(batch["x"])}).graph({"x": rand(4, 3)})
    x = rand(4, 3)
    assert isinstance(module, torch.fx.GraphModule)
    assert_close(module({"x": x}), {"g": (x * weight).cos() * weight})
    calls = [node for node in module.graph.nodes if node.op == "call_function"]
    assert all(isinstance(node.target, torch._ops.OpOverload) for node in calls)
    assert all(__file__ in node.stack_trace for node in module.graph.nodes)
    assert "return (x * weight).sin().sum()" in calls[0].stack_trace


def test_asking_for_the_graph_neither_writes_nor_draws():
    generator = torch.Generator(torch.get_default_device()).manual_seed(1)
    x, state = torch.ones(3), generator.get_state()
    module = jit(lambda x: x.add_(torch.rand(3, generator=generator))).graph(x)
    assert_close(x, torch.ones(3))
    assert torch.equal(generator.get_state(), state)
    module(x)
    assert_close(x, 1 + torch.rand(3, generator=generator.set_state(state)))


@pytest.mark.parametrize("writes", [False, True])
def test_an_error_in_a_replay_names_the_line(writes):
    def f(x, log):
        if writes:
            log.add_(1)
        return torch.linalg.cholesky(x)

    fast = pure_jit(f)
    fast(torch.eye(2), log := torch.zeros(()))
    with pytest.raises(torch.linalg.LinAlgError, match=r"return torch.linalg.cholesky\(x\)"):
        fast(-torch.eye(2), log)
    assert log == 2 * writes


@pytest.mark.filterwarnings("ignore:jit ran")
@pytest.mark.parametrize("signs", [(1, -1, 1), (-1, 1, -1)])
def test_the_functions_own_handler_catches_errors(signs):
    def f(x):
        try:
            return torch.linalg.cholesky(x)
        except torch.linalg.LinAlgError:
            return x * 5

    fast = pure_jit(f)
    for sign in signs:
        assert_close(fast(4.0 * sign * torch.eye(2)), f(4.0 * sign * torch.eye(2)))


def test_a_replay_that_fails_where_the_function_does_not_is_reported(monkeypatch):
    def broken(x):
        raise RuntimeError("a fault of the back end")

    def wave(x):
        return x.sin()

    fast, x = pure_jit(wave), rand(3)
    with monkeypatch.context() as patch:
        patch.setattr("layerstack.tracing.replay.binding_for", lambda *_: broken)
        fast(x)
    named = r"(?s)jit ran .*wave.*a fault of the back end.*return x.sin\(\)"
    with pytest.warns(layerstack.RetraceWarning, match=named):
        assert_close(fast(x), x.sin())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_close([fast(x), fast(-x)], [x.sin(), -x.sin()])


def test_an_error_while_tracing_leaves_nothing_behind():
    fast = pure_jit(lambda x, n: x.view(n))
    with pytest.raises(RuntimeError, match="invalid for input"):
        fast(rand(3), 2)
    assert not nn.modules.module._global_forward_pre_hooks
    assert fast(rand(3), 3).shape == (3,)


def test_a_replay_frees_intermediates_early():
    def f(x):
        for _ in range(20):
            x = x.cumsum(0) / 100
        return x

    fast, x = pure_jit(f), torch.ones(100_000, device="cpu")
    fast(x)
    assert peak_bytes(lambda: fast(x)) < 3 * x.nbytes


def test_a_trace_keeps_no_tensor_alive():
    model, x = nn.Linear(3, 3), torch.randn(3)
    weight, argument = weakref.ref(model.weight), weakref.ref(x)
    fast = pure_jit(model)
    gc.disable()
    try:
        fast(x)
        model.weight, x = nn.Parameter(torch.eye(3)), None
        assert weight() is None and argument() is None
    finally:
        gc.enable()


def test_threads_can_share_a_jitted_function():
    fast, results = pure_jit(grad(energy)), {}
    xs = [rand(2 + i % 2) for i in range(4)]

    def work(i):
        results[i] = [fast(xs[i]) for _ in range(5)]

    threads = [threading.Thread(target=work, args=(i,)) for i in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_close(results, {i: [plain_grad(energy, x)] * 5 for i, x in enumerate(xs)})


def test_a_bound_method_keeps_its_name_and_docstring():
    class Model:
        @jit
        def double(self, x):
            """Twice."""

    assert (Model().double.__name__, Model().double.__doc__) == ("double", "Twice.")
