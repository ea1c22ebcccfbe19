"""Torch's private names for Inductor and its packages."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# Torch's own kernels use one thread for fewer elements than this.
GRAIN_SIZE = 1 << 15


def find_cpp_compiler() -> None:
    """Raise unless Inductor finds a C++ compiler."""
    from torch._inductor.cpp_builder import get_cpp_compiler

    get_cpp_compiler()


def _faithful_options(is_parallel: bool) -> dict[str, Any]:
    """Return the options under which Inductor's code computes what the ops do."""
    return {
        "fallback_random": True,  # Its own random numbers are not those of eager.
        "emulate_precision_casts": True,  # It would skip a round trip through a narrower type.
        "joint_graph_constant_folding": False,  # It would take `x * 0` for zeros.
        # By default, code may start more threads than it has made room for.
        **({"cpp.dynamic_threads": True} if is_parallel else {"cpp.threads": 1}),
    }


def compilers_fake_mode() -> Any:
    """Return a new mode of fake tensors. Inductor caches a graph only if that has a `ShapeEnv`."""
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True, static_shapes=True)


def compile_with_inductor(
    module: torch.fx.GraphModule, fakes: list[Tensor], mode: Any, is_parallel: bool
) -> Any:
    """Compile a flat graph. The result takes the placeholders' values and returns the outputs."""
    from torch._functorch import config
    from torch._guards import TracingContext, tracing
    from torch._inductor.compile_fx import compile_fx

    # A donated buffer would forbid `retain_graph`.
    with config.patch(donated_buffer=False), tracing(TracingContext(mode)):
        return compile_fx(module, fakes, config_patches=_faithful_options(is_parallel))


def compile_ahead_of_time(
    module: torch.fx.GraphModule, example: Any, is_parallel: bool
) -> list[str]:
    """Compile a program's module with AOTInductor, and list the files that make its package."""
    from torch._inductor import aot_compile

    options = {**_faithful_options(is_parallel), "aot_inductor.package": True}
    options["aot_inductor.enable_line_tables"] = False  # They are full of this machine's paths.
    options["post_grad_custom_post_pass"] = _assert_outside_kernels
    log = logging.getLogger("torch._inductor.ir")

    def is_news(record: logging.LogRecord) -> bool:
        return "_assert_async.msg is missing a c-shim" not in record.getMessage()

    log.addFilter(is_news)
    try:
        files: Any = aot_compile(module, *example, options=options)
    finally:
        log.removeFilter(is_news)
    return list(files)


def _assert_outside_kernels(graph: torch.fx.Graph) -> None:
    """An exception in a kernel's parallel region would end the process."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten._assert_async.msg):
        node.meta["should_fallback"] = True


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
