"""The eager runs that a saved program is compared with. They leave no write behind."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Generator, Tensor
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from layerstack import private
from layerstack.core.generators import default_generators
from layerstack.core.mode_stack import with_function_mode
from layerstack.core.ops import Args, Kwargs, is_differentiable, op_of, tensors_in
from layerstack.core.shape_dtype import widened
from layerstack.core.stack import with_grad_modes
from layerstack.core.user_patches import unpatched
from layerstack.errors import UnsupportedError
from layerstack.exporting.call import ExportedCall
from layerstack.exporting.own_draws import OwnDraws
from layerstack.graphs.guards import Undo
from layerstack.graphs.tensors import is_plain
from layerstack.inspecting import tree_specs

_SET_DATA = private.native_tensor.data.__set__


class EagerRun(NamedTuple):
    form: tree_specs.Form
    outputs: list[Tensor]
    # The inputs after the call, and the positions of those that it wrote.
    inputs: list[Tensor]
    written: list[int]
    draws: OwnDraws
    # The storages of the captured tensors that it wrote.
    written_memory: set[int]


class UndoMode(private.LeanDispatchMode):
    """Keeps what it takes to put back the tensors that existed before it was entered."""

    supports_higher_order_operators = True

    def __init__(self, generators: Sequence[Generator] = ()) -> None:
        private.TorchDispatchMode.__init__(self)
        self.draws = OwnDraws([*default_generators(), *generators])
        # The storages of the run's inputs and of what its ops have made.
        self.made: weakref.WeakSet[Any] = weakref.WeakSet()
        # The storages of the other tensors that it has written.
        self.written: set[int] = set()
        # Each `.grad` that the run had assigned when it was put back, with its weight.
        self.assigned_grads: list[tuple[Tensor, Tensor]] = []
        self._undo = Undo([], [])
        self._grads: dict[int, tuple[Tensor, Tensor | None]] = {}

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        self.note_leaves(args)
        self.note_op(func, args, kwargs)
        if not private.is_overload(func):
            results = self.draws.around(lambda: func(*args, **kwargs))
            self.note_made(results)
            return results
        op = op_of(func)
        for tensor in op.written(args, kwargs) if op.writes else ():
            if tensor.layout is torch.strided and tensor.untyped_storage() not in self.made:
                self._undo.save(tensor.detach())
                self.written.add(private.storage_id(tensor))
        if op.is_random or op.is_composite or not op.is_builtin:  # These may draw untagged.
            results = self.draws.around(lambda: func(*args, **kwargs))
        else:
            results = func(*args, **kwargs)
        if not op.is_view and not op.writes:
            self.note_made(results)
        return results

    def note_op(self, func: Any, args: Args, kwargs: Kwargs) -> None:
        """Is called before each op, for the sake of subclasses."""

    def note_made(self, results: Any) -> None:
        dense = (y for y in tensors_in(results) if y.layout is torch.strided)
        self.made.update(y.untyped_storage() for y in dense)

    def note_leaves(self, args: Args) -> None:
        """Note the `.grad` of each weight, which a `backward()` would set."""
        for x in tensors_in(args):
            # Autograd asks a fake tensor for its device while it holds the lock of `is_leaf`.
            if is_plain(x) and x.requires_grad and x.is_leaf:
                self._grads.setdefault(id(x), (x, x.grad))

    def restore(self) -> None:
        """Put the tensors back. The draws are taken back apart, through `draws`."""
        self._undo()
        for leaf, grad in self._grads.values():
            if leaf.grad is not None and leaf.grad is not grad:
                self.assigned_grads.append((leaf, leaf.grad))
            leaf.grad = grad


class _KeepingMemory(TorchFunctionMode):
    """Stops `weight.data = new` before it happens. It is no op, so no file could repeat it."""

    def __init__(self, made: weakref.WeakSet[Any]) -> None:
        self._made = made

    def __torch_function__(
        self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        func = unpatched(func)
        if func == _SET_DATA and not is_lazy(args[0]) and is_plain(args[0]):
            old, new = args
            if old.untyped_storage() not in self._made and not old.is_set_to(new):
                raise UnsupportedError(
                    "export cannot save an assignment to the .data of a captured tensor.",
                    "A program's weights keep their memory.",
                    "Write the values in place, as in weight.data.copy_(new).",
                )
        return func(*args, **(kwargs or {}))


def run_eagerly(fn: Callable[[list[Tensor]], Any], inputs: list[Tensor], by: UndoMode) -> EagerRun:
    versions = [private.version_of(x) for x in inputs]

    def kept(tensors: list[Tensor]) -> list[Tensor]:
        return with_grad_modes(False, False, lambda: [x.detach().clone() for x in tensors])

    by.note_made(inputs)
    try:
        with by:
            result = with_function_mode(_KeepingMemory(by.made), lambda: fn(inputs))
        form = tree_specs.form_of(result, tree_specs.OUTPUT)
        written = [i for i, x in enumerate(inputs) if private.version_of(x) != versions[i]]
        outputs = tree_specs.tensors_of(form, result, tree_specs.OUTPUT)
        return EagerRun(form, kept(outputs), kept(inputs), written, by.draws, by.written)
    finally:
        by.restore()


def depends_on_layout(call: ExportedCall, eager: EagerRun) -> bool:
    """Tell whether strided inputs give other results, as after a write to `x.contiguous()`."""

    def scattered(x: Tensor) -> Tensor:
        return x.new_empty(*x.shape[::-1], 2)[..., 0].permute([*reversed(range(x.ndim))]).copy_(x)

    mode = UndoMode()
    try:
        other = run_eagerly(call, [scattered(x) for x in call.copies()], mode)
    except RuntimeError:  # Such as a `view` that does not exist. There is no other result, then.
        return False
    finally:
        mode.draws.take_back()
    if (other.form, other.written) != (eager.form, eager.written):
        return True
    # Random numbers fill memory in order, so they move with the layout.
    results = [*other.outputs, *other.inputs]
    return not other.draws.has_drawn and difference(call, eager, results) is not None


def difference(call: ExportedCall, eager: EagerRun, found: Sequence[Tensor]) -> str | None:
    """Say how a program's results, followed by its inputs, differ from the eager ones."""
    paths = [*tree_specs.tensor_paths(eager.form, tree_specs.OUTPUT), *call.paths]
    scale = max(map(_magnitude, eager.outputs), default=0.0)
    for name, x, wanted in zip(paths, found, [*eager.outputs, *eager.inputs], strict=True):
        # Compiled code sums in another order, so an entry that cancels keeps the error of its
        # terms. A result that cancels throughout can only be judged by the others.
        precision = torch.finfo(wanted.dtype).eps if is_differentiable(wanted) else 0.0
        rtol = 2 * precision**0.5
        atol = rtol * _magnitude(wanted) + 8 * precision * scale
        try:
            torch.testing.assert_close(x, wanted, rtol=rtol, atol=atol, equal_nan=True)
        except AssertionError as error:
            return f"{name} differs from eager. {error}"
    return None


def _magnitude(tensor: Tensor) -> float:
    if not is_differentiable(tensor) or not tensor.numel():
        return 0.0
    return float(widened(tensor.to_dense()).abs().nan_to_num(0.0, 0.0).max())
