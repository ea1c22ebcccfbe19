"""Torch's private names for fake tensors, control flow and export."""

from __future__ import annotations

import functools
import inspect
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import SymInt, Tensor
from torch.fx import Graph, GraphModule

from layerstack.private.dispatch import (
    _PROXY_MODE,
    LeanDispatchMode,
    T,
    _get_dispatch_mode,
    function_mode_count,
    has_kernel,
    mode_at,
    mode_count,
    pop_function_mode,
    proxy_mode,
    push_function_mode,
    with_no_modes,
)
from layerstack.private.lookup import find
from layerstack.private.modules import pytree

# Sets a node's arguments and keywords, without the look-ups of an assignment to them.
set_arguments: Callable[[Any, Any, Any], None] = find("_C._NodeBase._update_args_kwargs")

# Fake tensors and make_fx

_FAKE_MODE = find("_C._TorchDispatchModeKey.FAKE")
_FakeTensorMode = find("_subclasses.fake_tensor.FakeTensorMode")
_active_fake_mode = find("_guards.active_fake_mode")
_pre_dispatch_mode = find("_ops._get_dispatch_mode_pre_dispatch")
_FakeTensor = find("_subclasses.fake_tensor.FakeTensor")


def fake_mode() -> object | None:
    mode: object | None = _get_dispatch_mode(_FAKE_MODE)
    return mode


@functools.cache
def fake_mode_class() -> Any:
    """Return a class of modes for fakes of real tensors, whose devices therefore exist.

    With a CUDA build and no GPU, torch's own registers a pretended device that belongs to one
    thread. Once that thread has ended, the next such mode crashes the process.
    """
    return type("FakeTensorMode", (_FakeTensorMode,), {"avoid_device_init": False})


def running_or_new_fake_mode() -> Any:
    """Return the running mode of fake tensors, which knows the symbolic sizes, or a new one."""
    return _active_fake_mode() or fake_mode_class()()


def share_sizes(mode: Any, sizes: Sequence[Any]) -> None:
    """Have a new mode of fake tensors work with these sizes, if any is symbolic."""
    for size in sizes if mode.shape_env is None else ():
        if not isinstance(size, int):
            mode.shape_env = size.node.shape_env


def symbols_in(value: Any) -> dict[object, Any]:
    """Return the sizes that a symbolic number is made of, each as a `SymInt`, by its symbol."""
    node = value.node
    symbols = sorted(node.expr.free_symbols, key=str)
    return {s: node.shape_env.create_symintnode(s, hint=None) for s in symbols if s.is_integer}


def expression_of(size: Any) -> object:
    return size if isinstance(size, int) else size.node.expr


def with_sizes(number: Any, sizes: dict[Any, Any]) -> Any:
    """Work a symbolic number out again, given the values of some of its subexpressions.

    The values may be symbolic too, and no guard is added. If they do not settle it, it stays.
    """
    import sympy  # type: ignore[import-untyped]
    from torch.utils._sympy.interp import sympy_interp

    expression = number.node.expr
    if not expression.free_symbols:
        return number.node.pytype(expression)
    if expression in sizes:
        return sizes[expression]
    if not expression.free_symbols <= sizes.keys():
        names = {e: sympy.Dummy(integer=True) for e in sizes if not e.is_Atom}
        expression = expression.xreplace(names)
        sizes = {names.get(e, e): value for e, value in sizes.items()}
        if not expression.free_symbols <= sizes.keys():
            return number
    return sympy_interp(_python_arithmetic(), sizes, expression)


@functools.cache
def _python_arithmetic() -> Any:
    """Torch's table of Python functions for sympy's, with the entries that it leaves to sympy."""
    from torch.utils._sympy.reference import PythonReferenceAnalysis

    waves = ("sin", "cos", "tan", "sinh", "cosh", "tanh", "asin", "acos", "atan")
    entries = {name: getattr(torch, f"_sym_{name}") for name in waves}
    entries.update(int_truediv=operator.truediv, abs=abs, trunc_to_int=lambda x, _: math.trunc(x))
    return type("PythonArithmetic", (PythonReferenceAnalysis,), entries)


def is_recording_pre_dispatch() -> bool:
    """Whether `torch.export` is recording above autograd."""
    return _pre_dispatch_mode(_PROXY_MODE) is not None


class GraphMode(LeanDispatchMode):
    """The base of our own mode that, like `make_fx`, records ops beneath autograd."""


def is_making_fx() -> bool:
    """Whether `make_fx`, `torch.export` or our export is recording."""
    if proxy_mode() or is_recording_pre_dispatch():
        return True
    return any(isinstance(mode_at(i), GraphMode) for i in range(mode_count()))


def is_faking() -> bool:
    return _active_fake_mode() is not None


def is_fake_class(cls: type) -> bool:
    return cls is _FakeTensor


def is_fake(tensor: Any) -> bool:
    return isinstance(tensor, _FakeTensor)


# Torch's own control flow

cond_op = find("ops.higher_order.cond")
while_loop_op = find("ops.higher_order.while_loop")
scan_op = find("ops.higher_order.scan")
map_op = find("ops.higher_order.map_impl")
flex_attention_op = find("ops.higher_order.flex_attention")
HigherOrderOperator = find("_ops.HigherOrderOperator")
# The function through which torch's constructs start Dynamo, and the module that has it. Torch 2.11
# has none, and calls `torch.compile` itself.
DYNAMO_ENTRY = find("_higher_order_ops.utils"), "_hop_compile_and_call"
# What each construct calls the function that it passes there.
COND_ENTRY, WHILE_ENTRY, SCAN_ENTRY, MAP_ENTRY = (
    "_cond_op_wrapper",
    "_while_loop_op_wrapper",
    "run_flattened_scan",
    "run_flattened_map",
)
# The module of `flex_attention`, and its test of the operands' device.
FLEX_ATTENTION, FLEX_DEVICE_CHECK = "torch.nn.attention.flex_attention", "_validate_device"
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


def unflattened_map(entry: Any, xs: Any, args: Any) -> tuple[Any, Any]:
    """Recover from torch's `map` its `xs` and its further arguments."""
    names = inspect.getclosurevars(entry).nonlocals
    return pytree.tree_unflatten(xs, names["xs_spec"]), pytree.tree_unflatten(
        args, names["args_spec"]
    )


# Export

assert_true = find("ops.aten._assert_async.msg")
assume = find("_check")


def hidden_from_export(fn: Callable[[], T]) -> T:
    """From inside `torch.export`, run `fn` on its fake tensors, but unseen by its tracer."""
    from torch.fx.experimental.proxy_tensor import _set_make_fx_tracer

    mode = _active_fake_mode()

    def run() -> T:
        # Export's own function modes would send sizes to its tracer.
        lifted = [pop_function_mode() for _ in range(function_mode_count())]
        try:
            for each in reversed(lifted):
                if type(each).__name__ == "DeviceContext":
                    push_function_mode(each)
            # Torch's control flow would trace its backward pass with export's settings.
            with mode, _set_make_fx_tracer(None):  # type: ignore[arg-type]
                return fn()
        finally:
            while function_mode_count():
                pop_function_mode()
            for each in reversed(lifted):
                push_function_mode(each)
            mode.shape_env.pending_fresh_unbacked_symbols.clear()

    return with_no_modes(run)


def fake_of(tensor: Tensor) -> Tensor:
    """Return the fake tensor that the running mode has for a real one."""
    fake: Tensor = _active_fake_mode().from_tensor(tensor, static_shapes=True)
    return fake


def data_dependent_symbols(size: Any) -> set[object]:
    """Return the symbols in a size that only the values of some tensor decide."""
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    return set(free_unbacked_symbols(size))


def identity_of(size: Any) -> object:
    """Return a key that is quick to hash, and that only equal symbolic numbers share."""
    return size.node


def as_product(value: Any, is_stride: bool) -> tuple[Any, list[tuple[Any, int]]]:
    """Spell a symbolic number as a plain one times powers of others, which are no products.

    A stride that has `max(1, n)` is given with `n`, since those of an empty tensor do not matter.
    """
    import sympy

    shapes, expression = value.node.shape_env, value.node.expr
    if not expression.free_symbols:
        return value.node.pytype(expression), []
    if not isinstance(value, SymInt):
        return 1, [(value, 1)]
    if is_stride:
        expression = expression.replace(
            lambda e: type(e).__name__ == "Max" and len(e.args) == 2 and 1 in e.args,
            lambda e: sympy.Mul(*e.args),
        )
    if not all(x.as_base_exp()[0].is_Atom for x in sympy.Mul.make_args(expression)):
        expression = sympy.factor(shapes.simplify(expression))
    number, rest = expression.as_coeff_Mul()
    powers = {base: n for base, n in rest.as_powers_dict().items() if base != 1}
    if not number.is_Integer or not all(n.is_Integer and n > 0 for n in powers.values()):
        return 1, [(value, 1)]
    return int(number), [
        (shapes.create_symintnode(x, hint=None), int(n)) for x, n in powers.items()
    ]


def example_of(value: Any, guess: int) -> float:
    """Return what a symbolic number is in the example, or else a guess. No guard is added."""
    if value.node.hint is not None:
        return float(value.node.hint)
    if not isinstance(value, SymInt):
        return float(guess)
    if not hasattr(value.node.shape_env, "optimization_hint"):  # Torch 2.11.
        return float(value.node.require_hint(guess))
    return float(value.node.shape_env.optimization_hint(value.node.expr, guess))


def is_always_positive(value: Any) -> bool:
    node = value.node
    return isinstance(value, SymInt) and bool(node.shape_env.bound_sympy(node.expr).lower > 0)


def dynamic_shapes_error() -> type[Exception]:
    """Return the class of the error for unmet `dynamic_shapes`."""
    from torch._dynamo.exc import UserError

    return UserError


def needed_values(error: BaseException | None) -> tuple[BaseException | None, set[object]]:
    """Find among an error's causes one that needed the values of some symbols, and name those."""
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    while error is not None and not isinstance(error, GuardOnDataDependentSymNode):
        error = error.__cause__ or error.__context__
    return error, set() if error is None else set(error.cond.free_symbols)


def own_symbol(count: Any) -> object:
    """Return the symbol that a number from data began as, whatever it was later found to equal."""
    return count.node._expr


def assumptions_about_data() -> list[Any]:
    """List as conditions what the running trace has assumed of the numbers that come from data."""
    shapes = _active_fake_mode().shape_env
    asserted = [each.expr for some in shapes.deferred_runtime_asserts.values() for each in some]
    return [shapes.create_symboolnode(expression) for expression in asserted]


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


def _user_inputs(program: Any) -> list[Any]:
    nodes = program.graph.find_nodes(op="placeholder")
    pairs = zip(nodes, program.graph_signature.input_specs, strict=True)
    return [node.meta.get("val") for node, spec in pairs if spec.kind.name == "USER_INPUT"]


def input_sizes(program: Any) -> tuple[list[list[str]], dict[str, int]]:
    """Spell the shapes of a program's tensor inputs, and give the lower bound of each symbol."""
    fakes = [x for x in _user_inputs(program) if isinstance(x, Tensor)]
    shapes = [[str(expression_of(n)).replace(" - ", " + -") for n in x.shape] for x in fakes]
    ranges = program.range_constraints.items()
    return shapes, {str(symbol): int(r.lower) for symbol, r in ranges if r.lower.is_Integer}


def require_size(program: Any, position: int, dim: int, least: int) -> None:
    """Have torch's own module for a program refuse a smaller dim of one of the tensor inputs."""
    leaves = [i for i, x in enumerate(_user_inputs(program)) if isinstance(x, Tensor)]
    program._guards_code.append(f"L['flat_args'][{leaves[position]}].size()[{dim}] >= {least}")


def has_cpu_kernel(op: Any) -> bool:
    return any(has_kernel(op, key) for key in ("CPU", "CompositeExplicitAutograd"))


def subgraphs(module: GraphModule) -> list[Graph]:
    return [each.graph for each in module.modules() if isinstance(each, GraphModule)]
