"""What the transforms should give, from loops and plain autograd alone."""

import itertools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch removed it")


def rand(*shape):
    return torch.randn(shape, dtype=torch.float64)


def loop(f, *batches):
    """Call `f` on each row, and stack the results."""
    results = [f(*row) for row in zip(*batches, strict=True)]
    return tree_map(lambda *leaves: torch.stack(leaves), *results)


def plain_grad(f, x, create_graph=False):
    x = x if create_graph and x.requires_grad else x.detach().requires_grad_()
    return torch.autograd.grad(f(x), x, create_graph=create_graph)[0]


def central_difference(f, x, v, h=1e-6):
    return (f(x + h * v) - f(x - h * v)) / (2 * h)


class DoubledSlope(torch.autograd.Function):
    """A sine whose backward is twice too large, so that a result shows whether it was used."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, g):
        return 2 * g * ctx.saved_tensors[0].cos()


class OpLog(TorchDispatchMode):
    """Lists the ops that reach the kernels."""

    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops.append(op)
        return op(*args, **(kwargs or {}))

    @property
    def names(self):
        return [op.overloadpacket.__name__ for op in self.ops]


def peak_bytes(run):
    """The most CPU tensor memory that `run()` holds at once."""
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        run()
    events = [e for e in profile.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda e: e.start_ns())
    return max(itertools.accumulate(e.nbytes() for e in events))


def thread_state():
    return {
        "dispatch modes": torch._C._len_torch_dispatch_stack(),
        "function modes": torch._C._len_torch_function_stack(),
        "torch function": torch._C._is_torch_function_enabled(),
        "included": str(torch._C._dispatch_tls_local_include_set()),
        "excluded": str(torch._C._dispatch_tls_local_exclude_set()),
        "grad mode": torch.is_grad_enabled(),
        "forward grad mode": torch._C._is_fwd_grad_enabled(),
        "inference mode": torch.is_inference_mode_enabled(),
        "dual level": torch.autograd.forward_ad._current_level,
        "autocast cache": torch.is_autocast_cache_enabled(),
        "backward threads": torch._C._is_multithreading_enabled(),
    }
