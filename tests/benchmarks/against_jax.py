"""Time `jit(pure=True)` beside `jax.jit` on small tensors and long loops, and print a table.

It needs `pip install jax`. Times are the process's CPU time on one thread, the best of interleaved
rounds, after each result has been checked against torch.func's. "First calls" is the wall time of
Inductor's first two, with whatever its cache holds: run this twice to see what that saves.
"""

import argparse
import os
import statistics
import time

os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false"

import jax
import jax.numpy as jnp
import numpy as np
import torch
import workloads
from compare import best_times

import layerstack

STEPS = 1000


def jacrev_kinematics(angles, links):
    def tip(angles):
        pose = jnp.eye(4, dtype=angles.dtype)
        for i in range(6):
            c, s = jnp.cos(angles[i]), jnp.sin(angles[i])
            rows = [[c, -s, 0, 0], [s, c, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]]
            pose = pose @ jnp.array(rows, dtype=angles.dtype) @ links[i]
        return pose[:3, 3]

    return jax.jacrev(tip)(angles)


@jax.hessian
def hessian_rosenbrock(x):
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


@jax.vmap
@jax.grad
def vmap_grad_pendulum(state):
    a, b, pa, pb = state
    kinetic = pa**2 + 2 * pb**2 - 2 * pa * pb * jnp.cos(a - b)
    return kinetic / (2 * (1 + jnp.sin(a - b) ** 2)) - 9.81 * (2 * jnp.cos(a) + jnp.cos(b))


def jvp_rk4(x, v, dt=0.05):
    def step(x):
        slopes = [0]
        for share in (0, 0.5, 0.5, 1):
            y = x + share * dt * slopes[-1] if share else x
            slopes.append((jnp.roll(y, -1) - jnp.roll(y, 2)) * jnp.roll(y, 1) - y + 8.0)
        return x + dt / 6 * (slopes[1] + 2 * slopes[2] + 2 * slopes[3] + slopes[4])

    return jax.jvp(step, (x,), (v,))


def hvp_tiny_mlp(params, v, x, y):
    def loss(params):
        hidden = x
        for layer in "024":
            output = hidden @ params[f"{layer}.weight"].T + params[f"{layer}.bias"]
            hidden = jnp.tanh(output)
        return jnp.mean((output - y) ** 2)

    return jax.jvp(jax.grad(loss), (params,), (v,))[1]


def recurrent_loss(scan, tanh):
    def loss(weight, state, inputs):
        def step(state, x):
            state = tanh(weight @ state + x)
            return state, (state * state).sum()

        return scan(step, state, inputs)[1].mean()

    return loss


def python_loop(step, state, inputs):
    outputs = []
    for x in inputs:
        state, y = step(state, x)
        outputs.append(y)
    return state, torch.stack(outputs)


def programs():
    """Yield a group, a name, the arguments, and the function for torch.func, for us and for JAX."""
    ports = [jacrev_kinematics, hessian_rosenbrock, vmap_grad_pendulum, jvp_rk4, hvp_tiny_mlp]
    for port in ports:
        workload = getattr(workloads, port.__name__)
        ours, args = workload(layerstack)
        yield "light", port.__name__, args, workload(torch.func)[0], ours, port
    args = torch.randn(16, 16) / 8, torch.zeros(16), torch.randn(STEPS, 16)
    plain, ours = (recurrent_loss(scan, torch.tanh) for scan in (python_loop, layerstack.scan))
    port = recurrent_loss(jax.lax.scan, jnp.tanh)
    yield "scan", f"scan, {STEPS} steps", args, plain, ours, port
    yield (
        "scan",
        "its gradient",
        args,
        torch.func.grad(plain),
        layerstack.grad(ours),
        jax.grad(port),
    )


def measure(args, plain, ours, port):
    compiled = jax.jit(port)
    cases = {
        "torch.func": (plain, args),
        "replay": (layerstack.jit(ours, pure=True), args),
        "inductor": (layerstack.jit(ours, "inductor", pure=True), args),
        "jax": (lambda *xs: jax.block_until_ready(compiled(*xs)), jax.tree.map(as_array, args)),
    }
    first, wanted = {}, jax.tree.leaves(plain(*args))
    for side, (fn, given) in cases.items():
        start = time.perf_counter()
        results = [fn(*given) for _ in range(2)]
        first[side] = time.perf_counter() - start
        for got, want in zip(jax.tree.leaves(results[1]), wanted, strict=True):
            np.testing.assert_allclose(got, want, rtol=2e-3, atol=1e-4)
    return best_times(cases, torch.device("cpu")), first["inductor"]


def as_array(tensor):
    return jnp.asarray(tensor.numpy())


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    torch.set_num_threads(1)
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    print(
        '| Microseconds | torch.func | `"replay"` | `"inductor"` | JAX | Over JAX | First calls |'
    )
    print("|---" * 7 + "|")
    ratios = {}
    for group, name, *program in programs():
        times, first = measure(*program)
        ratio = times["inductor"] / times["jax"]
        ratios.setdefault(group, []).append(ratio)
        cells = [name, *(f"{seconds * 1e6:,.0f}" for seconds in times.values())]
        print(f"| {' | '.join(cells)} | {ratio:.2f} | {first:.2f} s |", flush=True)
    means = (f"{group} {statistics.geometric_mean(each):.2f}" for group, each in ratios.items())
    print("\nGeometric means of Inductor's time over JAX's:", ", ".join(means))


if __name__ == "__main__":
    main()
