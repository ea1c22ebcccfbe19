"""Loops under jit: with Inductor, with draws, and with a backward pass."""

import pytest
import torch
from torch.testing import assert_close

from layerstack import grad, jacrev, jit, jvp, scan, vmap, while_loop
from layerstack.control import api, turns
from layerstack.tracing.inductor.loops import CompiledLoop
from tests.control import programs
from tests.control.programs import expected, inputs, ours
from tests.oracles import rand
from tests.tracing.counting import misses_of
from tests.tracing.test_inductor import runs  # noqa: F401

pytestmark = pytest.mark.filterwarnings("error:jit replays")
without_kernels = pytest.mark.usefixtures("runs")
both_kinds = pytest.mark.parametrize("pure", [False, True], ids=["default", "pure"])


@pytest.fixture(autouse=True)
def stage_every_scan(monkeypatch):
    monkeypatch.setattr(api, "MAX_UNROLLED", 0)


@pytest.fixture
def compiled(monkeypatch):
    """For each run of a compiled loop, whether it served."""

    def noting(*args):
        result = run(*args)
        served.append(result is not None)
        return result

    run, served = CompiledLoop.run, []
    monkeypatch.setattr(CompiledLoop, "run", noting)
    return served


def recurrent(w, xs):
    def step(carry, x):
        new = (w @ carry[0] + x).tanh()
        return (carry[1], new), new.square().sum()

    return scan(step, (xs[0], xs[1]), xs)[1].mean()


@pytest.mark.slow
def test_a_scan_and_its_backward_are_compiled_whole(compiled):
    fast, w = jit(grad(recurrent), "inductor", pure=True), rand(3, 3)
    for xs in rand(3, 7, 3):
        assert_close(fast(w, xs), grad(recurrent)(w, xs))
    assert compiled == [True] * 4


@without_kernels
@pytest.mark.parametrize(
    ("composition", "name"), [("per_sample_grad", "countdown"), ("vmap", "cond_in_loop")]
)
def test_a_compiled_while_loop_serves_every_path(composition, name):
    (w, xs), program = inputs(), getattr(programs, name)
    fast = jit(ours(composition, program), "inductor")
    for batch in (xs, -xs.roll(1, 0) * 1.3, xs.abs() * 0.21):
        assert_close(fast(w, batch), expected(composition, program, w, batch))


@without_kernels
def test_plain_autograd_goes_back_through_a_compiled_loop(compiled):
    fast, w, xs = jit(recurrent, "inductor", pure=True), rand(3, 3).requires_grad_(), rand(6, 3)

    def slopes(f, create_graph):
        (first,) = torch.autograd.grad(f(w, xs), w, create_graph=create_graph)
        return torch.autograd.grad(first.square().sum(), w) if create_graph else first

    for create_graph in (False, False, False, True):
        assert_close(slopes(fast, create_graph), slopes(recurrent, create_graph))
    assert compiled == [True] * 5


@without_kernels
def test_an_index_in_a_compiled_loop_is_checked(compiled):
    def total(table, rows):
        return scan(lambda c, i: (c + table.index_select(0, i[None])[0], None), table[0], rows)[0]

    fast, table, rows = jit(total, "inductor", pure=True), rand(3, 2), torch.tensor([0, 2, 1])
    for _ in range(2):
        assert_close(fast(table, rows), total(table, rows))
    with pytest.raises(IndexError):
        fast(table, -rows)
    assert compiled == [True, False]


def test_the_gradient_of_a_while_loop_takes_each_turn_a_fixed_number_of_times(monkeypatch):
    def power(w, n):
        return while_loop(lambda i, y: i < n, lambda i, y: (i + 1, y * w), (0, w * 0 + 1))[1]

    fast, calls = jit(vmap(grad(power), (None, 0)), pure=True), []
    w, counts = torch.tensor(1.01, dtype=torch.float64), torch.tensor([100, 0, 7])
    fast(w, counts.flip(0) // 7)
    replayed = turns._Turns._replayed
    counting = lambda *given: lambda *xs: calls.append(1) or replayed(*given)(*xs)  # noqa: E731
    monkeypatch.setattr(turns._Turns, "_replayed", counting)
    assert_close(fast(w, counts), counts * w ** (counts - 1))
    assert len(calls) <= 4 * 100 + 1


def test_a_while_loop_has_a_jacobian_and_a_second_derivative():
    def root(a):
        return while_loop(
            lambda x: (x * x - a).abs().max() > 1e-9, lambda x: (x + a / x) / 2, (a,)
        )[0]

    a = rand(2).abs() + 2
    assert_close(jit(jacrev(root))(a), (0.5 / a.sqrt()).diag())
    second = jit(lambda a: jvp(grad(lambda a: root(a).sum()), (a,), (torch.ones_like(a),))[1])
    assert_close(second(a), -0.25 * a**-1.5, atol=1e-5, rtol=0)


def walk(x, length=5):
    def step(x, _):
        return torch.nn.functional.dropout(x.sin(), 0.2) + x * torch.randn_like(x), x.sum()

    return scan(step, x, None, length=length)[1].sum()


def until_far(x):
    return while_loop(lambda x: x.norm() < 4, lambda x: x + torch.rand_like(x), (x,))[0]


SAMPLERS = {
    "scan": walk,
    "vmap": vmap(walk, randomness="different"),
    "same": vmap(walk, randomness="same"),
    "grad": vmap(grad(walk), randomness="different"),
    "grad_vmap": grad(lambda xs: vmap(walk, randomness="different")(xs).sum()),
    "while_loop": vmap(until_far, randomness="different"),
}


def draws_of(fn, xs):
    torch.manual_seed(0)
    return [fn(x + torch.rand(2)) for x in xs], torch.rand(2)


@both_kinds
@pytest.mark.parametrize("name", SAMPLERS)
def test_a_loop_that_draws_gets_the_numbers_of_the_python_loop(name, pure):
    xs, fast = rand(3, 4, 2), jit(SAMPLERS[name], pure=pure)
    got, misses = misses_of(lambda: draws_of(fast, xs))
    assert_close(got, draws_of(SAMPLERS[name], xs))
    assert misses == 1


@pytest.mark.parametrize("transform", [lambda f: f, grad])
def test_a_scan_that_draws_stays_rolled(transform):
    sampler = vmap(transform(lambda x: walk(x, 300)), randomness="different")
    assert len(jit(sampler).graph(rand(4, 2)).graph.nodes) < 60


def _forked():
    with torch.random.fork_rng():
        return torch.rand(2)


def _seeded():
    torch.manual_seed(0)
    return torch.rand(2)


@pytest.mark.filterwarnings("ignore::layerstack.RetraceWarning")
@pytest.mark.parametrize(("noise", "pure"), [(_forked, False), (_forked, True), (_seeded, False)])
def test_a_body_may_set_the_generator(noise, pure):
    def f(x):
        return scan(lambda x, _: (x + noise(), x), x, None, length=4)

    def results(fn):
        torch.manual_seed(0)
        return [fn(x) for _ in range(3)], torch.rand(2)

    x = rand(2)
    assert_close(results(jit(f, pure=pure)), results(f))


@without_kernels
def test_one_compiled_loop_serves_every_length(compiled):
    fast, w = jit(grad(recurrent), "inductor"), rand(3, 3)
    for length in (5, 7, 4, 9):
        fast(w, rand(length, 3))
    compiled.clear()
    for xs in (rand(12, 3), rand(3, 3)):
        got, misses = misses_of(lambda xs=xs: fast(w, xs))
        assert_close(got, grad(recurrent)(w, xs))
        assert not misses
    assert compiled == [True] * 4
