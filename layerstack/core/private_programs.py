"""The private names of torch behind plain autograd and Python-level calls inside a transform."""

from __future__ import annotations

from layerstack.core.private import _find

make_seeds = _find("autograd._make_grads")
as_tuple_of = _find("autograd._tensor_or_tensors_to_tuple")
native_tensor = _find("_C.TensorBase")
