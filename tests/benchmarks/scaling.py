"""How the costs grow: `python -m tests.benchmarks.scaling [--plot FILE]`.

Prints the import time, the memory of `grad` against plain autograd, and the time of tracing against
the number of ops. With `--plot`, also times one program against the size of its tensors.
"""

import argparse
import os
import subprocess
import sys
import time

import torch

import layerstack
from tests.benchmarks.compare import best_times
from tests.oracles import peak_bytes, plain_grad

IMPORT = (
    "import time, torch; t = time.process_time(); import layerstack; print(time.process_time() - t)"
)


def chain(length):
    def f(x):
        for _ in range(length):
            x = x.sin()
        return x.sum()

    return f


def report_import():
    runs = [float(subprocess.check_output([sys.executable, "-c", IMPORT])) for _ in range(3)]
    print(f"import layerstack, after torch: {min(runs):.3f} s")


def report_memory():
    f, x = chain(30), torch.randn(1 << 16)
    plain = peak_bytes(lambda: plain_grad(f, x))
    for lib in (layerstack, torch.func):
        peak = peak_bytes(lambda lib=lib: lib.grad(f)(x))
        print(
            f"peak memory of {lib.__name__}.grad, 30 ops deep: {peak / plain:.2f}x plain autograd"
        )


def report_tracing():
    x = torch.randn(4, 4)
    for length in (10, 333, 3333):  # Each link is a sin, a cos and a product.
        jitted, start = (
            layerstack.jit(layerstack.vmap(layerstack.grad(chain(length)))),
            time.process_time(),
        )
        jitted(x)
        jitted(x)
        seconds, ops = time.process_time() - start, 3 * length + 1
        if length > 10:  # The first run loads the rules.
            print(f"two jit calls, {ops} ops: {seconds:.2f} s, {seconds / ops * 1e6:.0f} us an op")


def energy(x):
    return (x.sin() * (x * x + 1).rsqrt() + (0.5 * x).cos() * x).sum()


def first_calls(fn, x):
    """Time the call that records, and the one that builds the graph."""
    from torch._inductor.utils import fresh_cache

    times = []
    with fresh_cache():
        for _ in range(2):
            start = time.perf_counter()
            fn(x)
            times.append(time.perf_counter() - start)
    return times


def plot(path):
    from matplotlib.figure import Figure

    ours = layerstack.vmap(layerstack.grad(energy))
    sides = {
        "torch.func": torch.func.vmap(torch.func.grad(energy)),
        "eager": ours,
        'jit, "replay"': layerstack.jit(ours),
        'jit, "inductor"': layerstack.jit(ours, backend="inductor"),
    }
    for fn in sides.values():  # No size should pay for loading the compiler.
        for _ in range(3):
            fn(torch.randn(3, 3))
    sizes, firsts, warms = [16**power for power in range(1, 6)], [], []
    for size in sizes:
        x = torch.randn(4, size // 4)
        firsts.append({side: first_calls(fn, x) for side, fn in sides.items()})
        for fn in sides.values():
            torch.testing.assert_close(fn(x), sides["torch.func"](x))
        warms.append(best_times({side: (fn, (x,)) for side, fn in sides.items()}, x.device))
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    panels = figure.subplots(1, 3, sharey=True)
    for axes, calls in zip(panels, (1, 100, 1_000_000), strict=True):
        for side in sides:
            pairs = zip(firsts, warms, strict=True)
            totals = (sum(a[side][:calls]) + max(calls - 2, 0) * b[side] for a, b in pairs)
            ms = [total / calls * 1e3 for total in totals]
            axes.loglog(sizes, ms, "k--" if side == "torch.func" else "o-", label=side)
        axes.set(xlabel="elements in the batch", title=f"{calls:,} call" + "s" * (calls > 1))
    panels[0].set(ylabel="mean ms per call, with the first two")
    panels[2].legend()
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", metavar="FILE")
    options = parser.parse_args()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    torch.set_num_threads(1)
    report_import()
    report_memory()
    report_tracing()
    if options.plot:
        plot(options.plot)


if __name__ == "__main__":
    main()
