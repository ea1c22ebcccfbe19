"""Everything that a trace depends on is part of its key, or is checked."""

import collections
import contextvars
import dataclasses
import itertools
import types
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from layerstack import RetraceWarning, functional_call, grad, jit
from layerstack.extend import Transform
from layerstack.tracing.jit import MAX_TRACES
from tests.oracles import rand
from tests.tracing.counting import Counted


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
    plain, addressed = Counted(torch.sin), jit(lambda x: x.as_strided((2,), (1,), 1) * 2)
    for batch in data.split(2):
        assert_close(plain(batch), batch.sin())
        assert_close(addressed(batch), data.view(-1)[1:3] * 2)
    assert plain.runs == 1


def test_the_structure_of_the_arguments_is_in_the_key():
    def f(tree=None, **named):
        tree = named or tree
        values = list(tree.values()) if isinstance(tree, dict) else tree
        return values[0] - 2 * values[1] + isinstance(tree, list) + ("a" in named)

    fast, x, y = jit(f), rand(2), rand(2)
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


@dataclasses.dataclass
class Settings:
    scale: float


class Slotted:
    __slots__ = ("scale",)


@pytest.mark.parametrize("settings", [Settings(1.0), types.SimpleNamespace(), Slotted()])
def test_a_change_inside_a_non_tensor_argument_shows(settings):
    fast, x = jit(lambda x, settings: x * settings.scale), rand(2)
    for settings.scale in (2.0, 2.0, 3.0):
        assert_close(fast(x, settings), x * settings.scale)


def test_a_change_inside_an_array_shows():
    given, captured, x = np.ones(2), np.ones(2), rand(2)
    fast = jit(lambda x, given: x * float(given[0]) + torch.tensor(captured))
    for array in (given, captured, given):
        array += 1
        assert_close(fast(x, given), x * given[0] + torch.tensor(captured))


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

    fast, x = jit(f), torch.randn(3, 3)
    with torch.autocast(x.device.type, torch.bfloat16):
        assert_close([fast(x), fast(x)], [f(x)] * 2)


def test_the_cache_is_bounded_and_keeps_what_is_used():
    counted, x = Counted(lambda x, n: x + n), rand(1)
    with pytest.warns(RetraceWarning):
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
        (lambda f, n: f(rand(1), n + 1), "a non-tensor argument changed from 7 to 8"),
        (lambda f, n: f(rand(1), 0), r"value that keeps changing at\n.*\n.*x.item\(\)"),
    ],
)
def test_constant_retracing_warns_once_with_the_reason(call, reason):
    def f(x, n):
        return x * (n or x.item())

    fast = jit(f)
    with pytest.warns(RetraceWarning, match=reason) as caught:
        for n in range(20):
            call(fast, n)
    assert len(caught) == 1 and caught[0].filename == __file__


def test_a_few_shapes_in_turn_do_not_warn():
    fast = jit(torch.sin)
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


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.load_state_dict({k: v + 1 for k, v in m.state_dict().items()}, assign=True),
        lambda m: m.__setitem__(1, nn.Sigmoid()),
        lambda m: m.append(nn.Tanh()),
        lambda m: setattr(m[1], "negative_slope", 0.5),
        lambda m: setattr(m[0], "bias", None),
        lambda m: (
            setattr(m[0].weight, "data", torch.randn(5, 3))
            or setattr(m[0].bias, "data", torch.ones(5))
        ),
        lambda m: m.requires_grad_(False),
        lambda m: m[0].register_forward_hook(lambda module, args, result: result * 2),
    ],
)
def test_surgery_on_a_module_shows(change):
    model, x = nn.Sequential(nn.Linear(3, 2), nn.LeakyReLU()), torch.randn(4, 3)
    fast, kept = jit(model), list(model.parameters())
    fast(x)
    change(model)
    assert_close(fast(x), model(x))
    assert kept and fast(x).requires_grad == model(x).requires_grad


def test_a_functional_call_around_a_jitted_method_shows():
    class Model(nn.Linear):
        forward = jit(nn.Linear.forward)

    model, x = Model(3, 3), torch.randn(3)
    model(x)
    swapped = {"weight": nn.Parameter(torch.eye(3)), "bias": nn.Parameter(torch.zeros(3))}
    assert_close(functional_call(model, swapped, x), x)


class Noisy(nn.Module):
    def encode(self, x):
        return x * 2 if self.training else x

    def forward(self, x):
        return self.encode(x)


@pytest.mark.parametrize(
    "reach",
    [
        lambda m: m,
        lambda m: lambda x: m.encode(x),
        lambda m: grad(lambda x: functional_call(m, {}, x).square().sum()),
        lambda m: (lambda hidden: lambda x: next(hidden)(x))(itertools.repeat(m)),
    ],
    ids=["itself", "method", "transformed", "out of sight"],
)
def test_train_and_eval_are_noticed(reach):
    model, x = Noisy(), rand(3)
    f = reach(model)
    counted = Counted(f)
    for mode in (True, False, True, False):
        model.train(mode)
        assert_close(counted(x), f(x))
    assert counted.runs == 2


SHIFT = 1.0


def test_rebinding_a_variable_shows(monkeypatch):
    weight, scale, table = rand(2), 2, {"bias": [rand(2)]}

    def f(x):
        return x * weight * scale + SHIFT + table["bias"][0]

    fast, x, old = jit(f), rand(2), [weight, table["bias"][0]]
    fast(x)
    weight = rand(2)
    assert_close(fast(x), f(x))
    scale = 3
    assert_close(fast(x), f(x))
    table["bias"][0] = old[0]
    assert_close(fast(x), f(x))
    monkeypatch.setitem(globals(), "SHIFT", 5.0)
    assert_close(fast(x), f(x))


class Table:
    """Reached only through operators, which no code names."""

    default = 2

    def __init__(self):
        self.rows = {"scale": 2}

    def __getitem__(self, key):
        return self.rows[key] * self.default


def with_default(x, scale=2):
    return x * scale


def reversing(options):
    class Reverse(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: -options["weight"] * gradient)

    apply = Reverse.apply
    return grad(lambda x: apply(x).sum())


def namespace(**attributes):
    return lambda: types.SimpleNamespace(**attributes)


def setting(name, value):
    return lambda state: setattr(state, name, value)


# How to make some state, a function of it and a tensor, and a change to it.
STATES = {
    "set": (lambda: {1}, lambda s, x: x * (2 in s), lambda s: s.add(2)),
    "operator": (Table, lambda t, x: x * t["scale"], lambda t: t.rows.update(scale=3)),
    "hidden class attribute": (Table, lambda t, x: x * t["scale"], setting("default", 3)),
    "UserDict": (
        lambda: collections.UserDict(k=2),
        lambda d, x: x * d["k"],
        lambda d: d.update(k=3),
    ),
    "order": (
        lambda: {"a": 1, "b": 2},
        lambda d, x: x * next(iter(d.values())),
        lambda d: d.update(a=d.pop("a")),
    ),
    "new attribute": (namespace(), lambda o, x: x * getattr(o, "k", 2), setting("k", 3)),
    "numbered": (namespace(w1=1), lambda o, x: x * getattr(o, f"w{len(x)}"), setting("w1", 3)),
    "vars": (namespace(alpha=2), lambda o, x: torch.add(x, x, **vars(o)), setting("alpha", 3)),
    "context": (
        lambda: contextvars.ContextVar("scale"),
        lambda v, x: x * v.get(2),
        lambda v: v.set(3),
    ),
    "defaults": (
        lambda: types.FunctionType(with_default.__code__, {}, None, (2,)),
        lambda f, x: f(x),
        setting("__defaults__", (3,)),
    ),
    "backward": (lambda: {"weight": 1}, None, lambda d: d.update(weight=2)),
    "forward": (nn.ReLU, lambda m, x: m(x), setting("forward", torch.cos)),
    "helper method": (lambda: nn.Conv1d(1, 1, 1), lambda m, x: m(x), setting("stride", (2,))),
    "inherited forward": (lambda: nn.BatchNorm1d(3).eval(), lambda m, x: m(x), setting("eps", 1.0)),
    "distribution": (
        lambda: torch.distributions.Normal(0.0, 1.0),
        lambda d, x: d.log_prob(x),
        lambda d: vars(d).update(old=d.loc, loc=d.loc + 1),
    ),
    "requires_grad": (
        lambda: torch.ones(1),
        lambda w, x: x * w.requires_grad,
        torch.Tensor.requires_grad_,
    ),
}


@pytest.mark.parametrize("name", STATES)
def test_a_change_to_state_that_is_reached_indirectly_shows(name):
    (make, use, change), x = STATES[name], torch.randn(1, 3)
    state = make()
    f = reversing(state) if use is None else lambda x: use(state, x)
    counted = Counted(f)
    before = [counted(x), counted(x)]
    change(state)
    assert not torch.equal(before[1], f(x))
    assert_close([counted(x), counted(x)], [f(x)] * 2)
    assert counted.runs == 2


def test_the_handlers_of_a_custom_transform_are_watched():
    scaled, x, options = Transform("scaled"), rand(2), {"scale": 2}
    fast = jit(scaled(torch.sin))
    assert_close(fast(x), x.sin())
    scaled.handler(torch.ops.aten.sin.default)(lambda op, x: op(x) * options["scale"])
    for options["scale"] in (2, 3):
        assert_close(fast(x), x.sin() * options["scale"])


def test_a_string_made_of_a_tensor_is_not_frozen():
    fast = jit(lambda x: f"got {x}")
    for x in rand(2, 2):
        assert fast(x) == f"got {x}"


class Stateful:
    def __init__(self):
        self.ready, self.scale, self.step, self.queue = False, None, 0, [1, 2, 3, 4]
        self.state, self.cell, self.log = {"step": 0, "rate": 2}, [0], []
        self.by_shape, self.met = {}, set()
        optimiser = torch.optim.SGD([torch.zeros(1)], lr=1.0)
        self.schedule = torch.optim.lr_scheduler.StepLR(optimiser, 2)
        optimiser.step()

    def flag(self, x):
        if not self.ready:
            self.ready = True
            return -x
        return x

    def lazy(self, x):
        x = x * (self.scale or 1)
        self.scale = 2
        return x

    def counter(self, x):
        self.step += 1
        return x * self.step

    def pop(self, x):
        return x * self.queue.pop()

    def read_then_stepped(self, x):
        step = self.step
        self.step = step + 1
        return x * step

    def chained(self, x):
        self.step = step = self.step + 1
        return x * step

    def in_parallel(self, x):
        self.step, y = self.step + 1, x * self.step
        return y

    def as_index(self, x):
        y = x.repeat(2)
        y[self.step] += 1
        self.step += 1
        return y

    def in_dict(self, x):
        self.state["step"] += 1
        return x / (1 - 0.9 ** self.state["step"])

    def under_any_key(self, x):
        for key in self.state:
            self.state[key] += 1
        return x * sum(self.state.values())

    def under_new_key(self, x):
        self.state["seen"] = self.state.get("seen", 0) + 1
        return x * self.state["seen"]

    def in_new_attribute(self, x):
        self.seen = getattr(self, "seen", 0) + 1
        return x * self.seen

    def in_state_made_by_the_first_call(self, x):
        state = self.by_shape.setdefault(x.shape, {"step": 0})
        state["step"] += 1
        return x / state["step"]

    def in_set(self, x):
        self.met.add(len(self.met))
        return x * len(self.met)

    def in_library(self, x):
        self.schedule.step()
        return x * self.schedule.get_last_lr()[0]

    def in_list(self, x):
        self.cell[0] += 1
        return x * self.cell[0]

    def history(self, x):
        self.log.append(0.5)
        return x * sum(self.log)


@pytest.mark.filterwarnings("ignore::layerstack.RetraceWarning")
@pytest.mark.parametrize("name", [name for name in vars(Stateful) if not name.startswith("_")])
def test_state_that_the_function_changes_and_uses_is_not_frozen(name):
    fast, plain, x = jit(getattr(Stateful(), name)), getattr(Stateful(), name), rand(2)
    assert_close([fast(x) for _ in range(4)], [plain(x) for _ in range(4)])


def test_a_count_of_calls_leaves_the_trace_in_use():
    calls = 0

    @jit
    def f(x):
        nonlocal calls
        calls += 1
        return -x

    assert_close([f(x) for x in torch.eye(3)], list(-torch.eye(3)))
    assert calls == 1


@pytest.mark.filterwarnings("ignore::layerstack.RetraceWarning")
def test_closure_variables_that_the_function_changes_and_uses_are_not_frozen():
    step, log = 0, []

    def stepped(x):
        nonlocal step
        y = x * step
        step = step + 1
        return y

    for f in (jit(stepped), jit(lambda x: (x * len(log), log.append(1))[0])):
        assert [f(torch.ones(())).item() for _ in range(4)] == [0, 1, 2, 3]


def test_counts_and_logs_in_containers_leave_the_trace_in_use():
    held = Stateful()

    @jit
    def f(x):
        held.step = held.step + 1
        held.state["step"] += 1
        held.state["step"] = held.state["step"] + 1
        held.state["last"] = 1
        held.cell[0] += 1
        held.log.append(1)
        return x * held.state["rate"]

    assert_close([f(x) for x in torch.eye(3)], list(2 * torch.eye(3)))
    assert (held.step, held.state["step"], held.cell, held.log) == (1, 2, [1], [1])


def test_the_settings_beside_the_tensors_of_a_dataclass_are_watched():
    batch = dataclasses.make_dataclass("Batch", ["x", "options"])(rand(2), Table())
    fast = jit(lambda batch: batch.x * batch.options["scale"])
    for batch.options.default in (1, 2):
        assert_close(fast(batch), batch.x * batch.options["scale"])


def test_a_global_module_hook_shows():
    fast, x = jit(nn.Identity()), rand(2)
    fast(x)
    with nn.modules.module.register_module_forward_hook(lambda module, args, y: 2 * y):
        assert_close(fast(x), 2 * x)
    assert_close(fast(x), x)


def test_a_backward_hook_that_is_added_later_runs():
    model, x = nn.Identity(), rand(2).requires_grad_()
    fast = jit(model)
    fast(x)
    model.register_full_backward_hook(lambda module, made, given: (3 * made[0],))
    assert torch.autograd.grad(fast(x).sum(), x)[0].tolist() == [3, 3]


def test_parameters_can_be_looked_up_and_recognised():
    weight = nn.Parameter(rand(2))
    rates = {weight: 2.0}
    for f in (lambda p: p * rates[p], lambda p: p * (1 + isinstance(p, nn.Parameter))):
        fast = jit(f)
        assert_close([fast(weight), fast(weight)], [2 * weight] * 2)


def test_a_tensor_of_which_only_the_shape_is_read_is_watched():
    table, x = rand(2), rand(2)
    counted = Counted(lambda x: x * len(table))
    for size in (2, 2, 3):
        table = rand(size)
        assert_close(counted(x), x * size)
    assert counted.runs == 2


def test_a_global_that_only_shares_a_name_with_a_key_is_not_watched(monkeypatch):
    counted = Counted(lambda batch: batch["SHIFT"] * 2)
    for shift in range(3):
        monkeypatch.setitem(globals(), "SHIFT", shift)
        counted({"SHIFT": rand(2)})
    assert counted.runs == 1


def test_a_function_mode_acts_once():
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            return result * 2 if func.__name__ == "sin" else result

    fast, x = jit(torch.sin), rand(2)
    with Doubling():
        results = [fast(x), fast(x)]
    assert_close(results, [2 * x.sin()] * 2)


def test_dict_keys_that_are_equal_but_of_other_types_differ():
    fast, x = jit(lambda d: torch.cat([v * k for k, v in d.items()])), torch.arange(3)
    assert [fast({key: x}).dtype for key in (1, 1.0)] == [torch.int64, torch.float32]


def test_a_graph_refuses_arguments_that_it_holds_as_constants():
    x = torch.randn(3)
    module = jit(lambda x, k: x * k / len(x)).graph(x, k=2)
    torch.testing.assert_close(module(x + 1, k=2), (x + 1) * 2 / 3)
    for other, k in ((x, 3), (x[:2], 2)):
        with pytest.raises(ValueError, match="holds those as constants"):
            module(other, k=k)


@pytest.mark.parametrize("base", [dict, collections.OrderedDict])
@pytest.mark.parametrize("count", [2, 300])
def test_no_method_of_a_dict_subclass_is_called_but_by_the_function(base, count):
    class Lazy(base):
        def __getitem__(self, key):
            return 1 / super().__getitem__(key)

        def refuse(self, *args):
            raise ImportError

        get = keys = items = values = __iter__ = __len__ = refuse

    table, x = Lazy((n, n) for n in range(count)), rand(2)
    fast = jit(lambda x: x * table[1])
    assert_close([fast(x), fast(x)], [x, x])
