"""Torch's private names for Inductor and its packages."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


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
    options["aot_inductor.enable_line_tables"] = False  # They are full of this machine's paths.
    files: Any = aot_compile(
        program.module(check_guards=False), *program.example_inputs, options=options
    )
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
