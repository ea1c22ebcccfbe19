"""A loaded program does what the function does, or raises, whatever the trace took for granted."""

import collections
import contextlib
import enum
import itertools
import random
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops import scan as torch_scan
from torch.autograd import forward_ad
from torch.export import Dim
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import layerstack
from layerstack import ArgumentError, TransformError, UnsupportedError, grad, vmap


@pytest.fixture
def exported(tmp_path):
    def run(fn, *args, shapes=None):
        layerstack.export(fn, args, run.path, dynamic_shapes=shapes)
        return layerstack.load(run.path)

    run.path = tmp_path / "f.pt2"
    return run


def doubled_until_large(x):
    return layerstack.while_loop(lambda x: x.abs().sum() < 9, lambda x: (2 * x + 1,), (x,))[0]


@pytest.mark.parametrize(
    ("fn", "least"),
    [
        (lambda x: x.sin() / x.shape[0], 0),
        (lambda x: x.clamp(max=1e3 if x.shape[0] == 1 else 1e9), 2),
        (lambda x: x + 1e-9 if x.shape[0] > 1 else x * 1, 2),
        (lambda x: layerstack.cond(x.shape[0] == 1, torch.sin, torch.cos, (x,)), 0),
        (lambda x: (x.relu(), x * 1)[min(x.shape[0], 2) // 2], 2),
        (lambda x: x * (2 if x.shape[0] == 1 else 1), 2),
        (lambda x: x.mean(0) if x.shape[0] else x.new_zeros(2), 1),
        (lambda x: x.squeeze(), 0),
        (lambda x: x / x[:2].shape[0], 2),
        (lambda x: F.batch_norm(x, None, None, training=True), 2),
        (lambda x: grad(lambda x: x.sum() * (3 if x.shape[0] < 2 else 1))(x), 2),
        (lambda x: F.dropout(x + 1, 0.5), 0),
        (doubled_until_large, 1),
    ],
)
def test_a_size_of_0_or_1_is_right_or_refused(fn, least, exported):
    loaded = exported(fn, torch.zeros(4, 2), shapes=[{0: Dim("n")}])
    module = torch.export.load(exported.path).module()
    assert [low for low, _ in layerstack.inspect(exported.path).ranges.values()] == [least]
    for n in range(4):
        x = torch.randn(n, 2)
        if n < least:
            with pytest.raises(ArgumentError, match=f">= {least}"):
                loaded(x)
            with pytest.raises(AssertionError, match=f">= {least}"):
                module(x)
        else:
            torch.manual_seed(0)
            found = loaded(x)
            torch.manual_seed(0)
            assert_close(found, fn(x))


def test_a_branch_on_two_small_sizes_or_a_derived_one(exported):
    def fn(gain, parts):
        x, y = parts["x"], parts["y"]
        return x.sum() + y.sum() + (gain if x.shape[0] == 2 * y.shape[0] == 2 else 0)

    def both(x, y):
        return x.sum() + y.sum() + (x.shape[0] == 1 and y.shape[0] == 1)

    x, n = torch.ones(8), Dim("n")
    loaded = exported(both, x, x[:3], shapes=[{0: n}, {0: Dim("m")}])
    with pytest.raises(ArgumentError):
        loaded(x[:1], x[:1])
    loaded = exported(fn, 5, {"x": x, "y": x[:4]}, shapes=[None, {"x": {0: 2 * n}, "y": {0: n}}])
    assert loaded(5, {"x": x[:4], "y": x[:2]}) == 6
    with pytest.raises(ArgumentError):
        loaded(5, {"x": x[:2], "y": x[:1]})


@contextlib.contextmanager
def default_dtype(dtype):
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def by_default(i):
    made = torch.ones(2), torch.full((2,), 0.1), torch.linspace(0, 1, 4), torch.eye(2)
    promoted = i / 3, i * 0.1, i.sqrt(), 0.1 - i, 1.0000001**i, i * 1j, i // 0.3, i.logsumexp(0)
    others = i > 2**24 + 0.5, torch.where(i > 1, 0.1, 0.2), torch.fft.rfft(i), i.clamp(0.1)
    inside = layerstack.cond(i[0] > 0, lambda: i / 7, lambda: torch.zeros(2))
    return made, promoted, others, inside, torch.arange(0.1, 1), torch.rand(2) * 0, i.atan2(i + 1)


@pytest.mark.parametrize("order", [1, -1])
def test_the_default_dtype_is_that_of_the_export(order, exported):
    makers, users = [torch.float64, torch.float32][::order]
    i = torch.tensor([1, 2**24 + 1])
    with default_dtype(makers):
        exported(by_default, i)
        wanted = by_default(i)
    with default_dtype(users):
        for run in (layerstack.load(exported.path), torch.export.load(exported.path).module()):
            assert_close(run(i), wanted, rtol=0, atol=0)


def delayed():
    last = torch.zeros(2)

    def fn(x):
        nonlocal last
        y, last = x + last, x
        return y

    return fn


def queued():
    queue = collections.deque([torch.zeros(2)] * 9)
    return lambda x: (queue.append(x * 1), queue.popleft() + x)[1]


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(2))

    def forward(self, x):
        self.mean = 0.9 * self.mean + 0.1 * x
        return x - self.mean


class WarmingUp:
    steps = 0

    def __call__(self, x):
        self.steps += 1
        return x * 2 if self.steps > 100 else x * 1


def in_phases():
    phases = list(enum.Enum("Phase", "a b c d e f g h i"))
    state = {"phase": phases[0]}

    def fn(x):
        state["phase"] = phases[state["phase"].value % 9]
        return x * 2 if state["phase"] is phases[-1] else x * 1

    return fn


def accumulating():
    weight = nn.Parameter(torch.ones(2))
    return lambda x: ((weight * (x + 1)).sum().backward(), weight.grad * 1)[1]


def rarely(draw):
    return lambda x: x * 2 if draw() < 1e-9 else x * 1


@pytest.mark.parametrize(
    "make",
    [
        *(delayed, queued, Averaging, WarmingUp, in_phases, accumulating),
        lambda: lambda x: x + 1e-12 * random.SystemRandom().random(),
        lambda: lambda x: x + 1e-12 * torch.from_numpy(np.random.default_rng().random(2)).to(x),
        lambda: lambda x: x * 2 if random.random() < 1e-9 else x * 1,
        lambda: lambda x: x * 2 if np.random.rand() < 1e-9 else x * 1,
        lambda: rarely(random.Random(0).random),
        lambda: rarely(np.random.default_rng(0).random),
        lambda: lambda x: (torch.manual_seed(0), x + torch.rand(2))[1],
    ],
)
def test_a_function_whose_calls_differ_is_refused(make, exported):
    torch.manual_seed(0)
    with pytest.raises(TransformError, match="not alike"):
        exported(make(), torch.zeros(2))


class Slotted:
    __slots__ = ("steps",)


STEPS = 0


def counting(kind, use):
    """Return a function that steps a count and hands it to `use`, and one that reads the count."""
    slotted, items, table, local = Slotted(), [0], {"steps": 0}, threading.local()
    slotted.steps = local.steps = 0

    class Shared:
        steps = 0

    def step(by):
        global STEPS
        if kind == "global":
            STEPS += by
            return STEPS
        if kind in ("list", "dict"):
            holder, key = (items, 0) if kind == "list" else (table, "steps")
            holder[key] = holder[key] + by
            return holder[key]
        holder = {"slot": slotted, "class": Shared, "thread": local}[kind]
        holder.steps += by
        return holder.steps

    return vmap(lambda x: x * use(step(1))), lambda: step(0)


@pytest.mark.parametrize("kind", ["global", "list", "dict", "slot", "class", "thread"])
def test_a_count_is_refused_only_if_it_is_read(kind, exported):
    for use in (lambda n: 1 + (n % 900 == 899), lambda n: ([1] * 900)[n], lambda n: min(1.0, n)):
        fn, count = counting(kind, use)
        with pytest.raises(TransformError, match="and reads it"):
            exported(fn, torch.ones(2))
        assert type(count()) is int
    fn, count = counting(kind, lambda n: 2)
    assert exported(fn, torch.ones(2))(torch.ones(2)).tolist() == [2, 2]
    assert type(count()) is int


def test_a_set_that_grows_is_refused_only_if_it_is_read(exported):
    seen = set()
    exported(lambda x: (seen.add(object()), x * 2)[1], torch.ones(2))
    with pytest.raises(TransformError, match="changes `seen`"):
        exported(lambda x: (seen.add(object()), x * (len(seen) < 99))[1], torch.ones(2))
    assert type(seen) is set


@pytest.mark.filterwarnings("ignore:Detected call of")
def test_a_count_that_a_library_steps_is_refused(exported):
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(2))], lr=1.0)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 100)
    with pytest.raises(TransformError, match="not alike"):
        exported(lambda x: (schedule.step(), x * schedule.get_last_lr()[0])[1], torch.ones(2))


def test_views_of_one_weight_that_take_turns_are_refused(exported):
    weight = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    turns = itertools.cycle([weight, weight.T])
    with pytest.raises(TransformError, match="not alike"):
        exported(lambda x: x @ next(turns), torch.zeros(2))


def test_a_write_that_another_captured_tensor_would_miss_is_refused(exported):
    counts = torch.zeros(3)
    head = counts[:1]
    with pytest.raises(UnsupportedError, match="share memory"):
        exported(lambda x: (x + head, counts.add_(1).sum()), torch.ones(1))
    loaded = exported(lambda x: (x + counts[:1], counts.add_(1).sum()), torch.ones(1))
    assert [loaded(torch.ones(1))[0].item() for _ in range(3)] == [1, 2, 3]
    assert not counts.any()


def test_a_fraction_of_a_size_keeps_its_precision(exported):
    def fn(x):
        return x.new_tensor(x.shape[0] / 3), torch.tensor(x.shape[0] / 3, dtype=x.dtype)

    x = torch.ones(7, dtype=torch.float64)
    assert_close(exported(fn, x[:4], shapes=[{0: Dim("n")}])(x), fn(x), rtol=1e-15, atol=0)


def test_a_refused_function_keeps_its_state(exported):
    module = Averaging()
    with pytest.raises(TransformError):
        exported(module, torch.ones(2))
    assert not module.mean.any()

    class Peak(nn.Module):
        def forward(self, x):
            self.peak = torch.maximum(getattr(self, "peak", x), x)
            return self.peak

    with pytest.raises(TransformError):
        exported(module := Peak(), torch.ones(2))
    assert not hasattr(module, "peak")


def test_a_tensor_assigned_in_an_argument_must_be_returned(exported):
    def step(state):
        state["h"] = state["h"] + 1
        return state

    assert exported(step, {"h": torch.ones(())})({"h": torch.zeros(())})["h"] == 1
    with pytest.raises(UnsupportedError, match="its argument `state`"):
        exported(lambda state: step(state)["h"] * 2, {"h": torch.ones(())})


@pytest.mark.filterwarnings("ignore:The function assigns", "ignore::FutureWarning")
def test_state_that_steers_nothing_is_no_obstacle(exported):
    layer, cache, log, calls = nn.utils.weight_norm(nn.Linear(2, 2)), {}, [], 0
    table = np.arange(2.0)

    def fn(x):
        nonlocal calls
        calls += 1
        log.append(None)
        if "ramp" not in cache:
            cache["ramp"] = torch.arange(2.0)
        fixed = random.Random(0).random() * torch.from_numpy(table).to(x)
        return layer(x) * cache["ramp"] + fixed + torch.tensor([1.0, 2]).add_(x)

    x = torch.randn(2)
    assert_close(exported(fn, torch.ones(2))(x), fn(x))


@pytest.mark.parametrize("draws", [False, True])
@pytest.mark.parametrize("call", [0, 1, 2])
def test_another_thread_never_gets_its_numbers_again(draws, call, exported):
    drawn = []

    def draw():
        drawn.append(tuple(torch.rand(3).tolist()))

    threads = iter([threading.Thread(target=draw) if i == call else None for i in range(20)])

    def fn(x):
        if thread := next(threads):
            thread.start()
            thread.join()
        return x + torch.rand(3) if draws else x.sin()

    exported(fn, torch.ones(3))
    for _ in range(9):
        draw()
    assert len(set(drawn)) == 10


def test_a_draw_that_is_replayed_is_right_or_refused(exported):
    def fn(x):
        return checkpoint(lambda x: F.dropout(x).square(), x, use_reentrant=False).sum()

    x, state = torch.ones(64), torch.get_rng_state()
    with contextlib.suppress(TransformError):
        assert set(exported(grad(fn), x)(x).tolist()) == {0, 8}
        torch.set_rng_state(state)
    assert torch.equal(torch.get_rng_state(), state)


def test_plain_autograd_is_told_that_there_is_no_derivative(exported):
    loaded = exported(lambda x, total: (x.sin(), total.add_(x).argmax()), *torch.ones(2, 3))
    x, total = torch.ones(3, requires_grad=True), torch.zeros(3)
    y, _ = loaded(x, total)
    rows, _ = vmap(loaded)(x[None], torch.zeros(1, 3))
    assert_close((y, total), (x.sin(), x))
    for result in (y, total, rows):
        with pytest.raises(UnsupportedError, match="no derivatives"):
            (result + x).sum().backward()
    with forward_ad.dual_level(), pytest.raises(UnsupportedError, match="no derivatives"):
        loaded(forward_ad.make_dual(x.detach(), torch.ones(3)), torch.zeros(3))
    assert not loaded(x.detach(), torch.zeros(3))[0].requires_grad


def test_torchs_constructs_need_no_transform_around_them(exported):
    def fn(x):
        x = torch.cond(x.sum() > 0, lambda x: x * 1, lambda x: -x, (x,))
        (x,) = torch.while_loop(lambda x: x.sum() > 1, lambda x: (x / 2,), (x,))
        return torch_scan(lambda total, u: (total + u, total + u), x.new_zeros(()), x)[1]

    loaded = exported(fn, torch.ones(3), shapes=[{0: Dim("n")}])
    assert_close(loaded(torch.tensor([-1.0, -3])), torch.tensor([0.25, 1]))


@pytest.mark.parametrize("generator", [np.random.default_rng, random.Random, random.SystemRandom])
def test_a_rare_draw_from_a_new_generator_is_refused(generator, exported):
    with pytest.raises(TransformError, match="NumPy's generator"):
        exported(lambda x: x * 2 if generator().random() < 1e-9 else x + 0, torch.ones(2))


def test_a_new_generator_with_a_seed_is_a_constant(exported):
    loaded = exported(lambda x: x * np.random.default_rng(0).random(), torch.ones(2))
    assert_close(loaded(torch.ones(2)), torch.full((2,), np.random.default_rng(0).random()))


@pytest.mark.parametrize("wrap", [lambda f: f, vmap, grad])
def test_assigning_the_data_of_a_weight_is_refused_and_leaves_it_alone(wrap, exported):
    last = torch.zeros(2)

    def f(x):
        y = (x + last).sum()
        last.data = last + 1
        return y

    with pytest.raises(UnsupportedError, match="copy_"):
        exported(wrap(f), torch.ones(3, 2))
    assert last.tolist() == [0, 0]


@pytest.mark.parametrize("source", [lambda x: x, lambda x: x * 2])
def test_a_program_that_depends_on_its_inputs_layout_refuses_another(source, exported):
    def f(x):
        y = source(x)
        y.contiguous().add_(1)
        return y * 1

    loaded = exported(f, torch.zeros(2, 2))
    assert_close(loaded(torch.zeros(2, 2)), torch.ones(2, 2))
    with pytest.raises(ArgumentError, match="not contiguous"):
        loaded(torch.zeros(2, 2).T)


def test_an_encoder_keeps_the_zeros_at_its_padded_positions(exported):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 1)
    encoder.eval().requires_grad_(False)
    x, padded = torch.randn(2, 3, 4), torch.tensor([[False] * 3, [False, False, True]])

    def f(x, padded):
        return encoder(x, src_key_padding_mask=padded)

    assert_close(exported(f, x, padded)(x, padded), f(x, padded))
