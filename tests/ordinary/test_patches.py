"""The changes made to torch. If a release moves what they rely on, these say which."""

import pkgutil
import subprocess
import sys

import pytest
import torch
import torch.utils.checkpoint
from torch.autograd import Function
from torch.autograd.function import FunctionMeta
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from layerstack import grad, private, vmap
from layerstack.ordinary import patches
from tests.oracles import rand


class Halves(Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x.sin()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0] / 2


@pytest.fixture(autouse=True)
def installed():
    patches.install()


def test_native_apply_reads_the_context_class_and_then_forward():
    reads = []

    class Noting(FunctionMeta):
        def __getattribute__(cls, name):
            reads.append(name)
            return super().__getattribute__(name)

    class Probe(Halves, metaclass=Noting):
        pass

    for _ in range(2):  # The second call would show a cache.
        reads.clear()
        Probe.apply(rand(2))
        wanted = [name for name in reads if name in ("_backward_cls", "forward")]
        assert wanted[wanted.index("_backward_cls") :] == ["_backward_cls", "forward"]


def test_native_apply_touches_a_constant_output_with_one_known_op():
    class Log(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            names.append(func.overloadpacket.__name__)
            return args[0]

    class Constant(Function):
        @staticmethod
        def forward(ctx, *inputs):
            ctx.mark_non_differentiable(*inputs, other)
            return *inputs, other

    names, other, inputs = [], rand(2).requires_grad_(), (rand(2).requires_grad_(), rand(2))
    with torch._C._AutoDispatchBelowADInplaceOrView(), Log():
        Constant.apply(*inputs)
    assert names == ["detach", "view_as", "detach_"]


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (torch.utils.checkpoint._CheckpointFrame, "save_inputs")
        if private.old_input_saver() is None
        else (private.old_input_saver(), "apply"),
        (torch.utils.checkpoint._checkpoint_hook, "__init__"),
        (torch.utils.checkpoint._CachingTorchDispatchMode, "__enter__"),
        (torch.utils.hooks.BackwardHook, "_apply_on_tensors"),
    ],
)
def test_torch_still_calls_each_patched_method(owner, name, monkeypatch):
    calls, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(name) or method(*args))
    module = torch.nn.Tanh()
    module.register_full_backward_hook(lambda *_: None)
    torch.utils.checkpoint.checkpoint(
        module,
        rand(2).requires_grad_(),
        use_reentrant=False,
        context_fn=lambda: torch.utils.checkpoint.create_selective_checkpoint_contexts([]),
    )
    assert calls


def test_outside_a_transform_a_function_is_as_it_was():
    assert Halves.forward is vars(Halves)["forward"].__func__
    assert Halves.setup_context is vars(Halves)["setup_context"].__func__
    assert type(Halves.apply(rand(2).requires_grad_()).grad_fn) is Halves._backward_cls


def test_torch_func_still_runs_functions_alone_and_inside_ours():
    xs, theirs = rand(2, 3), torch.func.grad(lambda x: Halves.apply(x).sum())
    assert_close(torch.func.vmap(theirs)(xs), xs / 2)
    assert_close(vmap(theirs)(xs), xs / 2)
    assert_close(grad(lambda x: torch.vmap(Halves.apply)(x).sum())(xs), xs / 2)


@pytest.mark.slow
def test_torch_compile_still_captures_functions_and_checkpoints():
    def f(x):
        return torch.utils.checkpoint.checkpoint(Halves.apply, x, use_reentrant=False).sum()

    x = rand(3).requires_grad_()
    torch.compile(f, backend="aot_eager", fullgraph=True)(x).backward()
    assert_close(x.grad, x.detach() / 2)


@pytest.mark.slow
def test_only_the_first_transform_patches_and_earlier_aliases_are_caught():
    script = """
import torch

class Flips(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, g: -g)

flip = Flips.apply
import layerstack

assert "__getattribute__" not in vars(type(Flips))
assert layerstack.grad(lambda x: layerstack.vmap(flip)(x).sum())(torch.ones(2)).tolist() == [-1, -1]
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_function_compiled_as_one_graph_runs_inside_a_transform():
    compiled, xs = (
        torch.compile(lambda x: x.sin().sum(), backend="eager", fullgraph=True),
        rand(2, 3),
    )
    assert_close(vmap(grad(compiled))(xs), xs.cos())
    assert_close(compiled(xs), xs.sin().sum())


def test_every_patch_finds_what_it_wraps_and_wraps_it_once():
    late = [p._replace(owner=pkgutil.resolve_name(p.owner)) for p in patches.LATE_PATCHES]
    if torch.__version__ < "2.12":  # It keeps no such count.
        late = [p for p in late if p.name != private.START_FRAME_COUNT]
    for _ in range(2):
        patches.install()
        patches.install_late()
    for owner, name, *_ in (*patches.torch_patches(), *late):
        both = getattr(owner, name), getattr(owner, name).__wrapped__
        files = [getattr(getattr(f, "__code__", None), "co_filename", "") for f in both]
        is_added = "_inherited" in getattr(both[1], "__qualname__", "")  # The class had none.
        assert [file == patches.__file__ for file in files] == [True, is_added], name
