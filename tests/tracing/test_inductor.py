"""The inductor back end. Each compilation takes seconds, so the programs are few and dense.

Most tests need only the part of Inductor that comes before its kernels, which is quick.
"""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from layerstack import UnsupportedError, grad, jit, private, vmap
from layerstack.core.shape_dtype import TensorMeta
from layerstack.tracing.inductor import regions
from layerstack.tracing.inductor.compiler import Kernels
from tests.oracles import loop, plain_grad, rand
from tests.passes.test_results import RELATED, relations
from tests.tracing.counting import Counted, misses_of, replayed
from tests.tracing.edges import EDGES, at_the_edges

pytestmark = pytest.mark.filterwarnings("error:jit replays")


def energy(x):
    return (x.sin() * x.roll(1)).sum()


def test_without_a_compiler_it_says_so_and_names_replay():
    from torch._inductor import config

    calls = []
    missing = config.patch({"cpp.cxx": ("/no/such/compiler",)})
    with missing, pytest.raises(UnsupportedError, match=r'C\+\+ compiler(.|\n)*backend="replay"'):
        jit(calls.append, backend="inductor")(torch.ones(2, device="cpu"))
    assert not calls


@pytest.mark.slow
def test_a_transformed_function_is_compiled_with_no_dynamo():
    from torch._dynamo.utils import counters

    def f(batch):
        return {"force": vmap(grad(energy))(batch["x"]), "same": batch["x"], "unit": torch.ones(2)}

    before, x = dict(counters["frames"]), rand(4, 3)
    counted = Counted(f, "inductor")
    counted({"x": rand(4, 3)})
    counted({"x": x})["unit"].zero_()
    got = counted({"x": x})
    assert_close(got["force"], loop(lambda x: plain_grad(energy, x), x))
    assert got["same"] is x and got["unit"].all()
    assert counted.runs == 1 and dict(counters["frames"]) == before
    with torch.profiler.profile() as profile:
        counted({"x": x})
    assert not any(event.name == "aten::cos" for event in profile.events())


@pytest.mark.slow
def test_guards_writes_and_draws_behave_as_in_the_function():
    def run(wrap):
        torch.manual_seed(0)
        total = torch.zeros(3)

        @wrap
        def f(x):
            total.add_(torch.rand(3))
            return (x * total).sin() if x[0] > 0 else x * total

        return [f(torch.full((3,), value)) for value in (1.0, -1.0, 2.0, -2.0)], total

    assert_close(run(jit(backend="inductor")), run(lambda f: f))


@pytest.mark.slow
def test_ordinary_autograd_works_and_an_error_names_the_line():
    def f(x, index):
        return (x[index] * 2).sin()

    x, index = rand(3).requires_grad_(), torch.tensor([2, 0])
    got = plain_grad(lambda x: replayed(f, x, index, backend="inductor").sum(), x)
    assert_close(got, plain_grad(lambda x: f(x, index).sum(), x))
    if x.device.type == "cpu":  # On a GPU a bad index ends the process.
        fast = jit(f, backend="inductor", pure=True)
        fast(x, index)
        with pytest.raises(IndexError, match=r"return \(x\[index\] \* 2\)"):
            fast(x, index + 5)


@pytest.mark.slow
def test_determinants_of_matrices_that_inductor_may_lay_out_otherwise():
    def logdet(x):
        return x.T.contiguous().slogdet().logabsdet + x.T.sin().slogdet().logabsdet

    def both(x):
        return logdet(x) + x.T.contiguous().det()

    x = rand(3, 3)
    assert_close(replayed(grad(logdet), x, backend="inductor"), plain_grad(logdet, x))
    compiled = jit(both, backend="inductor")
    for _ in range(2):
        assert_close(plain_grad(compiled, x), plain_grad(both, x))


@pytest.mark.slow
def test_narrowing_casts_nans_and_floors_are_kept():
    x = torch.tensor(EDGES)
    assert_close(replayed(at_the_edges, x, backend="inductor"), at_the_edges(x), equal_nan=True)


@pytest.mark.slow
def test_the_number_of_threads_may_grow_and_a_bad_index_still_raises():
    def f(table, index):
        return table[index].square().sum()

    table, index = rand(5, 64).cpu(), torch.zeros(4096, dtype=torch.long, device="cpu")
    before, fast = torch.get_num_threads(), Counted(f, "inductor")
    try:
        for count in (os.cpu_count(), os.cpu_count(), 4 * os.cpu_count(), 1, 2):
            torch.set_num_threads(count)
            assert_close(fast(table, index), f(table, index))
        with pytest.raises(IndexError, match="index 7 is out of bounds"):
            fast(table, index + 7)
    finally:
        torch.set_num_threads(before)


@pytest.fixture
def runs(monkeypatch):
    """Stop short of the kernels, and list the ops of each run that would be compiled."""
    from torch._functorch.aot_autograd import aot_module_simplified, make_boxed_func
    from torch._functorch.partitioners import min_cut_rematerialization_partition as partition

    def listed(part, tracked):
        calls = (node for node in part.nodes if node.op == "call_function")
        compiled.append([node.target.__name__.partition(".")[0] for node in calls])
        return by_inductor(part, tracked)

    def without_kernels(module, examples, *_):
        return aot_module_simplified(
            module, examples, lambda part, _: make_boxed_func(part), partition_fn=partition
        )

    compiled, by_inductor = [], regions._by_inductor
    monkeypatch.setattr(regions, "_by_inductor", listed)
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", without_kernels)
    monkeypatch.setattr("layerstack.tracing.inductor.runs.MIN_TRACKED_WORK", 0)
    monkeypatch.setattr(private, "find_cpp_compiler", lambda: None)
    return compiled


def chained(x, w):
    latent = (x * w).tanh()
    return latent, (latent @ w).sin(), *torch.var_mean(latent.exp(), 0), x.sin().cos()


@pytest.mark.parametrize("tracked", [False, True])
@pytest.mark.parametrize(
    "fn", [chained, *map(RELATED.get, ("twin_results", "view_and_base", "detached", "written"))]
)
def test_results_relate_as_the_functions_do(runs, fn, tracked):
    def padded(x, w):
        return fn(x.sin().cos(), w.sin().cos())

    x, w = rand(4, 4), rand(4, 4).requires_grad_(tracked)
    assert_close(
        relations(replayed(padded, x, w, backend="inductor"), w), relations(padded(x, w), w)
    )
    assert runs


def test_an_unused_result_takes_no_part_in_the_backward_pass(runs):
    def f(x, used, unused):
        trunk = (x * used).sin()
        return trunk.cos().sum(), (trunk * unused).square().sum().sqrt(), unused.exp().sum()

    x, used, unused = torch.zeros(3), *(torch.ones(3, requires_grad=True) for _ in range(2))
    loss, _, apart = replayed(f, x, used, unused, backend="inductor")
    loss.backward()
    assert used.grad.isfinite().all() and unused.grad is None
    apart.backward()
    assert_close(unused.grad, unused.exp())
    with pytest.raises(RuntimeError, match="a second time"):
        apart.backward()


def test_an_output_that_gets_no_gradient_adds_none(runs):
    class First(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x, y: x.clone())
        backward = staticmethod(lambda ctx, grad: (grad, None))

    def f(x):
        return First.apply(x.sin().sin(), x.square().sqrt()).sum()

    x = torch.zeros(2, requires_grad=True)
    assert_close(torch.autograd.grad(replayed(f, x, backend="inductor"), x)[0], torch.ones(2))


def test_training_on_forces(runs):
    w, x = rand(3, 3).requires_grad_(), rand(2, 3).requires_grad_()

    def potential(x):
        return (x @ w).relu().sum() + (x @ w).tanh().sum()

    def step(energy):
        (force,) = torch.autograd.grad(energy, x, create_graph=True)
        return torch.autograd.grad(energy + force.square().sum(), w)

    fast = Counted(potential, "inductor")
    assert_close([step(fast(x)) for _ in range(4)], [step(potential(x))] * 4)
    assert len(runs) == 1


def test_a_graph_may_be_retained_after_one_that_was_not(runs):
    x, fast = rand(3).requires_grad_(), Counted(energy, "inductor")
    for passes in ([False], [False], [False], [True, False]):
        y = fast(x)
        for keeps in passes:
            assert_close(torch.autograd.grad(y, x, retain_graph=keeps)[0], plain_grad(energy, x))


def test_gradients_may_be_batched(runs):
    def f(x):
        return x.sin() * x.sum()

    x, rows = rand(3).requires_grad_(), torch.eye(3, dtype=torch.float64)
    y, want = replayed(f, x, backend="inductor"), torch.autograd.functional.jacobian(f, x)
    assert_close(torch.autograd.grad(y, x, rows, True, is_grads_batched=True)[0], want)
    assert_close(vmap(lambda row: torch.autograd.grad(y, x, row, True)[0])(rows), want)


def test_a_backward_pass_needs_no_operand_that_the_function_overwrites(runs):
    def f(w, state):
        state.mul_(0.5)
        before = (w + state).sin().exp()
        state[0].add_(1)
        return (before + state).cos().sum()

    def two_steps(f, state):
        (slope,) = torch.autograd.grad(f(w, state) * f(w, state), w, create_graph=True)
        return slope

    w, state, fast = rand(3).requires_grad_(), rand(3), Counted(f, "inductor")
    for _ in range(3):
        assert_close(two_steps(fast, state.clone()), two_steps(f, state.clone()))
    assert runs


def test_writes_to_new_memory_are_compiled_unless_they_resize_it(runs):
    def filled(x):
        y = x.sin()
        y[0].add_(x[1])
        return y, y[0].cos_()

    def resized(x):
        return torch.mul(x.sin().cos(), x, out=x.new_empty(0)).view(-1).add_(2)

    x = rand(2, 2)
    for f in (filled, resized):
        assert_close(relations(replayed(f, x, backend="inductor"), x), relations(f(x), x))
    assert "add_" in runs[0] and "resize_" not in runs[1]


def test_writes_that_change_a_history_or_overlap(runs):
    def gains_history(x, w):
        flat = (y := x.sin().cos()).view(-1)
        y.add_(w)
        return flat.sin().cos().sum()

    def twice(x):
        torch._foreach_add_([y := x.sin().cos(), y], 1)
        return y

    x, w = rand(2, 2), rand(2, 2).requires_grad_()
    got = replayed(gains_history, x, w, backend="inductor")
    assert_close(torch.autograd.grad(got, w), torch.autograd.grad(gains_history(x, w), w))
    if x.device.type == "cpu":  # Elsewhere the two writes race.
        assert_close(replayed(twice, x, backend="inductor"), twice(x))


def test_views_hold_where_the_compiler_guesses_other_strides(runs):
    def loss(w, x):
        return F.conv1d(x.T[None], w.view(48, 24, 2), padding=1, groups=2, stride=2).sin().sum()

    f, w, x = vmap(grad(loss), in_dims=(None, 0)), rand(48, 48), rand(1, 1, 48)
    assert_close(replayed(f, w, x, backend="inductor"), f(w, x))
    assert runs


def test_a_result_whose_size_depends_on_values_is_replayed(runs):
    def f(x):
        return (x.sin()[x > 0] * 2).cos()

    x, fast = torch.tensor([1.0, -1.0]), jit(f, backend="inductor")
    for _ in range(4):
        assert_close(fast(x), f(x))


def test_what_cannot_be_compiled_is_replayed_with_a_warning(runs, monkeypatch):
    monkeypatch.setattr(private, "compile_with_inductor", None)
    x = rand(3)
    with pytest.warns(UserWarning, match=r"could not compile(.|\n)*x.roll"):
        assert_close(replayed(energy, x, backend="inductor"), energy(x))


@pytest.mark.skipif(torch.get_default_device().type != "cpu", reason="It would end the process.")
@pytest.mark.parametrize(
    ("loss", "bad", "error"),
    [
        (vmap(grad(F.cross_entropy)), -1, IndexError),
        (lambda x, y: x.gather(1, y[:, None] * 1 + 0).sin(), -1, RuntimeError),
        (lambda x, y: x.sin() * (7 // y[:, None]), 0, RuntimeError),
        (lambda x, y: F.binary_cross_entropy(y / 2, x[:, 0].float().sigmoid()), 3, RuntimeError),
    ],
    ids=["label", "index", "divisor", "probability"],
)
def test_checks_run_before_the_compiled_code(runs, loss, bad, error):
    def f(x, y):
        return loss(x.sin().cos(), y) * 2

    x, fast = rand(2, 3), Counted(f, "inductor")
    for _ in range(3):
        assert_close(fast(x, torch.tensor([1, 2])), f(x, torch.tensor([1, 2])))
    assert len(runs) == (2 if bad == 3 else 1)  # A probability is checked once it is computed.
    with pytest.raises(error):
        fast(x, torch.tensor([1, bad]))


@pytest.mark.slow
def test_kept_buffers_serve_one_call_at_a_time():
    def f(x, w):
        hidden = (x @ w).tanh()
        return (hidden @ w).sum(0), hidden.sum(1)

    fast, w, xs = jit(f, "inductor", pure=True), rand(9, 9), rand(200, 9, 9)
    fast(xs[0], w)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: fast(x, w), xs))
    assert_close(results, [f(x, w) for x in xs])


@pytest.mark.slow
def test_a_second_compilation_comes_from_inductors_cache():
    from torch._dynamo.utils import counters

    for _ in range(2):
        hits = counters["inductor"]["fxgraph_cache_hit"]
        jit(vmap(grad(energy)), "inductor", pure=True)(rand(4, 3))
    assert counters["inductor"]["fxgraph_cache_hit"] == hits + 1


@pytest.mark.parametrize("pure", [False, True])
def test_one_compilation_serves_every_size_and_its_backward(runs, pure):
    def f(xs):
        return vmap(lambda x: ((x @ w @ x.T).softmax(-1) @ x)[1:].reshape(-1).sin().mean())(xs)

    def with_slope(fn, xs):
        return (y := fn(xs)), torch.autograd.grad(y.sum(), w)

    fast, w = jit(f, "inductor", pure=pure), rand(4, 4).requires_grad_()
    for batch, length in ((5, 7), (7, 3), (4, 9), (9, 5), (6, 8), (3, 6)):
        fast(rand(batch, length, 4))
    count = len(runs)
    for xs in (rand(8, 4, 4), rand(2, 11, 4), rand(10, 3, 4)):
        got, misses = misses_of(lambda xs=xs: with_slope(fast, xs))
        assert_close(got, with_slope(f, xs))
        assert not misses
    assert len(runs) == count
    assert_close(with_slope(fast, xs[:1, :2]), with_slope(f, xs[:1, :2]))


def test_a_size_that_the_compiler_has_ruled_out_gets_code_of_its_own(runs):
    like = TensorMeta(("n",), (1,), 0, torch.float64, rand(1).device, False, False)
    kernels = Kernels(lambda x: (x * 2 if x.shape[0] < 9 else x * 3,), 1, [like], {"n": 4}, False)
    for size, factor in ((5, 2), (12, 3), (8, 2), (20, 3)):
        code, sizes = kernels.code_for([x := rand(size)])
        assert_close(code.call(*sizes, x)[0], factor * x)
    assert len(kernels.codes) == 2 and kernels.code_for([rand(1)])[0] is None
