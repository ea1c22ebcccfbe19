"""A transform that replays with no `jit` can be told from the layers only by the clock."""

import contextlib
import enum
import functools
import gc
import os
import subprocess
import sys
import threading
import warnings
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as nnf
from torch.utils._python_dispatch import TorchDispatchMode

import layerstack as ls
from layerstack import grad, hessian, jacfwd, jacrev, jvp, replay_stats, set_replay, vmap
from layerstack.core.replay_switch import SWITCH
from tests.tracing.counting import fingerprint, forget_steps, replaying_at_once


@pytest.fixture(autouse=True)
def default_settings(monkeypatch):
    forget_steps()
    monkeypatch.setattr(SWITCH, "is_eager", False)
    vmap(torch.neg)(torch.ones(1))  # The very first transform only installs the rest.
    with set_replay(True):
        yield


def counts(run):
    """Return the replays and the misses of `run()`."""
    before = replay_stats()
    run()
    after = replay_stats()
    return after.replays - before.replays, after.misses - before.misses


def indistinguishable(step, calls=5):
    """Compare what `step(i)` gives, draws, warns and raises. Return how often it was replayed."""

    def observe():
        torch.manual_seed(0)
        seen = []
        for i in range(calls):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                try:
                    result = fingerprint(step(i))
                except Exception as error:
                    result = type(error), str(error)
            seen.append((result, [str(w.message) for w in caught], torch.rand(1).item()))
        return seen

    with set_replay(False):
        wanted = observe()
    with replaying_at_once():
        before, got = replay_stats().replays, observe()
    assert got == wanted
    return replay_stats().replays - before


def energy(x):
    return (x.sin() * x.roll(1)).sum()


OPS = {
    "sin": torch.sin,
    "times one": lambda x: x * 1,
    "plus zero": lambda x: x + 0,
    "times zero": lambda x: x * 0 - x.flip(0),
    "a sum of products": lambda x: x + 0.3 * x * x.exp(),
    "a quotient": lambda x: 2 / (x.square() + 1) / 3,
    "a power": lambda x: (x.abs() + 1) ** 1.5,
    "a square": lambda x: (1 - x) ** 2,
    "a product of matrices": lambda x: (x[:, None] @ x[None] @ x).tanh(),
    "views": lambda x: x.view(2, 2).T[None].expand(2, 2, 2)[1].reshape(4),
    "a copy": lambda x: x.clone().mul_(x.detach()),
    "parts": lambda x: torch.stack([x[0], -x[1], x[2] * x[0], torch.zeros_like(x[3])]),
    "a constant": lambda x: x * torch.arange(4) + torch.ones(4, dtype=x.dtype),
    "softmax": lambda x: x.softmax(0) + x.logsumexp(0),
    "a norm": lambda x: nnf.layer_norm(x, (4,)) * x.norm(),
    "dropout": lambda x: nnf.dropout(x, 0.5),
    "a root of zero": lambda x: x.relu().sqrt(),
    "twice": lambda x: x.cos() * x.cos(),
}
TOWERS = {
    "vmap": lambda f: vmap(f, randomness="different"),
    "chunks": lambda f: vmap(f, randomness="same", chunk_size=2),
    "vmap of grad": lambda f: vmap(grad(lambda x: f(x).sum()), randomness="different"),
    "grad of vmap": lambda f: ls.grad_and_value(lambda x: vmap(f, 0, 1, "same")(x).square().sum()),
    "jacrev": lambda f: jacrev(lambda x: f(x[0])),
    "jacfwd": lambda f: jacfwd(lambda x: f(x[1]), randomness="same"),
    "jvp": lambda f: lambda x: jvp(f, (x[0],), (x[1],)),
    "jvp of grad": lambda f: lambda x: jvp(grad(lambda x: f(x).prod()), (x[0],), (x[2],)),
}


@pytest.mark.parametrize("tower", TOWERS)
@settings(max_examples=12)
@given(
    names=st.lists(st.sampled_from(sorted(OPS)), min_size=1, max_size=3),
    dtype=st.sampled_from([torch.float32, torch.float64, torch.bfloat16]),
    is_tracked=st.booleans(),
)
def test_a_replay_gives_the_same_bits_strides_aliases_and_gradients(
    tower, names, dtype, is_tracked
):
    def f(x):
        for name in names:
            x = OPS[name](x)
        return x

    def step(i):
        x = torch.randn(3, 4).to(dtype)
        x[0, :2] = torch.tensor([-0.0, float("inf") if i == 2 else 0.0])
        results = torch.utils._pytree.tree_leaves(program(x.requires_grad_(is_tracked)))
        ends = [y.sum() for y in results if y.requires_grad]
        return x, results, ends and torch.autograd.grad(sum(ends), x)

    program = TOWERS[tower](f)
    assert indistinguishable(step, calls=3) or (tower == "chunks" and "dropout" in names)


def test_the_first_calls_run_under_the_layers_and_the_later_ones_replay():
    def calls(count):
        return counts(lambda: [vmap(grad(lambda x: energy(x)))(xs) for _ in range(count)])

    xs = torch.randn(3, 4)
    assert [calls(8), calls(1), calls(10)] == [(0, 0), (0, 1), (10, 0)]


def test_sizes_that_never_come_again_are_never_recorded():
    assert counts(lambda: [grad(energy)(torch.randn(n)) for n in range(2, 60)]) == (0, 0)


@pytest.mark.filterwarnings("error")
def test_a_call_that_keeps_missing_is_rarely_tried_and_gives_no_warning():
    f, x = vmap(nnf.leaky_relu, (0, None)), torch.randn(2, 2)
    assert counts(lambda: [f(x, i / 7) for i in range(1000)]) == (0, 5)


@pytest.mark.parametrize("name", ["mul", "rsub", "div", "pow", "lerp"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_number_that_changes_keeps_the_bits(name, dtype):
    def f(x, n):
        return (x.lerp(x.flip(0), n) if name == "lerp" else getattr(torch, name)(x.abs(), n)).sum()

    xs = torch.randn(64).to(dtype)
    replays = indistinguishable(lambda i: grad(f)(xs, [0.7, 1.3, 2.0, 0.5, 3.0][i]))
    assert bool(replays) == (dtype is torch.float32 and name in ("mul", "rsub", "div"))


def late(feature):
    """Make a step whose function uses a feature only once it has been replayed."""

    def step(i):
        seen = []
        result = vmap(grad(lambda x: energy(feature(x * 2, seen) if i >= 3 else x * 2)))(xs)
        return result, [repr(each) for each in seen]

    xs = torch.randn(3, 4)
    return step


def hooked(x, seen):
    x.register_hook(lambda g: seen.append(g) or g * 2)
    return x


def caught(x, seen):
    try:
        return x[torch.tensor([9])]
    except IndexError as error:
        seen.append(error)
        return x


FEATURES = {
    "a print": lambda x, seen: seen.append(str(x)) or x,
    "the stack": lambda x, seen: seen.extend((y.key, y.level) for y in ls.current_stack()) or x,
    "a stored tensor": lambda x, seen: seen.append(x) or x,
    "a stored constant": lambda x, seen: seen.append(torch.ones(2) * 3) or x,
    "a hook": hooked,
    "a caught error": caught,
    "an error": lambda x, seen: x @ torch.ones(3),
    "a refusal": lambda x, seen: x * x[0].item(),
    "a warning": lambda x, seen: nnf.softmax(x),
    "an impure loop": lambda x, seen: ls.scan(
        lambda c, _: (c * (seen.append(1) or len(seen)), None), x, None, length=40
    )[0],
    "a branch": lambda x, seen: ls.cond(x[0] > 0, lambda: seen.append(1) or x, x.cos),
    "a composite that heeds modes": lambda x, seen: (
        x * torch.linalg.svdvals(torch.outer(x, x + 1).detach())
    ),
}


@pytest.mark.parametrize("name", FEATURES)
def test_what_a_replay_cannot_do_is_done_as_by_the_layers(name):
    assert indistinguishable(late(FEATURES[name]), calls=6) >= 2


def with_views(x):
    y = x * 2
    return y.sum(), (y, y[1:])


@pytest.mark.parametrize("wrap", [lambda f: f, ls.jit], ids=["plain", "jit"])
def test_results_that_share_memory_are_views_to_autograd(wrap):
    def step(i):
        w, (y, view) = torch.ones(3, requires_grad=True), f(torch.tensor([1.0, 2.0, 3.0]))[1]
        y.mul_(w)
        (gradient,) = torch.autograd.grad(y.sum() + view.sum(), w)
        assert gradient.tolist() == [2, 8, 12]

    f = wrap(grad(with_views, has_aux=True))
    with replaying_at_once():
        assert counts(lambda: [step(i) for i in range(3)])[0] == 2


def flushed(x):
    try:
        torch.set_flush_denormal(True)
        return x * 1e-39
    finally:
        torch.set_flush_denormal(False)


UNHEARD = {
    "the type of a constant": lambda x: x * (2 if type(torch.ones(3) * 2) is torch.Tensor else 1),
    "inference mode": torch.inference_mode()(lambda x: x * 2),
    "flushing denormals": flushed,
}


@pytest.mark.parametrize("name", UNHEARD)
def test_what_makes_no_call_to_torch_is_heeded_too(name):
    replays = indistinguishable(lambda i: vmap(UNHEARD[name])(torch.randn(2, 3)))
    assert replays == (4 if name == "flushing denormals" else 0)


def test_a_second_derivative_and_a_module_are_replayed():
    model = nn.Sequential(nn.Linear(4, 5), nn.GELU(), nn.Linear(5, 1))
    f = vmap(hessian(lambda x: model(x).sum()))
    assert indistinguishable(lambda i: f(torch.randn(3, 4))) == 4


def test_native_code_that_only_reads_a_tensor_keeps_a_call_under_the_layers():
    native = pytest.importorskip("markupsafe._speedups")  # Any extension will do.
    f = vmap(lambda x: x * len(native._escape_inner("<")))
    assert indistinguishable(lambda i: f(torch.randn(3))) == 0


class Passing(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def debugger():
    before = sys.gettrace()
    sys.settrace(lambda *_: None)
    try:
        yield
    finally:
        sys.settrace(before)


WATCHERS = {
    "a debugger": debugger,
    "anomaly mode": lambda: torch.autograd.set_detect_anomaly(True),
    "the profiler": torch.profiler.profile,
    "a mode": Passing,
    "a function mode": torch.overrides.BaseTorchFunctionMode,
    "the switch": lambda: set_replay(False),
}


@pytest.mark.parametrize("name", [*WATCHERS, "explain", "check"])
def test_it_stands_aside(name):
    f, xs = vmap(grad(energy)), torch.randn(3, 4)
    with replaying_at_once():
        assert counts(lambda: [f(xs), f(xs)])[0] == 1
        with WATCHERS.get(name, contextlib.nullcontext)():
            watched = f if name in WATCHERS else getattr(ls, name)(f)
            assert counts(lambda: [watched(xs) for _ in range(3)])[0] == 0


def test_no_tensor_is_kept_between_calls():
    f, kept = vmap(lambda x, w: (x @ w).tanh(), (0, None)), []
    gc.disable()
    try:
        with replaying_at_once():
            for _ in range(4):
                tensors = [torch.randn(1100, 4), torch.randn(4, 1100)]
                tensors.append(f(*tensors))
                kept += [weakref.ref(x.untyped_storage()) for x in tensors]
                del tensors
                assert [reference() for reference in kept] == [None] * len(kept)
    finally:
        gc.enable()


def test_set_replay_is_a_function_a_context_manager_and_a_decorator():
    def in_thread(fn):
        seen = []
        thread = threading.Thread(target=lambda: seen.append(fn()))
        thread.start()
        thread.join()
        return seen[0]

    def is_on():
        return SWITCH.is_on

    before = in_thread(is_on)
    try:
        in_thread(lambda: set_replay(False))
        assert (in_thread(is_on), is_on()) == (False, True)  # This thread is in a block.
        assert in_thread(set_replay(True)(is_on)) and not in_thread(is_on)
        with set_replay(False):
            assert not is_on()
            set_replay(True)
            assert is_on() and not in_thread(is_on)
    finally:
        in_thread(lambda: set_replay(before))
    with pytest.raises(ls.ArgumentTypeError):
        set_replay("always")


@pytest.mark.slow
@pytest.mark.parametrize(("setting", "replays"), [("0", 0), ("always", 28), ("", 20)])
def test_the_environment_chooses_how_it_starts(setting, replays):
    code = "import torch, layerstack as ls\n"
    code += "for _ in range(30): ls.grad(torch.sin)(torch.ones(()))\n"
    code += f"assert ls.replay_stats().replays == {replays}, ls.replay_stats()"
    subprocess.run(
        [sys.executable, "-c", code], env={**os.environ, "LAYERSTACK_REPLAY": setting}, check=True
    )


@pytest.mark.filterwarnings("ignore::layerstack.RetraceWarning")
@pytest.mark.parametrize("wrap", [lambda f: f, ls.jit], ids=["plain", "jit"])
def test_a_read_of_a_captured_tensor_sees_what_functionalize_has_written(wrap):
    f, x = wrap(ls.functionalize(lambda a: (a.add_(1), x.tolist())[1])), torch.zeros(1)
    with replaying_at_once():
        assert [f(x) for _ in range(3)] == [[1.0], [2.0], [3.0]]


def test_a_sparse_result_comes_on_every_call():
    f, x = ls.sparse_hessian(energy), torch.randn(5)
    for _ in range(20):
        torch.testing.assert_close(f(x).to_dense(), hessian(energy)(x))


def test_as_many_layers_may_be_nested_in_a_recorded_call():
    f = torch.sin
    for _ in range(32):
        f = vmap(f)
    assert indistinguishable(lambda i: f(torch.ones([1] * 32)), calls=3) > 0


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x.repeat(2, 3),  # Its kernel makes a view inside.
        lambda x: x.sin().view(2, 2).t()[1],
        lambda x: x[1:].view(3, 1).expand(3, 2),
        lambda x: x.cos().unbind()[2][None],
        lambda x: x.cos()[1:].detach()[1:],
    ],
)
def test_a_result_has_the_base_that_the_layers_give_it(f):
    xs = torch.randn(8, 4)
    assert indistinguishable(lambda i: vmap(f)(xs[i : i + 3])) > 0


def test_a_wrapper_between_two_transforms_runs_on_every_call():
    inner, calls = grad(energy), []

    @functools.wraps(inner)
    def scaled(x):
        calls.append(None)
        return inner(x) * len(calls)

    xs = torch.randn(3, 4)
    with replaying_at_once():
        for count in range(1, 6):
            torch.testing.assert_close(vmap(scaled)(xs), count * vmap(inner)(xs))


@pytest.mark.parametrize("wrap", [lambda f: f, ls.jit, functools.partial(ls.jit, pure=True)])
@pytest.mark.filterwarnings("ignore::layerstack.RetraceWarning")
def test_a_write_through_data_reaches_what_plain_autograd_has_saved(wrap):
    def f(x):
        y = x * 1
        z = y * y
        y.data[0] = 3
        return z

    mapped, x = wrap(vmap(f)), torch.ones(1, 2, requires_grad=True)
    with replaying_at_once():
        for _ in range(4):
            assert torch.autograd.grad(mapped(x).sum(), x)[0].tolist() == [[6, 2]]


def test_a_gradient_that_is_a_view_refuses_a_tracked_write_as_under_the_layers():
    factor, f = torch.tensor(2.0, requires_grad=True), grad(lambda x: energy(x.view(4)))
    assert indistinguishable(lambda i: f(torch.ones(2, 2)).mul_(factor)) > 0


def test_a_reshape_in_place_keeps_its_node():
    weight = torch.ones(2, 3, requires_grad=True)
    f = vmap(lambda x: weight.clone().transpose_(0, 1), out_dims=None)
    assert indistinguishable(lambda i: f(torch.ones(2))) == 0


@pytest.mark.parametrize("transform", [vmap, grad])
def test_the_base_of_a_view_is_the_tensor_that_the_function_knows(transform):
    def step(i):
        def f(x):
            y = x * 2
            return y.sum() * (i < 3 or (x[0]._base is x and y[0]._base is y))

        return transform(f)(torch.ones(2, 3))

    assert indistinguishable(step) > 0


def test_a_parameter_may_be_formatted_under_jvp():
    weight, texts = nn.Parameter(torch.ones(2)), []
    jvp(lambda x: (texts.append(f"{weight}"), x * 2)[1], (weight.data,), (weight.data,))
    assert texts == [f"{weight}"]


def test_a_constant_in_a_result_keeps_its_class():
    first, second = (enum.IntEnum(name, "ONE") for name in ("First", "Second"))
    values = [*[first.ONE] * 3, *[second.ONE] * 3, *[2.0] * 3, *[np.float64(2)] * 3]

    def step(i):
        aux = grad(lambda x: (x.sum(), values[i]), has_aux=True)(torch.ones(2))[1]
        return type(aux).__name__

    assert indistinguishable(step, len(values)) >= 4


@pytest.mark.parametrize("view", [lambda z: z[:1].conj().imag, lambda z: z[::2], lambda z: z.real])
def test_any_view_of_an_array_may_be_an_input(view):
    x = view(torch.from_numpy(np.array([1 + 2j, 3j])))
    assert indistinguishable(lambda i: vmap(lambda x: x * 2)(x)) >= 3
