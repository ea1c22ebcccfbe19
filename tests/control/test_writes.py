"""Branches and bodies that write their operands. The oracle is Python's own control flow."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import layerstack
from layerstack import functionalize, grad, jit, jvp, vmap


def plain_loop(test, body, carry):
    while test(*carry):
        carry = body(*carry)
    return carry


def plain_scan(step, carry, xs):
    ys = []
    for x in xs:
        carry, y = step(carry, x)
        ys.append(y)
    return carry, torch.stack(ys)


PLAIN = SimpleNamespace(
    cond=lambda pred, yes, no, operands=(): (yes if pred else no)(*operands),
    while_loop=plain_loop,
    scan=plain_scan,
)


def activation(flow, x):
    h = 2 * x
    y = flow.cond(x.sum() > 0, lambda h: F.relu(h, inplace=True) * 3, lambda h: h.sin(), (h,))
    return y + h


def both_write_aliases(flow, x):
    h = x * 1
    head = h[:2]

    def yes():
        before = head * 1
        h[0] = x[0].sqrt()
        return before + head

    return flow.cond(x[0] > 0, yes, lambda: head.mul_(3) + h[1:]).sum() + h


def fresh_total(flow, x):
    total = torch.zeros_like(x)
    ones = torch.ones(3, dtype=x.dtype)
    flow.cond(x[0] > 0, lambda: total.add_(x) * 1, lambda: ones.add_(1) * 1)
    return total + ones * x


def nested(flow, x):
    h = x * 1

    def outer():
        h.add_(1)
        return flow.cond(x[1] > 0, lambda: h.mul_(x).sum(), lambda: h[2].zero_() + 1)

    return flow.cond(x[0] > 0, outer, lambda: h.neg_().sum()) + h


def history(flow, x):
    def turn(i, y, table):
        table[i % 3] = y
        table[(i + 1) % 3] += 1
        return i + 1, y / 2, table

    start = torch.tensor(0), x.square().sum() + 1, torch.zeros(3, dtype=x.dtype)
    return flow.while_loop(lambda i, y, table: y > 1, turn, start)[2]


def carried_flag(flow, x):
    def turn(going, count, y):
        y.mul_(0.5)
        going.copy_(y.abs().sum() > 1)
        return going, count.add_(1), y + 0

    y = x * 1
    start = y.abs().sum() > 1, torch.zeros((), dtype=x.dtype), y
    _, count, last = flow.while_loop(lambda going, *_: going, turn, start)
    return count * last + y


def swapped(flow, x):
    def turn(a, b):
        return b.mul_(0.5), a.mul_(0.25)

    a, b = x * 1, x * 2
    last = flow.while_loop(lambda a, b: a.abs().sum() > 1, turn, (a, b))
    return last[0] - 3 * last[1] + a * b


def written_predicate(flow, x):
    pred = x[0] > 0
    return flow.cond(pred, lambda: x * pred.logical_not_(), lambda: x * 2) + pred


def picked_row(flow, x):
    table = torch.stack([x, 2 * x])
    flow.cond(x[0] > 0, lambda: table[(x[1] > 0).long()].add_(1) * 1, lambda: x * 1)
    return table[0] * table[1]


def in_a_scan(flow, x):
    def step(total, u):
        return total, flow.cond(u > 0, lambda: total.add_(u).sum(), lambda: total.mul_(2).sum())

    total, ys = flow.scan(step, x * 1, x)
    return total + ys


PROGRAMS = [
    *(activation, both_write_aliases, fresh_total, nested, history, carried_flag, swapped),
    *(written_predicate, picked_row, in_a_scan),
]
ROWS = [[1.0, -0.5, 2], [-3, 0.5, 1], [4, 2, -1], [-0.2, -0.1, 0.3]]


def gradient(fn, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(fn(x).sum(), x)[0]


@pytest.mark.parametrize("rows", [ROWS, ROWS[:1] * 2], ids=["disagree", "agree"])
@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.filterwarnings("ignore::layerstack.RetraceWarning")
def test_each_example_makes_its_own_writes(program, rows):
    def ours(x):
        return program(layerstack, x)

    xs = torch.tensor(rows, dtype=torch.float64)
    values = torch.stack([program(PLAIN, x) for x in xs])
    slopes = torch.stack([gradient(lambda x: program(PLAIN, x), x) for x in xs])
    assert_close(vmap(ours)(xs), values)
    assert_close(vmap(vmap(ours))(xs.unflatten(0, (2, -1))).flatten(0, 1), values)
    assert_close(vmap(functionalize(ours))(xs), values)
    assert_close(functionalize(vmap(ours))(xs), values)
    assert_close(vmap(grad(lambda x: ours(x).sum()))(xs), slopes)
    assert_close(grad(lambda xs: vmap(ours)(xs).sum())(xs), slopes)
    assert_close(gradient(vmap(ours), xs), slopes)
    assert_close(jvp(vmap(ours), (xs,), (xs,))[1].sum(1), (slopes * xs).sum(1))
    fast = jit(vmap(ours))
    assert_close([fast(xs), fast(xs), fast(xs.flip(0))], [values, values, values.flip(0)])


def test_a_mapped_argument_is_written_for_the_examples_that_take_the_branch():
    xs = torch.tensor([1.0, -1.0])
    vmap(lambda x: layerstack.cond(x > 0, lambda: x.add_(5) * 1, lambda: x * 1))(xs)
    assert xs.tolist() == [6, -1]


def test_some_examples_cannot_write_what_all_share():
    total = torch.zeros(())
    with pytest.raises(layerstack.SharedWriteError):
        vmap(lambda x: layerstack.cond(x > 0, lambda: total.add_(1) * x, lambda: x))(
            torch.tensor([1.0, -1.0])
        )
    assert total == 0
