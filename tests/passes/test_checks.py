"""An op that fails on its operands' values still fails when the passes drop or rewrite it."""

import pytest
import torch
import torch.nn.functional as F
from torch import tensor

from layerstack import export, grad, jit, load, vmap
from layerstack.graphs.evaluate import evaluate
from layerstack.graphs.graph import has_effect, op_in
from layerstack.passes import simplify
from layerstack.passes.checks import Check, check_for
from tests.passes.recording import recorded
from tests.tracing.counting import Counted, ops_of

pytestmark = pytest.mark.skipif(
    torch.get_default_device().type != "cpu", reason="A bad index ends a CUDA process."
)


def checks_in(graph):
    return [check for node in list(graph.nodes) if (check := check_for(node))]


def outcome(fn, *args):
    try:
        fn(*args)
    except (RuntimeError, IndexError) as error:
        return type(error), str(error)
    return None


def ones(*shape):
    return torch.ones(shape)


# Each takes two numbers, and is valid for ones.
BY_RANGE = {
    "index": lambda i: ones(3, 4)[:, i],
    "two_indices": lambda i: ones(3, 4)[i + 1, i],
    "index_put": lambda i: ones(3, 4).index_put_((i,), ones(4)),
    "select_rows": lambda i: ones(3, 4).index_select(0, i),
    "select_columns": lambda i: ones(3, 4).index_select(1, i),
    "index_add": lambda i: ones(3, 4).index_add(0, i, ones(2, 4)),
    "index_add_columns": lambda i: ones(3, 4).index_add_(-1, i, ones(3, 2)),
    "index_copy": lambda i: ones(3).index_copy(0, i, ones(2)),
    "index_fill": lambda i: ones(3).index_fill(0, i, 2.0),
    "gather": lambda i: ones(3).gather(0, i),
    "scatter": lambda i: ones(3).scatter(0, i, 2.0),
    "scatter_add": lambda i: ones(3).scatter_add_(0, i, ones(2)),
    "scatter_reduce": lambda i: ones(3).scatter_reduce(0, i, ones(2), "amax"),
    "take": lambda i: ones(2, 2).take(i),
    "put": lambda i: ones(2, 2).put(i, ones(2)),
    "embedding": lambda i: F.embedding(i, ones(3, 2)),
    "nll_loss": lambda i: F.nll_loss(ones(2, 3), i, ignore_index=-2),
    "nll_loss2d": lambda i: F.nll_loss(ones(1, 3, 1, 2), i.view(1, 1, 2), ignore_index=5),
    "multi_margin_loss": lambda i: F.multi_margin_loss(ones(2, 3), i),
    "max_unpool": lambda i: F.max_unpool2d(ones(1, 1, 2), i.view(1, 1, 2), (1, 2)),
    "floor_divide": lambda i: 7 // i,
    "remainder": lambda i: (i + 1) % i,
    "div": lambda i: torch.div(i + 1, i, rounding_mode="trunc"),
    "probability": lambda i: F.binary_cross_entropy(i / 2, ones(2)),
    "pivots": lambda i: torch.linalg.lu_solve(ones(2, 2), i.int(), ones(2, 1)),
    "sorter": lambda i: torch.searchsorted(ones(2), ones(1), sorter=i),
    "written_after_argmax": lambda i: ones(2)[(j := i.argsort(), j[:1].add_(i[1:]))[0]],
    "after_a_wider_use": lambda i: (ones(5)[i], ones(3)[i], ones(3).gather(0, i)),
    "after_an_ignored_label": lambda i: (F.nll_loss(ones(2, 3), i, ignore_index=4), ones(3)[i]),
}


@pytest.mark.parametrize("fn", BY_RANGE.values(), ids=BY_RANGE)
def test_a_dropped_op_fails_as_its_kernel_does(fn):
    graph = recorded(fn, tensor([1, 1]))
    checks = checks_in(graph)
    assert checks == checks_in(graph)
    assert all(isinstance(check.target, Check) for check in checks)
    simplify(graph, False)
    assert not any(node.target is check.target.overload for check in checks for node in graph.nodes)
    inputs = [tensor([1, value]) for value in range(-6, 7)]
    wanted = [outcome(fn, i) for i in inputs]
    assert [outcome(evaluate, graph, [i]) for i in inputs] == wanted
    assert any(wanted)


@pytest.mark.parametrize(
    ("fn", "bad"),
    [
        (lambda x: torch.linalg.eig(x), torch.nan),
        (lambda x: torch.linalg.svdvals(x), torch.nan),
        (lambda x: torch.linalg.cholesky_ex(x, check_errors=True), -1),
        (lambda x: torch.histc(x), torch.inf),
        (lambda x: x.masked_scatter(x > 0, ones(3)), 1),
        (lambda x: x.index_put((x > 0,), ones(2)), 1),
    ],
)
def test_an_op_that_is_its_own_check_stays(fn, bad):
    graph = recorded(fn, torch.eye(2))
    (check,) = checks_in(graph)
    assert op_in(check)
    assert has_effect(check)
    simplify(graph, False)
    x = torch.full((2, 2), float(bad))
    assert outcome(evaluate, graph, [x]) == outcome(fn, x) is not None


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.gather(1, x.argmax(1).unsqueeze(1)),
        lambda x: x.flatten()[x.argmin()[None]],
        lambda x: x.scatter(1, x.topk(2).indices, 0.0),
        lambda x: x[torch.arange(4), x.sort().indices[0]],
        lambda x: x.flatten()[x.argmax(1) + torch.arange(4) * 4],
        lambda x: x[x.long().clamp(0, 3)],
        lambda x: F.max_unpool2d(*F.max_pool2d(x[None], 2, return_indices=True), 2),
        lambda x: torch.linalg.lu_solve(*torch.linalg.lu_factor_ex(x)[:2], x),
        lambda x: (x // x, x.long() / x.long(), x.long() % 3, x.masked_fill(x > 0, 1)),
    ],
)
def test_what_cannot_fail_has_no_check(fn):
    assert checks_in(recorded(fn, torch.randn(4, 4))) == []


def test_an_index_is_checked_once():
    graph = recorded(lambda x, i: x.scatter_add(0, i, x.gather(0, i)), ones(3), tensor([1]))
    assert len(checks_in(graph)) == 1


def test_a_call_that_was_checked_already_is_dead_code():
    graph = recorded(lambda x, i: (x[i], torch.linalg.eigh(x)), torch.eye(2), tensor([1]))
    for node in list(graph.nodes):
        node.meta["checked"] = check_for(node) is not None
    simplify(graph, False)
    assert [node for node in graph.nodes if node.op == "call_function"] == []


def test_an_op_that_stays_needs_no_check():
    def fn(x, i):
        return grad(lambda x: x[i].sin().sum())(x)

    assert "check_values" not in ops_of(fn, ones(3), tensor([1]))


@pytest.mark.parametrize("token", [-1, 512])
def test_a_factored_embedding_refuses_a_bad_token(token):
    def norms(table, tokens):
        each = vmap(grad(lambda table, row: F.embedding(row, table).sum()), in_dims=(None, 0))
        return each(table, tokens).square().sum((1, 2))

    table, tokens, fast = torch.randn(512, 16), torch.randint(512, (4, 3)), Counted(norms)
    for _ in range(3):
        fast(table, tokens)
    tokens[1, 1] = token
    with pytest.raises(IndexError):
        fast(table, tokens)


def only_tests(tokens):
    F.embedding(tokens, ones(3, 2))
    return tokens + 1


def test_a_file_keeps_the_check_of_a_dropped_op(tmp_path):
    shapes = [{0: torch.export.Dim("n")}]
    export(only_tests, (tensor([1, 2]),), tmp_path / "f.pt2", dynamic_shapes=shapes)
    loaded = load(tmp_path / "f.pt2")
    assert loaded(tensor([0, 1, 2])).tolist() == [1, 2, 3]
    with pytest.raises(RuntimeError, match=r"aten.embedding at test_checks.py, line"):
        loaded(tensor([0, 3]))


def test_a_graph_with_a_check_can_be_transformed():
    graph = vmap(jit(only_tests).graph(tensor([1, 2])))
    assert graph(tensor([[0, 1]])).tolist() == [[1, 2]]
    with pytest.raises(IndexError):
        graph(tensor([[0, 3]]))
