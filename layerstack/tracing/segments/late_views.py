"""Giving a view its node only when a call takes it.

Two in three of the layers' ops only rearrange dims, and most of those are steps towards another
view. The passes would drop them, but to record and then drop one costs more than the rest of it.
"""

from __future__ import annotations

import functools
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from layerstack import private
from layerstack.core.ops import Args, Op, op_of
from layerstack.core.shape_dtype import TensorMeta
from layerstack.core.structural import IS_STRUCTURAL
from layerstack.graphs.graph import add_call, meta_of
from layerstack.graphs.hollow import Hollow
from layerstack.graphs.tensors import AutogradTable
from layerstack.passes.layouts import contiguous, has_two_formats, is_contiguous

aten = torch.ops.aten
# Each shows every element of its operand once.
_REARRANGING = frozenset(
    op_of(overload)
    for overload in (
        *(aten.view.default, aten._unsafe_view.default, aten.unsqueeze.default, aten.squeeze.dim),
        *(aten.permute.default, aten.transpose.int, aten.t.default),
    )
)
# A longer chain gets a node, so that Python's stack suffices to give it its own.
_MAX_LENGTH = 16


@dataclass(slots=True)
class _View:
    tensor: weakref.ref[Tensor]
    like: TensorMeta
    op: Op
    options: Args
    # The view that it was taken of, unless that is the `origin` of the chain.
    source: _View | None
    origin: Node
    length: int
    node: Node | None = None


def may_put_off(op: Op, args: Args) -> bool:
    if op not in _REARRANGING or type(args[0]) is not Hollow:
        return False
    return not (args[0].requires_grad or IS_STRUCTURAL.get())


class LateViews(AutogradTable):
    """It serves only sizes that are plain numbers."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        # By the tensor's id, for as long as that lives.
        self._waiting: dict[int, _View] = {}
        self._likes: dict[TensorMeta, TensorMeta] = {}

    def put_off(self, op: Op, args: Args) -> Tensor:
        """Make a call that `may_put_off` has allowed, under the floor's keys."""
        with private.no_dispatch():  # A view's own kernel reads no memory.
            tensor = private.as_subclass(op.call(*args), Hollow)
        source = self._waiting.get(id(args[0]))
        if source is None or source.length == _MAX_LENGTH:
            source, origin, length = None, self.node_of(args[0]), 1
        else:
            origin, length = source.origin, source.length + 1
        forget = functools.partial(dict.pop, self._waiting, id(tensor))
        made = weakref.ref(tensor, forget), self._shared(TensorMeta.of(tensor))
        self._waiting[id(tensor)] = _View(*made, op, args[1:], source, origin, length)
        return tensor

    def describe(self, tensor: Tensor, node: Node) -> None:
        super().describe(tensor, node)
        node.meta["tensor"] = self._shared(meta_of(node))

    def _shared(self, like: TensorMeta) -> TensorMeta:
        """The blocks of a model have the same shapes, and the passes compare one object sooner."""
        return self._likes.setdefault(like, like)

    def settle(self) -> None:
        """Give every view its node, before its memory or its history changes."""
        for view in list(self._waiting.values()):
            if (tensor := view.tensor()) is not None:
                self.lookup(tensor)

    def lookup(self, tensor: Tensor) -> Node | None:
        view = self._waiting.pop(id(tensor), None)
        if view is None:
            return super().lookup(tensor)
        return self.assign(tensor, self._node_for(view))

    def _with_new_history(self, tensor: Tensor, node: Node) -> Node:
        self.settle()
        return super()._with_new_history(tensor, node)

    def _node_for(self, view: _View) -> Node:
        if view.node is None:
            call: tuple[Any, ...]
            if view.source is None:
                call = view.op.overload, (view.origin, *view.options)
            elif _is_reshaped(view.like, meta_of(view.origin)):
                call = aten.view.default, (view.origin, view.like.shape)
            else:
                call = view.op.overload, (self._node_for(view.source), *view.options)
            view.node = add_call(self._graph, *call, None, None)
            view.node.meta.update(tensor=view.like, aliases=0)
        return view.node


def _is_reshaped(view: TensorMeta, origin: TensorMeta) -> bool:
    """Whether one `view` of the origin gives this, with every stride that a kernel looks at."""
    if not (view.numel and is_contiguous(view) and origin.stride == contiguous(origin).stride):
        return False
    is_ambiguous = has_two_formats(view) or view.shape[-1:] == (1,)
    return not is_ambiguous or view.stride == contiguous(view).stride
