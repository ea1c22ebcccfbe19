"""Compiling a program into the files of a native package."""

from __future__ import annotations

import copy
import os
import sys
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from layerstack import private
from layerstack.core.ops import tensors_in
from layerstack.errors import UnsupportedError
from layerstack.exporting.call import ExportedCall
from layerstack.passes.assertions import guard_operands
from layerstack.tracing import inductor

# A shorter path says nothing of its owner, and a weight might hold its bytes by chance.
_SHORTEST_PATH = 8


def compile_into(folder: str, call: ExportedCall, program: Any) -> list[str]:
    """Compile a program, and put its files into `folder`."""
    inductor.check_compiler([], "export cannot use native=True.", "native=False")
    dynamic = private.symbolic_sizes(program)
    module = program.module(check_guards=False)
    is_parallel = any(map(_may_be_large, private.subgraphs(module)))
    module = _with_guarded_operands(module)
    files = private.compile_ahead_of_time(module, program.example_inputs, is_parallel)
    if private.symbolic_sizes(program) < dynamic:  # Inductor would not check the size.
        raise UnsupportedError(
            f"export cannot compile {call.name} with these dynamic_shapes.",
            "Inductor needs one of the sizes fixed, as for the groups of a convolution.",
            "Make that dim static, or export with native=False.",
        )
    copies = [os.path.join(folder, os.path.basename(file)) for file in files]
    for file, path in zip(files, copies, strict=True):
        with open(file, "rb") as source, open(path, "wb") as target:
            target.write(_without_paths(source.read(), is_source=file.endswith(".cpp")))
    return copies


def _may_be_large(graph: Graph) -> bool:
    """Whether threads could pay for themselves. The machine that runs a package may have many."""
    counts = (x.numel() for node in graph.nodes for x in tensors_in(node.meta.get("val")))
    return any(not isinstance(count, int) or count >= private.GRAIN_SIZE for count in counts)


def _with_guarded_operands(module: GraphModule) -> GraphModule:
    for name, child in module.named_children():
        if isinstance(child, GraphModule):  # The program, which is saved too, has the same one.
            setattr(module, name, _with_guarded_operands(copy.deepcopy(child)))
    guard_operands(module.graph)
    module.recompile()
    return module


def _without_paths(data: bytes, is_source: bool) -> bytes:
    """Blank the folders of this machine, which the compiler's commands and assertions name."""
    if is_source:
        data = data.partition(b"// Compile cmd\n")[0]
    packages = os.path.dirname(torch.__path__[0])
    folders = {private.inductor_cache_folder(), packages, sys.prefix, sys.base_prefix}
    for folder in sorted(map(os.fsencode, folders), key=len, reverse=True):
        if len(folder) >= _SHORTEST_PATH:  # The length stays, so that no offset in a library moves.
            data = data.replace(folder, b"_" * len(folder))
    return data
