"""Control flow under jit, where one trace must serve every path."""

import itertools
import random

import pytest
import torch
from torch.testing import assert_close

import layerstack
from layerstack import cond, grad, jit, jvp, scan, vmap, while_loop
from layerstack.control import api
from layerstack.graphs.recorder import Recorder
from tests.control import programs
from tests.control.programs import Python, expected, inputs, ours
from tests.tracing.counting import misses_of


class Counted:
    """A jitted function that counts the calls which are not replayed."""

    def __init__(self, fn, pure):
        self._jitted, self.misses = jit(fn, pure=pure), 0

    def run(self, *args):
        result, misses = misses_of(lambda: self._jitted(*args))
        self.misses += misses
        return result


@pytest.fixture(params=[False, True], ids=["default", "pure"])
def pure(request):
    return request.param


def other_paths(xs):
    return [xs, -xs.roll(1, 0) * 1.3, xs.abs() * 0.21, -xs.abs() * 0.9]


@pytest.fixture(autouse=True)
def stage_every_scan(monkeypatch):
    monkeypatch.setattr(api, "MAX_UNROLLED", 0)


# Each composition once, and each construct under each kind of layer.
CASES = [
    ("plain", "cond_in_loop"),
    ("grad", "counted_lookup"),
    ("jvp", "countdown"),
    ("vmap", "loop_in_cond"),
    ("vmap_of_w", "cond_in_loop"),
    ("vmap_grad", "tree_operands"),
    ("per_sample_grad", "countdown"),
    ("grad_vmap", "recurrence"),
    ("jvp_vmap", "nested_conds"),
    ("vmap_jvp", "recurrence"),
    ("vmap_vmap", "countdown"),
    ("vmap_grad_vmap", "captured_roots"),
    ("vmap_jvp_grad", "captured_roots"),
    ("grad_vmap_grad", "recurrence"),
    ("vmap_functionalize", "countdown"),
    ("functionalize_vmap", "captured_roots"),
    pytest.param("grad_vmap_grad", "countdown", marks=pytest.mark.slow),
]


@pytest.mark.parametrize(("composition", "name"), CASES)
def test_one_trace_serves_every_path(composition, name, pure):
    (w, xs), program = inputs(), getattr(programs, name)
    jitted = Counted(ours(composition, program), pure)
    for batch in other_paths(xs):
        assert_close(jitted.run(w, batch), expected(composition, program, w, batch))
    assert jitted.misses <= 1


@pytest.mark.parametrize("turns", [0, 1, 2, 3, 4, 10, 17])
def test_the_gradient_of_a_loop_undoes_every_turn_once(turns):
    def power(w, n):
        return while_loop(lambda i, y: i < n, lambda i, y: (i + 1, y * w), (0, w * 0 + 1))[1]

    w = torch.tensor(1.1, dtype=torch.float64)
    assert_close(jit(grad(power))(w, torch.tensor(turns)), turns * w ** (turns - 1))


def test_backward_reaches_a_module_that_the_traced_path_did_not_use(pure):
    layer = torch.nn.Linear(3, 3).double()
    jitted = Counted(lambda x: cond(x[0] > 0, layer, torch.sin, (x,)), pure)
    taken, other = inputs()[1][:2]
    jitted.run(other)
    with torch.no_grad():
        layer.bias += 1
    result = jitted.run(taken)
    result.sum().backward()
    assert_close(result, layer(taken))
    assert_close(layer.weight.grad, taken.expand(3, 3))
    assert jitted.misses <= 1


def test_a_body_may_index_by_its_counter_and_write_its_own_tensors(pure):
    def reverse_prefix(xs, n):
        def body(i, out):
            out = out.clone()
            out[n - 1 - i] = xs[i] * torch.tensor(2.0)
            return i + 1, out

        return while_loop(lambda i, out: i < n, body, (0, torch.zeros(4)))[1]

    jitted, xs = Counted(vmap(reverse_prefix, (None, 0)), pure), torch.tensor([1.0, 2, 3, 4])
    assert jitted.run(xs, torch.tensor([4, 1])).tolist() == [[8, 6, 4, 2], [2, 0, 0, 0]]
    assert jitted.run(xs, torch.tensor([0, 2])).tolist() == [[0, 0, 0, 0], [4, 2, 0, 0]]
    assert jitted.misses <= 1


def test_a_carry_that_the_result_ignores_makes_no_nan():
    def f(x):
        body = lambda y, gap: (y / 2, (y - y).square().sqrt())  # noqa: E731
        return while_loop(lambda y, gap: y > 1, body, (x, x))[0]

    assert jit(grad(f))(torch.tensor(5.0)) == 1 / 8


@pytest.mark.parametrize("pure", [False, True])
def test_a_last_carry_that_nothing_uses_makes_no_nan(pure):
    def total(xs):
        return scan(lambda y, row: ((y + row).sqrt(), y * row), xs[0] * 1, xs)[1].sum()

    fast, xs = jit(grad(total), pure=pure), torch.tensor([1.0, 2.0, 3.0, -9.0])
    wanted = torch.autograd.grad(total(xs.requires_grad_()), xs)[0]
    assert wanted.isfinite().all()
    assert_close([fast(xs.detach()) for _ in range(2)], [wanted] * 2)


def test_a_carry_that_has_no_tangent_makes_no_nan():
    def f(x):
        body = lambda u, y: (u + 1, y * 2 + u.sqrt())  # noqa: E731
        return while_loop(lambda u, y: u < 3, body, (torch.zeros(()), x))[1]

    assert jit(lambda x: jvp(f, (x,), (x,))[1])(torch.tensor(1.0)) == 8


def test_no_grad_in_a_branch_is_kept():
    def scaled(x):
        with torch.no_grad():
            scale = x * x
        return scale * x

    assert jit(grad(lambda x: cond(x > 0, scaled, torch.neg, (x,))))(torch.tensor(3.0)) == 9


@pytest.mark.filterwarnings("ignore::layerstack.RetraceWarning")
def test_a_branch_that_returns_its_operand_returns_no_copy(pure):
    jitted = jit(lambda x: cond(x[0] > 0, lambda: x + 1, lambda: x).mul_(2), pure=pure)
    for _ in range(3):
        x = torch.ones(2)
        assert jitted(x).tolist() == [4, 4] and x.tolist() == [1, 1]
        assert jitted(x.neg_()) is x and x.tolist() == [-2, -2]


def _walk(c, x):
    return c.scan(lambda y, row: (y + row * random.random(), y), x[0], x)


def _counted_walk(c, x):
    turns = itertools.count()
    return c.while_loop(lambda y: y.sum() < 20, lambda y: (y + torch.tensor(next(turns)),), (x,))


def _fed_walk(c, x):
    rows = iter(x.exp())
    return c.scan(lambda y, _: (y * next(rows), y), x[0], x)


def _adder(amount):
    class Add(torch.autograd.Function):
        @staticmethod
        def forward(ctx, y):
            return y + amount

    return Add.apply


def _walk_through_functions(c, x):
    layers = map(_adder, itertools.count())
    return c.scan(lambda y, _: (next(layers)(y), y), x[0], x)


def _walk_with_a_frozen_turn(c, x):
    def total(x):
        turns = itertools.count()

        def step(y, row):
            with torch.set_grad_enabled(next(turns) > 0):
                return y + row, None

        return c.scan(step, x[0], x)[0].sum()

    return c.grad(total)(x)


@pytest.mark.filterwarnings("ignore::layerstack.RetraceWarning")
@pytest.mark.parametrize(
    "program", [_walk, _counted_walk, _fed_walk, _walk_through_functions, _walk_with_a_frozen_turn]
)
def test_a_loop_whose_turns_differ_runs_as_python(program):
    def results(wrap):
        random.seed(0)
        f = wrap(lambda x: program(layerstack, x))
        return [f(x) for x in xs], random.random()

    xs = torch.rand(5, 4, 2, dtype=torch.float64)
    assert_close(results(jit), results(lambda f: f))


def test_a_number_that_changes_between_calls_leaves_a_loop_staged():
    def decay(x, rate):
        return scan(lambda y, row: (y * rate + row * torch.tensor(2.0), y), x[0], x)[0]

    jitted, x = Counted(decay, False), torch.rand(9, 2)
    for rate in (0.1, 0.2, 0.3, 0.4, 0.5):
        assert_close(jitted.run(x, rate), decay(x, rate))
    assert jitted.misses <= 2


def _reads(c, x):
    return c.cond(x[0] > 0, lambda: x * int(x[0] * 3), lambda: x[x < 0].sum() * x)


def _writes(c, x):
    x = x.clone()
    c.cond(x[0] > 0, lambda: x.add_(1), lambda: x.mul_(2))
    return x


def _changes_shape(c, x):
    return c.cond(x[0] > 0, lambda: x[:1], lambda: x)


def _counts_in_floats(c, x):
    body = lambda i, y: (i + 1, y + i * 0.1)  # noqa: E731
    return c.while_loop(lambda i, y: y[0] < 1, body, (0, x))[1]


def _draws(c, x):
    return c.while_loop(lambda y: y[0] < 1, lambda y: (y + torch.rand(3),), (x,))[0]


def _gives_either_zero(c, x):
    y, zero = c.cond(x[0] > 0, lambda: (x + 1, 0.0), lambda: (x - 1, -0.0))
    return y / zero


@pytest.mark.parametrize(
    "program", [_reads, _writes, _changes_shape, _counts_in_floats, _draws, _gives_either_zero]
)
def test_what_cannot_be_staged_is_traced_along_each_path(program):
    jitted = jit(lambda x: program(layerstack, x))
    for seed, x in enumerate([*inputs()[1][:3]] * 2):
        torch.manual_seed(seed)
        wanted = program(Python, x)
        torch.manual_seed(seed)
        assert_close(jitted(x), wanted, rtol=0, atol=1e-14)


def _halved(y):
    y = y * 1
    y.register_hook(lambda g: g / 2)
    return y * 2


@pytest.mark.filterwarnings("ignore::layerstack.RetraceWarning")
@pytest.mark.parametrize("pure", [False, True])
@pytest.mark.parametrize(
    "f",
    [
        lambda x: cond(x.sum() > 0, lambda: _halved(x), lambda: x * 3),
        lambda x: while_loop(lambda y: y.sum() < 9, lambda y: (_halved(y),), (x,))[0],
        lambda x: scan(lambda y, row: (y + row, _halved(row)), x[0], x)[1],
    ],
    ids=["cond", "while_loop", "scan"],
)
def test_a_hook_inside_a_construct_acts(f, pure):
    fast = jit(grad(lambda x: f(x).sum()), pure=pure)
    assert [fast(torch.ones(3)).tolist() for _ in range(3)] == [[1.0] * 3] * 3


def test_a_staged_tensor_that_escapes_is_refused():
    kept = []

    def f(x):
        return cond(x > 0, lambda: kept.append(x + 1) or x, lambda: -x) + kept[0]

    with pytest.raises(layerstack.EscapedTensorError):
        jit(f)(torch.ones(()))


def _slope_by_autograd(c, w, x):
    x = x if x.requires_grad else x.clone().requires_grad_()
    y = c.while_loop(lambda y: y.sum() < 9, lambda y: (y * w * 3 + 2,), (x,))[0]
    return torch.autograd.grad(c.cond(x[0] > 0, lambda: y * y, lambda: y * 3).sum(), x)[0]


def test_plain_autograd_inside_jit_follows_each_path():
    (w, xs), jitted = inputs(), jit(lambda w, x: _slope_by_autograd(layerstack, w, x))
    for x in xs[:2]:
        assert_close(jitted(w, x), _slope_by_autograd(Python, w, x))


def test_plain_autograd_inside_a_jvp_goes_through_a_construct(pure):
    def force(c, w, x):
        x = x.clone().requires_grad_()
        energy = (programs.captured_roots(c, w, x) * programs.recurrence(c, w, x)).sum()
        return torch.autograd.grad(energy, x, create_graph=True)[0]

    (w, xs), v = inputs(), torch.ones(3, dtype=torch.float64)
    jitted = Counted(
        lambda w, x: jvp(lambda w: force(layerstack, w, x), (w,), (v,))[1].detach(), pure
    )
    for x in xs[:2]:
        wanted = Python.jvp(lambda w, x=x: force(Python, w, x), (w,), (v,))[1]
        assert_close(jitted.run(w, x), wanted)


def test_a_jvp_of_a_module_in_a_branch_is_traced_once(pure):
    layer = torch.nn.Linear(3, 3).double()
    f = lambda x: cond(x[0] > 0, layer, torch.neg, (x,))  # noqa: E731
    jitted, (taken, other) = Counted(lambda x: jvp(f, (x,), (x,))[1], pure), inputs()[1][:2]
    assert_close([jitted.run(other), jitted.run(taken)], [-other, layer.weight @ taken])
    assert jitted.misses <= 1


@pytest.mark.parametrize("mode", ["autocast", "inference"])
def test_the_modes_of_the_call_hold_in_a_branch(mode):
    def exact(x):
        with torch.autocast(x.device.type, enabled=False):
            return x @ x

    def f(c, x):
        return c.cond(x[0, 0] > 0, exact, lambda x: (x @ x).float(), (x,))

    xs = torch.randn(2, 3, 3).abs() * torch.tensor([1, -1]).view(2, 1, 1)
    jitted = jit(vmap(lambda x: f(layerstack, x)))
    with torch.autocast(xs.device.type) if mode == "autocast" else torch.inference_mode():
        for batch in (xs, -xs):
            assert_close(jitted(batch), torch.stack([f(Python, x) for x in batch]))


def test_each_function_is_recorded_once(monkeypatch):
    finish, graphs = Recorder.finish, []
    monkeypatch.setattr(Recorder, "finish", lambda *a: graphs.append(finish(*a)) or graphs[-1])
    jitted = jit(lambda x: cond(x[0] > 0, torch.sin, torch.cos, (x,)), pure=True)
    x = torch.ones(2)
    assert_close([jitted(x), jitted(x), jitted(-x)], [x.sin(), x.sin(), x.cos()])
    assert len(graphs) == 3  # The two branches, and the function around them.


def test_a_function_in_a_branch_may_return_a_view_of_its_input():
    class Same(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.view_as(x)

    def branch(x):
        shifted = x + 1
        same = Same.apply(shifted)
        return shifted.exp() + same

    jitted, x = Counted(lambda x: cond(x[0] > 0, branch, torch.neg, (x,)), True), torch.ones(2)
    assert_close([jitted.run(-x), jitted.run(x), jitted.run(2 * x)], [x, branch(x), branch(2 * x)])
    assert jitted.misses <= 1


def test_plain_backward_through_a_replayed_loop_keeps_detach_and_writes(pure):
    def f(c, w, xs):
        def step(carry, x):
            both = torch.zeros(2, 3, dtype=x.dtype)
            both[0] = carry * w
            both[1] = (carry + x).detach() * w
            return both.sum(0).tanh().view(3), carry.sum()

        return c.scan(step, xs[0], xs)[1].sum()

    (w, xs), jitted = inputs(), Counted(lambda w, xs: f(layerstack, w, xs), pure)
    w.requires_grad_()
    for batch in other_paths(xs)[:2]:
        found, wanted = jitted.run(w, batch), f(Python, w, batch)
        assert_close(torch.autograd.grad(found, w), torch.autograd.grad(wanted, w))
    assert jitted.misses <= 1


def test_plain_backward_through_an_op_that_has_a_forward_only_kernel(pure):
    bags, tokens = torch.nn.EmbeddingBag(5, 3), torch.tensor([[0, 1], [1, 4]])
    jitted = Counted(lambda p: cond(p, lambda: bags(tokens), lambda: 2 * bags(tokens)).sum(), pure)
    (slope,) = torch.autograd.grad(bags(tokens).sum(), bags.weight)
    for pred, factor in ((True, 1), (False, 2)):
        (found,) = torch.autograd.grad(jitted.run(torch.tensor(pred)), bags.weight)
        assert_close(found, factor * slope)
