"""Telling Hugging Face's `transformers` that a mapped tensor has no one value to look at.

Its models look at a padding mask to see if they may drop it, and lanes with different padding
would disagree. They first ask `is_tracing(tensor)`, and if so take the path that suits any values.
That function knows only a fixed list of tensor types, so mapped tensors are added to it.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch

from layerstack.core.requests import request
from layerstack.interpreters.vmap.queries import is_mapped

_is_mapped = request()(is_mapped)


def introduce_mapped_tensors() -> None:
    module: Any = sys.modules.get("transformers.utils.import_utils")
    original = getattr(module, "is_fake_tensor", None)
    if original is None or hasattr(original, "knows_mapped_tensors"):
        return

    @functools.wraps(original)
    def has_no_value(x: Any) -> Any:
        return original(x) or (not torch.compiler.is_dynamo_compiling() and _is_mapped(x))

    vars(has_no_value)["knows_mapped_tensors"] = True
    module.is_fake_tensor = has_no_value
