"""A transform as one node of the graph of `torch.compile`.

NOTE [Under torch.compile]
Dynamo cannot trace the layers, but it must see the user's functions, or it would not notice when
what they read has changed. So it traces each of them into a subgraph, whose inputs include every
tensor that the function captures. The node runs the transform on those subgraphs, and a back end
traces through it as `make_fx` does.

The transform says what its functions are called with: it runs on fake tensors until it calls one
that has no subgraph yet, and then starts again. That is why its own Python must have no effects.
Whatever fails on the way breaks the graph, and the transform runs as it does without Dynamo.
"""

from __future__ import annotations

import contextlib
import enum
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from layerstack import private
from layerstack.core.interpreter import install
from layerstack.core.mode_stack import find_mode
from layerstack.core.ops import is_differentiable
from layerstack.core.shape_dtype import SYMBOLIC, TensorMeta
from layerstack.private import Dynamo, Variable, pytree

# It is called as `entry(functions, options, arguments)`.
Entry = Callable[[Any, Any, Any], Any]
_IN_GRAPH = Tensor, *SYMBOLIC
_CONSTANTS = bool, int, float, complex, str, type(None), enum.Enum, torch.dtype, torch.device
REMEDY = (
    "Leave out fullgraph=True, so that this call runs between graphs, or use "
    'layerstack.jit(f, backend="inductor") in place of torch.compile(f).'
)


class _Refusal(Exception):
    pass


@dataclass(frozen=True)
class _Opaque:
    """Takes the place of an argument that the transform only hands on."""

    position: int


class _Form:
    """A tree without the values that the graph computes."""

    def __init__(self, leaves: Sequence[Any], structure: Any) -> None:
        self.structure = structure
        self.leaves = [_like(x) if isinstance(x, Tensor) else x for x in leaves]
        self.is_computed = [isinstance(x, _IN_GRAPH) for x in leaves]

    def __repr__(self) -> str:
        leaves = [x._replace(stride=()) if isinstance(x, TensorMeta) else x for x in self.leaves]
        return f"{leaves} in {self.structure}"

    def filled(self, values: Sequence[Any], other: Callable[[Any], Any] = lambda x: x) -> Any:
        given, pairs = iter(values), zip(self.leaves, self.is_computed, strict=True)
        leaves = [next(given) if is_computed else other(x) for x, is_computed in pairs]
        return pytree.tree_unflatten(leaves, self.structure)

    def values_in(self, tree: Any) -> Iterator[Any]:
        leaves = self.structure.flatten_up_to(tree)
        for x, like, is_computed in zip(leaves, self.leaves, self.is_computed, strict=True):
            if isinstance(like, TensorMeta) and not isinstance(x, Tensor):
                # On real tensors a loop leaves a carried number as it is.
                yield torch.full((), x, dtype=like.dtype, device=like.device)
            elif is_computed:
                yield x

    def examples(self) -> list[Any]:
        computed = (x for x, flag in zip(self.leaves, self.is_computed, strict=True) if flag)
        return [_example(x) if isinstance(x, TensorMeta) else x for x in computed]


def _like(x: Tensor) -> TensorMeta:
    """Keep what a trace may depend on."""
    if x.layout is not torch.strided:
        raise _Refusal("It takes or gives a sparse tensor.")
    requires_grad = is_differentiable(x) and x.requires_grad
    return TensorMeta(tuple(x.shape), x.stride(), 0, x.dtype, x.device, requires_grad)


def _example(like: TensorMeta) -> Tensor:
    made = torch.empty_strided(like.shape, like.stride, dtype=like.dtype, device=like.device)
    with torch.enable_grad():  # It may be written, which a leaf may not.
        return made.requires_grad_().clone() if like.requires_grad else made


class _Subgraph(NamedTuple):
    arguments: _Form
    grad_mode: bool
    result: _Form
    # Where its module, and then what it captures, lie among the node's operands.
    operands: slice

    def call(self, operands: Sequence[Any], arguments: Any) -> Any:
        module, *captured = operands[self.operands]
        return self.result.filled(module(*self.arguments.values_in(arguments), *captured))


class _Node:
    """The target of a node. It holds no tensor and none of the user's functions."""

    result: _Form

    def __init__(self, entry: Entry, count: int, given: _Form) -> None:
        self.__name__ = self.__qualname__ = entry.__name__.strip("_")
        self.entry, self.count, self.given = entry, count, given
        self.subgraphs: dict[int, _Subgraph] = {}

    def __call__(self, summary: str, *operands: Any) -> tuple[Any, ...]:
        """`summary` tells nodes apart where a graph's text stands for it, as in a cache."""
        result = self.run(operands, lambda i, given: self.subgraphs[i].call(operands, given))
        return tuple(self.result.values_in(result))

    def run(self, operands: Sequence[Any], call: Callable[[int, Any], Any]) -> Any:
        def function(i: int) -> Callable[..., Any]:
            return lambda *args, **kwargs: call(i, (args, kwargs))

        functions = tuple(map(function, range(self.count)))
        result = self.entry(functions, *self.given.filled(operands))
        return pytree.tree_map(lambda x: _holder_of(x) if callable(x) else x, result)


def _holder_of(function: Any) -> Tensor:
    """Put a function that a transform returns on a tensor, which a graph can pass around."""
    holder = torch.empty(0)
    vars(holder)["held"] = function
    return holder


def _call_held(functions: Any, options: Any, arguments: Any) -> Any:
    holder, (args, kwargs) = options
    return holder.held(*args, **kwargs)


class _Untraced(BaseException):
    """Leaves a transform that has called a function with no subgraph yet."""

    def __init__(self, position: int, arguments: _Form) -> None:
        self.position, self.arguments, self.grad_mode = position, arguments, torch.is_grad_enabled()
        # A branch that is staged cannot read a number from a tensor, as Dynamo has a float read.
        layer = found[1].layer if (found := find_mode()) else None
        self.fixes_floats = layer is not None and layer.handlers.is_recording(layer)


class _Found(BaseException):
    """Leaves the transforms around a call, once the form of its result is known."""


# The calls whose functions Dynamo is tracing, outermost first. It traces in one thread at a time.
_enclosing: list[_Builder] = []


class _Builder:
    """Adds one call to Dynamo's graph."""

    def __init__(self, dynamo: Dynamo, entry: Entry, functions: Any, given: Variable) -> None:
        self._dynamo, self._functions = dynamo, functions
        self._opaque: list[Variable] = []
        variables, structure = dynamo.flatten(given)
        options = structure.child(0).num_leaves
        leaves = [*map(self._leaf, variables[:options]), *map(self._argument, variables[options:])]
        self._node = _Node(entry, len(functions), _Form(leaves, structure))
        # The node's operands, and what stands in for each.
        pairs = zip(variables, self._node.given.is_computed, strict=True)
        self._proxies = [x.as_proxy() for x, is_computed in pairs if is_computed]
        self._fakes = list(map(dynamo.example, self._proxies))

    def _leaf(self, variable: Variable) -> Any:
        if self._dynamo.is_in_graph(variable):
            return self._dynamo.example(variable.as_proxy())
        if not variable.is_python_constant() or not isinstance(
            value := variable.as_python_constant(), _CONSTANTS
        ):
            raise _Refusal(f"A graph cannot pass on a {variable.python_type_name()}.")
        return value

    def _argument(self, variable: Variable) -> Any:
        if variable.is_tensor() or variable.is_constant_none():
            return self._leaf(variable)
        self._opaque.append(variable)
        return _Opaque(len(self._opaque) - 1)

    def _revealed(self, leaf: Any) -> Any:
        return self._opaque[leaf.position] if isinstance(leaf, _Opaque) else leaf

    def build(self) -> Variable:
        dynamo, node = self._dynamo, self._node
        while isinstance(examples := dynamo.on_fakes(self._examples), _Untraced):
            self._trace(examples)
        sizes = (n for x in examples for n in (x.shape if isinstance(x, Tensor) else [x]))
        if any(map(private.data_dependent_symbols, sizes)):
            raise _Refusal("The size of a result depends on a tensor's values.")
        summary = f"{node.given} to {[each.result for each in node.subgraphs.values()]}"
        results = dynamo.add_call(node, [summary, *self._proxies], examples)
        for i, example in enumerate(examples):
            if "held" in getattr(example, "__dict__", ()):
                results[i] = dynamo.function(functools.partial(_add_held_call, results[i]))
        return dynamo.variable(node.result.filled(results, self._revealed))

    def _examples(self) -> list[Any] | _Untraced:
        """Run the transform on fake tensors, and return those of its results."""
        try:
            # A collective means something only inside the vmap that has its axis.
            if axes := [builder for builder in _enclosing if builder._names_axis()]:
                self._run_inside(axes)
            return self._run()
        except _Untraced as call:
            return call
        except _Found:
            return self._node.result.examples()

    def _names_axis(self) -> bool:
        options, _ = self._node.given.filled(self._fakes)
        return options[-1].get("axis_name") is not None

    def _run(self) -> list[Any]:
        def call(position: int, arguments: Any) -> Any:
            made = _Untraced(position, _Form(*pytree.tree_flatten(arguments)))
            if (known := self._node.subgraphs.get(position)) is None:
                raise made
            if (repr(known.arguments), known.grad_mode) != (repr(made.arguments), made.grad_mode):
                raise _Refusal("It calls its function in more than one way.")
            return known.call(self._fakes, arguments)

        result = self._node.run(self._fakes, call)
        self._node.result = _Form(*pytree.tree_flatten(result))
        return list(self._node.result.values_in(result))

    def _run_inside(self, builders: Sequence[_Builder]) -> NoReturn:
        if builders:
            builders[0]._node.run(builders[0]._fakes, lambda *_: self._run_inside(builders[1:]))
        self._run()
        raise _Found

    def _trace(self, call: _Untraced) -> None:
        dynamo, forms = self._dynamo, list[_Form]()

        def flat(*inputs: Variable) -> list[Variable]:
            args, kwargs = call.arguments.filled(inputs, self._revealed)
            result = dynamo.call(self._functions[call.position], args, kwargs)
            variables, structure = dynamo.flatten(result)
            forms.append(_Form(list(map(self._leaf, variables)), structure))
            return list(filter(dynamo.is_in_graph, variables))

        traced, draws = len(dynamo.traced_code), dynamo.python_draws
        examples = dynamo.on_fakes(call.arguments.examples)
        _enclosing.append(self)
        try:
            with dynamo.fixing_floats() if call.fixes_floats else contextlib.nullcontext():
                module, proxies = dynamo.subgraph(flat, examples, call.grad_mode)
        finally:
            _enclosing.pop()
        if dynamo.python_draws > draws:
            raise _Refusal("Its function draws with `random`, and may be called more than once.")
        _check_no_function(dynamo.traced_code[traced:])
        place = slice(len(self._proxies), len(self._proxies) + len(proxies))
        self._proxies += proxies
        self._fakes += [module, *map(dynamo.example, proxies[1:])]
        subgraph = _Subgraph(call.arguments, call.grad_mode, forms[0], place)
        self._node.subgraphs[call.position] = subgraph


def _check_no_function(traced: Sequence[CodeType]) -> None:
    """Dynamo keeps at most the first derivative of an `autograd.Function`, and no other rule."""
    classes, ids = torch.autograd.Function.__subclasses__(), set(map(id, traced))
    for cls in classes:
        classes += cls.__subclasses__()
        if id(getattr(cls.forward, "__code__", None)) in ids:
            raise _Refusal(f"Its function applies the autograd.Function {cls.__name__}.")


def _add_call(dynamo: Dynamo, entry: Entry, functions: Any, given: Variable) -> Variable:
    install()
    try:
        return _Builder(dynamo, entry, functions, given).build()
    except Exception as error:
        if dynamo.controls_trace(error):
            raise
        what = f"layerstack cannot put {entry.__name__.strip('_')} into the graph"
        dynamo.give_up(what, dynamo.explanation(error), REMEDY)


def _add_held_call(holder: Variable, dynamo: Dynamo, arguments: Variable) -> Variable:
    return _add_call(dynamo, _call_held, (), dynamo.variable(((holder, arguments), None)))


def _add_requested_call(dynamo: Dynamo, entry: Any, functions: Any, given: Variable) -> Variable:
    return _add_call(dynamo, dynamo.exactly(entry), functions.items, given)


def in_graph(entry: Entry, functions: tuple[Any, ...], options: Any, arguments: Any) -> Any:
    """From code that Dynamo traces, add `entry(functions, options, arguments)` to its graph."""
    return private.while_compiling(_add_requested_call, entry, functions, (options, arguments))
