"""The private names of torch that `export` and `load` use."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import SymInt, Tensor
from torch.fx import Graph, GraphModule, Node

from layerstack.core import keys, private
from layerstack.core.private import DispatchKey, DispatchKeySet, _find

T = TypeVar("T")

assert_true = _find("ops.aten._assert_async.msg")
assume = _find("_check")
_no_modes = _find("utils._python_dispatch._disable_current_modes")
_active_fake_mode = _find("_guards.active_fake_mode")
_FakeTensor = _find("_subclasses.fake_tensor.FakeTensor")
_next_sequence_number = _find("_C._autograd._get_sequence_nr")
_running_node = _find("_C._current_autograd_node")
_PRE_DISPATCH = DispatchKeySet(DispatchKey.PreDispatch)


def is_fake(tensor: Any) -> bool:
    return isinstance(tensor, _FakeTensor)


def last_autograd_node() -> int:
    """Return the number of the autograd node that this thread made last."""
    return int(_next_sequence_number()) - 1


def running_autograd_node() -> int | None:
    node = _running_node()
    return None if node is None else int(node._sequence_nr())


def with_no_modes(fn: Callable[[], T]) -> T:
    """Run `fn` unseen by any tracer, so that real tensors give real results."""
    with private.force_keys(*keys.LocalKeys.current()), _no_modes():
        included, excluded = keys.LocalKeys.current()
        with private.force_keys(included - _PRE_DISPATCH, excluded):
            return fn()


def trace_below_autograd(fn: Callable[..., Any], fakes: Sequence[Tensor]) -> GraphModule:
    """From inside `torch.export`, record `fn` with `make_fx` on the same symbolic sizes."""
    from torch.fx.experimental.proxy_tensor import make_fx

    mode = _active_fake_mode()

    def run() -> GraphModule:
        # Export's own function modes would send sizes to its tracer, and not to this one.
        lifted = [private.pop_function_mode() for _ in range(private.function_mode_count())]
        try:
            for each in reversed(lifted):
                if type(each).__name__ == "DeviceContext":
                    private.push_function_mode(each)
            with mode:
                traced: GraphModule = make_fx(fn)(*fakes)
                return traced
        finally:
            while private.function_mode_count():
                private.pop_function_mode()
            for each in reversed(lifted):
                private.push_function_mode(each)
            mode.shape_env.pending_fresh_unbacked_symbols.clear()

    return with_no_modes(run)


def tracer() -> Any:
    mode: Any = private.proxy_mode()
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
        if code:
            shapes.evaluate_guards_expression(code, [others[i].shape[dim] for i, dim in places])

    return repeat


def on_fixing_size(note: Callable[[], None]) -> None:
    """Have the running trace call `note` whenever it ties a size of its inputs to a number."""
    shapes = _active_fake_mode().shape_env
    replace = shapes._set_replacement

    def noting(symbol: Any, value: Any, *args: Any) -> None:
        if value.is_number and not shapes.is_unbacked_symint(symbol):
            note()
        replace(symbol, value, *args)

    shapes._set_replacement = noting


def symbolic_sizes(program: Any) -> int:
    """Count the sizes of a program's inputs that are still symbols."""
    fakes = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]
    sizes = [size for fake in fakes if isinstance(fake, Tensor) for size in fake.shape]
    return sum(isinstance(size, SymInt) and not size.node.expr.is_number for size in sizes)


def subgraphs(module: GraphModule) -> list[Graph]:
    return [each.graph for each in module.modules() if isinstance(each, GraphModule)]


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
