"""Programs with control flow, and the compositions of transforms to run them under.

A program takes the constructs as its first argument, so that `Python` can stand in as the oracle.
Each one raises, or makes a NaN, if an example strays onto a path that is not its own.
"""

import torch
from torch.utils._pytree import tree_map

import layerstack
from tests.oracles import loop


class Python:
    """The constructs as Python spells them, and the transforms from loops and plain autograd."""

    @staticmethod
    def cond(pred, true_fn, false_fn, operands=()):
        return true_fn(*operands) if pred else false_fn(*operands)

    @staticmethod
    def while_loop(cond_fn, body_fn, carry):
        while cond_fn(*carry):
            carry = body_fn(*carry)
        return carry

    @staticmethod
    def scan(combine_fn, carry, xs):
        ys = []
        for x in xs:
            carry, y = combine_fn(carry, x)
            ys.append(y)
        return carry, tree_map(lambda *column: torch.stack(column), *ys)

    @staticmethod
    def vmap(f):
        return lambda *batches: loop(f, *batches)

    @staticmethod
    def grad(f):
        def gradient(x):
            x = x.clone() if x.requires_grad else x.clone().requires_grad_()
            y = f(x) + 0 * x.sum()
            return torch.autograd.grad(y, x, create_graph=True)[0]

        return gradient

    @staticmethod
    def jvp(f, primals, tangents):
        return torch.autograd.functional.jvp(f, primals, tangents, create_graph=True)

    @staticmethod
    def functionalize(f):
        return f


def captured_roots(c, w, x):
    s = x.sum()
    return c.cond(s > 0, lambda: (s * w).sqrt() * x, lambda: (-s * w).log() + x.sin())


def tree_operands(c, w, x):
    def factor(d, pair):
        matrix = torch.diag(pair[0]) * d["x"][0]
        return {"a": torch.linalg.cholesky(matrix).sum(0), "b": (d["x"],)}

    def other(d, pair):
        return {"b": (d["x"] * pair[1],), "a": pair[0].square()}

    out = c.cond(x[0] > 0, factor, other, ({"x": x}, [w, 2.0]))
    return out["a"] * out["b"][0]


def nested_conds(c, w, x):
    def inner(x):
        return c.cond(x[1] > 0, lambda: (x[0] * x[1] * w).sqrt(), lambda: (-x[0] * x[1] * w).log())

    return c.cond(x[0] > 0, inner, lambda x: (w - x[0]).log() * x, (x,))


def countdown(c, w, x):
    def body(left, y):
        return left - 0.7, (y * w).sin() + left.sqrt() * x

    left, y = c.while_loop(lambda left, y: left > 0, body, (x.square().sum() - 1, w))
    return y * left


def counted_lookup(c, w, x):
    limit = (x.abs().sum() * 1.2).long().clamp(max=3)

    def body(i, total):
        return i + 1, total * w.index_select(0, i.view(1)).cos() + x

    start = torch.zeros((), dtype=torch.int64)
    return c.while_loop(lambda i, total: i < limit, body, (start, w * x))[1]


def cond_in_loop(c, w, x):
    def body(left, y):
        y = c.cond(y[0] > 0, lambda: y[0].sqrt() - w * y, lambda: (-y[0]).log() * x)
        return left - 1, y

    return c.while_loop(lambda left, y: left > 0, body, (x.abs().sum() - 1, x * w))[1]


def loop_in_cond(c, w, x):
    def halve(x):  # It would never end for a negative start.
        body = lambda u, y: (u * 2, y * w + u.log())  # noqa: E731
        return c.while_loop(lambda u, y: u < 2, body, (x[0], x))[1]

    return c.cond(x[0] > 0, halve, lambda x: x * w, (x,))


def recurrence(c, w, x):
    def step(h, u):
        h = c.cond(u > 0, lambda: (h * w).tanh() + u.sqrt(), lambda: h * (-u).log())
        return h, {"y": h.sum() * u}

    h, ys = c.scan(step, w, x)
    return h + ys["y"]


PROGRAMS = [
    captured_roots,
    tree_operands,
    nested_conds,
    countdown,
    counted_lookup,
    cond_in_loop,
    loop_in_cond,
    recurrence,
]


def _total(f):
    return lambda *args: f(*args).square().sum()


def _slope(t, f, x):
    return t.jvp(f, (x,), (x.detach().cos(),))[1]


# Each takes the transforms, a function `f(w, x)`, one `w` and a batch of `x`.
COMPOSITIONS = {
    "plain": lambda t, f, w, xs: f(w, xs[0]),
    "grad": lambda t, f, w, xs: t.grad(lambda w: _total(f)(w, xs[0]))(w),
    "jvp": lambda t, f, w, xs: _slope(t, lambda x: f(w, x), xs[0]),
    "vmap": lambda t, f, w, xs: t.vmap(lambda x: f(w, x))(xs),
    "vmap_of_w": lambda t, f, w, xs: t.vmap(lambda w: f(w, xs[0]))(xs.abs() + w),
    "vmap_grad": lambda t, f, w, xs: t.vmap(t.grad(lambda x: _total(f)(w, x)))(xs),
    "per_sample_grad": lambda t, f, w, xs: t.vmap(lambda x: t.grad(lambda w: _total(f)(w, x))(w))(
        xs
    ),
    "grad_vmap": lambda t, f, w, xs: t.grad(_total(lambda w: t.vmap(lambda x: f(w, x))(xs)))(w),
    "jvp_vmap": lambda t, f, w, xs: _slope(t, t.vmap(lambda x: f(w, x)), xs),
    "vmap_jvp": lambda t, f, w, xs: t.vmap(lambda x: _slope(t, lambda w: f(w, x), w))(xs),
    "vmap_vmap": lambda t, f, w, xs: t.vmap(lambda a: t.vmap(lambda b: f(w, a + 0.37 * b))(xs))(xs),
    "vmap_grad_vmap": lambda t, f, w, xs: t.vmap(
        lambda a: t.grad(_total(lambda w: t.vmap(lambda b: f(w * a.exp(), a - b / 3))(xs)))(w)
    )(xs[:3]),
    "vmap_jvp_grad": lambda t, f, w, xs: t.vmap(
        lambda x: _slope(t, t.grad(lambda w: _total(f)(w, x)), w)
    )(xs),
    "grad_vmap_grad": lambda t, f, w, xs: t.grad(
        _total(lambda w: t.vmap(t.grad(lambda x: _total(f)(w, x)))(xs))
    )(w),
    "vmap_functionalize": lambda t, f, w, xs: t.vmap(t.functionalize(lambda x: f(w, x)))(xs),
    "functionalize_vmap": lambda t, f, w, xs: t.functionalize(t.vmap(lambda x: f(w, x)))(xs),
}


def inputs():
    """Return `w`, and examples that cover every path and trip counts from zero up."""
    w = torch.tensor([0.5, 0.8, 1.1], dtype=torch.float64)
    rows = [[0.9, 1.3, -0.4], [-1.2, 0.3, -0.7], [0.31, -0.2, 0.15], [-0.45, -0.8, 1.6]]
    return w, torch.tensor(rows, dtype=torch.float64)


def composed(library, composition, program, constructs=None):
    """Return the program under a composition, as a function of `w` and `xs`."""
    f = lambda w, x: program(constructs or library, w, x)  # noqa: E731
    return lambda w, xs: COMPOSITIONS[composition](library, f, w, xs)


def ours(composition, program):
    return composed(layerstack, composition, program)


def expected(composition, program, w, xs):
    result = composed(Python, composition, program)(w, xs).detach()
    assert result.isfinite().all()
    return result
