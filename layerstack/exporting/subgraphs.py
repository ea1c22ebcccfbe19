"""Recording the functions that torch's `cond`, `while_loop` and `scan` ops take."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import Graph

from layerstack import private
from layerstack.core.ops import Args, map_tensors, tensors_in
from layerstack.graphs.evaluate import Evaluation
from layerstack.graphs.recorder import Recorder
from layerstack.passes import prune_for_export
from layerstack.passes.checks import add_checks

# Runs a function while the recorder is told of its ops.
RunWith = Callable[[Recorder, Callable[[], Any]], Any]


@dataclass(frozen=True, eq=False)
class Subgraph:
    """A recorded function, which takes the original's place among the op's arguments."""

    graph: Graph
    # The fake values that the function got and returned. Some may be sizes.
    inputs: Args
    results: Any
    evaluation: type[Evaluation] = Evaluation

    def __call__(self, *inputs: Any) -> Any:
        run = self.evaluation(list(tensors_in(inputs)))
        for recorded, given in zip(self.inputs, inputs, strict=True):
            run.learn(recorded, given)
        outputs = iter(run.run(self.graph))
        return map_tensors(lambda _: next(outputs), run.with_sizes(self.results))


def record_subgraphs(op: Any, args: Args, run_with: RunWith) -> Args:
    """Replace the functions among an op's arguments. An unknown op keeps them."""
    if op is private.cond_op:
        inputs = args[3]
    elif op is private.scan_op:
        inputs = [*args[1], *(x.select(0, 0) for x in args[2]), *args[3]]
    elif op.name().startswith("while_loop"):  # Autograd has a variant that keeps each turn.
        inputs = [*args[2], *args[3]]
    else:
        return args
    return [_record(x, inputs, run_with) if callable(x) else x for x in args]


def _record(fn: Callable[..., Any], operands: Args, run_with: RunWith) -> Subgraph:
    recorder, inputs = Recorder(), map_tensors(Tensor.detach, list(operands))
    for tensor in tensors_in(inputs):
        recorder.tensors.add_input(tensor, "input")
    results = run_with(recorder, lambda: fn(*inputs))
    graph = recorder.finish(tensors_in(results))
    add_checks(graph)
    prune_for_export(graph)
    return Subgraph(graph, inputs, results)
