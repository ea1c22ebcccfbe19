"""Tensors with no values, on which ops compute only the shapes of their results.

Torch's fake tensors know the answers, but take as long for an op as a small kernel does. A model
makes the same few calls in each of its blocks, so each answer is asked for once and kept.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from layerstack import private
from layerstack.core.keys import SavedKeys
from layerstack.core.ops import Args, Kwargs, Op, map_leaves, map_tensors, op_of, tensors_in
from layerstack.core.sameness import frozen
from layerstack.core.shape_dtype import TensorMeta, extent, row_major_strides

aten = torch.ops.aten
_ONLY_INTS = {int}
# For these the meta device checks and answers as any other does.
SAME_EVERYWHERE = frozenset(
    (
        *("mm", "bmm", "addmm", "sum", "mean", "linalg_vector_norm"),
        "native_group_norm",
    )
)
# Backward kernels that fake tensors are slow to answer for, each with the operands that its
# results are shaped like, if it has them. The forward pass has checked the shapes.
_GRADIENTS_OF = {
    "convolution_backward": ("input", "weight", "bias"),
    "native_group_norm_backward": ("input", "weight", "weight"),
    "native_layer_norm_backward": ("input", "weight", "bias"),
}


class Hollow(Tensor):
    """It has a geometry, a dtype and a device, and shares its empty storage with its views."""

    __torch_function__ = private.DISABLED_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        """Where no mode sees it, autograd compares sizes, and copies the tensors that it saves."""
        if func is aten.is_same_size.default:
            return args[0].shape == args[1].shape
        if func is not aten.detach.default:
            raise RuntimeError(f"{func} needs the values of a hollow tensor.")
        return hollow(dense_meta(args[0]), args[0])


def dense_meta(x: Tensor) -> TensorMeta:
    if x.layout is not torch.strided or x.is_nested or x.is_quantized:
        raise RuntimeError("A hollow tensor is dense.")
    return TensorMeta.of(x)


def hollow(like: TensorMeta, base: Tensor | None = None) -> Tensor:
    """Make a tensor that does not require grad, in the storage of `base` if that is given."""
    made = private.make_wrapper(Hollow, *like[:3], None, like.dtype, torch.strided, like.device)
    if base is None:
        private.forbid_pointer(made)
    else:
        private.share_storage(made, base)
    return _with_bits(like, made)


def _on_meta(x: Tensor) -> Tensor:
    like = dense_meta(x)
    if type(like.offset) is int and not like.offset:
        meta = torch.empty_strided(like.shape, like.stride, dtype=like.dtype, device="meta")
    else:
        room = like.offset + extent(like.shape, like.stride)
        meta = torch.empty(room, dtype=like.dtype, device="meta").as_strided(*like[:3])
    return _with_bits(like, meta)


def _with_bits(like: TensorMeta, tensor: Tensor) -> Tensor:
    if like.is_conj:
        private.set_conj(tensor, True)
    if like.is_neg:
        private.set_neg(tensor, True)
    return tensor


class Result:
    """How to make one of an op's results."""

    def __init__(self, like: TensorMeta, source: int | None = None, is_same: bool = False) -> None:
        """`source` is the operand whose memory it shares, and which it may be."""
        self.like, self._source, self._is_same = like, source, is_same

    def make(self, op: Op, operands: list[Tensor]) -> Tensor:
        base = None if self._source is None else operands[self._source]
        if base is None or not self._is_same:
            return hollow(self.like, base)
        if op.is_inplace_view:
            private.copy_metadata(base, hollow(self.like, base))
        return base


class Shapes(private.LeanDispatchMode):
    """Beneath autograd, gives each op hollow results. No kernel runs, even on a real operand."""

    def __init__(self, shape_env: Any) -> None:
        self._shape_env, self._fakes = shape_env, None
        self._known: dict[Any, Any] = {}
        # The results of the next op, if its operands' values had to be looked at.
        self.given: Any = None

    @private.uncompiled
    def __torch_dispatch__(
        self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        op, operands, kwargs = op_of(func), list[Tensor](), kwargs or {}
        key = op, _spelled((*args, *kwargs.values()), operands), torch.get_default_dtype(), *kwargs
        if self.given is not None and op.shape_depends_on_values(args):
            results, self.given = self.given, None
        elif (results := self._known.get(key)) is None:
            results = self._known[key] = self._find(op, args, kwargs)
        if type(results) is Result:
            return results.make(op, operands)
        return map_leaves(Result, lambda result: result.make(op, operands), results)

    def _find(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        if op.name == "lift_fresh":
            return Result(dense_meta(args[0]))
        if not (op.returns or op.writes):  # A check of values, which the graph will make.
            return None
        if op.is_view and self._shape_env is None:  # Its own kernel reads no memory.
            with private.no_dispatch():
                views = op.overload(*args, **kwargs)
                return map_tensors(lambda view: Result(dense_meta(view), 0), views)
        if self._shape_env is None and (gradients := _plain_gradients(op, args, kwargs)):
            return gradients
        if self._shape_env is None and (device := _any_device(op, args, kwargs)) is not None:
            with private.no_dispatch():
                args, kwargs = map_tensors(_on_meta, (args, kwargs))
                results = op.overload(*args, **kwargs)
                return map_tensors(lambda y: Result(dense_meta(y)._replace(device=device)), results)
        mode = self._fakes = self._fakes or private.new_fake_mode(self._shape_env)
        with private.no_dispatch():
            args, kwargs = map_tensors(
                lambda x: private.as_fake(mode, _on_meta(x), x.device), (args, kwargs)
            )
        with private.force_keys(*SavedKeys.of_thread().front), private.python_kernels(), mode:
            results = op.overload(*args, **kwargs)
        fakes = list(tensors_in((args, kwargs)))

        def result_of(fake: Tensor) -> Result:
            sharers = (
                i for i, x in enumerate(fakes) if x.untyped_storage() is fake.untyped_storage()
            )
            source = next(sharers, None)
            return Result(dense_meta(fake), source, bool(op.writes) and source is not None)

        return map_tensors(result_of, results)


def _plain_gradients(op: Op, args: Args, kwargs: Kwargs) -> tuple[Result | None, ...] | None:
    """Answer for one of `_GRADIENTS_OF`, unless a stride or a dtype may steer the kernel."""
    if op.name not in _GRADIENTS_OF or not op.is_builtin or op.writes:
        return None
    named, tensors = op.bind(args, kwargs), list(tensors_in(args))
    wanted = list(zip(_GRADIENTS_OF[op.name], named["output_mask"], strict=True))
    if (
        len({x.dtype for x in tensors}) > 1
        or any(any(x.stride()) and x.stride() != row_major_strides(x.shape) for x in tensors)
        or any(wants and named.get(name) is None for name, wants in wanted)
    ):
        return None

    def like(x: Tensor) -> Result:
        return Result(TensorMeta(x.shape, row_major_strides(x.shape), 0, x.dtype, x.device))

    return tuple(like(named[name]) if wants else None for name, wants in wanted)


def _any_device(op: Op, args: Args, kwargs: Kwargs) -> torch.device | None:
    """Return the operands' device, if the meta device answers alike, as it does sooner."""
    kinds = {(x.device, x.dtype) for x in tensors_in((args, kwargs))}
    if len(kinds) != 1 or not op.is_pure or not (op.is_pointwise or op.name in SAME_EVERYWHERE):
        return None
    ((device, dtype),) = kinds
    return device if dtype in (torch.float32, torch.float64) else None


def _spelled(values: Any, tensors: list[Tensor]) -> Any:
    """Return a key for an op's arguments, and gather their tensors."""
    key: list[Any] = []
    for x in values:
        if type(x) is int:
            key.append(x)
        elif isinstance(x, Tensor):
            tensors.append(x)
            geometry = *x.shape, *x.stride(), x.storage_offset()
            if set(map(type, geometry)) != _ONLY_INTS:
                geometry = _spelled(geometry, tensors)
            key.append((geometry, x.dtype, x.device, x.is_conj(), x.is_neg()))
        elif isinstance(x, list | tuple):
            key.append(_spelled(x, tensors))
        else:
            key.append(frozen(x))
    return tuple(key)
