"""Replacing one run of calls by a call of compiled code."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from layerstack import private
from layerstack.core.ops import Args, Kwargs, leaves_in
from layerstack.core.shape_dtype import SYMBOLIC, TensorMeta
from layerstack.core.stack import with_grad_modes
from layerstack.errors import summary_of, warn
from layerstack.graphs.evaluate import Evaluation
from layerstack.graphs.graph import (
    add_call,
    alias_source,
    call_of,
    extract,
    is_tensor,
    line_of,
    meta_of,
    outputs_of,
    written_by,
)
from layerstack.graphs.symbols import (
    carrier,
    carrier_like,
    example_of,
    formula_of,
    in_formulas,
    map_geometry,
)
from layerstack.passes.builder import Builder
from layerstack.passes.dead_code import remove_dead_code
from layerstack.tracing.inductor.compiler import Kernels, examples_in, is_parallel
from layerstack.tracing.inductor.gradients import Differentiable
from layerstack.tracing.inductor.launches import with_kept_buffers
from layerstack.tracing.replay import Program

aten = torch.ops.aten


def compile_run(run: list[Node], owed_gradients: set[Node]) -> None:
    """Compile a run. Autograd may go back through those of its nodes that are `owed_gradients`."""
    members, graph = set(run), run[0].graph
    outputs, aliases = _escaping(run)
    inputs = [*dict.fromkeys(n for node in run for n in node.all_input_nodes if n not in members)]
    part, copies = extract(inputs, run)
    part.output(tuple(copies[node] for node in outputs))
    owed = {copy for node, copy in copies.items() if node in owed_gradients}
    remove_dead_code(part)
    for node in [node for node in inputs if not copies[node].users]:  # Only a view needed it.
        part.erase_node(copies[node])
        inputs.remove(node)
    unread = _add_carriers(part)
    try:
        compiled = _compiled(part, owed)
    except Exception as error:
        warn_uncompiled(run, error)
        return

    with graph.inserting_before(run[0]):
        inputs += [add_call(graph, carrier, (size,), None, line_of(run[0])) for size in unread]
        call = add_call(graph, compiled, inputs, None, line_of(run[0]))
        for i, node in enumerate(outputs):
            result = add_call(graph, operator.getitem, (call, i), None, line_of(node))
            result.meta["tensor"] = meta_of(node)
            node.replace_all_uses_with(result)
            if node in owed_gradients:
                owed_gradients.add(result)
    for node in run:
        if node in aliases and (target := _written_tensor(node)):
            node.replace_all_uses_with(target)
    for node in reversed(run):
        if node not in aliases or not node.users:
            graph.erase_node(node)


def warn_uncompiled(calls: list[Node], error: Exception) -> None:
    warn(
        f"jit replays {len(calls)} ops that Inductor could not compile, from\n{line_of(calls[0])}\n"
        f"It raised {summary_of(error)}"
    )


def _add_carriers(part: Graph) -> list[Any]:
    """Add an input for each symbol that is not the size of one yet, and list those symbols."""
    spots = [(node.args, node.kwargs, node.meta.get("tensor", ())[:3]) for node in part.nodes]
    numbers = leaves_in(SYMBOLIC, spots)
    symbols = {formula_of(x): x for n in numbers for x in private.symbols_in(n).values()}
    unread = [symbols[name] for name in sorted(symbols.keys() - examples_in(part), key=str)]
    with part.inserting_before(next(node for node in part.nodes if node.op != "placeholder")):
        for size in unread:
            part.placeholder(f"size_{size}").meta["tensor"] = carrier_like(size)
    return unread


def _written_tensor(node: Node) -> Node | None:
    """Return the operand that a write hands back as this result, if it is one."""
    return alias_source(node) if written_by(call_of(node)) else None


def _escaping(run: list[Node]) -> tuple[list[Node], set[Node]]:
    """Split the nodes that are used after a run into memory that it makes, and aliases.

    Only the first come out of compiled code. A view is taken again from them, and the result of a
    write is the tensor that was written.
    """
    members = set(run)
    needed = {node for node in run if not members.issuperset(node.users)}
    outputs, aliases = [], set()
    for node in reversed(run):
        if node not in needed:
            continue
        if alias_source(node) is None and is_tensor(node):
            outputs.append(node)
        else:
            aliases.add(node)
            target = _written_tensor(node)
            needed.update([target] if target else node.all_input_nodes)
    return outputs[::-1], aliases


def _compiled(part: Graph, owed: set[Node]) -> Callable[..., Any]:
    def is_differentiated(node: Node) -> bool:
        """Whether a gradient comes to a node from a call of the run."""
        return node in owed and not owed.isdisjoint(node.users)

    outputs = outputs_of(part)
    tracked = list(map(is_differentiated, part.find_nodes(op="placeholder")))
    if not any(tracked):
        return _by_inductor(part, tracked)
    last = [i for i, y in enumerate(outputs) if y in owed and not is_differentiated(y)]
    build = Builder(part.output_node())
    build.anchor.args = (tuple(y if y in owed else build.detach(y) for y in outputs),)
    replay = Program(part).run
    return Differentiable(_by_inductor(part, tracked), replay, tracked, last).call


def _by_inductor(part: Graph, tracked: list[bool]) -> Callable[..., Any]:
    given = [meta_of(node) for node in part.find_nodes(op="placeholder")]
    likes = [in_formulas(x)._replace(requires_grad=y) for x, y in zip(given, tracked, strict=True)]
    _keep_strides(part)
    replay, count = Program(part).run, len(outputs_of(part))
    kernels = Kernels(replay, count, likes, examples_in(part), is_parallel(part))
    # A wrapper leaves grad mode on.
    is_direct = not any(like.requires_grad for like in given)
    if not kernels.places:
        call, wrapper = kernels.codes[0][:2]
        return with_kept_buffers(wrapper, likes) if wrapper and is_direct else call

    def at_any_size(*inputs: Tensor) -> Any:
        code, sizes = kernels.code_for(inputs)
        if code is None:
            return replay(*inputs)
        given = [*sizes, *inputs]
        return code.wrapper.call(given) if code.wrapper and is_direct else code.call(*given)

    return at_any_size


def _keep_strides(part: Graph) -> None:
    """Copy each result whose strides the compiler would guess wrongly: views rely on them."""
    wrong = []

    def in_example(node: Node) -> TensorMeta:
        return map_geometry(example_of, meta_of(node))

    class Guessing(Evaluation):
        def call(self, node: Node, target: Any, args: Args, kwargs: Kwargs) -> Any:
            guess = target(*args, **kwargs)
            if not is_tensor(node) or "aliases" in node.meta:
                return guess
            if TensorMeta.of(guess).steps == in_example(node).steps:
                return guess
            wrong.append(node)
            return in_example(node).example()

    with private.compilers_fake_mode(private.new_shape_env()):
        examples = [in_example(node).example() for node in part.find_nodes(op="placeholder")]
        with_grad_modes(False, False, lambda: Guessing(examples).run(part))
    for node in wrong:
        users = list(node.users)
        copy = Builder(node.next).strided_copy(node, meta_of(node))
        for user in users:
            user.replace_input_with(node, copy)
