"""Draws, writes, and what a function does besides returning tensors."""

import copy
import ctypes
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from layerstack import RetraceWarning, UnsupportedError, functional_call, grad, jit, vmap
from tests.oracles import peak_bytes, rand
from tests.tracing.counting import Counted, pure_jit, replayed, segment_jit


def forked(x):
    with torch.random.fork_rng():
        first = torch.rand_like(x)
    return first + 2 * torch.rand_like(x)


DRAWS = {
    "factory": lambda x: x + torch.randn(3) - torch.randn(3),
    "dropout": lambda x: nn.functional.dropout(x, 0.5),
    "in place": lambda x: torch.empty(3).normal_() * x,
    "unused": lambda x: (torch.rand(5), x + torch.rand(3))[1],
    "different lanes": vmap(lambda x: x + torch.rand(()), randomness="different"),
    "same in chunks": vmap(lambda x: x + torch.rand(()), randomness="same", chunk_size=2),
    "forked": forked,
    "checkpointed": grad(
        lambda x: checkpoint(lambda x: (x * torch.rand(3)).sin(), x, use_reentrant=False).sum()
    ),
}


@pytest.mark.parametrize("name", DRAWS)
@pytest.mark.filterwarnings("ignore::layerstack.RetraceWarning")
def test_each_call_draws_what_the_function_would(name):
    def calls(f):
        torch.manual_seed(1)
        return [f(x) for _ in range(4)], torch.rand(1)

    counted, x = Counted(DRAWS[name]), rand(3)
    assert_close([calls(counted), calls(segment_jit(DRAWS[name]))], 2 * [calls(DRAWS[name])])
    assert counted.runs == 1


def test_writes_to_arguments_happen_and_are_seen_by_autograd():
    def f(x, state):
        x[0].mul_(2)
        state["total"] += x.sum()
        return x

    x, total = rand(2, 2), torch.zeros((), dtype=torch.float64)
    want = x * torch.tensor([[2], [1]])
    assert replayed(f, x, {"total": total}) is x
    assert_close((x, total), (want, want.sum()))
    assert x._version == 1


def test_running_statistics_are_updated():
    model = nn.BatchNorm1d(3)
    twin, counted = copy.deepcopy(model), Counted(model)
    for _ in range(3):
        x = torch.randn(5, 3)
        assert_close(counted(x), twin(x))
    assert_close(model.state_dict(), twin.state_dict())
    assert counted.runs == 1


def test_a_literal_can_be_written():
    x = rand(2)
    assert_close(
        replayed(lambda x: torch.tensor([1.0, 2.0]).double().add_(x), x), x + torch.tensor([1, 2])
    )


def test_results_share_memory_with_nothing_that_they_should_not():
    def f(x):
        return (
            torch.tensor([1.0, 2.0]),
            torch.zeros(2),
            torch.zeros(2),
            x * 1,
            x.clone(),
            x.sin(),
            x.sin(),
        )

    fast, x = pure_jit(f), torch.randn(2)
    results = [y for _ in range(3) for y in fast(x)]
    assert len({y.data_ptr() for y in (x, *results)}) == len(results) + 1
    for y in results:
        y.add_(1)
    assert_close(fast(x), f(x))


@pytest.mark.parametrize(
    "keep", [lambda y: y, lambda y: y[1:], torch.Tensor.numpy, torch.Tensor.untyped_storage]
)
def test_a_large_result_is_never_overwritten_while_anything_refers_to_it(keep):
    fast, ones = pure_jit(torch.outer), torch.ones(1024, device="cpu")
    kept = []
    for n in range(8):
        result = fast(ones * n, ones)
        assert (result == n).all() and result._version == 0
        if n % 2:
            kept.append((n, keep(result)))
        del result
    for n, held in kept:
        is_storage = isinstance(held, torch.UntypedStorage)
        assert ((ones.new().set_(held) if is_storage else held) == n).all()


def test_a_large_result_takes_the_memory_of_a_dropped_one():
    fast, x = pure_jit(torch.outer), torch.ones(1024, device="cpu")
    fast(x, x), fast(x, x)
    assert peak_bytes(lambda: fast(x, x)[0] + 1) < 100 * x.nbytes


def test_results_that_are_views_stay_views():
    x = rand(2, 3)
    row, same, y, column = replayed(lambda x: (x[1], x.t().t(), (y := x.sin()), y[:, 0]), x)
    row.zero_()
    column.zero_()
    assert same is not x and same.data_ptr() == x.data_ptr()
    assert not x[1].any() and not y[:, 0].any()


def test_state_that_is_made_on_the_first_call_is_then_captured():
    class Total:
        total = None

        def add(self, x):
            if self.total is None:
                self.total = torch.zeros_like(x)
            return self.total.add_(x).clone()

    fast, x = segment_jit(Total().add), rand(2)
    assert_close([fast(x) for _ in range(6)], [x * n for n in range(1, 7)])


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x):
        self.count = self.count + 1
        return x * self.count


def stores():
    log = []
    return lambda x: (log.append(y := x * 2), y)[1], lambda: log


def rebinds():
    model = Counter()
    return model, lambda: model.count


def trains():
    model = nn.Linear(2, 2).double()
    optimiser = torch.optim.Adam(model.parameters())

    def step(x):
        optimiser.zero_grad()
        model(x).square().sum().backward()
        optimiser.step()
        return x

    return step, model.state_dict


def accumulates():
    weight = rand(2).requires_grad_()
    return lambda x: (weight * x).sum().backward(), lambda: weight.grad


def hooks():
    weight = rand(2).requires_grad_()

    def f(x):
        (y := weight * x).register_hook(lambda g: g * 3)
        return y

    return f, lambda: None


def stateless(f):
    return lambda: (f, lambda: None)


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (stores, None),
        (rebinds, None),
        (trains, r"\.grad"),
        (accumulates, "backward"),
        (hooks, "hook"),
        (stateless(lambda x: x * float(np.sin(x.cpu().numpy()).sum())), r"numpy\(\)"),
        (stateless(lambda x: x.cpu() + torch.from_numpy(np.random.rand(2))), "NumPy"),
        (stateless(lambda x: x + (torch.manual_seed(7) and torch.rand(2))), "seeds"),
        (stateless(lambda x: torch.rand(2, generator=torch.Generator(x.device))), "generator"),
        (
            stateless(
                lambda x: (
                    x.cpu() + torch.frombuffer(bytearray(np.random.bytes(2)), dtype=torch.uint8)
                )
            ),
            "no op",
        ),
        (stateless(lambda x: x.diag().to_sparse().mul_(2) @ x[:, None]), "sparse"),
        (stateless(lambda x: x.unsqueeze_(0) * 2), "reshapes an argument"),
    ],
)
def test_what_a_whole_trace_cannot_repeat_runs_and_is_named(build, reason):
    def run(wrap):
        torch.manual_seed(0)
        np.random.seed(0)
        f, state = build()
        f, xs = wrap(f), [rand(2) for _ in range(6)]
        torch.manual_seed(0)
        return [f(x) for x in xs], xs, state()

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RetraceWarning)
        assert_close(run(segment_jit), run(lambda f: f))
    if reason is None:  # It has an effect in Python, and so is not pure.
        return
    with pytest.warns(RetraceWarning, match=reason) as caught:
        got = run(pure_jit)
    assert_close(got, run(lambda f: f))
    assert len(caught) == 1
    with pytest.raises(UnsupportedError, match=reason):
        jit(build()[0]).graph(rand(2))


@pytest.mark.filterwarnings("ignore::layerstack.RetraceWarning")
def test_changes_to_the_callers_containers_happen():
    model = Counter()

    def f(state, log, x):
        log.append(len(log))
        return functional_call(model, state, x)

    fast, state, log = segment_jit(f), {"count": torch.zeros(())}, []
    assert_close(
        [fast(state, log, torch.ones(())) for _ in range(3)], list(torch.tensor([1.0, 2, 3]))
    )
    assert state["count"] == 3 and log == [0, 1, 2]


@pytest.mark.filterwarnings("ignore::layerstack.RetraceWarning")
def test_an_object_that_holds_tensors_is_made_afresh():
    fast = pure_jit(lambda x: torch.distributions.Normal(x * 2, 1.0))
    for x in rand(3, 2):
        assert_close(fast(x).mean, x * 2)


def test_a_pure_functions_python_runs_only_while_tracing(capsys):
    fast = pure_jit(lambda x: (print("traced"), x * 2)[1])
    fast(rand(2)), fast(rand(2))
    assert capsys.readouterr().out == "traced\n"


@pytest.mark.filterwarnings("ignore::layerstack.RetraceWarning")
@pytest.mark.parametrize(
    ("dtype", "ctype"), [(torch.float64, ctypes.c_double), (torch.float32, ctypes.c_float)]
)
def test_memory_that_native_code_fills_is_never_replayed_uninitialised(dtype, ctype):
    def f(x):
        out = torch.empty(2, dtype=dtype, device="cpu")
        with torch._C.DisableTorchFunction():  # As a compiled extension would.
            (ctype * 2).from_address(out.data_ptr())[:] = [3.0, 4.0]
        return x * out.to(x)

    for jitted in (segment_jit(f), pure_jit(f)):
        for x in rand(4, 2):
            assert_close(jitted(x), x * x.new_tensor([3, 4]))
    with pytest.raises(UnsupportedError, match="no op has written"):
        jitted.graph(rand(2))
