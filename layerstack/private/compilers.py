"""Torch's private names for Inductor and its packages."""

from __future__ import annotations

import functools
import logging
import operator
from collections.abc import Callable, Sequence
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

aten = torch.ops.aten
# Torch's own kernels use one thread for fewer elements than this.
GRAIN_SIZE = 1 << 15
# Up to this many multiplications, a loop of Inductor's beats the call of a library.
_SMALL_PRODUCT = 1 << 14
_DATA = Tensor, torch.dtype
_CAST = torch.ops.prims.convert_element_type.default
_MAKE_NUMBERS = aten.full.default, aten.scalar_tensor.default, _CAST
# Each with its overload for a divisor that is a number.
_DIVISIONS: dict[Any, Any] = {
    aten.div.Tensor_mode: aten.div.Scalar_mode,
    aten.remainder.Tensor: aten.remainder.Scalar,
    aten.remainder.Scalar: aten.remainder.Scalar,
}


def find_cpp_compiler() -> None:
    """Raise unless Inductor finds a C++ compiler."""
    from torch._inductor.cpp_builder import get_cpp_compiler

    get_cpp_compiler()


def _faithful_options(is_parallel: bool) -> dict[str, Any]:
    """Return the options under which Inductor's code computes what the ops do."""
    from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files

    class KeepMeaning(CustomGraphPass):
        def __call__(self, graph: Graph) -> None:
            _keep_meaning(graph)
            _split_sums(graph)

        def uuid(self) -> bytes:
            return get_hash_for_files((__file__,))

    return {
        "post_grad_custom_post_pass": KeepMeaning(),
        "fallback_random": True,  # Its own random numbers are not those of eager.
        "emulate_precision_casts": True,  # It would skip a round trip through a narrower type.
        "use_joint_graph_passes": False,  # They lose the NaN of `x * 0` and of a masked softmax.
        # By default, code may start more threads than it has made room for.
        **({"cpp.dynamic_threads": True} if is_parallel else {"cpp.threads": 1}),
    }


def _keep_meaning(graph: Graph) -> None:
    """Leave to torch's own kernels the calls that Inductor's would get wrong."""
    from_inputs: set[Node] = set()
    for node in graph.nodes:
        value = node.meta.get("val")
        # An exception in a kernel's parallel region would end the process.
        falls_back = node.target is aten._assert_async.msg
        if isinstance(value, Tensor):
            if node.op == "placeholder" or not from_inputs.isdisjoint(node.all_input_nodes):
                from_inputs.add(node)
            elif node.target in _MAKE_NUMBERS:
                # It works constants and ranges out as Python numbers, which no narrow type rounds.
                falls_back = value.itemsize < 4 and value.dtype is not torch.bool
            if node.target in _DIVISIONS and value.is_floating_point():
                falls_back = True  # It would round the quotient first, and make `1 // 0.1` 10.
                _spell_for_a_package(node, value)
        if falls_back:
            node.meta["should_fallback"] = True


def _split_sums(graph: Graph) -> None:
    """On the CPU `addmm` first copies its term, which the next kernel could add at no cost."""
    for node in graph.find_nodes(op="call_function", target=aten.addmm.default):
        value, tags = node.meta["val"], [getattr(user.target, "tags", ()) for user in node.users]
        is_wide = value.dtype in (torch.float32, torch.float64)
        is_followed = all(torch.Tag.pointwise in each for each in tags)
        if value.is_cpu and is_wide and is_followed and not node.kwargs:
            with graph.inserting_before(node):
                product = graph.call_function(aten.mm.default, node.args[1:])
            product.meta["val"] = value.new_empty(value.shape)
            node.target, node.args = aten.add.Tensor, (product, node.args[0])


def _spell_for_a_package(division: Node, value: Tensor) -> None:
    """A package cannot pass a number where a kernel takes a tensor."""
    if not _is_tensor(division.args[1]):
        division.target = _DIVISIONS[division.target]
    elif not _is_tensor(division.args[0]):
        options: dict[str, Any] = {"dtype": value.dtype, "device": value.device}
        with division.graph.inserting_before(division):
            box = division.graph.call_function(aten.full.default, ([], division.args[0]), options)
        box.meta["val"] = value.new_empty(())
        division.update_arg(0, box)


def _is_tensor(argument: Any) -> bool:
    return isinstance(argument, Node) and isinstance(argument.meta.get("val"), Tensor)


def compilers_fake_mode(shapes: Any) -> Any:
    """Return a new mode of fake tensors. Inductor caches a graph only if that has a `ShapeEnv`."""
    from torch._subclasses import FakeTensorMode

    return FakeTensorMode(shape_env=shapes, allow_non_fake_inputs=True, static_shapes=True)


def keeping_saved_tensors() -> Any:
    """Return the context in which a backward that allows `retain_graph` is compiled and run."""
    from torch._functorch import config

    return config.patch(donated_buffer=False)


class WrapperCall(NamedTuple):
    """A call that a wrapper makes. Only one that gives a new tensor has a `result`."""

    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Tensor | None
    is_launch: bool


class Wrapper:
    """The Python function that Inductor has written. `call` takes a list, which it empties."""

    _HELPERS = "empty_strided_cpu", "reinterpret_tensor", "assert_size_stride"
    _PRODUCTS = "mm", "addmm", "bmm", "baddbmm"

    def __init__(self, call: Any) -> None:
        self.call, function = call, getattr(call, "__func__", None)
        self._code = getattr(function, "__code__", None)
        self._scope: dict[str, Any] = getattr(function, "__globals__", {})
        names = self._code.co_names if self._code else ["?"]
        self._kernels = [name for name in names if name.startswith("cpp_fused")]
        self._helpers = [name for name in names if name.startswith(self._HELPERS)]
        known = {*self._kernels, *self._helpers, *self._PRODUCTS}
        known |= {"clear", "size", "stride", "torch", "extern_kernels", "max"}
        # Whether it does nothing but allocate on the CPU, take views and launch kernels.
        self.only_launches = all(
            name in known or isinstance(self._scope.get(name, vars(torch).get(name)), _DATA)
            for name in names
        )

    def dry_run(self, inputs: Sequence[Any]) -> tuple[list[WrapperCall], Sequence[Tensor]]:
        """List the calls of a wrapper that `only_launches`, and its outputs. No kernel runs."""
        calls: list[WrapperCall] = []

        def noting(fn: Callable[..., Any], is_launch: bool = True) -> Callable[..., Any]:
            def note(*args: Any, **kwargs: Any) -> Any:
                result = None if is_launch else fn(*args)
                tensor = result if isinstance(result, Tensor) else None
                calls.append(WrapperCall(fn, args, kwargs, tensor, is_launch))
                return result

            return note

        scope = dict(self._scope)
        scope.update({name: noting(scope[name]) for name in self._kernels})
        scope.update({name: noting(scope[name], is_launch=False) for name in self._helpers})
        products = {name: noting(getattr(torch, name)) for name in self._PRODUCTS}
        scope["extern_kernels"] = SimpleNamespace(**products)
        assert self._code is not None
        return calls, FunctionType(self._code, scope)(None, list(inputs))


def compile_with_inductor(
    fn: Callable[..., Any], count: int, fakes: list[Any], mode: Any, is_parallel: bool
) -> tuple[Callable[..., Any], Wrapper | None]:
    """Compile a function from tensors to a tuple of `count` new ones.

    Also return the wrapper inside the result, if that may be called in its place.
    """
    from torch._functorch import config
    from torch._guards import TracingContext, tracing
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    graph, wrappers = Graph(), list[Wrapper]()
    inputs = tuple(graph.placeholder(f"input_{i}") for i in range(len(fakes)))
    call = graph.call_function(fn, inputs)
    graph.output(tuple(graph.call_function(operator.getitem, (call, i)) for i in range(count)))

    def inner(lowered: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        outputs: Any = lowered.graph.output_node().args[0]
        given = lowered.graph.find_nodes(op="placeholder")
        has_all = (len(given), len(outputs)) == (len(fakes), count)
        kwargs.pop("get_decomp_fn", None)  # It has done its work, and would disable the cache.
        code: Any = compile_fx_inner(lowered, *args, **kwargs)
        if has_all and kwargs.get("is_inference") and hasattr(code, "current_callable"):
            wrappers.append(Wrapper(code.current_callable))
        return code

    module, options = torch.fx.GraphModule({}, graph), _faithful_options(is_parallel)
    # A backward that is compiled later might assume more of the sizes, with nothing to test that.
    at_once = config.patch(force_non_lazy_backward_lowering=not all(map(torch.is_tensor, fakes)))
    with keeping_saved_tensors(), at_once, tracing(TracingContext(mode)):
        compiled: Any = compile_fx(module, fakes, inner, options, _decompositions())
    return compiled, wrappers[0] if wrappers else None


@functools.cache
def _decompositions() -> dict[Any, Any]:
    """Add small matrix products to Inductor's own, so that they join the kernels around them."""
    from torch._inductor.decomposition import select_decomp_table
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    table: dict[Any, Any] = dict(select_decomp_table())

    def is_small(x: Tensor, y: Tensor) -> bool:
        is_wide = x.dtype is y.dtype and x.dtype in (torch.float32, torch.float64)
        work = x.numel() * y.shape[-1]
        return is_wide and x.is_cpu and statically_known_true(work <= _SMALL_PRODUCT)

    def product(own: Any, x: Tensor, y: Tensor, *rest: Any, **options: Any) -> Any:
        if rest or options or not is_small(x, y):
            return own(x, y, *rest, **options)
        return (x.unsqueeze(-1) * y.unsqueeze(-3)).sum(-2).contiguous()

    def with_term(own: Any, term: Tensor, x: Tensor, y: Tensor, *rest: Any, **options: Any) -> Any:
        if rest or any(factor != 1 for factor in options.values()) or not is_small(x, y):
            return own(term, x, y, *rest, **options)
        return (product(None, x, y) + term).contiguous()

    for op, fn in ((aten.mm, product), (aten.bmm, product), (aten.addmm, with_term)):
        own = table.get(op.default, lambda *_, **__: NotImplemented)
        table[op.default] = functools.partial(fn, own)
    table[aten.tanh.default] = _tanh
    return table


def _tanh(x: Tensor) -> Any:
    """In float64 the CPU's vector library takes several times as long as this arithmetic."""
    if x.dtype is not torch.float64 or not x.is_cpu:
        return NotImplemented
    # Eight steps of Lambert's continued fraction give tanh(x / 8). Doubling the angle three times
    # shrinks its error where that is large. From 19.1 on the result rounds to 1.
    is_flat, s = x.abs() > 19.1, x * x / 64
    above = x / 8 * (2027025 + s * (270270 + s * (6930 + s * 36)))
    below = 2027025 + s * (945945 + s * (51975 + s * (630 + s)))
    for _ in range(3):
        above, below = 2 * above * below, above * above + below * below
    return torch.where(is_flat, x, above / below).clamp(-1, 1)


def compile_ahead_of_time(
    module: torch.fx.GraphModule, example: Any, is_parallel: bool
) -> list[str]:
    """Compile a program's module with AOTInductor, and list the files that make its package."""
    from torch._inductor import aot_compile

    options = {**_faithful_options(is_parallel), "aot_inductor.package": True}
    options["aot_inductor.enable_line_tables"] = False  # They are full of this machine's paths.
    log = logging.getLogger("torch._inductor.ir")

    def is_news(record: logging.LogRecord) -> bool:
        return "is missing a c-shim" not in record.getMessage()

    log.addFilter(is_news)
    try:
        files: Any = aot_compile(module, *example, options=options)
    finally:
        log.removeFilter(is_news)
    return list(files)


def inductor_cache_folder() -> str:
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return cache_dir()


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
