"""With `pure=True`, all of the arguments that a trace depends on is in its key, or is checked."""

import contextlib
import dataclasses
import gc
import random
import types
import warnings
import weakref
from decimal import Decimal

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from layerstack import RetraceWarning, RuleMismatchError, check, grad, replay_stats, vmap
from layerstack.tracing.pure import MAX_TRACES
from tests.oracles import rand
from tests.tracing.counting import Counted, pure_jit


def describe(x):
    """Depends on all of a tensor's metadata."""
    return x.real.sum() + x.shape[0] + 10 * x.stride(0) + x.element_size() + 100 * x.requires_grad


@pytest.mark.parametrize(
    "other",
    [
        lambda x: x[:1],
        lambda x: x.T,
        lambda x: x.to(torch.complex64),
        lambda x: x.clone().requires_grad_(),
        lambda x: x.conj(),
        lambda x: x.to("meta"),
    ],
    ids=["shape", "strides", "dtype", "requires_grad", "conj", "device"],
)
def test_each_kind_of_tensor_has_its_own_trace(other):
    counted = Counted(describe)
    for _ in range(2):
        x = torch.randn(2, 2, dtype=torch.complex128)
        assert_close(counted(x), describe(x))
        assert_close(counted(other(x)), describe(other(x)))
    assert counted.runs == 2


def test_slices_of_a_data_set_share_a_trace_unless_the_offset_is_used():
    data = rand(6, 2)
    plain, addressed = Counted(torch.sin), pure_jit(lambda x: x.as_strided((2,), (1,), 1) * 2)
    for batch in data.split(2):
        assert_close(plain(batch), batch.sin())
        assert_close(addressed(batch), data.view(-1)[1:3] * 2)
    assert plain.runs == 1


def test_the_structure_of_the_arguments_is_in_the_key():
    def f(tree=None, **named):
        tree = named or tree
        values = list(tree.values()) if isinstance(tree, dict) else tree
        return values[0] - 2 * values[1] + isinstance(tree, list) + ("a" in named)

    fast, x, y = pure_jit(f), rand(2), rand(2)
    for _ in range(2):
        for tree in ([x, y], (x, y), {"a": x, "b": y}, {"b": y, "a": x}):
            assert_close(fast(tree), f(tree))
        assert_close(fast(a=x, b=y), f(a=x, b=y))
        assert_close(fast(c=x, b=y), f(c=x, b=y))


@pytest.mark.parametrize(
    "values", [(1, 1.0, True), (0.0, -0.0), (float("nan"), 2), (np.float32(2), np.float32(3))]
)
def test_numbers_that_a_program_can_tell_apart_have_their_own_traces(values):
    counted, x = Counted(lambda x, n: (x * n, 1 / (x * n))), torch.tensor([True])
    for n in values * 2:
        assert_close(counted(x, n), (x * n, 1 / (x * n)), equal_nan=True)
    assert counted.runs == len(values)


def test_aliasing_between_arguments_is_in_the_key():
    def f(a, b):
        before = b.sin()
        a.add_(1)
        return before + b.sin() + (a is b)

    fast = Counted(f)
    for pick in [
        lambda x: (x[:2], x[2:].clone()),
        lambda x: (x[:2],) * 2,
        lambda x: (x[:2], x[1:3]),
    ] * 2:
        x = rand(4)
        assert_close(fast(*pick(x.clone())), f(*pick(x)))
    assert fast.runs == 3


def test_an_argument_that_is_also_captured_is_told_apart():
    captured, other = rand(2), rand(2)
    counted = Counted(lambda x: x - 2 * captured)
    assert_close(counted(captured), -captured)
    assert_close(counted(other), other - 2 * captured)
    assert counted.runs == 1


def test_the_ambient_modes_are_in_the_key():
    model, x = nn.Linear(3, 3), torch.randn(2, 3)

    def f(x):
        return model(x) + torch.is_grad_enabled(), torch.ones(1)

    def check():
        got, want = counted(x), f(x)
        assert_close(got, want)
        assert (got[0].requires_grad, got[0].is_inference()) == (
            want[0].requires_grad,
            want[0].is_inference(),
        )

    counted, device = Counted(f), x.device.type
    modes = torch.enable_grad, torch.no_grad, torch.inference_mode
    modes += (
        lambda: torch.autocast(device, torch.bfloat16),
        lambda: torch.autocast(device, torch.half),
    )
    for mode in modes * 2:
        with mode():
            check()
    assert counted.runs == len(modes)
    try:
        torch.set_default_dtype(torch.float64)
        check()
    finally:
        torch.set_default_dtype(torch.float32)
    with torch.device("meta"):
        assert counted(x)[1].is_meta


def test_autocast_can_be_switched_inside():
    def f(x):
        with torch.autocast(x.device.type, enabled=False):
            exact = x @ x
        return exact, x @ x

    fast, x = pure_jit(f), torch.randn(3, 3)
    with torch.autocast(x.device.type, torch.bfloat16):
        assert_close([fast(x), fast(x)], [f(x)] * 2)


def test_the_cache_is_bounded_and_keeps_what_is_used():
    counted, x = Counted(lambda x, n: x + n), rand(1)
    for n in range(1, MAX_TRACES + 2):
        counted(x, 0)
        counted(x, n)
    runs = counted.runs
    counted(x, 0)
    assert counted.runs == runs
    counted(x, 1)
    assert counted.runs == runs + 1


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda f, n: f(rand(n + 1), 1), "the shape of tensor argument 0 changed"),
        (lambda f, n: f(rand(1), n + 1), "a number or a string among the arguments changed"),
        (lambda f, n: f(rand(1), 0), r"another value or size of a tensor\n.*\n.*x.item\(\)"),
    ],
)
def test_constant_retracing_warns_once_with_the_reason(call, reason):
    def f(x, n):
        return x * (n or x.item())

    fast = pure_jit(f)
    with pytest.warns(RetraceWarning, match=reason) as caught:
        for n in range(20):
            call(fast, n)
    assert len(caught) == 1 and caught[0].filename == __file__


def test_a_few_shapes_in_turn_do_not_warn():
    fast = pure_jit(torch.sin)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for n in range(100):
            x = rand(n % 5)
            assert_close(fast(x), x.sin())


def test_optimiser_steps_and_loaded_weights_show_with_no_new_trace():
    model, x = nn.Linear(3, 2), torch.randn(4, 3)
    counted, optimiser = Counted(model), torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimiser.zero_grad()
        counted(x).square().sum().backward()
        optimiser.step()
        assert_close(counted(x), model(x))
    model.load_state_dict(nn.Linear(3, 2).state_dict())
    assert_close(counted(x), model(x))
    assert counted.runs == 1


def test_a_string_made_of_a_tensor_is_not_frozen():
    fast = pure_jit(lambda x: f"got {x}")
    for x in rand(2, 2):
        assert fast(x) == f"got {x}"


def test_a_function_mode_acts_once():
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            return result * 2 if func.__name__ == "sin" else result

    fast, x = pure_jit(torch.sin), rand(2)
    with Doubling():
        results = [fast(x), fast(x)]
    assert_close(results, [2 * x.sin()] * 2)


def test_dict_keys_that_are_equal_but_of_other_types_differ():
    fast, x = pure_jit(lambda d: torch.cat([v * k for k, v in d.items()])), torch.arange(3)
    assert [fast({key: x}).dtype for key in (1, 1.0)] == [torch.int64, torch.float32]


@dataclasses.dataclass
class _Settings:
    start: dataclasses.InitVar[int]

    def __post_init__(self, start):
        self.extra = start


@pytest.mark.parametrize(
    ("read", "values"),
    [
        (lambda d: next(iter(d)), ({0.0: 1}, {-0.0: 1})),
        (lambda r: r.stop, (range(0, 3, 2), range(0, 4, 2))),
        (lambda d: d.as_tuple().exponent, (Decimal("1.0"), Decimal("1.00"))),
        (lambda s: s.extra, (_Settings(2), _Settings(3))),
    ],
)
def test_arguments_that_are_equal_but_can_be_told_apart_have_their_own_traces(read, values):
    fast, x = pure_jit(lambda x, value: x / read(value)), torch.ones(2)
    assert values[0] == values[1]
    for value in values * 2:
        assert_close(fast(x, value), x / read(value))


def test_a_trace_keeps_to_the_attention_kernel_that_the_caller_allows():
    def attend(q):
        return nn.functional.scaled_dot_product_attention(q, q, q)

    def second_derivative(f):
        with sdpa_kernel(SDPBackend.MATH):
            (first,) = torch.autograd.grad(f(q).square().sum(), q, create_graph=True)
            return torch.autograd.grad(first.sum(), q)

    fast, q = pure_jit(attend), torch.randn(1, 1, 4, 8, requires_grad=True)
    fast(q)
    assert_close(second_derivative(fast), second_derivative(attend))


def test_a_graph_takes_one_tensor_twice():
    x = rand(3)
    assert_close(pure_jit(lambda x, y: x - 2 * y).graph(x, x + 1)(x, x), -x)


@pytest.mark.parametrize(
    ("traced", "given", "cause"),
    [
        (lambda x: (x, x), lambda x: (x, x + 1), "were one tensor"),
        (lambda x: (x, x + 1), lambda x: (x.float(), x + 1), "dtypes"),
        (lambda x: (x, x + 1), lambda x: (x, (x + 1).requires_grad_()), "require grad"),
        (lambda x: (x, x + 1), lambda x: (x.T, x + 1), "other strides"),
        (lambda x: (x, x + 1), lambda x: (x, x[:]), "overlapped"),
    ],
)
def test_a_graph_refuses_tensors_on_which_it_would_be_wrong(traced, given, cause):
    module = pure_jit(lambda x, y: x.mul_(2) - y.detach()).graph(*traced(rand(2, 2)))
    with pytest.raises(ValueError, match=cause):
        module(*given(rand(2, 2)))


def test_a_graph_refuses_arguments_that_it_holds_as_constants():
    x = torch.randn(3)
    module = pure_jit(lambda x, k: x * k / len(x)).graph(x, k=2)
    torch.testing.assert_close(module(x + 1, k=2), (x + 1) * 2 / 3)
    for other, k in ((x, 3), (x[:2], 2)):
        with pytest.raises(ValueError, match="holds those as constants"):
            module(other, k=k)


def _impure_programs():
    state = types.SimpleNamespace(gain=2.0, bias=rand(2), model=nn.Dropout(0.0).eval())
    return state, {
        r"mul.Tensor\(argument, 2.0\) where it now has .*3.0": lambda x: x * state.gain,
        "captures another tensor": lambda x: x + state.bias,
        "a constant with the digest": lambda x: x + torch.tensor([state.gain]),
        "other containers or Python values": lambda x: (x, state.gain),
    }


@pytest.mark.parametrize("difference", _impure_programs()[1])
def test_check_names_what_has_gone_stale(difference):
    (state, programs), x = _impure_programs(), rand(2)
    fast, _kept = pure_jit(programs[difference]), state.bias
    assert_close(check(fast)(x), fast(x))
    state.gain, state.bias = 3.0, rand(2)
    with pytest.raises(RuleMismatchError, match=difference):
        check(fast)(x)


def test_check_finds_a_python_draw_before_any_call_and_accepts_a_branch():
    with pytest.raises(RuleMismatchError, match=r"(?s)random.random\(\).*leave out pure=True"):
        check(pure_jit(lambda x: x * random.random()))(rand(2))
    fast = pure_jit(lambda x: x.sin() if x > 0 else x.cos())
    for x in torch.tensor([1.0, -1.0, 2.0]):
        assert_close(check(fast)(x), fast(x))


def test_plain_autograd_sees_the_history_of_an_argument():
    fast = pure_jit(lambda u, x: torch.autograd.grad((u * x).sum(), x)[0])
    for power in (2, 3):
        x = rand(3).requires_grad_()
        assert_close(fast(x**power, x), (power + 1) * x**power)


def test_no_model_argument_or_array_is_kept():
    class Net(nn.Linear):
        @pure_jit
        def forward(self, x, batch, array):
            return super().forward(x + batch.x) * array.item(0)

    class Batch:
        x = None

    net, batch, array = Net(2, 2), Batch(), np.ones(9)
    batch.x = torch.ones(2)
    net(torch.ones(2), batch, array)
    references = list(map(weakref.ref, (net, net.weight, batch, batch.x, array)))
    del net, batch, array
    gc.collect()
    assert [reference() for reference in references] == [None] * 5


def test_the_stats_count_its_calls():
    fast, before = pure_jit(vmap(torch.sin)), replay_stats()
    for size in (2, 2, 2, 3):
        fast(rand(size))
    now = replay_stats()
    counts = (
        now.replays - before.replays,
        now.misses - before.misses,
        now.compiles - before.compiles,
    )
    assert counts == (2, 2, 2)


class Tagged(torch.Tensor):
    pass


@pytest.mark.filterwarnings("ignore::layerstack.RetraceWarning")
@pytest.mark.parametrize("wrap", [pure_jit, lambda f: lambda x: vmap(lambda y: f(x) * y)(rand(1))])
def test_an_op_on_a_subclass_keeps_its_history(wrap):
    weight, x = rand(3, 3).requires_grad_(), rand(3).as_subclass(Tagged)
    assert all(
        wrap(lambda x: (x @ weight).as_subclass(torch.Tensor))(x).requires_grad for _ in "ab"
    )


@pytest.mark.filterwarnings("ignore::layerstack.RetraceWarning")
def test_what_leaves_through_a_capsule_is_not_frozen():
    fast = pure_jit(lambda x: torch.from_dlpack(torch.utils.dlpack.to_dlpack(x * 2)))
    for x in rand(3, 4):
        assert_close(fast(x), x * 2)


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent * ctx.saved_tensors[0].cos()


class DoublingTanh(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        return result * 2 if op is torch.ops.aten.tanh.default else result


@contextlib.contextmanager
def half_by_default():
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.bfloat16)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def rounding_hooks():
    return torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().round(), lambda t: t)


@pytest.mark.filterwarnings("ignore::layerstack.RetraceWarning")
@pytest.mark.parametrize("block", [DoublingTanh, half_by_default, rounding_hooks])
def test_a_state_that_the_function_enters_and_leaves_holds_on_every_call(block):
    def f(x):
        with block():
            return vmap(torch.tanh)(x).sin(), torch.arange(3) / 3

    def outcome(f):
        results = f(x)
        return results, torch.autograd.grad(results[0].sum(), x)

    fast, x = pure_jit(f), rand(3).requires_grad_()
    for _ in range(3):
        assert_close(outcome(fast), outcome(f))


@pytest.mark.filterwarnings("ignore::layerstack.RetraceWarning")
def test_hooks_on_what_grad_saves_act_in_a_trace():
    def loss(x):
        with rounding_hooks():
            return x.sin().sum()

    fast, x = pure_jit(grad(loss)), rand(3)
    for _ in range(2):
        assert_close(fast(x), x.round().cos())


def test_an_argument_may_be_detached_in_place():
    x = rand(3).requires_grad_()
    assert_close(pure_jit(lambda x: x.detach_() * 2)(x), x * 2)
    assert not x.requires_grad


@pytest.mark.filterwarnings("ignore::layerstack.RetraceWarning")
@pytest.mark.parametrize("is_view", [False, True])
@pytest.mark.parametrize("apply", [torch.sin, vmap(torch.sin), Sine.apply])
def test_an_argument_may_be_made_to_require_grad(apply, is_view):
    def f(x):
        y = apply(x.requires_grad_()).sum()
        return torch.autograd.grad(y, x, create_graph=True)[0]

    fast = pure_jit(f)
    for _ in range(2):
        x = rand(3, 2)[:, 0] if is_view else rand(3)
        slope = fast(x)
        assert_close((slope, *torch.autograd.grad(slope.sum(), x)), (x.cos(), -x.sin()))
