"""Per-example gradients through ragged selections, against a loop with plain autograd.

    python -m tests.benchmarks.ragged

No other library maps these programs, so the loop is the peer. Each call gets a new batch.
"""

import statistics
import time

import torch
from torch import nn

import layerstack as ls

EXAMPLES, ATOMS, CUTOFF = 64, 16, 1.5


def _energy(r, i, j):
    """A softened Lennard-Jones energy, which goes to zero at the cutoff."""
    d = (r[i] - r[j]).norm(dim=-1)
    inverse = (d + 0.5) ** -6
    return (4 * (inverse.square() - inverse) * torch.cos(d / CUTOFF * torch.pi / 2)).sum()


def _atoms():
    return torch.rand(EXAMPLES, ATOMS, 3) * 3


def neighbour_list():
    """The forces, with the pairs within the cutoff found in the matrix of distances."""

    def energy(r):
        return _energy(r, *torch.where((torch.cdist(r.detach(), r.detach()) < CUTOFF).triu(1)))

    return *_in_the_input(energy), _atoms


def neighbour_list_from_a_table():
    first, second = torch.triu_indices(ATOMS, ATOMS, 1)

    def energy(r):
        with torch.no_grad():
            near = (r[first] - r[second]).norm(dim=-1) < CUTOFF
        return _energy(r, first[near], second[near])

    return *_in_the_input(energy), _atoms


class RoutedLayer(nn.Module):
    """Sends each token to one of several small MLPs, and gives a loss."""

    def __init__(self, width=16, experts=4):
        super().__init__()
        self.gate = nn.Linear(width, experts)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))
            for _ in range(experts)
        )

    def forward(self, x):
        share, choice = self.gate(x).softmax(-1).max(-1)
        mixed = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            (rows,) = torch.where(choice == number)
            mixed.index_add_(0, rows, expert(x[rows]) * share[rows, None])
        return mixed.square().mean()


def _tokens():
    return torch.randn(EXAMPLES, 32, 16)


def routed_layer():
    """Each example's gradient in the parameters."""
    layer = RoutedLayer()
    params = {name: p.detach() for name, p in layer.named_parameters()}
    mapped = ls.vmap(ls.grad(lambda p, x: ls.functional_call(layer, p, (x,))), (None, 0))

    def looped(xs):
        grads = [torch.autograd.grad(layer(x), list(layer.parameters())) for x in xs]
        return dict(zip(params, map(torch.stack, zip(*grads, strict=True)), strict=True))

    return looped, lambda xs: mapped(params, xs), _tokens


def routed_layer_in_its_input():
    return *_in_the_input(RoutedLayer().requires_grad_(False)), _tokens


def _in_the_input(f):
    def looped(xs):
        rows = [x.requires_grad_() for x in xs.unbind()]
        return torch.stack([torch.autograd.grad(f(x), x)[0] for x in rows])

    return looped, ls.vmap(ls.grad(f))


PROGRAMS = neighbour_list, neighbour_list_from_a_table, routed_layer, routed_layer_in_its_input


def main(rounds=40):
    torch.set_num_threads(1)
    for program in PROGRAMS:
        torch.manual_seed(0)
        looped, mapped, batch = program()
        calls = {"loop": looped, "vmap": mapped, "jit": ls.jit(mapped)}
        times = {name: [] for name in calls}
        for _ in range(rounds):
            xs, results = batch(), {}
            for name, call in calls.items():
                start = time.process_time()
                results[name] = call(xs)
                times[name].append(time.process_time() - start)
                torch.testing.assert_close(results[name], results["loop"], rtol=1e-3, atol=1e-3)
        medians = {name: statistics.median(each) for name, each in times.items()}
        cells = (f"{k} {t * 1e3:.1f} ms ({medians['loop'] / t:.1f}x)" for k, t in medians.items())
        print(f"{program.__name__}: {', '.join(cells)}")


if __name__ == "__main__":
    main()
