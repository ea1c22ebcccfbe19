"""Random ragged programs, in each nesting and dtype, against a loop with plain autograd.

A program selects rows of its input. The others are NaN, and most steps make NaN of the padding.
"""

import os
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd.functional import hessian, jacobian
from torch.nn import functional as nnf

import layerstack as ls
from tests.oracles import loop

ROWS, LANES = 5, 4
EXAMPLES = int(os.environ.get("RAGGED_EXAMPLES", "12"))


def one(at):
    """A column of ones, with zeros in the padding."""
    return torch.ones(ROWS, 1, dtype=torch.bool)[at]


def put(h, at):
    h = h.clone()
    h[at % 2 == 0] *= 2
    h[1:, 0] = 0.5
    return h


# Each takes rows `h`, their positions `at` and a matrix `w`, and gives rows or both.
STEPS = {
    "0 / 0": lambda h, at, w: h / one(at),
    "log": lambda h, at, w: (h.square() + one(at)).log(),
    "tanh": lambda h, at, w: nnf.gelu(h * h).tanh(),
    "scale": lambda h, at, w: h * w[0] + w[1, 1],
    "linear": lambda h, at, w: nnf.linear(h, w, w[2]),
    "einsum": lambda h, at, w: torch.einsum("ni,ij->nj", h, w),
    "layer_norm": lambda h, at, w: nnf.layer_norm(h, (3,), w[0], w[1], 1.0),
    "centre": lambda h, at, w: h - h.mean(0) / 2,
    "softmax": lambda h, at, w: h.softmax(0) + h.log_softmax(1),
    "cumsum": lambda h, at, w: h.cumsum(0) / 2,
    "attend": lambda h, at, w: (h @ h.T / 4).softmax(1) @ h,
    "pairs": lambda h, at, w: (h[:, None] - h * w[0]).sin().sum(1),
    "gather": lambda h, at, w: h * w[at % 3] + h[torch.zeros_like(at) - 1],
    "reshape": lambda h, at, w: h.T.flatten().cumsum(0).view(-1, 3) / 4,
    "write": lambda h, at, w: put(h, at),
    "select": lambda h, at, w: (h[at % 3 > 0], at[at % 3 > 0]),
    "slice": lambda h, at, w: (h[1:] - h[:-1], at[1:]),
    "append": lambda h, at, w: (torch.cat([h, w[:1]]), torch.cat([at, at.new_ones(1)])),
    "loop": lambda h, at, w: h.flip(0) * h.cos(),
}
ENDS = {
    "sum": lambda h, at, w: h.sum(0),
    "mean": lambda h, at, w: torch.where(one(at).any(), h.mean(), 0),
    "var": lambda h, at, w: torch.cat([h, w]).var(0),
    "logsumexp": lambda h, at, w: h.logsumexp(0).sigmoid(),
    "gram": lambda h, at, w: h.T @ h.cos(),
    "index_add": lambda h, at, w: w.index_add(0, at % 3, h),
    "scatter": lambda h, at, w: w.scatter_reduce(0, (at % 3)[:, None].expand_as(h), h, "mean"),
    "entropy": lambda h, at, w: nnf.cross_entropy(h, at % 3, reduction="sum"),
}
STARTS = {
    "mask": lambda x, mask: x[mask],
    "masked_select": lambda x, mask: x.masked_select(mask[:, None]).view(-1, 3),
    "nonzero": lambda x, mask: x.index_select(0, mask.nonzero().squeeze(1)),
    "where": lambda x, mask: x[torch.where(mask)],
}


def program(start, steps, end):
    def f(x, mask):
        w = x[ROWS:] / 2
        rows = x[:ROWS] + torch.where(mask, 0, torch.nan)[:, None].to(x.dtype)
        h, at = STARTS[start](rows, mask), torch.arange(ROWS)[mask]
        for step in steps:
            result = STEPS[step](h, at, w)
            h, at = result if type(result) is tuple else (result, at)
        return ENDS[end](h, at, w) + w.sum()

    return f


def total(f):
    return lambda *args: f(*args).tanh().sum()


def values(f):
    return lambda xs, masks: loop(f, xs, masks)


def jacobians(f):
    return values(lambda x, mask: jacobian(lambda x: f(x, mask), x))


def gradients(f):
    return jacobians(total(f))


def hessians(f):
    return values(lambda x, mask: hessian(lambda x: total(f)(x, mask), x))


def slopes(f):
    return lambda xs, masks: (gradients(f)(xs, masks) * xs).sum((1, 2))


def vmap_jvp(f):
    return ls.vmap(lambda x, mask: ls.jvp(lambda x: total(f)(x, mask), (x,), (x,))[1])


def jvp_vmap(f):
    return lambda xs, masks: ls.jvp(lambda xs: ls.vmap(total(f))(xs, masks), (xs,), (xs,))[1]


def grad_vmap(f):
    return ls.grad(lambda xs, masks: ls.vmap(total(f))(xs, masks).sum())


def nested(f):
    inner = ls.vmap(ls.vmap(ls.grad(total(f))))
    return lambda *args: inner(*(x.unflatten(0, (2, -1)) for x in args)).flatten(0, 1)


def outer_masks(f):
    """The inner vmap does not map the mask."""
    inner = ls.vmap(ls.vmap(ls.grad(total(f)), (0, None)))
    return lambda xs, masks: inner(torch.stack([-xs, xs], 1), masks)[:, 1]


def jitted(pure):
    def nesting(f):
        fast = ls.jit(ls.vmap(ls.grad(total(f))), pure=pure)
        return lambda xs, masks: [fast(-xs, ~masks), fast(xs, masks.flip(0)), fast(xs, masks)][-1]

    return nesting


# Each is a way to transform a program, and the way to get the same from a loop.
NESTINGS = {
    "vmap": (ls.vmap, values),
    "vmap of grad": (lambda f: ls.vmap(ls.grad(total(f))), gradients),
    "grad of vmap": (grad_vmap, gradients),
    "vmap of jvp": (vmap_jvp, slopes),
    "jvp of vmap": (jvp_vmap, slopes),
    "jacrev": (lambda f: ls.vmap(ls.jacrev(f)), jacobians),
    "hessian": (lambda f: ls.vmap(ls.hessian(total(f))), hessians),
    "reverse twice": (lambda f: ls.vmap(ls.jacrev(ls.grad(total(f)))), hessians),
    "nested": (nested, gradients),
    "outer masks": (outer_masks, gradients),
    "chunks": (lambda f: ls.vmap(ls.grad(total(f)), chunk_size=3), gradients),
    "vmap of functionalize": (lambda f: ls.vmap(ls.grad(ls.functionalize(total(f)))), gradients),
    "functionalize of vmap": (lambda f: ls.functionalize(ls.vmap(f)), values),
    "jit": (jitted(False), gradients),
    "pure jit": (jitted(True), gradients),
}
# Relative to the largest element of the answer.
TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4, torch.bfloat16: 0.1}


@pytest.mark.parametrize("nesting", NESTINGS)
@settings(max_examples=EXAMPLES)
@given(
    start=st.sampled_from(list(STARTS)),
    steps=st.lists(st.sampled_from(list(STEPS)), min_size=1, max_size=4),
    end=st.sampled_from(list(ENDS)),
    counts=st.tuples(st.integers(0, 1), *[st.integers(0, ROWS)] * (LANES - 1)),
    dtype=st.sampled_from(list(TOLERANCES)),
    seed=st.integers(0, 999),
)
def test_a_random_program_gives_what_a_loop_gives(nesting, start, steps, end, counts, dtype, seed):
    torch.manual_seed(seed)
    xs = torch.randn(LANES, ROWS + 3, 3).to(dtype)
    masks = torch.stack([torch.randperm(ROWS) < count for count in counts])
    f, (ours, theirs) = program(start, steps, end), NESTINGS[nesting]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ls.RetraceWarning)
        warnings.simplefilter("ignore" if "loop" in steps else "error", ls.LoopWarning)
        got = ours(f)(xs, masks)
    want, exact = theirs(f)(xs, masks), theirs(f)(xs.double(), masks)
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    # In low precision, what the loop itself loses shows how hard the program is.
    allowed = TOLERANCES[dtype] * (1 + exact.abs().max()) + 4 * (want - exact).abs().max()
    assert (got - exact).abs().max() <= allowed
