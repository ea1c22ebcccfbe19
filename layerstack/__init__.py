"""Composable function transforms for PyTorch."""

from layerstack import extend
from layerstack.control.api import cond, scan, while_loop
from layerstack.core.interpreter import (
    FunctionalizeInterpreterMeta,
    GradInterpreterMeta,
    Interpreter,
    JvpInterpreterMeta,
    RandomnessType,
    TransformType,
    VmapInterpreterMeta,
)
from layerstack.core.stack import current_stack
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
from layerstack.extras.laplacian import laplacian
from layerstack.extras.nonfinite import find_nonfinite
from layerstack.rules.batched import Batched
from layerstack.rules.registry import register_batching_rule
from layerstack.tracing.jit import jit
from layerstack.transforms.check import check
from layerstack.transforms.collectives import all_gather, axis_index, pmean, psum
from layerstack.transforms.debug import debug_unwrap
from layerstack.transforms.explain import explain
from layerstack.transforms.forward import jvp, linearize
from layerstack.transforms.functional_call import functional_call
from layerstack.transforms.functionalize import functionalize
from layerstack.transforms.jacobians import hessian, jacfwd, jacrev
from layerstack.transforms.modules import (
    replace_all_batch_norm_modules_,
    stack_module_state,
)
from layerstack.transforms.rearrange import rearrange
from layerstack.transforms.reverse import grad, grad_and_value, vjp
from layerstack.transforms.vmap import vmap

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
    "debug_unwrap",
    "explain",
    "extend",
    "find_nonfinite",
    "functional_call",
    "functionalize",
    "grad",
    "grad_and_value",
    "hessian",
    "jacfwd",
    "jacrev",
    "jit",
    "jvp",
    "laplacian",
    "linearize",
    "pmean",
    "psum",
    "rearrange",
    "register_batching_rule",
    "replace_all_batch_norm_modules_",
    "scan",
    "stack_module_state",
    "vjp",
    "vmap",
    "while_loop",
]
