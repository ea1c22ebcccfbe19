"""Parting a scan that draws into one that only draws, and one that is given those numbers.

A backward pass runs each step again, and must meet the same noise.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.fx import Node

from layerstack.control import constructs
from layerstack.control.bodies import dense
from layerstack.control.constructs import Construct, Scan, Tensors, split
from layerstack.control.signatures import Leaves
from layerstack.control.staging import Unstageable
from layerstack.core.ops import Args, Kwargs, op_of
from layerstack.core.stack import with_grad_modes
from layerstack.graphs.evaluate import Evaluation
from layerstack.graphs.graph import WholeCall, draws, op_in, written_by

# The draws that give one tensor, whose derivative is zero. By their names less any underscore.
_NOISE = frozenset(
    (
        *("rand", "randn", "randint", "rand_like", "randn_like", "randint_like", "randperm"),
        *("normal", "uniform", "exponential", "cauchy", "log_normal", "geometric", "random"),
        *("bernoulli", "multinomial", "poisson"),
    )
)


class _Step(Evaluation):
    """One step, which takes its noise from `given` or else adds it to `drawn`."""

    def __init__(self, inputs: Tensors, given: Sequence[Tensor] = ()) -> None:
        super().__init__([dense(x) for x in inputs])
        self._given, self.drawn = list(given), list[Tensor]()

    def whole_of(self, node: Node) -> WholeCall | None:
        whole = super().whole_of(node)
        return None if whole and any(map(draws, whole.parts)) else whole

    def call(self, node: Node, target: Any, args: Args, kwargs: Kwargs) -> Any:
        if not draws(node):
            return target(*args, **kwargs)
        if self._given:
            noise = self._given.pop(0)
            return args[0].copy_(noise) if written_by(node) else noise.clone()
        noise = target(*args, **kwargs)
        self.drawn.append(noise.clone())  # A later op may write it.
        return noise


def _is_noise(node: Node) -> bool:
    op, whole = op_in(node), node.meta.get("whole")
    if op is None or (whole and "dropout" not in op_of(whole.target).name):
        return False
    return op.name.strip("_") in _NOISE and written_by(node) in ([], [*node.args[:1]])


def with_noise_apart(construct: Construct, operands: Tensors) -> Leaves:
    graph = construct.bodies[0].graph
    if not isinstance(construct, Scan) or not all(map(_is_noise, filter(draws, graph.nodes))):
        raise Unstageable("its backward pass would draw other random numbers")
    (carry, xs, constants), count = construct.parts(operands), construct.carries

    def draw(state: Leaves, slices: Leaves) -> tuple[Leaves, Leaves]:
        step = _Step([*state, *slices, *constants])
        return step.run(graph)[:count], step.drawn

    def compute(state: Leaves, slices: Leaves) -> tuple[Leaves, Leaves]:
        own, noise = split(slices, len(xs))
        return split(_Step([*state, *own, *constants], noise).run(graph), count)

    _, noise = with_grad_modes(False, False, lambda: constructs.scan(draw, carry, xs))
    last, ys = constructs.scan(compute, carry, xs + noise)
    return last + ys
