"""On random programs, with every alternative taken whatever it costs, nothing changes."""

import math
import random

import pytest
import torch
from torch.testing import assert_close

from layerstack.passes.factored import choice, reading
from tests.tracing.counting import pure_jit

SIZES = 1, 2, 3, 4, 6


@pytest.fixture
def taken(monkeypatch):
    """Make the pass take all it can, and list how many results it replaced in each graph."""
    counts, replacements = [], choice.Choice.replacements

    def counted(self):
        found = replacements(self)
        counts.append(len(found))
        return found

    monkeypatch.setattr(choice, "MARGIN", 1e9)
    monkeypatch.setattr(reading, "MIN_ELEMENTS", 2)
    monkeypatch.setattr(choice.Choice, "replacements", counted)
    return counts


class Program:
    """The same seed gives the same calls. Operands come from `pool`, to be no constants."""

    def __init__(self, seed, pool):
        self.rng, self.pool = random.Random(seed), pool

    def tensor(self, *shape):
        start = self.rng.randrange(100)
        order = self.rng.sample(range(len(shape)), len(shape))
        picks = torch.arange(start, start + math.prod(shape)) % len(self.pool)
        stored = self.pool[picks].view([shape[dim] for dim in order])
        return stored.permute([order.index(dim) for dim in range(len(shape))])

    def broadcastable(self, x):
        return self.tensor(*(self.rng.choice([1, 1, size]) for size in x.shape))

    def product(self, lanes, rows, columns):
        kind, inner = self.rng.randrange(4), self.rng.choice([1, 2])
        if kind == 0:
            return self.tensor(lanes, rows, 1) * self.tensor(lanes, 1, columns)
        if kind == 1:
            return self.tensor(lanes, rows, inner) @ self.tensor(lanes, inner, columns)
        if kind == 2:
            tokens = (self.tensor(4).detach().abs() * 1000).long() % 3 * 7 % (lanes * rows)
            arguments = tokens, lanes * rows, self.rng.choice([-1, 0]), inner == 2
            table = torch.ops.aten.embedding_dense_backward(self.tensor(4, columns), *arguments)
            return table.view(lanes, rows, columns)
        flat = self.tensor(lanes * rows, inner) @ self.tensor(inner, columns)
        return flat.view(lanes, rows, columns)

    def reshaped(self, x):
        shape, left = [], x.numel()
        for _ in range(self.rng.randrange(3)):
            shape.append(self.rng.choice([n for n in range(1, min(left, 50) + 1) if left % n == 0]))
            left //= shape[-1]
        return x.reshape(*shape, left)

    def step(self, x, earlier):
        rng, dim = self.rng, self.rng.randrange(x.ndim)
        like = rng.choice([y for y in earlier if y.shape == x.shape])
        return rng.choice(
            [
                lambda: self.reshaped(x),
                lambda: x.flatten(dim),
                lambda: x.narrow(dim, x.shape[dim] // 3, (x.shape[dim] + 1) // 2),
                lambda: x.select(dim, -1).unsqueeze(0),
                lambda: x.permute(rng.sample(range(x.ndim), x.ndim)),
                lambda: x.unsqueeze(dim).expand(*x.shape[:dim], 2, *x.shape[dim:]),
                lambda: x * self.broadcastable(x),
                lambda: x / (2 + self.broadcastable(x).abs()),
                lambda: torch.add(x, self.broadcastable(x), alpha=2),
                lambda: -x / 3,
                lambda: x * like,
                lambda: x + like,
                lambda: x - like / 2,
                lambda: x.square(),
                lambda: x.detach() * x,
                lambda: x.sum(dim, keepdim=True),
                lambda: x.mean(dim, keepdim=True),
                lambda: torch.cat([x, like], dim),
                lambda: torch.cat([x, self.tensor(*x.shape[:dim], 1, *x.shape[dim + 1 :])], dim),
                lambda: x @ self.tensor(x.shape[-1], 2),
                lambda: self.tensor(2, *x.shape[-2:][:1]) @ x,
                lambda: x.clone().mul_(2),
            ]
        )()

    def finish(self, x):
        rng = self.rng
        dims = rng.sample(range(x.ndim), rng.randint(1, x.ndim))
        rows = x.reshape(len(x), -1)
        return rng.choice(
            [
                lambda: x,
                lambda: x.sum(dims),
                lambda: torch.linalg.vector_norm(x, dim=dims),
                lambda: x.square().mean(dims),
                lambda: rows[:50] @ rows[:50].T if len(x) > 50 else rows @ rows.T,
                lambda: torch.addmv(self.tensor(len(x)), rows, self.tensor(rows.shape[1]), beta=2),
                lambda: torch.tensordot(self.tensor(len(x)), x, 1),
                lambda: x.sum(dims).add_(1),
            ]
        )()

    def run(self):
        shape = self.rng.choice(SIZES), self.rng.choice([8, 9, 12]), self.rng.choice([1, 8, 10, 12])
        made = [self.product(*shape), self.product(*shape)]
        for _ in range(self.rng.randrange(6)):
            made.append(self.step(self.rng.choice(made[-2:]), made))
        return [self.finish(x) for x in made[-2:]]


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("first_seed", [0, 40])
def test_random_programs_keep_their_values_layouts_and_gradients(taken, first_seed, requires_grad):
    seeds = range(first_seed + 100 * requires_grad, first_seed + 100 * requires_grad + 40)
    for seed in seeds:
        check(seed, requires_grad)
    assert sum(map(bool, taken)) > len(seeds) / 3


def check(seed, requires_grad):
    def fn(pool):
        return Program(seed, pool).run()

    jitted = pure_jit(fn)
    jitted(torch.randn(211, dtype=torch.float64, requires_grad=requires_grad))
    pool = torch.randn(211, dtype=torch.float64, requires_grad=requires_grad)
    got, want = jitted(pool), fn(pool)
    assert_close(got, want, msg=lambda text: f"seed {seed}: {text}")
    assert [x.is_contiguous() for x in got] == [x.is_contiguous() for x in want], seed
    if requires_grad:
        gradients = (torch.autograd.grad(sum(x.sum() for x in xs), pool) for xs in (got, want))
        assert_close(*gradients, msg=lambda text: f"seed {seed}: {text}")
