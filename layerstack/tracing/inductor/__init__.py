"""The `inductor` back end: runs of ops become calls of compiled code, and the rest is replayed.

Inductor is given only arithmetic on values that are known to be valid. Guards, checks, draws,
opaque calls, writes to inputs and the views among the results stay outside, so they behave as under
`replay`. `runs` cuts the graph up, `regions` hands a run to `compiler`, and `gradients` joins it to
autograd. `launches` calls the kernels, and `loops` does so for all the turns of a loop.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor
from torch.fx import Graph

from layerstack import private
from layerstack.errors import UnsupportedError
from layerstack.graphs.graph import bodies_of
from layerstack.passes.checks import add_checks, drop_needless_checks
from layerstack.passes.sizes import comparable_sizes
from layerstack.tracing.inductor.regions import compile_run
from layerstack.tracing.inductor.runs import Runs, hoist_checks


def check_compiler(tensors: Sequence[Tensor], what: str, without: str) -> None:
    """Raise unless code can be compiled for these tensors. `without` is the option to use then."""
    if tensors and all(tensor.device.type != "cpu" for tensor in tensors):
        return
    try:
        private.find_cpp_compiler()
    except Exception as error:
        raise UnsupportedError(
            what,
            f"Inductor needs a C++ compiler, and found none: {error}",
            f"Install one (or point CXX at it), or use {without}, which needs none.",
        ) from error


def lower(graph: Graph, differentiable: bool) -> None:
    """Replace each run of ops that is worth compiling by one call."""
    for node in graph.nodes:
        if bodies_of(node):  # A `cond` or a loop compiles those when it first runs.
            node.target = node.target.compiled()
    with comparable_sizes(graph):
        add_checks(graph)
        hoist_checks(graph)
        runs = Runs(graph, differentiable)
        chosen = runs.worth_compiling()
    for run in chosen:
        compile_run(run, runs.owed_gradients)
    drop_needless_checks(graph)
