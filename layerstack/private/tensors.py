"""Torch's private names for tensors and their memory."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from layerstack.private.dispatch import DispatchKey, DispatchKeySet, no_dispatch, no_torch_function
from layerstack.private.functorch import functorch_value, is_functorch_wrapper
from layerstack.private.lookup import find

# Tensors

make_wrapper = find("Tensor._make_wrapper_subclass")
as_subclass: Callable[[Tensor, type], Tensor] = find("_C.TensorBase.as_subclass")
JAGGED_ATTENTION = "torch.nested._internal.ops", "jagged_scaled_dot_product_attention"
MAKE_SUBCLASS = "_make_subclass"
has_storage: Callable[[Tensor], bool] = find("_C._has_storage")
set_conj = find("_C._set_conj")
set_neg = find("_C._set_neg")
_data = find("_C.TensorBase.data")
# Makes native code that asks for a tensor's memory raise `TorchMessage.NO_POINTER`.
forbid_pointer = find("_C._set_throw_on_mutable_data_ptr")
native_tensor = find("_C.TensorBase")
# Methods that take the addresses of tensors. Those of a storage make such tensors themselves.
_STORAGE_METHODS = "copy_", "fill_", "__getitem__", "__setitem__", "_write_file", "_set_from_file"
NATIVE_METHODS = (
    (find("cuda.jiterator._JittedFunction"), "__call__"),
    *((torch.UntypedStorage, name) for name in _STORAGE_METHODS),
)
_TensorGuards = find("_C._dynamo.guards.TensorGuards")
dispatch_keys = find("_C._dispatch_keys")
_storage_uses = find("_C._storage_Use_Count")
_storage_address = find("_C._storage_address")
swap_contents = find("_C._swap_tensor_impl")
_use_count = find("_C.TensorBase._use_count")


def nested_options(value: Tensor) -> dict[str, Any]:
    """Return what `make_wrapper` needs to mirror a jagged tensor, whose sizes are not numbers."""
    keys = DispatchKeySet(DispatchKey.NestedTensor).add(DispatchKey.AutogradNestedTensor)
    return {
        "strides": value.stride(),
        "storage_size": 0,
        "dispatch_sizes_strides_policy": "sizes",
        "_extra_dispatch_keys": keys,
    }


def copy_metadata(target: Tensor, source: Tensor) -> None:
    """Give `target` the sizes, strides and dtype of `source`, with no op dispatched."""
    with no_torch_function(), no_dispatch():
        _data.__set__(target, source)


def give_own_version(tensor: Tensor, twin: Tensor | None) -> None:
    """Part a new detached tensor from its source's count of writes.

    A wrapper takes over the count of `twin`, a wrapper just like it. Other subclasses stay as is.
    """
    if twin is None and type(tensor) is Tensor:
        with no_torch_function(), no_dispatch():
            twin = _data.__get__(tensor)
    if twin is not None:
        swap_contents(tensor, twin)


def is_foreign(tensor: Tensor) -> bool:
    """Whether a plain tensor's memory has come from NumPy or DLPack, or has been lent to NumPy."""
    return tensor.layout is torch.strided and not storage_beneath(tensor).resizable()


def generator_id(generator: torch.Generator) -> int:
    return int(getattr(generator, "_cdata"))  # noqa: B009


def version_of(tensor: Tensor) -> int:
    """Count the writes to a tensor. Inference tensors keep no count."""
    return 0 if tensor.is_inference() else tensor._version


# The same, quicker, for a tensor that is known to keep a count.
count_writes: Callable[[Tensor], int] = operator.attrgetter("_version")


def storage_id(tensor: Tensor) -> int:
    """Return a number that two plain tensors share exactly when they share memory."""
    if tensor.layout is not torch.strided:
        return id(tensor)
    return int(storage_beneath(tensor)._cdata)


def storage_beneath(tensor: Tensor) -> torch.UntypedStorage:
    """Return the storage of a dense tensor, which may be one of torch.func's."""
    while is_functorch_wrapper(tensor):
        tensor = functorch_value(tensor)
    return tensor.untyped_storage()


def may_require_grad(tensor: Tensor) -> bool:
    """A tensor of torch.func's does not show whether an outer level differentiates it."""
    return tensor.requires_grad or is_functorch_wrapper(tensor)


def untyped(storage: Any) -> torch.UntypedStorage:
    """Take the dtype off a storage, without the warning that typed ones are deprecated."""
    plain: torch.UntypedStorage = getattr(storage, "_untyped_storage", storage)
    return plain


def base_of(tensor: Tensor) -> Tensor | None:
    """Return the tensor of which autograd holds this one to be a view."""
    return tensor._base


def tensor_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Return a native test that tensors have the class, dispatch keys and metadata of these."""
    # It fails on a tensor that it is given twice. Which are the same is for the caller to check.
    places = list({id(x): i for i, x in enumerate(tensors) if x.layout is torch.strided}.values())
    # A sparse tensor would abort the process there.
    sparse = {i: _outline(x) for i, x in enumerate(tensors) if x.layout is not torch.strided}
    distinct = [tensors[i] for i in places]
    guards = _TensorGuards(*distinct, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    check: Callable[..., bool] = guards.check
    if len(distinct) == len(tensors):
        return check
    return lambda *given: (
        check(*[given[i] for i in places])
        and (not sparse or all(_outline(given[i]) == was for i, was in sparse.items()))
    )


def _outline(x: Any) -> object:
    return isinstance(x, Tensor) and (
        type(x),
        x.layout,
        x.shape,
        x.dtype,
        x.device,
        x.requires_grad,
    )


def python_references(tensor: Tensor) -> int:
    """Count a tensor's references, less the one that stands for all its owners in C++."""
    return sys.getrefcount(tensor) - is_held_natively(tensor)


def is_held_natively(tensor: Tensor) -> bool:
    """Whether a tensor has an owner in C++, such as a view of it or an autograd node."""
    return bool(_use_count(tensor) > 1)


def is_only_owner(tensor: Tensor) -> bool:
    """Whether no other tensor and no Python object refers to a tensor's memory."""
    return bool(_storage_uses(_storage_address(tensor)) == 1)


# Functionalization

to_functional = find("_to_functional_tensor")
from_functional = find("_from_functional_tensor")
sync_functional = find("_sync")
replace_functional = find("_functionalize_replace")
commit_functional = find("_functionalize_commit_update")
reapplies_views: Callable[[], bool] = find("_C._functionalization_reapply_views_tls")
set_reapply_views = find("_functionalize_enable_reapply_views")
