"""The spellings that `tune_for_replay` gives to large calls."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from layerstack import grad, passes
from layerstack.graphs.evaluate import evaluate
from layerstack.graphs.graph import op_in
from tests.oracles import rand
from tests.passes.recording import recorded


def tuned(fn, *args):
    """Check the tuned graph's result and its strides, and name its ops."""
    graph = recorded(fn, *args, returns=True)
    passes.simplify(graph, False)
    passes.tune_for_replay(graph, False)
    before = [x.clone() for x in args]
    (got,), want = evaluate(graph, args), fn(*before)
    assert_close((got, *args), (want, *before))
    assert got.squeeze().stride() == want.squeeze().stride()
    return [op.name for node in graph.nodes if (op := op_in(node))]


@pytest.mark.parametrize("stack", [(), (3,)])
@pytest.mark.parametrize("combine", [torch.add, torch.sub])
@pytest.mark.parametrize(
    ("flips_base", "flips_term"), [*itertools.product([False, True], repeat=2)]
)
def test_a_matrix_product_is_added_in_place_in_either_order(stack, combine, flips_base, flips_term):
    def f(base, x, y):
        return combine(base.sin(), (y.mT @ x.mT).mT if flips_term else x @ y)

    base = rand(*stack, 140, 130).mT if flips_base else rand(*stack, 130, 140)
    ops = tuned(f, base, rand(*stack, 130, 4), rand(*stack, 4, 140))
    assert ("baddbmm_" if stack else "addmm_") in ops


def test_a_sum_does_not_overwrite_a_factor_or_an_input():
    x, bias = rand(130, 130), rand(130)
    assert "addmm" in tuned(lambda x: (y := x.sin()) + y @ x, x)
    assert "addmm" in tuned(lambda x: x.T + x @ x, x)
    assert "addmm" in tuned(lambda x, bias: (x @ x).T + bias.sin(), x, bias)


@pytest.mark.parametrize("order", [*itertools.permutations(range(3))])
@pytest.mark.parametrize(("dims", "keepdim"), [(0, False), (-2, True), ((0, 2), False)])
def test_a_sum_in_any_order_of_memory(order, dims, keepdim):
    tuned(lambda x: x.sum(dims, keepdim), rand(20, 30, 40).permute(order))


@pytest.mark.parametrize(
    ("options", "is_respelled"),
    [
        ({"kernel_size": 2}, True),
        ({"kernel_size": (3, 2), "divisor_override": 5}, True),
        ({"kernel_size": (5, 2)}, False),
        ({"kernel_size": 2, "stride": 1}, False),
        ({"kernel_size": 2, "padding": 1}, False),
        ({"kernel_size": 3}, False),
    ],
)
@pytest.mark.parametrize("batch", [(), (2,)])
def test_the_gradient_of_an_average_pool(batch, options, is_respelled):
    def f(x, grad):
        return torch.ops.aten.avg_pool2d_backward(
            grad,
            x,
            size if isinstance(size := options["kernel_size"], tuple) else [size],
            [options["stride"]] if "stride" in options else [],
            [options.get("padding", 0)],
            False,
            True,
            options.get("divisor_override"),
        )

    x = rand(*batch, 48, 48, 48).cpu()
    ops = tuned(f, x, torch.randn_like(F.avg_pool2d(x, **options)))
    assert ("avg_pool2d_backward" not in ops) == is_respelled


def gathered(x):
    return sum((x[i] * x[i - 1 :: 2].sum(0)).sin().sum() for i in range(1, 4))


def padded_by_a_part_of_itself(x):
    total, pad = x * 2, torch.ops.aten.select_backward
    moved = pad(total[0], x.shape, 0, 1)
    return total + pad(x[2], x.shape, 0, 0) + moved


@pytest.mark.parametrize("x", [rand(4, 4), rand(4, 4).T], ids=["by rows", "by columns"])
def test_the_gradient_of_a_part_is_added_to_that_part(x):
    names = tuned(grad(gathered), x)
    assert names.count("select_backward") + names.count("slice_backward") == 1
    assert "select_backward" in tuned(padded_by_a_part_of_itself, x)


@pytest.mark.parametrize("flips", [False, True])
def test_a_negated_term_changes_the_sign_of_its_sum(flips):
    x, y = rand(3, 3), rand(3, 3).T if flips else rand(3, 3)
    for f in (lambda x, y: x + -y, lambda x, y: -y + x, lambda x, y: x - -y):
        assert ("neg" in tuned(f, x, y)) == flips


@pytest.mark.parametrize("shift", [0, 2, -1, 13])
@pytest.mark.parametrize("size", [1, 5])
def test_a_short_vector_is_rolled_by_one_gather(size, shift):
    x = rand(2 * size).cpu()
    assert tuned(lambda x: x[::2].roll(shift), x) == ["slice", "index_select"]
    assert tuned(lambda x: x.view(2, -1).roll(shift), x) == ["view", "roll"]


def test_a_sum_that_is_narrower_than_the_result_keeps_its_rounding():
    x = rand(3).float()
    assert "addcmul" in tuned(lambda x: x + x * x.sin(), x)
    assert "addcmul" not in tuned(lambda x: (x + x * x.sin()).double(), x)
