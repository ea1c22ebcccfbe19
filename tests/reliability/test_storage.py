"""A wrapper has no memory. Reaching for it gives the real value or an error, never a crash."""

import contextlib
import copy
import ctypes
import io
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.utils import dlpack

from layerstack import DivergenceError, UnsupportedError, functionalize, grad, jit, jvp, vmap


def saved_and_loaded(t):
    file = io.BytesIO()
    torch.save(t, file)
    file.seek(0)
    return torch.load(file)


def through_storage(storage):
    return np.frombuffer(bytes(storage.tolist()), np.float32)


ACCESSES = {
    "data_ptr": lambda t: list((ctypes.c_float * 3).from_address(t.data_ptr())),
    "base data_ptr": lambda t: list((ctypes.c_float * 3).from_address(torch.Tensor.data_ptr(t))),
    "numpy": lambda t: t.numpy(),
    "forced numpy": lambda t: t.numpy(force=True),
    "asarray": np.asarray,
    "numpy dlpack": np.from_dlpack,
    "torch dlpack": torch.from_dlpack,
    "capsule": lambda t: dlpack.from_dlpack(dlpack.to_dlpack(t)) + 0,
    "untyped_storage": lambda t: through_storage(t.untyped_storage()),
    "storage": lambda t: t.storage().tolist(),
    "set_": lambda t: torch.empty(0).set_(t),
    "share_memory_": lambda t: t.share_memory_(),
    "as_subclass": lambda t: t.as_subclass(torch.Tensor) + 0,
    "Parameter": lambda t: torch.nn.Parameter(t) + 0,
    "tensor": torch.tensor,
    "asarray copy": lambda t: torch.asarray(t, copy=True),
    "save": saved_and_loaded,
    "deepcopy": copy.deepcopy,
    "copy": copy.copy,
}
TRANSFORMS = {
    "grad": lambda f, x: grad(f)(x),
    "jvp": lambda f, x: jvp(f, (x,), (x,)),
    "functionalize": lambda f, x: functionalize(f)(x),
    "vmap": lambda f, x: vmap(f)(torch.stack([x, x])),
    "vmap(grad)": lambda f, x: vmap(grad(f))(torch.stack([x, x])),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_a_storage_can_be_copied(transform):
    """Saving a tensor from a GPU does that."""

    def f(x):
        storage = (x.detach() * 2).untyped_storage().clone()
        assert through_storage(storage).tolist() == [2.0, 4.0, 6.0]
        storage.fill_(7)[1] = 9
        assert storage.tolist()[:3] == [7, 9, 7]
        return x.sum()

    transform(f, torch.tensor([1.0, 2.0, 3.0]))


def test_a_replay_does_not_miss_a_write_to_a_storage():
    source = torch.ones(3)

    def f(x):
        scale = torch.zeros(3)
        scale.untyped_storage().copy_(source.untyped_storage())
        return (x * scale).sum()

    fast = jit(grad(f))
    for _ in range(2):
        assert fast(torch.ones(3)).tolist() == [1.0, 1.0, 1.0]


def test_the_jiterator_gets_only_plain_tensors(monkeypatch):
    def launch(code, name, by_reference, count, tensors, options):
        assert [type(x) for x in (*tensors, torch.empty(1))] == [torch.Tensor] * 2
        return tensors[0] * 2

    name = "_cuda_jiterator_compile_and_launch_kernel"
    monkeypatch.setattr(torch._C, name, launch, raising=False)
    double = torch.cuda.jiterator._create_jit_fn("template <class T> T f(T x) { return x + x; }")
    double.is_cuda_available = True
    x = torch.tensor([1.0, 2.0, 3.0])
    assert grad(lambda x: x @ double(x.detach()))(x).tolist() == [2.0, 4.0, 6.0]
    with pytest.raises(DivergenceError, match="custom op"):
        vmap(double)(x)


def try_every_access():
    def attempt(label, access, t):
        print(label, flush=True)
        try:
            got = access(t)
            values = got if isinstance(got, list) else got.tolist()
        except (RuntimeError, TypeError, BufferError) as error:
            assert "INTERNAL ASSERT" not in str(error)
        else:
            assert values == [2.0, 4.0, 6.0]

    for name, transform in TRANSFORMS.items():
        for way, access in ACCESSES.items():
            kept = []

            def f(x, label=f"{way} under {name}", access=access, kept=kept):
                kept.append(x.detach() * 2)
                attempt(label, access, x.detach() * 2)
                return x.sum()

            with contextlib.suppress(UnsupportedError, DivergenceError):  # Caught, they come out.
                transform(f, torch.tensor([1.0, 2.0, 3.0]))
            attempt(f"{way} after {name}", access, kept[0])


@pytest.mark.slow
def test_no_access_to_a_wrappers_memory_crashes_or_misreads():
    code = "from tests.reliability.test_storage import try_every_access; try_every_access()"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert done.returncode == 0, f"{done.stdout.splitlines()[-1:]}\n{done.stderr[-2000:]}"


@pytest.mark.parametrize("view", [lambda y: y, lambda y: y[1:]])
def test_a_storage_that_is_held_under_functionalize_shows_later_writes(view):
    def f(x):
        y = x * 1
        storage = view(y).untyped_storage()
        y.add_(1)
        return x.new_tensor(through_storage(storage))

    assert functionalize(f)(torch.tensor([1.0, 2.0, 3.0])).tolist() == [2, 3, 4]
