"""Torch's private names for the settings of its kernels. The public ones are slow to read."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from layerstack.private.lookup import find

# How to read a setting, and how to change it.
Accessors = tuple[Callable[[], Any], Callable[[Any], Any]]


def _pair(getter: str, setter: str | None = None) -> Accessors:
    return find(f"_C._get_{getter}"), find(f"_C._set_{setter or getter}")


def _precision(backend: str, op: str) -> Accessors:
    read, write = find("_C._get_fp32_precision_getter"), find("_C._set_fp32_precision_setter")
    return functools.partial(read, backend, op), functools.partial(write, backend, op)


def _reduction(dtype: str) -> Accessors:
    read, write = _pair(f"cublas_allow_{dtype}_reduced_precision_reduction")
    return read, lambda value: write(*value)


def _set_determinism(is_on: bool) -> None:
    warns = torch.is_deterministic_algorithms_warn_only_enabled()
    find("_C._set_deterministic_algorithms")(is_on, warn_only=warns)


# Those that choose which ops a call of attention turns into.
ATTENTION_SETTINGS: dict[str, Accessors] = {
    "the use of flash attention": _pair("flash_sdp_enabled", "sdp_use_flash"),
    "the use of efficient attention": _pair("mem_efficient_sdp_enabled", "sdp_use_mem_efficient"),
    "the use of cuDNN's attention": _pair("cudnn_sdp_enabled", "sdp_use_cudnn"),
    "the use of plain attention": _pair("math_sdp_enabled", "sdp_use_math"),
    "the order of attention kernels": _pair("sdp_priority_order"),
    "the precision of plain attention": _pair("math_sdp_allow_fp16_bf16_reduction"),
}
# Those that kernels read as they run, by the type of device that has those kernels.
KERNEL_SETTINGS: dict[str, dict[str, Accessors]] = {
    "cpu": {
        "deterministic mode": (find("_C._get_deterministic_algorithms"), _set_determinism),
        "the use of oneDNN": _pair("mkldnn_enabled"),
        "the precision of products on the CPU": _precision("mkldnn", "matmul"),
        "the precision of convolutions on the CPU": _precision("mkldnn", "conv"),
    },
    "cuda": {
        "the use of cuDNN": _pair("cudnn_enabled"),
        "cuDNN's deterministic mode": _pair("cudnn_deterministic"),
        "the precision of products on CUDA": _precision("cuda", "matmul"),
        "the precision of convolutions on CUDA": _precision("cuda", "conv"),
        "the precision of float16 sums on CUDA": _reduction("fp16"),
        "the precision of bfloat16 sums on CUDA": _reduction("bf16"),
    },
}
# Is None unless `torch.jit.trace` is running.
tracing_state = find("_C._get_tracing_state")
# The function of Python's `warnings` through which each warning that passes the filters is shown.
SHOW_WARNING = "_showwarnmsg"


is_profiling: Callable[[], bool] = find("_C._autograd._profiler_enabled")
