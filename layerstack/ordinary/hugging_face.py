"""Telling Hugging Face's `transformers` that a mapped tensor has no one value to look at.

Its models look at a padding mask to see if they may drop it, and lanes with different padding
would disagree. They first ask `is_tracing(tensor)`, and if so take the path that suits any values.
That function knows only a fixed list of tensor types, so mapped tensors are added to it. Version 4
asks whether Dynamo is compiling instead, and in its two modules for masks is told so under a vmap.
"""

from __future__ import annotations

import sys
from typing import Any

from layerstack.core.requests import request
from layerstack.interpreters.vmap.queries import has_lanes, is_mapped

UTILITIES = "transformers.utils.import_utils"
MASK_MODULES = ("transformers.masking_utils", "transformers.modeling_attn_mask_utils")
_is_mapping, _is_mapped = request()(has_lanes), request()(is_mapped)


def is_fake_tensor(original: Any, tensor: Any) -> Any:
    return original(tensor) or _is_mapped(tensor)


def is_torchdynamo_compiling(original: Any) -> Any:
    is_version_4 = not hasattr(sys.modules[UTILITIES], "is_fake_tensor")
    return original() or (is_version_4 and _is_mapping())
