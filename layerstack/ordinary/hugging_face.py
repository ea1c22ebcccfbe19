"""Telling Hugging Face's `transformers` that a mapped tensor has no one value to look at.

Its models look at a padding mask to see if they may drop it, and lanes with different padding
would disagree. They first ask `is_tracing(tensor)`, and if so take the path that suits any values.
That function knows only a fixed list of tensor types, so mapped tensors are added to it. Version 4
asks whether Dynamo is compiling instead, and in its two modules for masks is told so under a vmap.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch

from layerstack.core.requests import request
from layerstack.interpreters.vmap.queries import has_lanes, is_mapped

_is_mapping, _is_mapped = request()(has_lanes), request()(is_mapped)


def introduce_mapped_tensors() -> None:
    utilities = sys.modules.get("transformers.utils.import_utils")
    if hasattr(utilities, "is_fake_tensor"):
        _extend(utilities, "is_fake_tensor", _is_mapped)
    elif utilities is not None:
        for name in ("masking_utils", "modeling_attn_mask_utils"):
            _extend(
                sys.modules.get(f"transformers.{name}"), "is_torchdynamo_compiling", _is_mapping
            )


def _extend(module: Any, name: str, also: Any) -> None:
    original = getattr(module, name, None)
    if original is None or hasattr(original, "knows_mapped_tensors"):
        return

    @functools.wraps(original)
    def has_no_value(*args: Any) -> Any:
        return original(*args) or (not torch.compiler.is_dynamo_compiling() and also(*args))

    vars(has_no_value)["knows_mapped_tensors"] = True
    setattr(module, name, has_no_value)
