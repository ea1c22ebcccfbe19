"""Misses that compute nothing, and one graph for every size."""

import gc
import runpy
import threading
import warnings
import weakref
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as nnf
from torch.profiler import profile
from torch.testing import assert_close

import layerstack as ls
from layerstack import functional_call, grad, jit, jvp, vmap
from layerstack.graphs.hollow import Shapes
from tests.tracing.counting import forget_steps, misses_of, rehearsing, segment_jit
from tests.tracing.segments.programs import PLACES, from_call, same_with_jit

pytestmark = pytest.mark.filterwarnings("ignore::layerstack.RetraceWarning")


def clipped_sum(model, loss):
    def one(params, x, y):
        return loss(functional_call(model, params, (x[None],)), y[None])

    def step(params, x, y):
        grads = vmap(grad(one), (None, 0, 0), randomness="different")(params, x, y).values()
        norms = torch.stack([g.flatten(1).norm(dim=1) for g in grads]).norm(dim=0)
        scale = (1 / (norms + 1e-6)).clamp(max=1)
        return [torch.einsum("b,b...->...", scale, g) / max(len(x), 1) for g in grads]

    return step


def weights(model):
    return {name: p.detach() for name, p in model.named_parameters()}


def misses_over(f, calls, **tolerance):
    """Compare each call of `jit(f)` with one of `f` on the same draws. List the misses."""
    fast, misses = jit(f), []
    for i, args in enumerate(calls):
        torch.manual_seed(i)
        got, count = misses_of(lambda args=args: fast(*args))
        after = torch.rand(1)
        torch.manual_seed(i)
        assert_close((got, after), (f(*args), torch.rand(1)), **tolerance)
        misses.append(count)
    return misses


def largest_allocation(run):
    with profile(profile_memory=True) as seen:
        run()
    return max(event.self_cpu_memory_usage for event in seen.events())


@pytest.mark.parametrize("spelling", ["mapped", "closed over"])
def test_per_sample_gradients_are_never_formed(spelling):
    def loss(w, x):
        return (x @ w).sin().sum()

    def norms(w, xs):
        if spelling == "mapped":
            return vmap(grad(loss), (None, 0))(w, xs).flatten(1).norm(dim=1)
        return vmap(lambda x: grad(loss)(w, x))(xs).flatten(1).norm(dim=1)

    fast, w = jit(norms), torch.randn(256, 256) / 16
    for size in (64, 60, 70, 50):
        xs, results = torch.randn(size, 256), []
        assert largest_allocation(lambda xs=xs: results.append(fast(w, xs))) < 4 * w.nbytes  # noqa: B023
        assert_close(results[0], norms(w, xs), rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    ("sizes", "graphs"),
    [
        ((8, 7, 6, 9, 7), [1, 0, 1, 0, 0]),
        ((8, 7, 8, 7, 7), [1, 0, 0, 1, 0]),
        ((8, 16, 16), [1, 1, 0]),
    ],
)
def test_a_second_size_waits_for_a_graph_that_would_save_no_memory(sizes, graphs):
    def loss(w, x):
        return (x @ w).sin().sum()

    def f(w, xs):
        return vmap(grad(loss), (None, 0))(w, xs).cumsum(0)

    fast, w, built = jit(f), torch.randn(4, 4), []
    with rehearsing():
        for size in sizes:
            xs, before = torch.randn(size, 4), ls.replay_stats().compiles
            assert_close(fast(w, xs), f(w, xs))
            built.append(ls.replay_stats().compiles - before)
    assert built == graphs


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("affine", [True, False])
def test_rehearsed_gradients_of_convolutions_and_norms_keep_their_layout(layout, affine):
    first, last = nn.Conv2d(2, 4, 3, bias=affine), nn.Conv2d(4, 4, 1, bias=False)
    norms = nn.GroupNorm(2, 4, affine=affine), nn.LayerNorm(3, elementwise_affine=affine)
    model = nn.Sequential(first, *norms, last)
    f = grad(lambda params, x: functional_call(model, params, (x,)).sin().sum(), (0, 1))
    args = weights(model), torch.randn(3, 2, 5, 5).contiguous(memory_format=layout)
    before = ls.replay_stats().compiles
    with rehearsing():
        assert_close(jit(f)(*args), f(*args), check_stride=True)
    assert ls.replay_stats().compiles == before + 1


def test_convolutions_are_factored_with_one_tap_and_after_other_models():
    for model in (
        nn.Conv1d(256, 256, 2, dilation=3),
        nn.Conv1d(256, 256, 3),
        nn.Conv1d(256, 256, 1),
    ):
        f = clipped_sum(model, lambda y, _: y.sin().sum())
        fast = jit(f)
        for size in (40, 44, 48):
            args, results = (weights(model), torch.randn(size, 256, 4), torch.ones(size)), []
            assert largest_allocation(lambda: results.append(fast(*args))) < 4 * model.weight.nbytes  # noqa: B023
            assert_close(results[0], f(*args))


def test_windows_that_overlap_come_out_of_a_vmap_as_a_copy_at_any_size():
    def f(x):
        return vmap(lambda row: (row * 2).unfold(0, 2, 1))(x).add_(1)

    assert misses_over(f, [(torch.randn(2, n),) for n in (5, 9, 4, 6)])[-1] == 0


def written_through_a_pick(x):
    def f(x, i):
        y = (x * 1).permute(2, 0, 1)
        y[i].contiguous().mul_(3)
        return y

    return vmap(f)(x, torch.arange(2))


def written_through_a_slice(x):
    y = x * 1
    y[:, 1:].contiguous().mul_(2)
    y.transpose(0, 1).reshape(-1).add_(1)
    return y


@pytest.mark.parametrize(
    "f",
    [
        written_through_a_pick,
        ls.functionalize(written_through_a_slice, remove="mutations_and_views"),
    ],
)
def test_a_copy_stays_a_copy_at_any_size(f):
    calls = [(torch.randn(2, m + 1, n, m),) for n, m in ((3, 4), (4, 5), (5, 3), (6, 7))]
    assert misses_over(f, calls)[-1] == 0


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.place = nn.Embedding(11, 8), nn.Embedding(32, 8)
        self.qkv, self.norm = nn.Linear(8, 24), nn.LayerNorm(8)

    def forward(self, tokens):
        batch, length = tokens.shape
        x = self.embed(tokens) + self.place(torch.arange(length))
        q, k, v = self.qkv(self.norm(x)).view(batch, length, 3, 2, 4).permute(2, 0, 3, 1, 4)
        mixed = nnf.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + nnf.dropout(mixed.transpose(1, 2).reshape(batch * length, 8), 0.2)
        return (x @ self.embed.weight.T).mT


@pytest.mark.skipif(torch.__version__ < "2.12", reason="its matmul fixes the sizes")
def test_one_graph_serves_every_batch_size_and_length():
    def batch(size, length):
        tokens = torch.randint(11, (size, length + 1))
        return weights(model), tokens[:, :-1], tokens[:, 1:]

    model = Text()
    shapes = [(5, 7), (4, 9), (3, 6), (6, 12), (2, 3), (8, 8), (3, 30), (1, 5), (4, 1), (7, 2)]
    misses = misses_over(clipped_sum(model, nnf.cross_entropy), [batch(*s) for s in shapes])
    assert misses[3:7] == [0] * 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_convolutional_network_takes_any_batch_size(dtype):
    layers = nn.Conv2d(2, 4, 3), nn.GroupNorm(2, 4), nn.SiLU(), nn.Flatten(), nn.Linear(36, 3)
    model = nn.Sequential(*layers).to(dtype)
    calls = [
        (weights(model), torch.randn(n, 2, 5, 5, dtype=dtype), torch.randint(3, (n,)))
        for n in (5, 4, 3, 6, 2, 9, 1, 7)
    ]
    loose = {"rtol": 0.05, "atol": 0.02} if dtype is torch.bfloat16 else {}
    misses = misses_over(clipped_sum(model, nnf.cross_entropy), calls, **loose)
    assert misses[3:] == [0, 0, 0, 1, 0]


PROGRAMS = {
    "a mean": lambda x: vmap(grad(lambda r: (r - r.mean()).square().mean()))(x),
    "a squeeze": lambda x: vmap(lambda r: r[1:].squeeze().unsqueeze(0).sum(0))(x),
    "a branch on a size": lambda x: vmap(lambda r: r.sin() if len(r) % 2 else r[::2])(x),
    "halves": lambda x: vmap(lambda r: r[: len(r) // 2].sum() - r[-(len(r) // 3) :].sum())(x),
    "chunks": lambda x: vmap(torch.cos, chunk_size=2)(x) if len(x) else x,
    "rows": lambda x: [*vmap(torch.exp)(x).unbind()],
    "a Jacobian": lambda x: ls.jacrev(lambda x: x.cumsum(0).sin().sum(1))(x) if len(x) else x,
    "a size as a number": lambda x: jvp(lambda x: x / (1 + x.shape[0]) ** 0.5, (x,), (x,)),
    "a mask": lambda x: grad(lambda x: x[x > 0].exp().sum() * x[x > 0.5].sum())(x),
    "a count": lambda x: grad(lambda x: (x[x > 0] * torch.arange(len(x[x > 0]))).sum())(x),
    "nonzero": lambda x: grad(lambda x: x[(x > 0).nonzero().unbind(1)].square().sum())(x),
    "a size that is read": lambda x: grad(lambda x: x.sum() * x.new_ones(int((x > 0).sum())).sum())(
        x
    ),
    "draws": lambda x: vmap(lambda r: r + torch.randn(len(r)), randomness="different")(x),
    "a broadcast": lambda x: vmap(lambda r: r[:3, None] * r[2:])(x),
}
SIZES = st.lists(st.tuples(st.integers(0, 7), st.integers(0, 7)), min_size=8, max_size=8)


@pytest.mark.parametrize("name", PROGRAMS)
@settings(max_examples=2)
@given(shapes=SIZES)
def test_any_sizes_give_what_the_function_gives(name, shapes):
    forget_steps()
    shapes = [(4, 6), (5, 8), (6, 10), (7, 12), (3, 3), (2, 2), (3, 4), (1, 1), (0, 3), *shapes]
    misses_over(PROGRAMS[name], [(torch.randn(shape),) for shape in shapes])


@pytest.mark.parametrize("name", ["a mask", "a count", "nonzero", "a size that is read"])
def test_a_size_from_data_needs_no_new_graph(name):
    calls = [(torch.randn(9, 8),) for _ in range(14)]
    assert misses_over(PROGRAMS[name], calls)[-6:] == [0] * 6


def test_a_window_that_changes_needs_no_new_graph_and_is_still_checked():
    fast, x = jit(vmap(lambda row, i: row.narrow(0, i, 2) * 2, (0, None))), torch.randn(2, 12)
    results = [misses_of(lambda i=i: fast(x, i)) for i in range(9)]
    assert_close([y for y, _ in results], [2 * x[:, i : i + 2] for i in range(9)])
    assert [misses for _, misses in results[-4:]] == [0] * 4
    with pytest.raises(RuntimeError, match="exceeds"):
        fast(x, 11)


def test_an_error_at_one_size_is_caught_where_the_function_catches_it():
    def f(x, y):
        try:
            return x + y
        except RuntimeError:
            return x - 1

    sizes = [(4, 4), (5, 5), (6, 6), (7, 7), (7, 6), (3, 1), (8, 8)]
    calls = [(torch.randn(2, n), torch.randn(2, m)) for n, m in sizes]
    assert misses_over(vmap(f), calls)[3::3] == [0, 0]


def test_a_number_and_a_size_may_both_change_and_an_optimiser_may_follow():
    def run(wrap):
        torch.manual_seed(0)
        w, misses = torch.ones(3), []

        @wrap
        def step(xs, rate):
            grads = vmap(grad(lambda w, x: (w * x).sin().sum()), (None, 0))(w, xs)
            w.sub_(rate * grads.mean(0))

        for i, size in enumerate((5, 7, 4, 9, 11, 8, 3, 10, 6)):
            xs = torch.randn(size, 3)
            misses.append(misses_of(lambda xs=xs, i=i: step(xs, 0.5 / (i + 1)))[1])
        return w, misses

    (got, misses), (wanted, _) = run(jit), run(lambda f: f)
    assert_close(got, wanted)
    assert misses[-4:] == [0] * 4


def test_plain_autograd_sees_a_graph_of_any_size():
    w = torch.randn(3, requires_grad=True)
    f = vmap(lambda x, scale: (x * scale).sin() * w, (0, None))
    fast = jit(f)
    for size in (3, 4, 5, 6):
        x = torch.randn(size, 3)
        got, wanted = (torch.autograd.grad(g(x, w * 2).sum(), w) for g in (fast, f))
        assert_close(got, wanted)


REHEARSED = {
    "a draw": lambda x: x * torch.rand_like(x),
    "a read": lambda x: x * 2 if x.isfinite().all() else x,
    "an op with no fake kernel": lambda x: x + torch.geqrf(x.detach()[None])[1],
    "a break": lambda x: x * len(ls.current_stack()[:0]),
    "a warning": lambda x: warnings.warn("again", stacklevel=1) or x,
}


@pytest.mark.filterwarnings("ignore:again")
@pytest.mark.parametrize("first", [0, 4])
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("name", REHEARSED)
def test_a_rehearsal_changes_nothing(name, place, first):
    with rehearsing():
        same_with_jit(from_call(first, place, REHEARSED[name]))


def test_chunks_share_their_draws_in_a_rehearsal_too():
    f = vmap(lambda x: x + torch.rand(3), randomness="same", chunk_size=2)
    with rehearsing():
        misses_over(f, [(torch.zeros(6, 3),)] * 3)


def test_a_kernel_is_held_to_the_strides_that_were_predicted(monkeypatch):
    def transposed(self, op, args, kwargs):
        result = find(self, op, args, kwargs)
        if op.name == "sin":
            result.layout = result.layout._replace(stride=(1, 3))
        return result

    find, x = Shapes._find, torch.randn(3, 4)
    monkeypatch.setattr(Shapes, "_find", transposed)
    with rehearsing():
        assert_close(jit(lambda x: vmap(torch.sin)(x).T.reshape(-1))(x), x.sin().T.reshape(-1))


@pytest.mark.parametrize("ending", ["well", "with an error", "in a break"])
def test_a_rehearsal_leaves_no_thread_and_keeps_no_tensor(ending):
    def f(x):
        y = x.sin()
        if ending == "with an error":
            raise KeyError
        return y.sum() * (len(ls.current_stack()) if ending == "in a break" else 1)

    fast, threads, kept = jit(vmap(grad(f))), threading.active_count(), []
    gc.disable()
    try:
        with rehearsing():
            for size in (3, 4, 5, 6):
                x = torch.randn(size, 2)
                kept.append(weakref.ref(x))
                try:
                    assert fast(x).shape == x.shape
                except KeyError:
                    assert ending == "with an error"
                del x
        if ending == "with an error":  # Its traceback is in a cycle.
            gc.collect()
        assert [reference() for reference in kept] == [None] * 4
    finally:
        gc.enable()
    assert threading.active_count() == threads


def test_the_example_of_private_training_replays_after_its_first_steps(capsys):
    example = runpy.run_path(str(Path(ls.__file__).parents[1] / "docs/examples/dp_sgd.py"))
    _, misses = misses_of(lambda: example["train"](*example["make_data"](0, 1), 40, mesh=None))
    assert misses <= 4 and float(capsys.readouterr().out.split()[1][:-1]) > 0.85


UNSUPPORTED = {
    "a product of bools": lambda x: (x > 0) @ (x > 0).T,
    "a special function in half precision": lambda x: torch.special.erfcx(x.bfloat16()),
    "softmax of ints": lambda x: x.long().softmax(0),
    "mixed dtypes": lambda x: x @ x.double(),
    "mixed dtypes in a norm": lambda x: nnf.layer_norm(x, (300,), torch.ones(300).double()),
    "a number that does not fit": lambda x: x.half().masked_fill(x > 0, -1e9),
    "a negative power of ints": lambda x: x.long() ** -1,
    "a write to an expanded tensor": lambda x: (x[0] * 1).expand(300, 300).add_(x),
    "shapes that do not fit": lambda x: x + x[1:],
    "rows that are too short to add": lambda x: x.index_add(0, torch.arange(300), x[:, 1:]),
    "a slice that is too short": lambda x: x.slice_scatter(x, 0, 0, 2),
    "a filling that does not fit": lambda x: torch.full_like(x.half(), -1e9),
    "one that overflows float32": lambda x: (x * 1).fill_(1e40),
    "a write of a part to the whole": lambda x: (y := x * 1).sub_(y[0]),
    "a write of the transpose": lambda x: (y := x * 1).add_(y.T),
    "the largest of none": lambda x: x[:0].max(),
    "a label out of range": lambda x: nnf.one_hot(x.long().abs() + 3, 3),
    "a product with bools": lambda x: x @ (x > 0),
    "a diagonal of bools that is too wide": lambda x: (x > 0).diagonal_scatter(x > 1),
    "a table of boundaries": lambda x: torch.bucketize(x, x[:2]),
}


@pytest.mark.parametrize("name", UNSUPPORTED)
def test_a_first_call_on_large_tensors_catches_what_the_function_catches(name, capfd):
    def f(x):
        try:
            return UNSUPPORTED[name](x)
        except RuntimeError:
            return x + 1

    x = torch.randn(300, 300)
    with rehearsing():
        assert_close(segment_jit(f)(x), x + 1)
    assert not capfd.readouterr().err


def test_a_rehearsal_that_fails_while_it_repeats_draws_leaves_the_generator_as_it_was():
    def f(x):
        noise = torch.rand(3), torch.rand(2), torch.geqrf(x[None])[1]  # It has no fake kernel.
        return x.sum() * noise[0].sum() * noise[1].sum() * noise[2] + x.new_ones(sizes[0]).sum()

    def program(x, size):
        sizes[:] = [size]
        return vmap(f, randomness="different")(x)

    sizes = []
    misses_over(program, [(torch.randn(2, 3), size) for size in (2, 3, 4, 5)])


def test_a_kernel_warns_in_a_rehearsed_graph(capfd):
    fast = jit(vmap(lambda x: x[:1].var()))
    with rehearsing():
        for _ in range(3):
            with pytest.warns(UserWarning, match="degrees of freedom"):
                assert fast(torch.randn(2, 3)).isnan().all()
    assert not capfd.readouterr().err
