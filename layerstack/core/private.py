"""Every private name of torch that layerstack uses.

Only the names of ops appear elsewhere. If a name that `_find` looks up has moved, the import still
succeeds: `check_torch` reports it when the first transform starts.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import torch
from torch import SymInt, Tensor
from torch._C import DispatchKey as DispatchKey
from torch._C import DispatchKeySet as DispatchKeySet
from torch._ops import OpOverloadPacket as OpOverloadPacket
from torch.fx import Graph, GraphModule, Node
from torch.utils import _pytree
from torch.utils._device import DeviceContext as DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

from layerstack.errors import UnsupportedError

if TYPE_CHECKING:
    OpOverload = torch._ops.OpOverload[..., Any]
else:
    OpOverload = torch._ops.OpOverload

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
SUPPORTED_TORCH = "2.13 to 2.16"
pytree = _pytree
_moved: list[str] = []


def check_torch() -> None:
    """Raise if this torch lacks any of the private names."""
    if _moved:
        _refuse_torch()


def _refuse_torch(*args: Any, **kwargs: Any) -> NoReturn:
    raise UnsupportedError(
        f"layerstack cannot run on torch {torch.__version__}.",
        f"It relies on private names that this release does not have: {', '.join(_moved)}.",
        f"Install a torch from {SUPPORTED_TORCH}, or a newer layerstack.",
    )


def _find(path: str) -> Any:
    """Return `torch.<path>`, or note that it has moved."""
    try:
        return functools.reduce(getattr, path.split("."), torch)
    except AttributeError:
        _moved.append(f"torch.{path}")
        return _refuse_torch


# Thread-local dispatch keys

force_keys = _find("_C._ForceDispatchKeyGuard")
included_keys: Callable[[], DispatchKeySet] = _find("_C._dispatch_tls_local_include_set")
excluded_keys: Callable[[], DispatchKeySet] = _find("_C._dispatch_tls_local_exclude_set")
is_key_excluded = _find("_C._dispatch_tls_is_dispatch_key_excluded")
no_dispatch = _find("_C._DisableTorchDispatch")
exclude_keys = _find("_C._ExcludeDispatchKeyGuard")
below_autograd = _find("_C._AutoDispatchBelowAutograd")
_PRE_DISPATCH = DispatchKeySet(DispatchKey.PreDispatch)


def _current_keys() -> tuple[DispatchKeySet, DispatchKeySet]:
    return included_keys(), excluded_keys()


# The two mode stacks

push_mode = _find("_C._push_on_torch_dispatch_stack")
pop_mode = _find("_C._pop_torch_dispatch_stack")
mode_count: Callable[[], int] = _find("_C._len_torch_dispatch_stack")
mode_at = _find("_C._get_dispatch_stack_at")
push_function_mode = _find("_C._push_on_torch_function_stack")
pop_function_mode = _find("_C._pop_torch_function_stack")
function_mode_count: Callable[[], int] = _find("_C._len_torch_function_stack")
function_mode_at = _find("_C._get_function_stack_at")
no_torch_function = _find("_C.DisableTorchFunction")
with_torch_function = _find("_C._EnableTorchFunction")
DISABLED_TORCH_FUNCTION = _find("_C._disabled_torch_function_impl")
is_any_autocast_enabled: Callable[[], bool] = _find("_C._is_any_autocast_enabled")
_get_dispatch_mode = _find("_C._get_dispatch_mode")
_PROXY_MODE = _find("_C._TorchDispatchModeKey.PROXY")
are_functorch_transforms_active = _find("_C._are_functorch_transforms_active")
_set_strategy = _find("_C._dynamo.eval_frame.set_code_exec_strategy")
_Strategy = _find("_C._dynamo.eval_frame._FrameExecStrategy")
_SKIP = _find("_C._dynamo.eval_frame._FrameAction.SKIP")
_no_modes = _find("utils._python_dispatch._disable_current_modes")


def proxy_mode() -> object | None:
    """Return the mode of a running `make_fx`."""
    mode: object | None = _get_dispatch_mode(_PROXY_MODE)
    return mode


class LeanDispatchMode(TorchDispatchMode):
    """A mode whose handler is not wrapped for Dynamo, which costs a tenth of each op."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def uncompiled(fn: F) -> F:
    """Have `torch.compile` run `fn`, and all that it calls, eagerly. Calls cost no more for it."""
    if not _moved:
        _set_strategy(fn.__code__, _Strategy(_SKIP, _SKIP))
    vars(fn)["_torchdynamo_disable"] = True
    return fn


def with_only(mode: Any, keys: tuple[Any, Any], fn: Callable[[], T]) -> T:
    """Run `fn` under `keys`, and seen by no mode but `mode`."""
    with no_torch_function(), force_keys(*_current_keys()), _no_modes():
        included, excluded = keys
        with force_keys(included - _PRE_DISPATCH, excluded), mode:
            return fn()


def with_no_modes(fn: Callable[[], T]) -> T:
    """Run `fn` unseen by any tracer, so that real tensors give real results."""
    with force_keys(*_current_keys()), _no_modes():
        included, excluded = _current_keys()
        with force_keys(included - _PRE_DISPATCH, excluded):
            return fn()


# Autograd

set_grad_enabled = _find("_C._set_grad_enabled")
is_fwd_grad_enabled: Callable[[], bool] = _find("_C._is_fwd_grad_enabled")
set_fwd_grad_enabled = _find("_C._set_fwd_grad_enabled")
is_multithreading_enabled: Callable[[], bool] = _find("_C._is_multithreading_enabled")
set_multithreading_enabled = _find("_C._set_multithreading_enabled")
inference_mode = _find("_C._InferenceMode")
run_backward = _find("autograd.graph._engine_run_backward")
make_dual = _find("_make_dual")
unpack_dual = _find("_unpack_dual")
_forward_ad: Any = torch.autograd.forward_ad
make_seeds = _find("autograd._make_grads")
as_tuple_of = _find("autograd._tensor_or_tensors_to_tuple")
current_autograd_node: Callable[[], Any] = _find("_C._current_autograd_node")
_graph_task_id = _find("_C._current_graph_task_id")
_set_versions = _find("_C._autograd._unsafe_set_version_counter")
_next_sequence_number = _find("_C._autograd._get_sequence_nr")


def dual_level() -> int:
    """Return the process's forward-AD level, or -1 if none is open."""
    level: int = _forward_ad._current_level
    return level


def close_dual_level() -> None:
    """Close the only level, even if an interrupt came between torch changing and noting it."""
    _forward_ad._current_level = 0
    with contextlib.suppress(RuntimeError):  # It was not open.
        _forward_ad.exit_dual_level()
    _forward_ad._current_level = -1


def in_backward() -> bool:
    return bool(_graph_task_id() != -1)


def relink_view(view: Tensor) -> None:
    """Have autograd connect a view to a base that has only now come to require grad."""
    version = view._version
    torch.autograd.graph.increment_version(view)
    assert view.grad_fn is not None  # Reading it is what rebuilds it.
    _set_versions((view,), (version,))


def last_autograd_node() -> int:
    """Return the number of the autograd node that this thread made last."""
    return int(_next_sequence_number()) - 1


def running_autograd_node() -> int | None:
    node = current_autograd_node()
    return None if node is None else int(node._sequence_nr())


# Tensors

make_wrapper = _find("Tensor._make_wrapper_subclass")
has_storage: Callable[[Tensor], bool] = _find("_C._has_storage")
set_conj = _find("_C._set_conj")
set_neg = _find("_C._set_neg")
_data = _find("_C.TensorBase.data")
# Makes native code that asks for a tensor's memory raise an error with these words.
forbid_pointer = _find("_C._set_throw_on_mutable_data_ptr")
NO_POINTER = "Cannot access data pointer"
native_tensor = _find("_C.TensorBase")
# Methods that take the addresses of tensors. Those of a storage make such tensors themselves.
_STORAGE_METHODS = "copy_", "fill_", "__getitem__", "__setitem__", "_write_file", "_set_from_file"
NATIVE_METHODS = (
    (_find("cuda.jiterator._JittedFunction"), "__call__"),
    *((torch.UntypedStorage, name) for name in _STORAGE_METHODS),
)
_TensorGuards = _find("_C._dynamo.guards.TensorGuards")
_storage_uses = _find("_C._storage_Use_Count")
_storage_address = _find("_C._storage_address")
_use_count = _find("_C.TensorBase._use_count")


def copy_metadata(target: Tensor, source: Tensor) -> None:
    """Give `target` the sizes, strides and dtype of `source`, with no op dispatched."""
    with no_torch_function(), no_dispatch():
        _data.__set__(target, source)


def generator_id(generator: torch.Generator) -> int:
    return int(getattr(generator, "_cdata"))  # noqa: B009


def version_of(tensor: Tensor) -> int:
    """Count the writes to a tensor. Inference tensors keep no count."""
    return 0 if tensor.is_inference() else tensor._version


def storage_id(tensor: Tensor) -> int:
    """Return a number that two plain tensors share exactly when they share memory."""
    if tensor.layout is not torch.strided:
        return id(tensor)
    return int(tensor.untyped_storage()._cdata)


def base_of(tensor: Tensor) -> Tensor | None:
    """Return the tensor of which autograd holds this one to be a view."""
    return tensor._base


def tensor_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Return a native test that tensors have the class, dispatch keys and metadata of these."""
    # It fails on a tensor that it is given twice. Which are the same is for the caller to check.
    places = list({id(tensor): i for i, tensor in enumerate(tensors)}.values())
    distinct = [tensors[i] for i in places]
    guards = _TensorGuards(*distinct, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    check: Callable[..., bool] = guards.check
    if len(distinct) == len(tensors):
        return check
    return lambda *given: check(*[given[i] for i in places])


def python_references(tensor: Tensor) -> int:
    """Count a tensor's references, less the one that stands for all its owners in C++."""
    return sys.getrefcount(tensor) - int(_use_count(tensor) > 1)


def is_only_owner(tensor: Tensor) -> bool:
    """Whether no other tensor and no Python object refers to a tensor's memory."""
    return bool(_storage_uses(_storage_address(tensor)) == 1)


# Functionalization

to_functional = _find("_to_functional_tensor")
from_functional = _find("_from_functional_tensor")
sync_functional = _find("_sync")
replace_functional = _find("_functionalize_replace")
commit_functional = _find("_functionalize_commit_update")
reapplies_views: Callable[[], bool] = _find("_C._functionalization_reapply_views_tls")
set_reapply_views = _find("_functionalize_enable_reapply_views")


# Ops

_has_kernel = _find("_C._dispatch_has_kernel_for_dispatch_key")
_is_dispatched = _find("_C._dispatch_has_kernel")
_all_op_names = _find("_C._dispatch_get_all_op_names")
_bindings = _find("_C._VariableFunctions")
# Where torch keeps the native functions that parse Python arguments and call one op.
BINDING_TABLES = tuple(
    _find(f"_C.{name}")
    for name in ("TensorBase", "_VariableFunctions", "_nn", "_linalg", "_special", "_fft")
)


def is_overload(op: object) -> bool:
    return isinstance(op, torch._ops.OpOverload)


def schema_of(op: OpOverload) -> Any:
    return op._schema


def has_kernel(op: OpOverload, key: str) -> bool:
    return bool(_is_dispatched(op.name()) and _has_kernel(op.name(), key))


def has_autocast_policy(op: OpOverload, device_type: str) -> bool:
    key = f"Autocast{device_type.upper()}"
    return hasattr(DispatchKey, key) and has_kernel(op, key)


def all_op_names() -> list[str]:
    """List the dispatcher's ops, as "aten::add.Tensor"."""
    return list(_all_op_names())


def boxed_call(op: OpOverload) -> Callable[..., Any]:
    """Return what `op.__call__` forwards to."""
    return op._op


def python_binding(name: str) -> Callable[..., Any] | None:
    """Return the native function behind `torch.<name>`, which parses arguments twice as fast."""
    return getattr(_bindings, name, None)


def composite_kernel(op: OpOverload) -> Callable[..., Any]:
    """Return the C++ kernel that writes `op` in terms of other ops."""
    return functools.partial(op._op_dk, DispatchKey.CompositeImplicitAutograd)


def torch_decomposition(op: OpOverload) -> Callable[..., Any] | None:
    """Return torch's Python decomposition of `op`."""
    table = importlib.import_module("torch._decomp").decomposition_table
    decomposition: Callable[..., Any] | None = table.get(op)
    return decomposition


# Containers and modules

PYTREE_NODES = _find("utils._pytree.SUPPORTED_NODES")
pytree_node_type = _find("utils._pytree._get_node_type")
BatchNorm = _find("nn.modules.batchnorm._BatchNorm")
# The method of `torch.utils.hooks.BackwardHook` that puts a module's hook into the graph.
ATTACH_MODULE_HOOK = "_apply_on_tensors"
_find(f"utils.hooks.BackwardHook.{ATTACH_MODULE_HOOK}")
# The module and the name of the function in which torch's own `functional_call` swaps tensors.
STATELESS_CALL = "torch.nn.utils.stateless", "_functional_call"
# The attributes in which a module keeps its tensors, its children and its hooks.
MODULE_TABLES = ("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")
MODULE_BACKWARD_HOOKS = ("_backward_hooks", "_backward_pre_hooks")
GLOBAL_FORWARD_HOOKS = tuple(
    _find(f"nn.modules.module._global_forward_{kind}") for kind in ("hooks", "pre_hooks")
)
# A tensor with this attribute set passes for an instance of `nn.Parameter`.
IS_PARAMETER = "_is_param"


def table_holding(module: Any, name: str) -> dict[str, Any] | None:
    """Return the module's dict of parameters or of buffers, if one of them has `name`."""
    tables = module._parameters, module._buffers
    return next((table for table in tables if name in table), None)


def named_tensors(module: torch.nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield every parameter and buffer under each of its names, in one pass."""
    for prefix, owner in module.named_modules(remove_duplicate=False):
        for name, tensor in (*owner._parameters.items(), *owner._buffers.items()):
            if tensor is not None:
                yield f"{prefix}.{name}" if prefix else name, tensor


def tensor_tables(module: torch.nn.Module) -> tuple[dict[str, Any], ...]:
    """Return the dicts in which a module may keep a tensor."""
    return module._parameters, module._buffers, vars(module)


def drop_borrowed_weights(module: torch.nn.Module) -> None:
    """A recurrent layer keeps the weights of a `functional_call` until it is next called."""
    if isinstance(module, torch.nn.RNNBase):
        module._update_flat_weights()


# Functions

# The attribute of a Function from which native `apply` makes its ctx.
CONTEXT_CLASS = "_backward_cls"
_ONCE = torch.autograd.function.once_differentiable(lambda ctx: None).__code__


def is_once_differentiable(backward: Any) -> bool:
    inner = inspect.unwrap(backward, stop=lambda fn: getattr(fn, "__code__", None) is _ONCE)
    return getattr(inner, "__code__", None) is _ONCE


def function_of(node: Any) -> Any:
    """Return the `autograd.Function` that made a node, or None."""
    return getattr(node, "_forward_cls", None)


# Saved-tensor hooks and checkpointing

Hooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]
_top_hooks = _find("_C._autograd._top_saved_tensors_default_hooks")
saved_tensors_hooks: Callable[[], Hooks | None] = functools.partial(_top_hooks, False)
push_saved_tensors_hooks = _find("_C._autograd._push_saved_tensors_default_hooks")
pop_saved_tensors_hooks = _find("_C._autograd._pop_saved_tensors_default_hooks")


def checkpoint_classes() -> tuple[Any, Any, tuple[Any, Any]]:
    """Return the classes of a region's record, of its hooks, and of the two selective modes."""
    importlib.import_module("torch.utils.checkpoint")
    frame, hooks, caching, cached = (
        _find(f"utils.checkpoint._{name}")
        for name in (
            "CheckpointFrame",
            "checkpoint_hook",
            "CachingTorchDispatchMode",
            "CachedTorchDispatchMode",
        )
    )
    _find("utils.checkpoint._CheckpointFrame.save_inputs")
    check_torch()
    return frame, hooks, (caching, cached)


def has_saved_tensors_hooks() -> bool:
    return _top_hooks(True) is not None


# Custom ops

_CUSTOM_OPS = _find("_library.custom_ops.OPDEFS")


def registered_autograd(op: OpOverload) -> tuple[Any, Any] | None:
    """Return the `backward` and `setup_context` that torch.library keeps for an op, if it does."""
    info = _CUSTOM_OPS.get(op.name())
    if info is None and has_kernel(op, "Autograd"):
        info = _autograd_info(op)
    return None if info is None else (info._backward_fn, info._setup_context_fn)


@functools.cache
def _autograd_info(op: OpOverload) -> Any:
    name = f"GeneratedBackwardFor_{op._namespace}_{op._opname}_{op._overloadname}"
    for generated in reversed(torch.autograd.Function.__subclasses__()):
        if generated.__name__ == name:
            names = _closed_over(generated.forward)
            if "orig_forward" in names:
                names = _closed_over(names["orig_forward"])
            return names["info"]
    return None


def registered_vmap(op: OpOverload) -> Callable[..., Any] | None:
    """Return the rule that `torch.library.register_vmap` was given for an op."""
    if (definition := _CUSTOM_OPS.get(op.name())) is not None:
        rule: Callable[..., Any] | None = definition._vmap_fn
        return rule
    return _vmap_kernel(op) if has_kernel(op, "FuncTorchBatched") else None


@functools.cache
def _vmap_kernel(op: OpOverload) -> Callable[..., Any] | None:
    # Only the dispatcher refers to it, and that offers no way to get it back.
    for found in reversed(gc.get_objects()):
        is_kernel = type(found) is FunctionType and found.__name__ == "wrapped_func"
        if is_kernel and found.__module__ == "torch.library":
            names = _closed_over(found)
            if names.get("op_overload") is op:
                rule: Callable[..., Any] = names["func"]
                return rule
    return None


def _closed_over(function: Any) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells}


# Fake tensors and make_fx

_FAKE_MODE = _find("_C._TorchDispatchModeKey.FAKE")
_FakeTensorMode = _find("_subclasses.fake_tensor.FakeTensorMode")
_active_fake_mode = _find("_guards.active_fake_mode")
_pre_dispatch_mode = _find("_ops._get_dispatch_mode_pre_dispatch")
_FakeTensor = _find("_subclasses.fake_tensor.FakeTensor")


def fake_mode() -> object | None:
    mode: object | None = _get_dispatch_mode(_FAKE_MODE)
    return mode


def running_or_new_fake_mode() -> Any:
    """Return the running mode of fake tensors, which knows the symbolic sizes, or a new one."""
    return _active_fake_mode() or _FakeTensorMode()


def symbols_in(value: Any) -> dict[object, Any]:
    """Return the sizes that a symbolic number is made of, each as a `SymInt`, by its symbol."""
    node = value.node
    symbols = sorted(node.expr.free_symbols, key=str)
    return {s: node.shape_env.create_symintnode(s, hint=None) for s in symbols if s.is_integer}


def expression_of(size: Any) -> object:
    return size if isinstance(size, int) else size.node.expr


def is_recording_pre_dispatch() -> bool:
    """Whether `torch.export` is recording above autograd."""
    return _pre_dispatch_mode(_PROXY_MODE) is not None


def is_making_fx() -> bool:
    """Whether `make_fx` or `torch.export` is recording."""
    return bool(proxy_mode()) or is_recording_pre_dispatch()


def is_faking() -> bool:
    return _active_fake_mode() is not None


def is_fake(tensor: Any) -> bool:
    return isinstance(tensor, _FakeTensor)


# Torch's own control flow

cond_op = _find("ops.higher_order.cond")
while_loop_op = _find("ops.higher_order.while_loop")
scan_op = _find("ops.higher_order.scan")
flex_attention_op = _find("ops.higher_order.flex_attention")
HigherOrderOperator = _find("_ops.HigherOrderOperator")
# The function through which torch's constructs start Dynamo, and the module that has it.
DYNAMO_ENTRY = _find("_higher_order_ops.utils"), "_hop_compile_and_call"
_find("_higher_order_ops.utils._hop_compile_and_call")
# What each construct calls the function that it passes there.
COND_ENTRY, WHILE_ENTRY, SCAN_ENTRY = (
    "_cond_op_wrapper",
    "_while_loop_op_wrapper",
    "run_flattened_scan",
)
# The module that enters a compiled function. It is imported only when something is compiled.
DYNAMO_FRAMES = "torch._dynamo.eval_frame"
# Its functions that choose what evaluates a frame, and that start a count of compiled ones.
FRAME_EVALUATOR, START_FRAME_COUNT = "_callback_from_stance", "set_fullgraph_compiled_frame_count"


def unflattened_loop(flat_cond_fn: Any, flat_body_fn: Any, leaves: Any) -> tuple[Any, Any, Any]:
    """Recover the arguments of `torch.while_loop` from the flat ones that it makes."""
    test, body = (inspect.getclosurevars(fn).nonlocals for fn in (flat_cond_fn, flat_body_fn))
    return (
        test["cond_fn"],
        body["body_fn"],
        pytree.tree_unflatten(leaves, body["in_spec"])[0],
    )


def unflattened_scan(flat_fn: Any, init: Any) -> tuple[Any, Any]:
    """Recover from torch's `scan` a step that takes the carry and flat slices, and `init`."""

    def step(carry: Any, slices: Any) -> Any:
        return flat_fn(*pytree.tree_leaves(carry), *slices)

    return step, pytree.tree_unflatten(init, flat_fn.keywords["spec_init"])


# Export

assert_true = _find("ops.aten._assert_async.msg")
assume = _find("_check")


def trace_below_autograd(fn: Callable[..., Any], fakes: Sequence[Tensor]) -> GraphModule:
    """From inside `torch.export`, record `fn` with `make_fx` on the same symbolic sizes."""
    from torch.fx.experimental.proxy_tensor import make_fx

    mode = _active_fake_mode()

    def run() -> GraphModule:
        # Export's own function modes would send sizes to its tracer, and not to this one.
        lifted = [pop_function_mode() for _ in range(function_mode_count())]
        try:
            for each in reversed(lifted):
                if type(each).__name__ == "DeviceContext":
                    push_function_mode(each)
            with mode:
                traced: GraphModule = make_fx(fn)(*fakes)
                return traced
        finally:
            while function_mode_count():
                pop_function_mode()
            for each in reversed(lifted):
                push_function_mode(each)
            mode.shape_env.pending_fresh_unbacked_symbols.clear()

    return with_no_modes(run)


def tracer() -> Any:
    mode: Any = proxy_mode()
    return mode.tracer


def node_of(tensor: Tensor) -> Node | None:
    """Return the node that the running `make_fx` has for a tensor."""
    from torch.fx.experimental.proxy_tensor import get_proxy_slot

    node: Node | None = get_proxy_slot(tensor, tracer(), None, lambda slot: slot.proxy.node)
    return node


def depends_on_values(size: int | SymInt) -> bool:
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    return bool(free_unbacked_symbols(size))


def size_errors() -> tuple[type[Exception], type[Exception]]:
    """Return the errors for a size that only values decide, and for unmet `dynamic_shapes`."""
    from torch._dynamo.exc import UserError
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    return GuardOnDataDependentSymNode, UserError


def assumptions_about(fakes: Sequence[Tensor]) -> Callable[[Sequence[Tensor]], None]:
    """Return a function that makes another trace assume what this one has of its input sizes."""
    places = [
        (i, dim)
        for i, fake in enumerate(fakes)
        for dim, size in enumerate(fake.shape)
        if isinstance(size, SymInt)
    ]
    shapes = _active_fake_mode().shape_env
    sizes: list[Any] = [fakes[i].shape[dim] for i, dim in places]
    code = shapes.produce_guards_expression(sizes, ignore_static=False) if sizes else None

    def repeat(others: Sequence[Tensor]) -> None:
        for (i, dim), size in zip(places, sizes, strict=True):
            if size.node.expr.is_number:
                int(others[i].shape[dim])  # As a guard, it would only be checked at run time.
        if code:  # The last term of the conjunction is assumed only once its truth is asked for.
            given = [others[i].shape[dim] for i, dim in places]
            bool(shapes.evaluate_guards_expression(code, given))

    return repeat


def on_fixing_size(note: Callable[[], None]) -> None:
    """Have the running trace call `note` whenever it narrows what a size of its inputs may be."""
    shapes = _active_fake_mode().shape_env
    update = shapes._update_var_to_range

    def noting(symbol: Any, *args: Any, **kwargs: Any) -> None:
        before = shapes.var_to_range.get(symbol)
        update(symbol, *args, **kwargs)
        narrowed = before is not None and shapes.var_to_range[symbol] != before
        if narrowed and not shapes.is_unbacked_symint(symbol):
            note()

    shapes._update_var_to_range = noting


def symbolic_sizes(program: Any) -> int:
    """Count the sizes of a program's inputs that are still symbols."""
    fakes = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]
    sizes = [size for fake in fakes if isinstance(fake, Tensor) for size in fake.shape]
    return sum(isinstance(size, SymInt) and not size.node.expr.is_number for size in sizes)


def subgraphs(module: GraphModule) -> list[Graph]:
    return [each.graph for each in module.modules() if isinstance(each, GraphModule)]


# Inductor


def find_cpp_compiler() -> None:
    """Raise unless Inductor finds a C++ compiler."""
    from torch._inductor.cpp_builder import get_cpp_compiler

    get_cpp_compiler()


def compile_with_inductor(module: torch.fx.GraphModule, examples: list[Tensor]) -> Any:
    """Compile a flat graph. The result takes the placeholders' values and returns the outputs."""
    from torch._functorch import config
    from torch._inductor.compile_fx import compile_fx

    with config.patch(donated_buffer=False):  # Which would forbid `retain_graph`.
        return compile_fx(module, examples)


def compile_ahead_of_time(program: Any) -> list[str]:
    """Compile an exported program with AOTInductor, and list the files that make its package."""
    from torch._inductor import aot_compile

    # Inductor's own random numbers are not those of eager.
    options = {"aot_inductor.package": True, "fallback_random": True}
    files: Any = aot_compile(
        program.module(check_guards=False), *program.example_inputs, options=options
    )
    return list(files)


def write_package(file: Any, program: Any, compiled: list[str] | None) -> None:
    from torch.export.pt2_archive._package import package_pt2

    files: Any = compiled
    package_pt2(file, exported_programs={"model": program}, aoti_files=files)


def load_compiled(path: str) -> Callable[[list[Tensor]], list[Tensor]]:
    """Load an AOTInductor package as a function of flat tensors."""
    from torch._inductor import aoti_load_package

    loaded: Any = aoti_load_package(path)
    run: Callable[[list[Tensor]], list[Tensor]] = loaded.loader.run
    return run
