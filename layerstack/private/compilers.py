"""Torch's private names for Inductor and its packages."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

aten = torch.ops.aten
# Torch's own kernels use one thread for fewer elements than this.
GRAIN_SIZE = 1 << 15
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


def compilers_fake_mode() -> Any:
    """Return a new mode of fake tensors. Inductor caches a graph only if that has a `ShapeEnv`."""
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True, static_shapes=True)


def keeping_saved_tensors() -> Any:
    """Return the context in which a backward that allows `retain_graph` is compiled and run."""
    from torch._functorch import config

    return config.patch(donated_buffer=False)


def compile_with_inductor(
    module: torch.fx.GraphModule, fakes: list[Tensor], mode: Any, is_parallel: bool
) -> Any:
    """Compile a flat graph. The result takes the placeholders' values and returns the outputs."""
    from torch._guards import TracingContext, tracing
    from torch._inductor.compile_fx import compile_fx

    with keeping_saved_tensors(), tracing(TracingContext(mode)):
        return compile_fx(module, fakes, config_patches=_faithful_options(is_parallel))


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
