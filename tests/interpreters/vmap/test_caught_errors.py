"""Programs that catch errors, and programs that run more than once in chunks."""

import contextlib

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import layerstack as ls
from layerstack import grad, jacfwd, vmap
from tests.oracles import loop, needs_torchscript, plain_grad, thread_state

SHARED = torch.zeros(3)


def guarded(risky):
    def f(x):
        try:
            return risky(x)
        except Exception:
            return -torch.ones_like(x)

    return f


@pytest.mark.parametrize(
    ("risky", "refusal"),
    [
        (lambda x: x * 2 if x[0] > 0 else x, ls.DivergenceError),
        (lambda x: SHARED.add_(x), ls.SharedWriteError),
        (lambda x: x + torch.rand(3), ls.RandomnessError),
        (grad(lambda x: x.sum() if x[0] > 0 else x.prod()), ls.DivergenceError),
        (grad(lambda x: SHARED.add_(x).sum()), ls.CapturedWriteError),
    ],
)
def test_a_refusal_that_was_caught_comes_out_of_the_transform(risky, refusal):
    before = thread_state()
    with pytest.raises(refusal):
        vmap(guarded(risky))(torch.tensor([[1.0, 2, 3], [-1, 2, 3]]))
    assert thread_state() == before
    assert_close(vmap(guarded(torch.sin))(torch.ones(2, 3)), torch.ones(2, 3).sin())


def test_a_refusal_can_be_caught_around_the_vmap_that_made_it():
    def branch(x):
        return x.sin() if x > 0 else x.cos()

    def f(x):
        try:
            return vmap(branch)(x).sum()
        except ls.DivergenceError:
            return loop(branch, x).sum()

    x = torch.tensor([1.0, -2.0])
    assert_close(grad(f)(x), plain_grad(lambda x: loop(branch, x).sum(), x))


def test_an_error_that_plain_pytorch_raises_too_can_be_caught():
    def f(x):
        with contextlib.suppress(IndexError):
            x = x.sum(4)
        with contextlib.suppress(RuntimeError):
            x = x @ torch.ones(7)
        with contextlib.suppress(RuntimeError):
            x = x * float(x.numpy().sum())
        return x.sum()

    assert_close(vmap(grad(f))(torch.ones(2, 3)), torch.ones(2, 3))


FAILING = {
    "index": lambda x: x + SHARED.index_select(0, x[:1].long()),
    "write": lambda x: x.clone().index_fill_(0, x[:1].long(), 5.0),
    "one_hot": lambda x: nn.functional.one_hot(x[0].long(), 3).float(),
    "cholesky": lambda x: torch.linalg.cholesky(torch.diag(3 - x[0].expand(3)))[0],
    "distribution": lambda x: torch.distributions.Normal(x, 3 - x[0], True).log_prob(x),
}


@pytest.mark.parametrize("risky", FAILING.values(), ids=FAILING)
def test_a_handler_runs_only_for_the_examples_that_fail(risky):
    f, xs = guarded(risky), torch.tensor([[1.0, 0, 0], [7, 0, 0], [8, 0, 0], [2, 0, 0]])
    with pytest.raises(ls.DivergenceError):
        vmap(f)(xs)
    with pytest.raises(ls.DivergenceError):  # Each row and each column has a failure.
        vmap(vmap(f))(xs.view(2, 2, 3))
    assert_close(vmap(f, divergence="split")(xs), loop(f, xs))
    assert_close(vmap(f)(xs[1:3]), loop(f, xs[1:3]))


def rectify(x: torch.Tensor) -> torch.Tensor:
    if bool(x.sum() > 0):
        return x.sin()
    return x.cos()


def catch_all(x):
    with contextlib.suppress(BaseException):
        return rectify(x)
    return x


@pytest.mark.parametrize(
    "make",
    [pytest.param(lambda: torch.jit.script(rectify), marks=needs_torchscript), lambda: catch_all],
)
def test_nothing_stops_a_split(make):
    xs = torch.tensor([[1.0, 2.0], [-1.0, -2.0]])
    assert_close(vmap(make(), divergence="split")(xs), loop(rectify, xs))


def test_a_formatted_number_can_be_a_key():
    scales = {"k0": 2.0, "k1": 3.0}

    def f(x):
        return (x * scales.get(f"k{x.argmax()}", 0.0)).sum()

    xs = torch.eye(2)
    assert grad(f)(xs[1]).tolist() == [3.0, 3.0]
    assert vmap(f, divergence="split")(xs).tolist() == [2.0, 3.0]
    with pytest.raises(ls.DivergenceError):
        vmap(f)(xs)


@pytest.mark.parametrize("wrap", [lambda f: f, ls.jit])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_chunks_update_running_statistics_once(wrap, dtype):
    x, norm, plain = torch.randn(4, 2, dtype=dtype), *(nn.BatchNorm1d(2).to(dtype) for _ in "ab")
    jacobian = wrap(jacfwd(norm, chunk_size=3))
    for _ in range(2):
        plain(x)
        jacobian(x).sum().backward()
    assert_close(norm.state_dict(), plain.state_dict())


@pytest.mark.parametrize("chunk_size", [None, 1, 2])
def test_each_chunk_sees_the_state_from_before_the_write(chunk_size):
    def total(w):
        state = torch.ones(2)

        def f(x):
            y = x * state.clone()
            state[1:] += w
            state.mul_(2)
            return y + state

        return vmap(f, chunk_size=chunk_size)(torch.ones(3, 2)).sum() + state.sum()

    assert_close(
        ls.grad_and_value(total)(torch.tensor(1.0)), (torch.tensor(8.0), torch.tensor(30.0))
    )


def test_chunks_may_fill_an_expanded_tensor():
    memory = torch.zeros(1)
    expanded = memory.expand(3)
    got = vmap(lambda x: x * expanded.fill_(2.0), chunk_size=2)(torch.ones(4))
    assert got.tolist() == [[2.0] * 3] * 4 and memory.tolist() == [2.0]


def test_chunks_that_disagree_on_a_write_are_refused():
    state = torch.zeros(2, 2)
    with pytest.raises(ls.SharedWriteError, match="chunks disagree"):
        vmap(lambda x: x + state.add_(x.item()), chunk_size=1)(torch.arange(3.0))
    with pytest.raises(ls.UnsupportedError, match="each chunk would repeat"):
        vmap(lambda x: x + state.t_(), chunk_size=1)(torch.arange(3.0))


def test_a_lazy_module_is_set_up_by_the_first_chunk():
    layer, xs = nn.LazyLinear(2), torch.randn(4, 3)
    assert_close(vmap(layer, randomness="same", chunk_size=2)(xs), layer(xs))


@pytest.mark.parametrize("explicit", [False, True])
def test_same_draws_survive_nested_chunks_and_a_fork(explicit):
    generator = torch.Generator() if explicit else torch.default_generator
    options = {"generator": generator} if explicit else {}

    def noisy(x):
        with torch.random.fork_rng(devices=[]):
            preview = torch.rand(2, **options)
        return x + preview + 10 * torch.rand(2, **options)

    def seeded(f):
        generator.manual_seed(3)
        return f(torch.zeros(4, 3, 2)), torch.rand(2, **options)

    inner = vmap(noisy, randomness="same", chunk_size=2)
    assert_close(seeded(vmap(inner, randomness="same", chunk_size=2)), seeded(noisy))


def test_a_group_that_draws_nothing_leaves_the_generator_moved_on():
    def f(x):
        return x + torch.rand(()) if x > 0 else x

    for xs in ([1.0, -1.0], [-1.0, 1.0]):
        torch.manual_seed(0)
        vmap(f, randomness="same", divergence="split")(torch.tensor(xs))
        after = torch.rand(())
        torch.manual_seed(0)
        assert after == [torch.rand(()), torch.rand(())][1]
