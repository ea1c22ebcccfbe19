"""The eager run that a saved program is compared with. It leaves no write or draw behind."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import torch
from torch import Generator, Tensor

from layerstack import private
from layerstack.core.generators import default_generators
from layerstack.core.ops import Args, Kwargs, op_of, tensors_in
from layerstack.core.stack import with_grad_modes
from layerstack.tracing.exporting import forms
from layerstack.tracing.exporting.call import Call
from layerstack.tracing.guards import Undo
from layerstack.tracing.tensors import is_plain


class Outcome(NamedTuple):
    form: forms.Form
    outputs: list[Tensor]
    # The inputs after the call, and the positions of those that it wrote.
    inputs: list[Tensor]
    written: list[int]


class Bystander(private.LeanDispatchMode):
    """Keeps what it takes to put back the tensors that existed before it was entered."""

    supports_higher_order_operators = True

    def __init__(self, generators: list[Generator]) -> None:
        private.TorchDispatchMode.__init__(self)
        self._undo = Undo([], [*default_generators(), *generators])
        self._made: weakref.WeakSet[Any] = weakref.WeakSet()
        self._grads: dict[int, tuple[Tensor, Tensor | None]] = {}

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        self.note_leaves(args)
        if not private.is_overload(func):
            return func(*args, **kwargs)
        op = op_of(func)
        for tensor in op.written(args, kwargs) if op.writes else ():
            if tensor.layout is torch.strided and tensor.untyped_storage() not in self._made:
                self._undo.save(tensor.detach())
        results = func(*args, **kwargs)
        if not op.is_view and not op.writes:
            dense = (y for y in tensors_in(results) if y.layout is torch.strided)
            self._made.update(y.untyped_storage() for y in dense)
        return results

    def note_leaves(self, args: Args) -> None:
        """Note the `.grad` of each weight, which a `backward()` would set."""
        for x in tensors_in(args):
            # Autograd asks a fake tensor for its device while it holds the lock of `is_leaf`.
            if is_plain(x) and x.requires_grad and x.is_leaf:
                self._grads.setdefault(id(x), (x, x.grad))

    def restore(self) -> None:
        self._undo()
        for leaf, grad in self._grads.values():
            leaf.grad = grad


def run_eagerly(call: Call, generators: list[Generator]) -> Outcome:
    inputs, bystander = call.copies(), Bystander(generators)
    versions = [private.version_of(x) for x in inputs]

    def kept(tensors: list[Tensor]) -> list[Tensor]:
        return with_grad_modes(False, False, lambda: [x.detach().clone() for x in tensors])

    try:
        with bystander:
            result = call(inputs)
        form = forms.form_of(result, forms.OUTPUT)
        written = [i for i, x in enumerate(inputs) if private.version_of(x) != versions[i]]
        outputs = forms.tensors_of(form, result, forms.OUTPUT)
        return Outcome(form, kept(outputs), kept(inputs), written)
    finally:
        bystander.restore()
