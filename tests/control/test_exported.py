"""Control flow in torch's own tracers, which must get each construct whole."""

import io

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from layerstack import cond, scan, vmap
from tests.control import programs
from tests.control.programs import expected, inputs, ours

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:.*not whole")]


class Program(torch.nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, w, xs):
        return self.fn(w, xs)


def exported(fn, w, xs):
    """Export with a symbolic batch size, and load the saved file."""
    sizes, file = (None, {0: torch.export.Dim.DYNAMIC}), io.BytesIO()
    torch.export.save(torch.export.export(Program(fn), (w, xs), dynamic_shapes=sizes), file)
    return torch.export.load(file)


@pytest.mark.parametrize(
    ("composition", "name", "op"),
    [
        ("per_sample_grad", "captured_roots", "cond"),
        ("grad", "countdown", "while_loop"),
        ("vmap_jvp", "countdown", "while_loop"),
        ("grad_vmap", "recurrence", "scan"),
    ],
)
def test_the_file_serves_other_paths_and_batch_sizes(composition, name, op):
    (w, xs), program = inputs(), getattr(programs, name)
    loaded = exported(make_fx(ours(composition, program), tracing_mode="symbolic")(w, xs), w, xs)
    assert getattr(torch.ops.higher_order, op) in {node.target for node in loaded.graph.nodes}
    for batch in (xs, torch.cat([-xs.roll(1, 0) * 1.3, xs[:2] * 0.21])):
        assert_close(loaded.module()(w, batch), expected(composition, program, w, batch))


def test_a_branch_may_close_over_a_symbolic_size():
    def f(w, xs):
        n = xs.shape[0]
        return cond(xs.sum() > 0, lambda: w.expand(n, 3) * n, lambda: w.repeat(n).view(n, 3))

    w, xs = inputs()
    module = exported(make_fx(f, tracing_mode="symbolic")(w, xs), w, xs).module()
    assert_close(module(w, xs.abs()[:3]), 3 * w.expand(3, 3))
    assert_close(module(w, -xs.abs()[:2]), w.expand(2, 3))


def test_a_scan_is_given_the_sizes_that_inductor_allocates_by():
    w, xs = inputs()
    f = vmap(lambda x: scan(lambda carry, u: (carry, 2 * u), None, x)[1])
    module = exported(lambda w, xs: f(xs), w, xs).module()
    (node,) = module.graph.find_nodes(op="call_function", target=torch.ops.higher_order.scan)
    assert isinstance(node.args[3][-1].meta["val"], torch.SymInt)
    assert_close(module(w, xs[:2]), 2 * xs[:2])


def test_a_construct_that_is_not_whole_says_why():
    def f(x):
        return cond(x.sum() > 0, lambda: x.add_(1), lambda: x)

    with pytest.warns(UserWarning, match="writes an operand"), pytest.raises(RuntimeError):
        make_fx(f)(torch.ones(2))
