"""How much memory a simplified graph holds at once."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import layerstack as ls
from layerstack.graphs.graph import Memory, is_tensor, meta_of
from tests.tracing.counting import ops_of


def peak(fn, *args):
    """Count the elements that are alive at once, and check the graph's results."""
    module = ls.jit(fn).graph(*args)
    assert_close(module(*args), fn(*args), rtol=1e-4, atol=1e-4)
    memory, nodes = Memory(module.graph), list(module.graph.nodes)
    ends = {memory.root(source): i for i, n in enumerate(nodes) for source in n.all_input_nodes}
    made = [(i, n) for i, n in enumerate(nodes) if n in ends and n.op == "call_function"]
    spans = [(i, ends[node], meta_of(node).numel) for i, node in made if is_tensor(node)]
    return max(sum(n for start, end, n in spans if start <= i <= end) for i, _ in made)


@pytest.mark.parametrize("positions", [8, 200], ids=["factored", "formed"])
def test_a_norm_is_taken_as_soon_as_its_gradient_is_there(positions):
    def norms(a, b, layers):
        grads = []
        for _ in range(layers):
            a, b = a.sin(), b.cos()
            grads.append(a.mT @ b)
        return torch.stack([g.flatten(1).norm(dim=1) for g in grads])

    a, b = torch.randn(16, positions, 192), torch.randn(16, positions, 160)
    assert peak(norms, a, b, 12) < 1.1 * peak(norms, a, b, 2)


def test_a_reduction_passes_no_write_and_no_draw():
    def fn(x):
        y, z = x.sin(), x.cos()
        torch.rand(1)
        y[0] = 0
        return y.sum(), z.sum()

    x = torch.randn(200, 200)
    peak(fn, x)
    names = ops_of(fn, x)
    assert names.index("rand") < names.index("sum")


def test_what_must_wait_for_the_scales_is_kept_in_its_smaller_form():
    def clipped_sum(a, b):
        grads = a.mT @ b
        return torch.einsum("b,bij->ij", 1 / grads.flatten(1).norm(dim=1), grads)

    a, b = torch.randn(4, 256, 768), torch.randn(4, 256, 2304)
    assert peak(clipped_sum, a, b) < 4 * 768 * 2304


def test_a_tied_embedding_repeats_nothing_for_each_token():
    lanes, length, words, width = 8, 48, 1000, 128

    def loss(table, tokens):
        hidden = nn.functional.embedding(tokens, table).tanh()
        return nn.functional.cross_entropy(hidden @ table.T, tokens.flip(0))

    def norms(table, tokens):
        return ls.vmap(ls.grad(loss), (None, 0))(table, tokens).flatten(1).norm(dim=1)

    table, tokens = torch.randn(words, width) / 10, torch.randint(words, (lanes, length))
    assert "_embedding_bag" in ops_of(norms, table, tokens)
    assert peak(norms, table, tokens) < 3.5 * lanes * length * words
