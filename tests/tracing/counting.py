"""Ways to reach a graph of `jit`, and to tell whether a call has used one."""

import contextlib
import functools
from unittest import mock

import torch

from layerstack import jit, replay_stats, set_replay, vmap
from layerstack.core.replay_switch import SWITCH
from layerstack.tracing.segments import course

pure_jit = functools.partial(jit, pure=True)


def in_segment(fn):
    """Put a transform before `fn`, so that the default `jit` takes in its plain code too."""

    def begun(*args, **kwargs):
        vmap(torch.neg)(torch.ones(1))
        return fn(*args, **kwargs)

    return functools.wraps(fn, updated=())(begun)


def segment_jit(fn, backend="replay"):
    return jit(in_segment(fn), backend)


def forget_steps():
    """All jitted functions share their steps."""
    course._idle.clear()


@contextlib.contextmanager
def rehearsing():
    """Have every miss rehearsed, however small its tensors."""
    forget_steps()
    with mock.patch("layerstack.tracing.segments.rehearsing.HEAVY_BYTES", 0):
        yield


@contextlib.contextmanager
def replaying_at_once():
    """Have plain calls replay from the second on, as LAYERSTACK_REPLAY=always does."""
    forget_steps()
    with set_replay(True), mock.patch.object(SWITCH, "is_eager", True):
        yield


def fingerprint(results):
    """Describe all that can be told of some tensors: bits, layout, shared memory and history."""

    def describe(x):
        if not isinstance(x, torch.Tensor) or x.layout is not torch.strided:
            return repr(x)
        plain = x.detach().resolve_conj().resolve_neg()
        bits = torch.empty(x.shape, dtype=x.dtype).copy_(plain).view(-1).view(torch.uint8).tolist()
        owner = storages.setdefault(x.untyped_storage(), len(storages))
        kind = type(x), x.dtype, x.is_conj(), x.requires_grad, type(x.grad_fn).__name__
        kind += (x.is_inference(), None if x._base is None else x._base.shape)
        return bits, x.shape, x.stride(), owner, objects.setdefault(id(x), len(objects)), kind

    storages, objects = {}, {}
    return [describe(x) for x in torch.utils._pytree.tree_leaves(results)]


def misses_of(run):
    """Return the result of `run()`, and how many segments it ran under the layers."""
    before = replay_stats().misses
    return run(), replay_stats().misses - before


def as_graph(fn):
    """Return `fn` as its simplified graph computes it."""
    return lambda *args: jit(fn).graph(*args)(*args)


class Counted:
    """A function with `pure=True`, which tells how often its Python has run."""

    def __init__(self, fn, backend="replay"):
        runs = self._runs = []

        def body(*args, **kwargs):
            runs.append(None)
            return fn(*args, **kwargs)

        self.jitted = jit(body, backend, pure=True)

    def __call__(self, *args, **kwargs):
        return self.jitted(*args, **kwargs)

    @property
    def runs(self):
        return len(self._runs)


def replayed(fn, *args, backend="replay"):
    """Trace on copies of the arguments, then return what a replay gives for the arguments."""
    counted = Counted(fn, backend)
    counted(*torch.utils._pytree.tree_map_only(torch.Tensor, _other_values, args))
    result = counted(*args)
    assert counted.runs == 1
    return result


def _other_values(x):
    other = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
    other.copy_(x.detach() * 0.5 if x.is_floating_point() else x)
    return other.requires_grad_(x.requires_grad)


def ops_of(fn, *args):
    """Name the ops of a function's simplified graph, in order."""
    nodes = jit(fn).graph(*args).graph.nodes
    return [n.target.__name__.partition(".")[0] for n in nodes if n.op == "call_function"]
