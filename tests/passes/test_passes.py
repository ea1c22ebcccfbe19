"""Each pass keeps the meaning of random graphs, and does its job on the case that it is for."""

import random
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from layerstack import grad, jacfwd, jacrev, jvp, passes
from layerstack.graphs.graph import is_tensor, meta_of
from layerstack.passes.constants import MAX_ELEMENTS
from layerstack.passes.results import Results
from layerstack.tracing.graph_module import flat_module
from layerstack.tracing.trace import trace
from tests.oracles import rand
from tests.tracing.counting import ops_of, pure_jit, replayed

# Each takes two 3 x 3 tensors, gives one, and may write the first.
STEPS = [
    *(torch.add, torch.sub, torch.mul, torch.mm),
    lambda a, b: a.sin(),
    lambda a, b: -a,
    lambda a, b: a * 1,
    lambda a, b: a * -2.5,
    lambda a, b: 1 - a / 1,
    lambda a, b: a**1 + b**0 - a.tanh() ** 2,
    lambda a, b: a.clone(),
    lambda a, b: a.contiguous().view(9).view(3, 3),
    lambda a, b: a.t(),
    lambda a, b: a[None].permute(2, 0, 1).squeeze(1),
    lambda a, b: a.reshape(1, 9).sum(0).view(3, 3),
    lambda a, b: a[1].expand(3, 3) * b,
    lambda a, b: a[:, 1:].clone().sum(1, keepdim=True) + b,
    lambda a, b: torch.stack([a, b])[1].clone().as_strided((3, 3), (1, 3), 0),
    lambda a, b: torch.stack(a.unbind(1)).sort(0).values,
    lambda a, b: torch.zeros_like(a),
    lambda a, b: torch.ones(3, 3, dtype=a.dtype),
    lambda a, b: torch.eye(3, dtype=a.dtype),
    lambda a, b: torch.tensor([[1.0, 2, 3]] * 3, dtype=a.dtype),
    lambda a, b: (a.float() + b).to(a.dtype),
    lambda a, b: a.add_(b.cos()),
    lambda a, b: a.mul_(0.5),
    lambda a, b: a.gt_(0.1),
    lambda a, b: a.masked_fill_(b > 0.1, 2.0),
    lambda a, b: (a[0].copy_(b[1] * 2), a)[1],
    lambda a, b: a + torch.rand(3, dtype=a.dtype),
]


def random_program(seed):
    rng = random.Random(seed)
    few = rng.sample(STEPS, 9)
    plan = [(rng.choice(few), rng.randint(-min(n, 4), -1), rng.randrange(n)) for n in range(2, 20)]
    kept = rng.sample(range(20), 3)

    def program(x, y):
        values = [x, y]
        for step, first, second in plan:
            values.append(step(values[first], values[second]))
        return [values[-1], *(values[i] for i in kept)]

    return program


def observe(f, x, y):
    """All that a caller can see: the results, the arguments after, and what they share."""
    x, y = x.clone(), y.clone()
    torch.manual_seed(0)
    results = list(f(x, y))
    seen = [t.clone() for t in (*results, x, y)]
    for result in results:
        result.add_(1)
    return seen, x, y, torch.rand(1)


class CheckedInterpreter(torch.fx.Interpreter):
    def run_node(self, node):
        result = super().run_node(node)
        if is_tensor(node):
            described = meta_of(node)
            assert (described.shape, described.dtype) == (result.shape, result.dtype)
            assert described.steps == described.of(result).steps
        return result


def for_replay(graph):
    passes.simplify(graph, differentiable=False)
    passes.tune_for_replay(graph, differentiable=False)


@pytest.mark.parametrize(
    "run_pass",
    [
        passes.remove_dead_code,
        passes.remove_writes,
        *dict.fromkeys(passes.PIPELINE),
        passes.fuse_sums,
        passes.reuse_buffers,
        for_replay,
    ],
    ids=lambda run_pass: run_pass.__name__,
)
@given(seed=st.integers(0, 10**6))
def test_a_pass_keeps_the_meaning_of_a_random_graph(run_pass, seed):
    program, x, y = random_program(seed), rand(3, 3), rand(3, 3).T
    graph = trace(program, (x * 2, y * 2), {})[1].graph
    results = Results(graph, (), False)
    run_pass(graph)
    results.restore()
    graph.lint()
    run = CheckedInterpreter(flat_module(graph)).run
    assert_close(observe(run, x, y), observe(program, x, y))


@given(seed=st.integers(0, 10**6))
def test_the_passes_keep_the_derivatives_of_a_random_graph(seed):
    program, x, y = random_program(seed), rand(3, 3), rand(3, 3)

    def loss(x):
        return sum(result.sin().sum() for result in program(x.clone(), y.clone()))

    def gradient(f):
        torch.manual_seed(0)
        leaf = x.clone().requires_grad_()
        return torch.autograd.grad(f(leaf) + leaf.sum(), leaf)[0] - 1

    def seeded_replay(f):
        def call(x):
            fast = pure_jit(f)
            fast(x * 2)
            torch.manual_seed(0)
            return fast(x)

        return call

    try:
        want = gradient(loss)
    except RuntimeError:  # The program overwrites what autograd saved.
        return
    assert_close(gradient(seeded_replay(loss)), want)
    assert_close(seeded_replay(grad(loss))(x), want)


def test_dead_code_goes_but_not_its_draws_and_writes():
    def f(x, log):
        x.exp().clone().add_(1)
        torch.rand(2)
        log.add_(1)
        return x.sin()

    assert ops_of(f, rand(2), rand(2)) == ["rand", "add_", "sin"]


def test_common_subexpressions_are_merged_unless_a_write_lies_between():
    assert ops_of(lambda x, y: (x * y).sin() / (y * x).sin(), rand(2), rand(2)) == [
        "mul",
        "sin",
        "div",
    ]
    assert ops_of(lambda x: x.sin() / x.mul_(2).sin(), rand(2)).count("sin") == 2


def test_constants_are_folded_unless_they_are_large():
    assert ops_of(lambda x: x * torch.arange(3.0).exp().flip(0) + torch.ones_like(x), rand(3)) == [
        "mul",
        "add",
    ]
    assert ops_of(lambda x: x * torch.arange(1e6), rand(1)) == ["arange", "mul"]


def test_zero_tangents_and_identity_bases_cost_nothing():
    def pushed(x, v):
        return jvp(lambda y: y * x.cos(), (x,), (v,))[1]

    def by_block(x, y):
        return jacfwd(torch.mul, argnums=(0, 1), chunk_size=3)(x, y)[0]

    assert ops_of(pushed, rand(3), rand(3)) == ["cos", "mul"]
    assert ops_of(by_block, rand(3), rand(3)).count("mul") == 2
    assert ops_of(grad(lambda x: x.sin().sum()), rand(3)) == ["cos"]
    assert "mm" not in ops_of(jacrev(lambda x, w: (x[None] @ w)[0]), rand(3), rand(3, 3))


def test_the_users_own_zeros_keep_their_nans_and_signs():
    def f(x):
        return x * 0, x * torch.zeros_like(x), torch.eye(2) @ x.expand(2, 2).T, 1 / (x + 0)

    x = torch.tensor([torch.inf, -0.0])
    assert_close(replayed(f, x), f(x), equal_nan=True)


@pytest.mark.parametrize(
    "scaled",
    [
        lambda y: y * 0,
        lambda y: y * torch.zeros_like(y),
        lambda y: torch.where(torch.zeros(2, dtype=torch.bool), y, 1.0),
        lambda y: torch.eye(2, dtype=y.dtype) @ y.expand(2, 2).T,
        lambda y: y + 1 / (-y + 0),
    ],
    ids=["number", "tensor", "mask", "identity", "sum"],
)
@pytest.mark.parametrize("derivative", [grad, jacrev, jacfwd])
def test_the_users_own_zeros_keep_their_nans_in_a_derivative(derivative, scaled):
    def f(x):
        y = scaled(x.sqrt())
        return y.sum(), y

    x, both = torch.tensor([0.0, 4.0]), derivative(f, has_aux=True)
    assert_close(replayed(both, x), both(x), equal_nan=True)


@pytest.mark.parametrize(
    "zeros",
    [
        lambda x: -torch.zeros_like(x),
        lambda x: torch.full_like(x, -0.0).flip(0),
        lambda x: -x * 0,
        lambda x: x[:2] * torch.tensor([0.0, -0.0]),
    ],
    ids=["negated", "moved", "product", "mixed"],
)
def test_a_zero_that_the_user_makes_keeps_its_sign(zeros):
    x = torch.ones(MAX_ELEMENTS + 1)  # Too large for its constants to be folded.
    assert_close(replayed(lambda x: 1 / zeros(x), x), 1 / zeros(x))


def test_a_chain_of_views_becomes_one_or_none():
    assert ops_of(lambda x: x.t().t()[None].squeeze(0).sin(), rand(2, 3)) == ["sin"]
    assert ops_of(lambda x: x.view(6).view(3, 2).view(3, 1, 2).sin(), rand(2, 3)) == ["view", "sin"]
    assert ops_of(lambda x: x.transpose(0, 1).transpose(1, 2).sin(), rand(2, 3, 4)) == [
        "permute",
        "sin",
    ]


def test_a_buffer_is_not_overwritten_while_another_view_of_it_is_read():
    def f(x):
        y = x.sin().cos()
        return y * y.T

    x = rand(3, 3)
    assert_close(replayed(f, x), f(x))


def test_the_work_of_tracing_is_linear_in_the_number_of_ops():
    def calls_made(count):
        def f(x):
            parts = []
            for _ in range(count):
                x = (x * 1).t().sin().add_(1)
                parts.append(x.clone())
            return torch.stack(parts)

        calls = iter(range(10**9))
        sys.setprofile(lambda *event: next(calls))
        try:
            pure_jit(f)(rand(2, 2))
        finally:
            sys.setprofile(None)
        return next(calls)

    calls_made(1)
    assert calls_made(100) < 5 * calls_made(20)


def test_a_backward_kernel_keeps_its_expanded_operand():
    def f(x):
        return torch.nn.functional.gelu(x * 2).sum((1, 2))

    x = torch.randn(3, 5, 32)
    assert_close(replayed(jacrev(f), x), torch.autograd.functional.jacobian(f, x))
