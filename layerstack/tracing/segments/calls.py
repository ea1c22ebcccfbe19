"""The kinds of torch's Python functions, as `jit` must treat them."""

from __future__ import annotations

import enum
from typing import Any

import torch
from torch import Tensor

from layerstack import private
from layerstack.core.ops import Args
from layerstack.core.stack import read_value
from layerstack.core.user_patches import is_users_function
from layerstack.tracing.segments.numbers import LIFTERS


class Kind(enum.Enum):
    # It is taken to be a pure function of its arguments, unless a live run shows otherwise.
    OP = enum.auto()
    # An op whose numbers can become inputs of the graph.
    ARITHMETIC = enum.auto()
    # It asks what a placeholder can answer by itself, or it touches no tensor.
    DIRECT = enum.auto()
    # It asks what the layers know of a tensor.
    QUERY = enum.auto()
    # It gives Python a tensor's values.
    READ = enum.auto()
    # It uses a tensor's memory or Python state, or runs the user's code.
    BREAK = enum.auto()


_ATTRIBUTES = {
    Kind.DIRECT: "shape dtype device ndim layout itemsize nbytes is_cuda is_cpu is_meta is_mps "
    "is_xpu is_xla is_nested is_sparse is_sparse_csr is_quantized is_mkldnn",
    Kind.QUERY: "requires_grad is_leaf grad",
    Kind.OP: "T mT H mH real imag data",
}
_FUNCTIONS = {
    Kind.DIRECT: "size dim numel nelement ndimension __len__ stride is_contiguous element_size "
    "is_floating_point is_complex is_signed get_device __hash__ __dir__ device "
    "_set_grad_enabled _set_fwd_grad_enabled _set_multithreading_enabled "
    "_parse_to sym_float sym_int sym_max sym_min",
    Kind.QUERY: "is_conj is_neg result_type is_same_size can_cast promote_types type "
    "_has_compatible_shallow_copy_type",
    Kind.READ: "item tolist __bool__ __float__ __int__ __index__ __complex__ __repr__ __format__",
    Kind.BREAK: "backward numpy __array__ __dlpack__ data_ptr untyped_storage storage "
    "register_hook register_post_accumulate_grad_hook retain_grad detach_ apply_ map_ map2_ "
    "share_memory_ __deepcopy__ __reduce_ex__ __setstate__ _make_dual _unpack_dual",
}
_ATTRIBUTE_KINDS = {name: kind for kind, names in _ATTRIBUTES.items() for name in names.split()}
_FUNCTION_KINDS = {name: kind for kind, names in _FUNCTIONS.items() for name in names.split()}
KINDS: dict[Any, Kind] = {read_value: Kind.READ}
# Between transforms these are breaks too: plain autograd, and memory that native code may fill.
OUTER_BREAKS = {"grad", "requires_grad_", "empty", "empty_like", "empty_strided", "new_empty"}


def kind_of(func: Any) -> Kind:
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__", "__delete__"):
        kind = _ATTRIBUTE_KINDS.get(name_of(func), Kind.BREAK) if name == "__get__" else Kind.BREAK
    elif not _is_torchs(func):
        return Kind.BREAK  # It is not kept, since it may be a closure of the user's.
    else:
        kind = Kind.ARITHMETIC if name in LIFTERS else _FUNCTION_KINDS.get(name, Kind.OP)
    return KINDS.setdefault(func, kind)


def name_of(func: Any) -> str:
    name = getattr(func, "__name__", type(func).__name__)
    owner = getattr(func, "__self__", None)
    if name in ("__get__", "__set__", "__delete__"):
        return str(getattr(getattr(owner, "fget", owner), "__name__", name))
    return str(name)


def assigns_own_data(func: Any, args: Args) -> bool:
    """Whether a call is `x.data = x`, which changes nothing."""
    return len(args) == 2 and args[0] is args[1] and func == Tensor.data.__set__  # type: ignore[attr-defined]


def changes_state(name: str, result: Any) -> bool:
    """Judge a call of which no op has reached the graph. A layer may have kept a write back."""
    if name.endswith("_") and not name.endswith("__"):
        return name == "rename_" or not hasattr(torch.ops.aten, name[:-1])
    return result is None and name != "__setitem__"


def _is_torchs(func: Any) -> bool:
    if private.is_overload(func) or isinstance(func, private.OpOverloadPacket):
        return str(func).startswith("aten.")
    if isinstance(func, private.HigherOrderOperator) or is_users_function(func):
        return False
    module = getattr(func, "__module__", None) or "torch"  # A native method has none.
    return module.partition(".")[0] == "torch" and not module.startswith("torch.distributed")
