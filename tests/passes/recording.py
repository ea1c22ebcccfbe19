"""A graph straight from the recorder, for the tests of single passes."""

import torch

from layerstack.graphs.recorder import Recorder


def recorded(fn, *args, returns=False):
    """Record plain ops. With `returns`, the graph returns the function's one result."""
    recorder = Recorder()

    class Mode(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            recorder.record(func, args, kwargs or {}, result)
            return result

    for arg in args:
        recorder.tensors.add_input(arg, "argument")
    with Mode():
        result = fn(*args)
    return recorder.finish([result] if returns else [])
