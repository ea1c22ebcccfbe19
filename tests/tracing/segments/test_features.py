"""Whatever runs without `jit` runs with it: from the first call, or only once a graph exists."""

import copy
import gc
import io
import pickle
import sys
import threading
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import layerstack as ls
from layerstack.extend import Transform
from layerstack.tracing.segments import recording
from tests.oracles import DoubledSlope, OpLog
from tests.tracing.counting import misses_of
from tests.tracing.segments.programs import LATE, PLACES, from_call, same_with_jit

doubling = Transform("doubling")
doubling.handler(torch.ops.aten.sin.default)(lambda op, x: 2 * op(x))
_local = threading.local()
WEIGHT = torch.linspace(-1, 1, 16, dtype=torch.float64).view(4, 4)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(x, gain):
        return gain * x**3, 3 * x**2

    @staticmethod
    def setup_context(ctx, inputs, outputs):
        ctx.save_for_backward(outputs[1])
        ctx.save_for_forward(outputs[1])
        ctx.mark_non_differentiable(outputs[1])
        ctx.gain = inputs[1]

    @staticmethod
    def backward(ctx, g, _):
        return ctx.gain * g * ctx.saved_tensors[0], None

    @staticmethod
    def jvp(ctx, t, _):
        return ctx.gain * t * ctx.saved_tensors[0], None


class KeepsList(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.kept = [x]
        return x.sin()

    @staticmethod
    def backward(ctx, g):
        return g * ctx.kept[0].cos()


class Reverse(torch.autograd.Function):
    gain, step = 1.0, torch.neg

    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, g):
        return Reverse.step(g * Reverse.gain)


def hooked(x):
    _local.gain, y = 3, x.exp()
    if y.requires_grad:
        y.register_hook(lambda g: g * _local.gain)  # Only the calling thread has it.
    return y


def module_hooked(x):
    model = nn.Tanh()
    model.register_full_backward_hook(lambda module, made, given: (3 * made[0],))
    return model(x)


def inside(context, f=lambda x: (x.float() @ WEIGHT.float()).double().sin()):
    def program(x):
        with context():
            y = f(x)
        return y * x

    return program


def counted_checkpoint(x):
    runs = []
    return checkpoint(
        lambda x: (runs.append(0), x.sin() * (x * len(runs)))[1], x, use_reentrant=False
    )


def attention(x):
    rows = x.view(1, 1, 2, 2)
    return F.scaled_dot_product_attention(rows, rows, rows).flatten()


def with_default_dtype(x):
    before = torch.ones(()) / 3
    torch.set_default_dtype(torch.float64)
    try:
        during = torch.arange(4) / 3
    finally:
        torch.set_default_dtype(torch.float32)
    return (x + before) * during + (during.dtype is torch.float64)


def with_stack(x):
    return x * sum(layer.level * len(layer.name) for layer in ls.current_stack())


def with_debugger(x):
    shown, before = [], sys.gettrace()

    def debugger(frame, event, arg):
        if frame.f_code is body.__code__:
            shown.append(repr(frame.f_locals["x"]).count("("))
            return debugger
        return None

    def body(x):
        x = x.sin()
        return x + 1

    sys.settrace(debugger)
    try:
        return body(x) * sum(shown)
    finally:
        sys.settrace(before)


def with_mode(x):
    with OpLog() as log:
        y = x.sin()
    return y * log.names.count("sin")


def with_force(x):
    with torch.enable_grad():
        y = x.detach().requires_grad_()
        return x * torch.autograd.grad(y.sin().sum(), y)[0]


def caught(risky):
    def program(x):
        try:
            return x + risky(x).sum()
        except (IndexError, RuntimeError):
            return -x

    return program


def attributed(x):
    y = x + 1
    y.unit = 3
    return y * y.add_(0).unit


def in_place_view(x):
    y = (x * 2).unsqueeze_(0)
    return y[0] * y.ndim


def compared(x):
    torch.testing.assert_close(x, x + 0, check_stride=False)
    return x


def copied_with_a_view(x):
    whole, part = copy.deepcopy([x, x[:2]])
    whole.detach().zero_()
    return x * part.sum()


# Each is a function of a row of four numbers, with whether it replays in every place.
FEATURES = {
    "another op": (torch.tanh, True),
    "a draw": (lambda x: x + torch.randn_like(x), None),
    "dropout": (lambda x: F.dropout(x, 0.3), None),
    "fused dropout": (lambda x: torch.native_dropout(x, 0.3, True)[0], None),
    "rrelu": (lambda x: F.rrelu(x, training=True), None),
    "rrelu in place": (lambda x: F.rrelu(x * 1, training=True, inplace=True), None),
    "a literal": (lambda x: x * torch.tensor([1.0, 2, 3, 4]), True),
    "a write": (lambda x: x.clone().mul_(x).index_fill_(0, torch.tensor([1]), 0), True),
    "an index": (lambda x: x[x.detach().abs().long().clamp(max=3)], True),
    "no_grad": (inside(torch.no_grad), True),
    "enable_grad": (inside(torch.enable_grad), True),
    "autocast": (inside(lambda: torch.autocast(WEIGHT.device.type, torch.bfloat16)), True),
    "a default device": (inside(lambda: torch.device("cpu"), torch.ones_like), True),
    "sdpa_kernel": (inside(lambda: sdpa_kernel(SDPBackend.MATH), attention), True),
    "a profiled range": (inside(lambda: torch.profiler.record_function("range")), None),
    "a backend's flags": (
        inside(lambda: torch.backends.mkldnn.flags(False, allow_tf32=None)),
        True,
    ),
    "the default dtype": (with_default_dtype, True),
    "vjp": (lambda x: ls.vjp(torch.sin, x)[1](x)[0], True),
    "vjp under vmap": (lambda x: ls.vmap(ls.vjp(torch.sin, x)[1])(WEIGHT)[0].sum(0), True),
    "linearize": (lambda x: ls.linearize(torch.sin, x)[1](x), True),
    "hessian": (lambda x: ls.hessian(lambda y: y.sin().prod())(x)[0], True),
    "functionalize": (lambda x: ls.functionalize(lambda y: (y * 2).add_(1))(x), True),
    "a collective": (lambda x: ls.vmap(lambda y: y * ls.psum(y, "i"), axis_name="i")(x), True),
    "cond": (lambda x: ls.cond(x[0] > 0, torch.sin, torch.cos, (x,)), True),
    "a short scan": (lambda x: ls.scan(lambda c, y: (c * y, c), x[0], x)[1], True),
    "while_loop": (lambda x: ls.while_loop(lambda y: y.norm() < 9, lambda y: y * 2, (x,))[0], True),
    "a jitted function": (ls.jit(ls.vmap(torch.sin)), True),
    "a pure jitted function": (ls.jit(ls.vmap(torch.sin), pure=True), None),
    "laplacian": (ls.laplacian(torch.sin), True),
    "a custom transform": (doubling(torch.sin), None),
    "find_nonfinite": (ls.find_nonfinite(torch.sin), None),
    "a Function": (DoubledSlope.apply, None),
    "a Function with a jvp": (lambda x: Cube.apply(x, 2.0)[0], None),
    "a Function that keeps a list": (KeepsList.apply, None),
    "a Function that returns its input": (lambda x: Reverse.apply(x) * x, None),
    "a hook": (hooked, None),
    "a module's hook": (module_hooked, None),
    "a checkpoint": (lambda x: checkpoint(torch.sin, x, use_reentrant=False), None),
    "a checkpoint's second run": (counted_checkpoint, None),
    "hooks on saved tensors": (inside(lambda: saved_tensors_hooks(torch.round, torch.clone)), None),
    "a mask": (lambda x: x * x[torch.tensor([True, False, True, True])].sum(), True),
    "NumPy": (lambda x: x * torch.from_numpy(np.random.rand(4)).to(x), None),
    "current_stack": (with_stack, None),
    "debug_unwrap": (lambda x: x * ls.debug_unwrap(x).ndim, None),
    "repr": (lambda x: x * repr(x).count("("), None),
    "a debugger": (with_debugger, None),
    "a dispatch mode": (with_mode, None),
    "plain autograd": (with_force, None),
    "a caught shape error": (caught(lambda x: x.view(5)), None),
    "an attribute": (attributed, True),
    "an in-place view": (in_place_view, None),
    "copy": (lambda x: x * copy.copy(x.detach()) * copy.deepcopy(x.detach()), None),
    "a deep copy with a view": (copied_with_a_view, None),
    "a Parameter": (lambda x: x * nn.Parameter(x), None),
    "as_subclass": (lambda x: x.as_subclass(torch.Tensor), None),
    ".data": (lambda x: x * x.data, None),
    "a distribution": (lambda x: torch.distributions.Normal(x, 2.0).log_prob(x * 2), True),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("first", [0, LATE], ids=["always", "late"])
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("name", FEATURES)
def test_it_gives_what_the_function_gives(name, place, first):
    feature, replays = FEATURES[name]
    same_with_jit(from_call(first, place, feature), replays)


REFUSED_SOMEWHERE = {
    "assert_close": compared,
    "an array of it": lambda x: torch.from_numpy(np.asarray(x)),
    "set_ to it": lambda x: torch.empty(0, dtype=x.dtype).set_(x),
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("name", REFUSED_SOMEWHERE)
def test_what_is_refused_is_refused_after_replays_too(name, place):
    def make(wrap):
        step = from_call(LATE, place, REFUSED_SOMEWHERE[name])(wrap)

        def outcome(i, x):
            try:
                return step(i, x)
            except ls.LayerstackError as error:
                return len(type(error).__name__)

        return outcome

    same_with_jit(make)


def test_a_transform_that_misses_may_hand_on_a_placeholder():
    def f(x, i):
        y = ls.vmap(torch.sin)(x)
        shift = torch.add if i < 2 else lambda row, y: (row * y).sum() if i < 5 else row - y
        return ls.vmap(shift, (0, None))(x, y)

    same_with_jit(lambda wrap: (lambda fast: lambda i, x: fast(x, i))(wrap(f)), replays=True)


@pytest.mark.parametrize("place", PLACES)
def test_a_cond_may_get_another_branch(place):
    def make(wrap):
        branches = []
        fast = wrap(PLACES[place](lambda x: ls.cond(x.sum() > 0, branches[-1], torch.cos, (x,))))
        early, late = (lambda x: x * 2), (lambda x: x.exp())
        return lambda i, x: (branches.append(late if i >= LATE else early), fast(x))[1]

    same_with_jit(make, replays=True)


def test_plain_autograd_after_a_transform_is_a_break_and_no_miss():
    weight = WEIGHT.clone().requires_grad_()

    def f(x):
        force = ls.grad(lambda y: (y @ weight).tanh().sum())(x)
        return torch.autograd.grad(force.square().sum(), weight)

    same_with_jit(lambda wrap: (lambda fast: lambda i, x: fast(x))(wrap(f)), replays=True)


def test_a_replay_keeps_no_more_draws_than_its_limit(monkeypatch):
    monkeypatch.setattr(recording, "MAX_DRAWN_BYTES", 0)

    def sampler(x):
        for _ in range(4):
            x = x / 2 + torch.randn_like(x)
        return x

    same_with_jit(from_call(0, "in vmap", sampler), replays=False)
    same_with_jit(from_call(0, "in grad", sampler), replays=True)


def test_a_break_after_replays_keeps_no_argument_alive():
    looks = []
    fast = ls.jit(ls.grad(lambda x: (x.sin().sum(), looks and ls.current_stack())[0]))
    gc.disable()
    try:
        for i in range(LATE + 1):
            looks += [True] * (i == LATE)
            argument = weakref.ref(x := torch.randn(4))
            fast(x)
            del x
            assert argument() is None
    finally:
        gc.enable()


CARRIES = {
    "a float meets a narrower tensor": lambda x: ls.scan(
        lambda c, y: (c + 0.1, y * c), 0.0, x.float().flatten().repeat(6)
    )[1],
    "a float becomes a tensor": lambda x: ls.scan(
        lambda c, y: (c + y, y), 0.0, x.float().flatten().repeat(6)
    )[0],
    "an int outgrows 64 bits": lambda x: torch.tensor(
        ls.while_loop(lambda n, y: y < 99, lambda n, y: (n * 1000003, y * 2), (1, x[0, 0] * 0 + 1))[
            0
        ]
        % 7
    ),
}


@pytest.mark.parametrize("name", CARRIES)
def test_a_carried_number_acts_as_in_python(name):
    same_with_jit(lambda wrap: (lambda fast: lambda i, x: fast(x))(wrap(CARRIES[name])))


def _saved(x):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


class Tagged(torch.Tensor):
    pass


ROUND_THE_MODES = {
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "torch.save": _saved,
    "set_ on it": lambda x: x.set_(x * 2),
    "set_ to it": lambda x: x.new_empty(0).set_(x),
    "a subclass": lambda x: x * (type(x.as_subclass(Tagged)) is Tagged),
    "a Parameter": lambda x: x * (type(nn.Parameter(x)) is nn.Parameter),
    "a Variable": lambda x: torch.autograd.Variable(x, requires_grad=True),
    "swap_tensors": lambda x: (torch.utils.swap_tensors(x, x.cos()), x)[1],
    "DLPack": lambda x: torch.from_dlpack(x).clone(),
    "a capsule": lambda x: torch.from_dlpack(torch.utils.dlpack.to_dlpack(x)).clone(),
    "a list": lambda x: x.new_tensor(x.tolist()),
    "torch.func": torch.func.grad(lambda x: x.sin().sum()),
    "torch.compile": torch.compile(lambda x: x.sin() + 1, backend="eager"),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("first", [0, LATE], ids=["always", "late"])
@pytest.mark.parametrize("name", ROUND_THE_MODES)
def test_calls_that_go_round_function_modes_get_values(name, first):
    same_with_jit(from_call(first, "after a transform", ROUND_THE_MODES[name]))


def test_native_code_that_asks_for_memory_unheard_gets_a_clear_error():
    def f(x):
        return torch._C._to_dlpack(ls.vmap(torch.sin)(x)) is not None

    fast = ls.jit(f)
    with pytest.raises(ls.UnsupportedError, match=r"(?s)_to_dlpack.*autograd.Function"):
        for x in WEIGHT:
            fast(x)


def _through(function):
    return lambda x: function(x.sin()).sin().sum()


DERIVATIVES = {
    "vmap of grad": lambda f: ls.vmap(ls.grad(f)),
    "grad of vmap": lambda f: ls.grad(lambda x: ls.vmap(f)(x).sum()),
    "jacfwd": ls.jacfwd,
    "hessian": ls.hessian,
    "jacrev twice": lambda f: ls.jacrev(ls.jacrev(f)),
    "vjp": lambda f: lambda x: ls.vjp(f, x)[1](x.sum()),
}


@pytest.mark.parametrize("derivative", DERIVATIVES)
@pytest.mark.parametrize("function", [DoubledSlope.apply, lambda x: Cube.apply(x, 2.0)[0]])
def test_a_function_replays(function, derivative):
    def make(wrap):
        fast = wrap(DERIVATIVES[derivative](_through(function)))
        return lambda i, x: fast(x)

    same_with_jit(make, replays=True)


@pytest.mark.parametrize("derivative", DERIVATIVES)
@pytest.mark.parametrize(
    "late", [lambda g: g * 2, lambda g: g * torch.from_numpy(np.ones(1)).to(g)]
)
def test_a_backward_runs_on_every_call_and_may_take_a_new_way(monkeypatch, late, derivative):
    def make(wrap):
        fast = wrap(DERIVATIVES[derivative](_through(Reverse.apply)))

        def step(i, x):
            monkeypatch.setattr(Reverse, "gain", 1.5 + i)
            monkeypatch.setattr(Reverse, "step", late if i == LATE else torch.neg)
            return fast(x)

        return step

    same_with_jit(make, replays=True)


def test_a_number_may_be_formatted_many_times_inside_a_transform():
    def make(wrap):
        log = []

        def f(x):
            log.extend(f"{y:.3f}" for y in x.sin().flatten())
            return x.cos().sum()

        fast = wrap(ls.grad(f))
        return lambda i, x: (fast(x), [*map(float, log)])

    same_with_jit(make, replays=True)


@pytest.mark.parametrize("gets_grad", [False, True])
def test_a_module_may_cast_itself_to_its_own_dtype(gets_grad):
    def make(wrap):
        net, seen = nn.Linear(4, 2).double().requires_grad_(False), []
        params = dict(net.named_parameters())

        def before(module, args):
            seen.append(module.to(torch.float64).weight.grad is None)

        net.register_forward_pre_hook(before)
        fast = wrap(lambda x: ls.jvp(lambda p: ls.functional_call(net, p, x), (params,), (params,)))

        def step(i, x):
            if gets_grad and i == LATE:
                net.weight.grad = torch.ones_like(net.weight)
            return fast(x), seen[-1]

        return step

    same_with_jit(make, replays=not gets_grad)


@pytest.mark.parametrize("pure", [False, True])
@pytest.mark.parametrize("transform", [ls.grad, ls.jacfwd, lambda f: ls.jacrev(ls.grad(f))])
def test_a_ctc_loss_replays_with_other_lengths(transform, pure):
    def loss(x, steps, lengths):
        labels = torch.tensor([1, 2, 1, 2, 2, 1])
        return F.ctc_loss(x.log_softmax(2), labels, steps, lengths)

    fast, x = ls.jit(transform(loss), pure=pure), torch.randn(6, 3, 3, dtype=torch.float64)
    for lengths in [[3, 2, 1], [3, 2, 1], [1, 3, 2], [2, 1, 3]]:
        args = x, torch.tensor(lengths) + 3, torch.tensor(lengths)
        result, misses = misses_of(lambda args=args: fast(*args))
        torch.testing.assert_close(result, transform(loss)(*args))
    assert misses == 0


@pytest.mark.parametrize("first", [0, LATE])
@pytest.mark.parametrize("place", PLACES)
def test_a_function_that_writes_its_input_keeps_its_derivative(place, first):
    class Doubling(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mark_dirty(x)
            return x.mul_(2)

        @staticmethod
        def backward(ctx, cotangent):
            return 2 * cotangent

    same_with_jit(from_call(first, place, Doubling.apply))


@pytest.mark.parametrize("pure", [False, True])
def test_an_operand_of_a_cond_may_be_written_afterwards(pure):
    def f(x):
        y = x * 2
        z = ls.cond(x.sum() > 0, lambda y: y + 1, lambda y: y - 1, (y,))
        return (z + y.add_(1)).sum()

    fast = ls.jit(ls.grad(f), pure=pure)
    for x in torch.randn(4, 2):
        torch.testing.assert_close(fast(x), torch.full((2,), 4.0))
