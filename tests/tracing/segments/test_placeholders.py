"""Placeholders become the values that they stand for, wherever the function has put them."""

import dataclasses
import gc
import itertools
import random
import types
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import layerstack as ls
from layerstack import grad, jit, vmap
from layerstack.tracing import executable, owner
from layerstack.tracing.segments import course, steps
from tests.oracles import peak_bytes, rand
from tests.tracing.counting import in_segment, misses_of, segment_jit
from tests.tracing.segments.programs import LATE, PLACES, same_with_jit


@pytest.mark.parametrize("first", [0, LATE])
@pytest.mark.parametrize("place", ["after a transform", "in grad", "in jvp"])
def test_stored_tensors_get_their_values(place, first):
    def make(wrap):
        log, owner, turn = [], types.SimpleNamespace(mean=torch.zeros(4)), [0]

        def f(x):
            y = x.tanh()
            if turn[0] >= first:
                log.append(y.detach())
            owner.mean = 0.9 * owner.mean + x.detach()
            return y

        fast = wrap(PLACES[place](f))
        return lambda i, x: (turn.insert(0, i), fast(x), [y + 0 for y in (*log, owner.mean)])[1:]

    same_with_jit(make)


def test_a_tensor_that_escapes_from_a_vmap_raises_when_used():
    log = []
    fast = jit(vmap(lambda x: (log.append(x * 2), x.sin())[1]))
    for x in rand(4, 3, 2):
        assert_close(fast(x), x.sin())
    for escaped in log:
        assert escaped.shape == (2,)
        with pytest.raises(ls.EscapedTensorError):
            escaped + 1


def test_results_are_plain_tensors_with_their_own_attributes_and_memory():
    def f(x, i):
        y, unused = vmap(torch.sin)(x), x.cos() * 2
        y.turn = unused.turn = i
        return y, y, y[0], x, x[1], isinstance(y, torch.Tensor) and not hasattr(y + 1, "turn")

    fast, results = jit(f), []
    for i, x in enumerate(rand(5, 3, 2)):
        y, same, row, given, view, is_tensor = fast(x, i)
        assert type(y) is torch.Tensor and vars(y) == {"turn": i} and is_tensor
        assert (
            same is y and given is x and row._base is not x and view.data_ptr() == x[1].data_ptr()
        )
        row.zero_()
        results.append((y, torch.cat([0 * x[:1], x[1:].sin()])))
    assert_close(*zip(*results, strict=True))


def test_a_weak_reference_to_an_intermediate_dies():
    references = []
    fast = segment_jit(lambda x: (references.append(weakref.ref(y := x.sin())), y + 1)[1])
    for x in rand(4, 2):
        assert_close(fast(x), x.sin() + 1)
        assert references[-1]() is None


@dataclasses.dataclass
class Batch:
    x: torch.Tensor
    gain: float
    notes: list


@pytest.mark.parametrize("chunk_size", [None, 2])
def test_the_users_own_objects_pass_through_a_transform_as_they_are(chunk_size):
    def make(wrap):
        def f(batch, log, a, b):
            log.append(batch.gain)
            y = batch.x.exp() if len(log) < 9 else batch.x.sin()
            return Batch(y * batch.gain * a + b, 1.0, batch.notes)

        @wrap
        def step(x, i):
            batch, log = Batch(x, 0.5 + i, [i]), [0.0] * 2 * i
            result = vmap(f, (0, None, None, None), chunk_size=chunk_size)(batch, log, 2, 1 + i % 2)
            return result.x, result.notes is batch.notes, log

        return lambda i, x: step(x, i)

    same_with_jit(make)


@pytest.mark.parametrize("transform", [ls.vjp, ls.linearize])
def test_a_returned_closure_works_later(transform):
    def make(wrap):
        fast = wrap(lambda x: transform(torch.sin, x)[1])
        return lambda i, x: fast(x)(x * 2)

    same_with_jit(make, replays=False)


def test_plain_autograd_sees_a_replay_and_its_stored_intermediates():
    def make(wrap):
        w, kept = torch.randn(4, dtype=torch.float64, requires_grad=True), []
        fast = wrap(lambda x: (kept.append(h := vmap(lambda r: r * w)(x)), h.sin().sum())[1])
        return lambda i, x: torch.autograd.grad(fast(x), (w, kept[-1]))

    same_with_jit(make, replays=True)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_call_may_be_made_in_any_grad_mode(mode):
    def make(wrap):
        w = torch.randn(4, dtype=torch.float64, requires_grad=True)
        fast = wrap(lambda x: vmap(grad(lambda r: (r * w).sin().sum()))(x) * w)

        def step(i, x):
            with mode() if i % 2 == 0 else torch.enable_grad():
                y = fast(x)
            return y.detach().clone(), y.requires_grad, y.is_inference()

        return step

    same_with_jit(make, replays=True)


NUMBERS = {
    "product": lambda x, n: n * x / n**2,
    "sum": lambda x, n: n - x + n,
    "quotient": lambda x, n: n / (x * x + 1),
    "in place": lambda x, n: (x * 1).mul_(n).add_(x, alpha=n),
    "addcmul": lambda x, n: torch.addcmul(x, x, x, value=n),
    "one element": lambda x, n: x * (x[0] * n),
    "comparison": lambda x, n: x * (x < n),
    "power": lambda x, n: (x * x + 1) ** -(n + 2),
    "clamp": lambda x, n: x * x.detach().clamp(-n, n) + x.detach().clamp(max=n),
    "lerp": lambda x, n: x.lerp(x * x, n),
    "masked_fill": lambda x, n: x.masked_fill(x < 0, n) + torch.where(x < 0, x, n),
    "factories": lambda x, n: x * torch.tensor(n) + torch.full_like(x, n),
}


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", [float, int])
@pytest.mark.parametrize("name", NUMBERS)
def test_a_number_that_changes_becomes_an_input(name, kind, dtype):
    def f(x, n):
        y = NUMBERS[name](x, n)
        return y.sum(), y

    plain = vmap(ls.grad(f, has_aux=True), (0, None))
    fast, x, before = jit(plain), torch.randn(3, 4).to(dtype), ls.replay_stats()
    loose = {"rtol": 0.05, "atol": 0.05} if dtype is torch.bfloat16 else {}
    for n in (1.25, 2.5, 3.75, 4.125, 5.5):
        assert_close(fast(x, kind(n)), ls.set_replay(False)(plain)(x, kind(n)), **loose)
    after = ls.replay_stats()
    assert (after.misses - before.misses, after.compiles - before.compiles) == (2, 1)


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.float16])
def test_numbers_that_a_tensor_could_not_stand_for_keep_their_meaning(dtype):
    def outcome(f, n):
        try:
            return f(x, n)
        except (RuntimeError, OverflowError) as error:
            return len(str(error)) > 0

    def f(x, n):
        return 1 / (x * n), x + n, x > n, x.masked_fill(x > 1, n)

    fast, x = segment_jit(f), torch.arange(4).to(dtype)
    for n in (2, 3, 300, 0, 2**70, 0.5, 1.5, 0.0, -0.0, 1e9, float("nan"), float("inf"), 2.5):
        assert_close(outcome(fast, n), outcome(f, n), equal_nan=True)


def test_a_call_that_keeps_missing_warns_once_and_is_then_rarely_recorded(monkeypatch):
    def shifted(x, n):
        return nn.functional.leaky_relu(x, n / 7)

    lives, live = [], course.Live
    monkeypatch.setattr(course, "Live", lambda *args: lives.append(0) or live(*args))
    fast, x = jit(vmap(shifted, (0, None))), rand(2, 3)
    with pytest.warns(
        ls.RetraceWarning, match=r"(?s)a number changed.*leaky_relu.*n / 7"
    ) as caught:
        for n in range(200):
            result, misses = misses_of(lambda n=n: fast(x, n))
            assert torch.equal(result, shifted(x, n)) and misses == 1
    assert len(caught) == 1 and caught[0].filename == __file__
    assert len(lives) < 2 * owner.MAX_MISSES


def test_a_request_that_keeps_changing_after_the_transform_leaves_that_replayed():
    fast, x = jit(lambda x, n: vmap(torch.sin)(x).roll(n)), rand(2, 3)
    results = [misses_of(lambda n=n: fast(x, n)) for n in range(12)]
    assert_close([y for y, _ in results], [x.sin().roll(n) for n in range(12)])
    assert [misses for _, misses in results[-5:]] == [0] * 5


def test_the_stats_say_what_has_happened_and_where():
    def f(x):
        return vmap(torch.sin)(x)

    fast, before = jit(f), ls.replay_stats()
    for size in (2, 2, 2, 3):
        fast(rand(size))
    now = ls.replay_stats()
    assert (now.replays, now.misses, now.compiles) == (
        before.replays + 2,
        before.misses + 2,
        before.compiles + 1,
    )
    here = {
        r.reason: r for r in now.reasons if r.line and r.line.text == "return vmap(torch.sin)(x)"
    }
    assert here["the shape of a tensor changed"].count == 1
    assert sum(reason.count for reason in now.reasons) == now.misses
    assert f"the shape of a tensor changed  ({__file__}:" in str(now)


def test_a_rule_that_is_registered_later_takes_effect_and_always_runs():
    calls, op = [], torch.ops.aten.special_airy_ai.default
    fast, x = jit(vmap(torch.special.airy_ai)), rand(3, 2)
    fast(x), fast(x)
    from layerstack.core.ops import op_of
    from layerstack.rules import registry

    before = registry.REGISTRY.copy()
    try:
        ls.register_batching_rule(
            op, lambda op, x: calls.append(0) or ls.Batched(x.value * 2, x.dim)
        )
        assert_close([fast(x), fast(x)], [2 * x] * 2)
        assert len(calls) == 2 and op_of(op) in registry.REGISTRY
    finally:
        registry.REGISTRY.clear()
        registry.REGISTRY.update(before)
        registry.PLANS.clear()


def test_a_graph_that_fails_where_the_layers_do_not_is_reported(monkeypatch):
    def broken(*args):
        raise RuntimeError("a fault of the back end")

    monkeypatch.setattr("layerstack.tracing.replay.binding_for", lambda *_: broken)
    fast, x = jit(vmap(torch.sin)), rand(3)
    with pytest.warns(ls.RetraceWarning, match="a fault of the back end"):
        fast(x)
        result, misses = misses_of(lambda: fast(x))
    assert torch.equal(result, x.sin()) and misses == 1


def _steps_in(step):
    return 1 + sum(_steps_in(each) for key in step.after for each in step.variants(key))


@pytest.mark.parametrize("bound", ["MAX_ENDINGS", "MAX_BYTES"])
def test_the_tree_is_bounded_and_keeps_what_is_used(monkeypatch, bound):
    monkeypatch.setattr(steps, bound, 4 if bound == "MAX_ENDINGS" else 100_000)
    fast, used = jit(vmap(torch.sin)), rand(1)
    fast(used)
    for size in range(2, 40):
        fast(rand(size))
        assert misses_of(lambda: fast(used))[1] == 0
    ((tree,),) = course._idle.values()
    assert len(tree.endings) < 10 and _steps_in(tree.root) <= 1 + 3 * len(tree.endings)
    assert sum(ending.nbytes for ending in tree.endings) <= min(executable.MAX_BYTES, 100_000)


def test_an_expanded_constant_counts_only_its_memory_against_the_cache(monkeypatch):
    monkeypatch.setattr(steps, "MAX_BYTES", 1 << 20)
    small, x = jit(vmap(torch.sin)), rand(2)
    large = jit(lambda x: vmap(torch.neg)(x).sum() + torch.ones(1).expand(1 << 20))
    for fast in (small, small, large, large):
        fast(x)
    assert misses_of(lambda: small(x))[1] == 0


def test_no_model_argument_or_result_is_kept_even_with_the_collector_off():
    class Net(nn.Linear):
        @jit
        def slopes(self, batch):
            def loss(x, batch):
                return (self(x) * batch.gain).sum() * (2 if len(batch.notes) < 3 else x.sum())

            return vmap(grad(loss), (0, None))(batch.x, batch)

    def references(i):
        net, batch = Net(2, 2), Batch(torch.ones(3, 2), 2.0, [0] * i)
        return list(map(weakref.ref, (net, net.weight, batch, batch.x, net.slopes(batch))))

    references(0)
    gc.collect()
    gc.disable()
    try:
        assert not any(each() is not None for i in range(5) for each in references(i))
    finally:
        gc.enable()


def test_taking_over_frees_intermediates_as_the_layers_do():
    def f(x, last):
        for _ in range(30):
            x = x.cumsum(0) / 100
        return last(x)

    fast, x = jit(vmap(f, (0, None))), torch.ones(2, 100_000, device="cpu")
    fast(x, torch.sin), fast(x, torch.sin)
    assert peak_bytes(lambda: fast(x, torch.cos)) < 6 * x.nbytes


def test_a_long_loop_of_transforms_does_not_keep_its_batches():
    def train(w, batches):
        for x in batches:
            w = w - 0.1 * grad(lambda w, x: (w * x).sin().sum())(w, x)
            most[0] = max(most[0], sum(each() is not None for each in seen))
        return w

    def batches():
        for i in range(80):
            x = torch.full((2,), i / 80)
            seen.append(weakref.ref(x))
            yield x

    fast, seen, most = jit(train), [], [0]
    assert_close(
        [fast(torch.ones(2), batches()) for _ in "abc"], 3 * [train(torch.ones(2), batches())]
    )
    assert most[0] < 20


def test_python_draws_choose_among_paths():
    def make(wrap):
        blocks = [nn.Linear(4, 4).double() for _ in range(3)]

        def loss(x):
            for block in itertools.compress(blocks, [random.random() > 0.5 for _ in blocks]):
                x = x + block(x).tanh()
            return x.square().sum()

        fast = wrap(in_segment(vmap(grad(loss))))
        return lambda i, x: [fast(x) for _ in range(4)]

    same_with_jit(make)


def test_a_constant_result_is_not_taken_for_an_equal_argument():
    fast = jit(grad(lambda x, n: (x.sum() * n, 2), has_aux=True))
    assert [fast(torch.ones(1), n)[1] for n in (2, 2, 3, 3)] == [2] * 4


@pytest.mark.filterwarnings("ignore::layerstack.RetraceWarning")
def test_a_changing_number_is_checked_and_differentiated_as_a_number():
    filled = jit(lambda x, n: (vmap(torch.sin)(x), torch.tensor(n, dtype=torch.uint8))[1])
    slope = jit(grad(lambda x, base: (base**x).sum()))
    for n in (2.0, 3.0, 4.0, 5.0):
        assert filled(torch.ones(2), n) == n
        assert_close(slope(torch.zeros(()), n), torch.tensor(n).log())
    assert slope(torch.zeros(()), -1.0).isnan()
    with pytest.raises(RuntimeError, match="overflow"):
        filled(torch.ones(2), -1.0)
