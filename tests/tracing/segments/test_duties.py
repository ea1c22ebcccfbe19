"""What cannot wait for the end of a segment: errors, reads, draws, warnings and writes."""

import contextlib
import io
import threading
import traceback
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import layerstack as ls
from layerstack import grad, jit, vmap
from tests.oracles import peak_bytes, rand
from tests.tracing.counting import in_segment, misses_of
from tests.tracing.segments.programs import LATE, PLACES, same_with_jit

# Each takes a row and two integers, and raises if those are 9.
RISKY = {
    "index": lambda x, i: x[i],
    "computed index": lambda x, i: x[(i + x[:2].detach() * 0).long()],
    "gather": lambda x, i: x.gather(0, i),
    "embedding": lambda x, i: F.embedding(i, x.view(2, 2)),
    "label": lambda x, i: F.cross_entropy(x.view(2, 2), i),
    "division": lambda x, i: i // (i - 9),
    "cholesky": lambda x, i: torch.linalg.cholesky((2 - i).diag().to(x)),
    "a branch that is staged": lambda x, i: ls.cond(i[0] >= 0, lambda: x[i], lambda: x[:2] * 1),
}


@pytest.mark.parametrize("place", ["after a transform", "in vmap", "in grad"])
@pytest.mark.parametrize("name", RISKY)
def test_an_error_that_depends_on_values_reaches_the_functions_handler(name, place):
    def make(wrap):
        def f(x):
            try:
                RISKY[name](x, index)  # Its result is not even used.
                reached.append(1)
            except (IndexError, RuntimeError):
                return -x
            return x.sin()

        fast, index, reached = wrap(PLACES[place](f)), torch.zeros(2, dtype=torch.long), []
        return lambda i, x: (index.fill_(9 if i == LATE else i % 2), fast(x), len(reached))[1:]

    if torch.get_default_device().type == "cpu":  # On a GPU a bad index ends the process.
        same_with_jit(make, replays=True)


def test_any_other_error_has_its_class_and_the_users_line():
    def loss(x, label):
        return F.cross_entropy(x, label)

    fast, x = jit(vmap(grad(loss))), rand(2, 3).cpu()
    for _ in range(3):
        fast(x, torch.tensor([0, 1], device="cpu"))
    with pytest.raises((IndexError, RuntimeError)) as plain:
        vmap(grad(loss))(x, torch.tensor([0, 7], device="cpu"))
    with pytest.raises(plain.type) as caught:
        fast(x, torch.tensor([0, 7], device="cpu"))
    assert "return F.cross_entropy(x, label)" in "".join(traceback.format_tb(caught.tb))


def test_an_error_of_a_transform_that_was_taken_over_names_the_users_line():
    fast = jit(lambda x, reduce: grad(lambda x: reduce(x.sin()))(x))
    for _ in range(3):
        fast(rand(3), torch.sum)
    with pytest.raises(ls.TransformError, match="not a real tensor with no dims") as caught:
        fast(rand(3), torch.cos)
    assert caught.value.line.file == __file__


READS = {
    "item": lambda y: y.sum().item(),
    "float": lambda y: float(y.detach()[0]),
    "int": lambda y: int(y.detach()[0] * 10),
    "a branch": lambda y: 1.0 if y[0] > 0 else 1.5,
    "format": lambda y: float(f"{y.detach().sum():.3f}"),
}


@pytest.mark.parametrize("place", ["after a transform", "in grad"])
@pytest.mark.parametrize("name", READS)
def test_a_value_that_python_reads_is_new_on_each_call(name, place):
    def make(wrap):
        log = []
        fast = wrap(PLACES[place](lambda x: (log.append(READS[name](x.sin())), x.exp())[1]))
        return lambda i, x: (fast(x), list(log))

    same_with_jit(make, replays=True)


@pytest.mark.parametrize("show", [repr, lambda y: f"{y.mean():.2f}", torch.Tensor.tolist])
def test_printing_does_not_form_the_per_sample_gradients_that_are_in_scope(show):
    def step(w, xs):
        grads = vmap(grad(lambda w, x: (x @ w).sin().sum()), (None, 0))(w, xs)
        norms = grads.flatten(1).norm(dim=1)
        print(show(norms[:2]))
        return torch.tensordot(1 / norms, grads, 1)

    def shown(f):
        with contextlib.redirect_stdout(io.StringIO()) as out:
            return f(w, xs), len(out.getvalue()) > 4

    fast, w, xs = jit(step), rand(128, 128).cpu(), rand(64, 128).cpu()
    assert_close([shown(fast) for _ in range(3)], 3 * [shown(step)])
    assert peak_bytes(lambda: shown(fast)) < len(xs) * w.nbytes / 4


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("place", ["after a transform", "in vmap", "in grad"])
def test_draws_are_made_when_python_asks(place, dtype):
    def make(wrap):
        own, turn = torch.Generator(torch.get_default_device()).manual_seed(1), [0]

        def f(x):
            state = torch.get_rng_state()
            first = torch.rand_like(x)
            torch.set_rng_state(state)
            y = F.dropout(x, 0.5) * first + torch.randn(4, generator=own, dtype=dtype)
            return y.tanh() if turn[0] == LATE else y

        fast = wrap(PLACES[place](f))
        return lambda i, x: (turn.insert(0, i), fast(x), own.get_state())[1:]

    same_with_jit(make, replays=True, dtype=dtype)


@pytest.mark.parametrize("action", ["always", "default", "ignore"])
@pytest.mark.parametrize("place", ["after a transform", "in vmap"])
def test_an_ops_warning_comes_as_often_as_without_jit(place, action):
    def shown(wrap):
        turn, f = [0], lambda x: (F.softmax(x), x.tanh() if turn[0] == LATE else x)[0]
        fast = wrap(PLACES[place](f))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter(action)
            misses = [misses_of(lambda: fast(rand(3, 4)))[1] for turn[0] in range(7)]
        return [(each.category, str(each.message)) for each in caught], misses[-1]

    assert shown(jit) == shown(lambda f: f)


def test_a_warning_that_has_become_an_error_is_raised():
    fast = jit(vmap(lambda x: F.softmax(x)))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        fast(rand(3, 4)), fast(rand(3, 4))
        warnings.simplefilter("error")
        with pytest.raises(UserWarning, match="Implicit dimension"):
            fast(rand(3, 4))


def in_thread(fn):
    results = []
    thread = threading.Thread(target=lambda: results.append(fn()))
    thread.start()
    thread.join()
    return results[0]


@pytest.mark.parametrize("first", [0, LATE])
@pytest.mark.parametrize("place", ["after a transform", "in vmap"])
def test_another_thread_sees_a_write_at_once(place, first):
    def make(wrap):
        total, seen, turn = torch.zeros(()), [], [0]

        def f(x):
            total.add_(1)
            seen.append(in_thread(total.item) if turn[0] >= first else 0.0)
            return x * total

        fast = wrap(PLACES[place](f))
        return lambda i, x: (turn.insert(0, i), fast(x), list(seen))[1:]

    same_with_jit(make)


@pytest.mark.parametrize("first", [0, LATE])
@pytest.mark.parametrize("use", [torch.Tensor.tolist, torch.sum, lambda y: y.mul_(2).cpu().numpy()])
def test_another_thread_can_be_handed_a_result(use, first):
    def make(wrap):
        def f(x, i):
            y = vmap(torch.sin)(x)
            seen = in_thread(lambda: use(y)) if i >= first else None
            return vmap(lambda row: row * (in_thread(y.sum) if i == 5 else 1))(y), seen

        fast = wrap(f)
        return lambda i, x: fast(x, i)

    same_with_jit(make)


@pytest.mark.parametrize("first", [0, LATE])
@pytest.mark.parametrize("place", ["after a transform", "in vmap", "in grad"])
def test_numpy_may_write_a_tensor_between_two_uses(place, first):
    def make(wrap):
        array, turn = np.full(4, np.nan), [0]
        array[1:] = 1
        shared = torch.from_numpy(array)

        def f(x):
            before = x.cpu() + shared[None].nan_to_num().sum()
            array[1:] += turn[0] >= first
            return before * shared.nan_to_num()

        fast = wrap(PLACES[place](f))
        return lambda i, x: (turn.insert(0, i), fast(x))[1]

    same_with_jit(make)


def test_a_batch_from_numpy_replays():
    def make(wrap):
        fast = wrap(vmap(grad(lambda x: x.sin().sum())))
        return lambda i, x: fast(torch.from_numpy(np.random.rand(3, 4)))

    same_with_jit(make, replays=True)


def test_weights_in_a_mapped_file_replay_and_are_not_copied(tmp_path):
    torch.save(torch.randn(512, 512, device="cpu"), tmp_path / "weight")
    weight = torch.load(tmp_path / "weight", mmap=True)
    fast, xs = jit(vmap(lambda x: (weight @ x).sin())), torch.randn(2, 512, device="cpu")
    for _ in range(4):
        result, misses = misses_of(lambda: fast(xs))
        assert_close(result, (xs @ weight.T).sin(), rtol=1e-3, atol=1e-3)
    assert misses == 0 and peak_bytes(lambda: fast(xs)) < weight.nbytes / 4


def test_a_write_that_jit_cannot_hear_is_never_missed(monkeypatch):
    monkeypatch.setattr("threading.active_count", lambda: 1)  # Other tests leave idle threads.

    def f(x, writes):
        y = vmap(lambda row: row * weight)(x)
        if writes:
            with torch._C.DisableTorchFunction():  # As a compiled extension would.
                weight.add_(1)
        return y

    weight, x = torch.ones(2), torch.ones(3, 2)
    always, late = jit(lambda x: f(x, True)), jit(f)
    assert [always(x)[0, 0] for _ in range(3)] == [1, 2, 3]
    late(x, False)
    with pytest.raises(ls.UnsupportedError, match="has since been written"):
        late(x, True)
    assert_close(late(x, False), 5 * x)


@pytest.mark.parametrize("optimiser", [torch.optim.SGD, torch.optim.Adam])
def test_an_optimisers_step_may_follow_the_transform(optimiser):
    def make(wrap):
        model = nn.Linear(4, 2).double()
        stepper = optimiser(model.parameters(), lr=0.1)
        schedule = torch.optim.lr_scheduler.ExponentialLR(stepper, 0.9)

        def loss(params, x):
            return ls.functional_call(model, params, x).sin().sum()

        @wrap
        def step(x):
            params = {name: p.detach() for name, p in model.named_parameters()}
            grads = vmap(grad(loss), (None, 0))(params, x)
            for name, p in model.named_parameters():
                p.grad = grads[name].mean(0) + 0.1 * torch.randn_like(p)
            stepper.step()
            schedule.step()

        return lambda i, x: (step(x), model.weight.detach().clone())

    same_with_jit(make, replays=True)


def test_plain_code_runs_with_no_mode_until_the_first_transform():
    def modes():
        return torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()

    assert jit(modes)() == modes() != jit(in_segment(modes))()
