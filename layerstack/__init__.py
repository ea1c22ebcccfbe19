"""Composable function transforms for PyTorch."""

import importlib
from typing import TYPE_CHECKING, Any

from layerstack.core.interpreter import (
    FunctionalizeInterpreterMeta,
    GradInterpreterMeta,
    Interpreter,
    JvpInterpreterMeta,
    RandomnessType,
    TransformType,
    VmapInterpreterMeta,
)
from layerstack.core.replay_switch import set_replay
from layerstack.core.stack import current_stack
from layerstack.debugging.unwrapping import debug_unwrap
from layerstack.errors import (
    ArgumentError,
    ArgumentTypeError,
    CapturedWriteError,
    DimensionError,
    DivergenceError,
    EscapedTensorError,
    LayerstackError,
    LoopWarning,
    MissingModuleError,
    NonFiniteError,
    RandomnessError,
    RetraceWarning,
    RuleMismatchError,
    SharedWriteError,
    TransformError,
    UnsupportedError,
)
from layerstack.rules.batched import Batched
from layerstack.rules.registry import register_batching_rule
from layerstack.transforms.forward import jvp, linearize
from layerstack.transforms.functional_call import functional_call
from layerstack.transforms.functionalize import functionalize
from layerstack.transforms.jacobians import hessian, jacfwd, jacrev
from layerstack.transforms.modules import (
    replace_all_batch_norm_modules_,
    stack_module_state,
)
from layerstack.transforms.reverse import grad, grad_and_value, vjp
from layerstack.transforms.vmap import vmap

if TYPE_CHECKING:
    from layerstack import extend
    from layerstack.control.api import cond, scan, while_loop
    from layerstack.debugging.check import check
    from layerstack.debugging.explain import explain
    from layerstack.exporting.api import export
    from layerstack.exporting.loading import load
    from layerstack.extras.jet import jet
    from layerstack.extras.laplacian import laplacian
    from layerstack.extras.nonfinite import find_nonfinite
    from layerstack.extras.root import custom_root
    from layerstack.extras.sparse import sparse_hessian, sparse_jacobian
    from layerstack.inspecting.api import inspect
    from layerstack.tracing.jit import jit
    from layerstack.tracing.stats import replay_stats
    from layerstack.transforms.collectives import all_gather, axis_index, pmean, psum
    from layerstack.transforms.rearrange import rearrange

# These are imported when first used, which keeps `import layerstack` quick.
_HOMES = {
    "all_gather": "transforms.collectives",
    "axis_index": "transforms.collectives",
    "check": "debugging.check",
    "cond": "control.api",
    "custom_root": "extras.root",
    "explain": "debugging.explain",
    "export": "exporting.api",
    "find_nonfinite": "extras.nonfinite",
    "inspect": "inspecting.api",
    "jet": "extras.jet",
    "jit": "tracing.jit",
    "laplacian": "extras.laplacian",
    "load": "exporting.loading",
    "pmean": "transforms.collectives",
    "psum": "transforms.collectives",
    "rearrange": "transforms.rearrange",
    "replay_stats": "tracing.stats",
    "scan": "control.api",
    "sparse_hessian": "extras.sparse",
    "sparse_jacobian": "extras.sparse",
    "while_loop": "control.api",
}

__all__ = [
    "ArgumentError",
    "ArgumentTypeError",
    "Batched",
    "CapturedWriteError",
    "DimensionError",
    "DivergenceError",
    "EscapedTensorError",
    "FunctionalizeInterpreterMeta",
    "GradInterpreterMeta",
    "Interpreter",
    "JvpInterpreterMeta",
    "LayerstackError",
    "LoopWarning",
    "MissingModuleError",
    "NonFiniteError",
    "RandomnessError",
    "RandomnessType",
    "RetraceWarning",
    "RuleMismatchError",
    "SharedWriteError",
    "TransformError",
    "TransformType",
    "UnsupportedError",
    "VmapInterpreterMeta",
    "all_gather",
    "axis_index",
    "check",
    "cond",
    "current_stack",
    "custom_root",
    "debug_unwrap",
    "explain",
    "export",
    "extend",
    "find_nonfinite",
    "functional_call",
    "functionalize",
    "grad",
    "grad_and_value",
    "hessian",
    "inspect",
    "jacfwd",
    "jacrev",
    "jet",
    "jit",
    "jvp",
    "laplacian",
    "linearize",
    "load",
    "pmean",
    "psum",
    "rearrange",
    "register_batching_rule",
    "replace_all_batch_norm_modules_",
    "replay_stats",
    "scan",
    "set_replay",
    "sparse_hessian",
    "sparse_jacobian",
    "stack_module_state",
    "vjp",
    "vmap",
    "while_loop",
]


def _load(name: str) -> Any:
    if name == "extend":
        return importlib.import_module(f"{__name__}.extend")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return list(__all__)


if not TYPE_CHECKING:  # Or a type checker would accept any name.
    __getattr__ = _load
