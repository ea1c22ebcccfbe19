"""The function's Python runs on every call, so no change to its state can be missed."""

import collections
import contextvars
import dataclasses
import itertools
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from layerstack import functional_call, grad, jit, vmap
from layerstack.extend import Transform
from tests.oracles import rand
from tests.tracing.counting import segment_jit
from tests.tracing.segments.programs import same_with_jit


@dataclasses.dataclass
class Settings:
    scale: float


class Slotted:
    __slots__ = ("scale",)


@pytest.mark.parametrize("settings", [Settings(1.0), types.SimpleNamespace(), Slotted()])
def test_a_change_inside_a_non_tensor_argument_shows(settings):
    fast, x = segment_jit(lambda x, settings: x * settings.scale), rand(2)
    for settings.scale in (2.0, 2.0, 3.0):
        assert_close(fast(x, settings), x * settings.scale)


def test_a_change_inside_an_array_shows():
    given, captured, x = np.ones(2), np.ones(2), rand(2)
    fast = segment_jit(lambda x, given: x * float(given[0]) + torch.tensor(captured))
    for array in (given, captured, given):
        array += 1
        assert_close(fast(x, given), x * given[0] + torch.tensor(captured))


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
    fast, kept = segment_jit(model), list(model.parameters())
    fast(x)
    change(model)
    assert_close(fast(x), model(x))
    assert kept and fast(x).requires_grad == model(x).requires_grad


def test_a_functional_call_around_a_jitted_method_shows():
    class Model(nn.Linear):
        forward = segment_jit(nn.Linear.forward)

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
    fast = segment_jit(f)
    for mode in (True, False, True, False):
        model.train(mode)
        assert_close(fast(x), f(x))


SHIFT = 1.0


def test_rebinding_a_variable_shows(monkeypatch):
    weight, scale, table = rand(2), 2, {"bias": [rand(2)]}

    def f(x):
        return x * weight * scale + SHIFT + table["bias"][0]

    fast, x, old = segment_jit(f), rand(2), [weight, table["bias"][0]]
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
    fast = segment_jit(f)
    before = [fast(x), fast(x)]
    change(state)
    assert not torch.equal(before[1], f(x))
    assert_close([fast(x), fast(x)], [f(x)] * 2)


def test_the_handlers_of_a_custom_transform_show():
    scaled, x, options = Transform("scaled"), rand(2), {"scale": 2}
    fast = segment_jit(scaled(torch.sin))
    assert_close(fast(x), x.sin())
    scaled.handler(torch.ops.aten.sin.default)(lambda op, x: op(x) * options["scale"])
    for options["scale"] in (2, 3):
        assert_close(fast(x), x.sin() * options["scale"])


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
    fast, plain, x = segment_jit(getattr(Stateful(), name)), getattr(Stateful(), name), rand(2)
    assert_close([fast(x) for _ in range(4)], [plain(x) for _ in range(4)])


@pytest.mark.filterwarnings("ignore::layerstack.RetraceWarning")
def test_closure_variables_that_the_function_changes_and_uses_are_not_frozen():
    step, log = 0, []

    def stepped(x):
        nonlocal step
        y = x * step
        step = step + 1
        return y

    for f in (segment_jit(stepped), segment_jit(lambda x: (x * len(log), log.append(1))[0])):
        assert [f(torch.ones(())).item() for _ in range(4)] == [0, 1, 2, 3]


def test_the_settings_beside_the_tensors_of_a_dataclass_show():
    batch = dataclasses.make_dataclass("Batch", ["x", "options"])(rand(2), Table())
    fast = segment_jit(lambda batch: batch.x * batch.options["scale"])
    for batch.options.default in (1, 2):
        assert_close(fast(batch), batch.x * batch.options["scale"])


def test_a_global_module_hook_shows():
    fast, x = segment_jit(nn.Identity()), rand(2)
    fast(x)
    with nn.modules.module.register_module_forward_hook(lambda module, args, y: 2 * y):
        assert_close(fast(x), 2 * x)
    assert_close(fast(x), x)


def test_a_backward_hook_that_is_added_later_runs():
    model, x = nn.Identity(), rand(2).requires_grad_()
    fast = segment_jit(model)
    fast(x)
    model.register_full_backward_hook(lambda module, made, given: (3 * made[0],))
    assert torch.autograd.grad(fast(x).sum(), x)[0].tolist() == [3, 3]


def test_parameters_can_be_looked_up_and_recognised():
    weight = nn.Parameter(rand(2))
    rates = {weight: 2.0}
    for f in (lambda p: p * rates[p], lambda p: p * (1 + isinstance(p, nn.Parameter))):
        fast = segment_jit(f)
        assert_close([fast(weight), fast(weight)], [2 * weight] * 2)


def test_a_tensor_of_which_only_the_shape_is_read_shows():
    table, x = rand(2), rand(2)
    fast = segment_jit(lambda x: x * len(table))
    for size in (2, 2, 3):
        table = rand(size)
        assert_close(fast(x), x * size)


@pytest.mark.parametrize("is_first", [True, False])
def test_a_block_that_sets_the_device_around_a_transform_leaves_nothing_behind(is_first):
    def f(x):
        x = x if is_first else vmap(torch.cos)(x)
        with torch.device("meta"):
            y = vmap(torch.sin)(x)
            inside = torch.ones(1).is_meta
        return y + torch.ones(4), inside

    def make(wrap):
        fast = wrap(f)
        return lambda i, x: fast(x)

    same_with_jit(make)


@pytest.mark.parametrize("pure", [False, True])
def test_a_gradient_that_is_taken_in_inference_mode_can_be_saved_for_a_backward_pass(pure):
    fast = jit(grad(lambda x: x.sin().sum()), pure=pure)
    x, w = torch.randn(3), torch.ones(3, requires_grad=True)
    for _ in range(3):
        with torch.inference_mode():
            slope = fast(x)
        assert_close(torch.autograd.grad((slope * w).sum(), w)[0], x.cos())
