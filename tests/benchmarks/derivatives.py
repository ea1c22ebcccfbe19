"""Derivatives that use structure: `python -m tests.benchmarks.derivatives`.

Each is timed on both back ends of `jit(pure=True)`, beside its plain spelling on `replay`.
"""

import itertools
import time

import torch
from torch import nn

import layerstack as ls
from tests.benchmarks.compare import best_times


def mlp(*widths):
    layers = [(nn.Linear(a, b), nn.Tanh()) for a, b in itertools.pairwise(widths)]
    return nn.Sequential(*sum(layers, ())[:-1]).double().requires_grad_(False)


def rand(*shape):
    return torch.rand(shape, dtype=torch.float64)


def fifth_derivative(size):
    model = mlp(2, 64, 64, 64, 1)

    def ours(x):
        return ls.jet(model, (x,), ([torch.ones_like(x)] + [torch.zeros_like(x)] * 4,))[1][-1]

    def nested(x, order=5):
        if not order:
            return model(x)
        return ls.jvp(lambda x: nested(x, order - 1), (x,), (torch.ones_like(x),))[1]

    return ours, nested, rand(16 * size, 2)


def bratu_jacobian(size):
    def residual(u):
        wide = nn.functional.pad(u, (1, 1, 1, 1))
        return wide[2:, 1:-1] + wide[:-2, 1:-1] + wide[1:-1, 2:] + wide[1:-1, :-2] - 4 * u + u.exp()

    return ls.sparse_jacobian(residual), ls.jacfwd(residual), rand(size, size)


def polymer_hessian(size):
    def energy(x):
        bonds = x.diff(dim=0)
        return (bonds.norm(dim=1) - 1).square().sum() - (bonds[1:] * bonds[:-1]).sum()

    return ls.sparse_hessian(energy), ls.hessian(energy), rand(10 * size, 3)


def deep_set_laplacian(size):
    each, joint = mlp(3, 64, 64, 32), mlp(32, 32, 1)

    def f(x):
        return joint(each(x).sum(0)).sum()

    def trace(x):
        return ls.hessian(f)(x).view(x.numel(), -1).trace()

    return ls.vmap(ls.laplacian(f)), ls.vmap(trace), rand(8, size, 3)


def fixed_point_gradient(size):
    weight = 0.9 * torch.linalg.qr(rand(16, 16)).Q

    def iterate(fn, z):
        return ls.scan(lambda z, _: (z + fn(z), None), z, None, length=300)[0]

    def gradient(find):
        def loss(x):
            return find(lambda z: (weight @ z + x).sin() - z, torch.zeros_like(x)).square().sum()

        return ls.vmap(ls.grad(loss))

    return (
        gradient(lambda fn, z: ls.custom_root(fn, z, iterate)),
        gradient(iterate),
        rand(8 * size, 16),
    )


WORKLOADS = (
    fifth_derivative,
    bratu_jacobian,
    polymer_hessian,
    deep_set_laplacian,
    fixed_point_gradient,
)


def report_patterns():
    for size in (100, 317):
        ours, _, x = bratu_jacobian(size)
        start = time.process_time()
        count = len(ours(x).values())
        print(f"{x.numel()} inputs, {count} nonzeros: {time.process_time() - start:.2f} s at first")


def main():
    torch.set_num_threads(1)
    for build in WORKLOADS:
        torch.manual_seed(0)
        ours, plain, x = build(32)
        cases = {name: (ls.jit(ours, name, pure=True), (x,)) for name in ("replay", "inductor")}
        cases["plain"] = ls.jit(plain, pure=True), (x,)
        expected = cases["plain"][0](x)
        for fn, _ in [*cases.values()] * 2:
            torch.testing.assert_close(fn(x).to_dense(), expected)
        times = (f"{name} {t * 1e3:.2f} ms" for name, t in best_times(cases, x.device).items())
        print(f"{build.__name__}: {', '.join(times)}", flush=True)
    report_patterns()


if __name__ == "__main__":
    main()
