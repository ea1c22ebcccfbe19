"""Large results that take an operand's memory keep their values."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import layerstack as ls
from layerstack import passes
from tests.passes.recording import recorded
from tests.tracing.counting import ops_of, replayed


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("softmax", [torch.softmax, torch.log_softmax])
@pytest.mark.parametrize("shape", [(5, 10007), (9001, 3)])
def test_a_softmax_and_its_gradient_keep_every_bit(softmax, shape, dtype):
    def fn(x, weights):
        return ls.vjp(lambda x: softmax(x.sin(), -1), x)[1](weights.cos())

    x, weights = torch.randn(2, *shape).to(dtype)
    assert_close(replayed(fn, x, weights), fn(x, weights), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("fn", "overwrites"),
    [
        (lambda x: x.sin().softmax(1), True),
        (lambda x: x.softmax(1), False),
        (lambda x: x.sin().softmax(0), False),
        (lambda x: (y := x.sin()).softmax(1) + y, False),
    ],
)
def test_only_spare_rows_are_overwritten(fn, overwrites):
    graph = recorded(fn, torch.randn(200, 200), returns=True)
    passes.tune_for_replay(graph, False)
    assert (
        bool(graph.find_nodes(op="call_function", target=torch.ops.aten._softmax.out)) is overwrites
    )


@pytest.mark.parametrize("keeps_head", [False, True])
def test_a_tied_embedding_adds_its_rows_to_the_heads_gradient(keeps_head):
    def fn(table, tokens, hidden):
        head = table.sin()
        rows = ls.grad(lambda table: (F.embedding(tokens, table) * hidden).sum())(table)
        return (head + rows, head) if keeps_head else head + rows

    args = torch.randn(9000, 128), torch.tensor([3, 8999, 3]), torch.randn(3, 128)
    assert ("index_add_" in ops_of(fn, *args)) is not keeps_head
    assert_close(replayed(fn, *args), fn(*args))
