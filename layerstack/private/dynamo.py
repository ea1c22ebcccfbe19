"""Torch's private names for taking part in a trace of Dynamo's.

Dynamo stands for each Python value by a *variable*. It is slow to import, so nothing here names it
until it is running.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.fx import GraphModule, Proxy

from layerstack.private.lookup import find
from layerstack.private.modules import pytree

Variable = Any
_CompileContext = find("_guards.CompileContext")


def is_in_torch_compile() -> bool:
    """Whether this thread is making a graph for `torch.compile`."""
    return _CompileContext.try_get() is not None


def while_compiling(fn: Callable[..., Variable], *args: Any) -> Any:
    """From code that Dynamo traces, call `fn(dynamo, *variables)` for real, and take its result."""
    from torch._dynamo.comptime import comptime

    result = None
    comptime(_call_with_variables)
    return result


def _call_with_variables(context: Any) -> None:
    translator = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    names = translator.symbolic_locals
    fn = names["fn"].realize().get_function()
    names["result"] = fn(Dynamo(translator), *names["args"].items)


class Dynamo:
    """A running trace."""

    def __init__(self, translator: Any) -> None:
        self._tx, self._output = translator, translator.output

    def give_up(self, what: str, cause: str, remedy: str) -> NoReturn:
        """Break the graph here, which with `fullgraph=True` is an error."""
        from torch._dynamo.exc import unimplemented

        unimplemented(gb_type=what, context="", explanation=cause, hints=[remedy])

    @staticmethod
    def controls_trace(error: Exception) -> bool:
        """Whether an exception is no failure, but Dynamo's way to start again."""
        from torch._dynamo.exc import RestartAnalysis

        return isinstance(error, RestartAnalysis)

    @staticmethod
    def explanation(error: Exception) -> str:
        """Return an error's message, without the hints and links that Dynamo adds to its own."""
        text = str(error).partition("  Hint: ")[0].partition("\n\n  Developer debug")[0]
        return text.strip() or type(error).__name__

    # Variables

    @staticmethod
    def exactly(function: Variable) -> Any:
        """Return a function, and guard on its identity, where Dynamo would on its code alone."""
        from torch._dynamo.guards import GuardBuilder, install_guard

        if (function := function.realize()).source is not None:
            install_guard(function.source.make_guard(GuardBuilder.ID_MATCH))
        return function.get_function()

    def flatten(self, tree: Variable) -> tuple[list[Variable], Any]:
        """Return the variables of a tree's leaves, and its structure."""
        from torch._dynamo import utils
        from torch._dynamo.variables import higher_order_ops

        home: Any = utils if hasattr(utils, "_make_inlined") else higher_order_ops  # In torch 2.11.
        leaves, structure = home._make_inlined(self._tx, pytree.tree_flatten)(tree).items
        return [leaf.realize() for leaf in leaves.items], structure.as_python_constant()

    def variable(self, value: Any) -> Variable:
        """Make the variable of a constant, or of a container of variables."""
        from torch._dynamo.variables import VariableTracker

        return VariableTracker.build(self._tx, value)

    @staticmethod
    def is_in_graph(variable: Variable) -> bool:
        """Whether a variable is a tensor or a symbolic number."""
        from torch._dynamo.variables.tensor import SymNodeVariable, TensorVariable

        return isinstance(variable, TensorVariable | SymNodeVariable)

    @staticmethod
    def example(proxy: Proxy) -> Any:
        """Return the fake tensor or the symbolic number that stands in for a value of the graph."""
        return proxy.node.meta["example_value"]

    def function(self, call: Callable[[Dynamo, Variable], Variable]) -> Variable:
        """Make a function that lives only in this graph. `call` gets `(args, kwargs)`."""
        return _function_class()(call)

    def hide_writes(self, tables: Sequence[Variable], is_on: bool) -> None:
        """Let traced code write these dicts with no effect on the real ones, or end that."""
        hidden = self._output.side_effects.ignore_mutation_on_these_variables
        (hidden.update if is_on else hidden.difference_update)(x.realize() for x in tables)

    @staticmethod
    def fixing_floats() -> Any:
        """Return the context in which a Python float is a guarded constant, even if it changes."""
        from torch._dynamo import config

        return config.patch(specialize_float=True)

    # The graph

    def on_fakes(self, fn: Callable[[], Any]) -> Any:
        with self._tx.fake_mode, self._output.shape_env.ignore_fresh_unbacked_symbols():
            return fn()

    def add_call(self, target: Any, args: Sequence[Any], examples: Sequence[Any]) -> list[Variable]:
        """Add a call that returns a tuple like `examples`. `args` are proxies and constants."""
        from torch._dynamo.variables.builder import wrap_fx_proxy

        proxy = self._output.create_proxy("call_function", target, tuple(args), {})
        results: Any = wrap_fx_proxy(self._tx, proxy, example_value=tuple(examples))
        return list(results.items)

    def subgraph(
        self, fn: Callable[..., list[Variable]], examples: Sequence[Tensor], grad_mode: bool
    ) -> tuple[GraphModule, list[Proxy]]:
        """Trace `fn`, from variables to variables, into a module. It may have no Python effects.

        Return that module, and the proxies of the module itself and of its further arguments:
        whatever `fn` captured. Dynamo guards all else that `fn` reads.
        """
        from torch._dynamo.variables.higher_order_ops import (
            discard_graph_changes,
            make_attr,
            speculate_subgraph,
        )

        with discard_graph_changes(self._tx):
            inputs = self.add_call(torch.empty, (), examples)
        body = self.function(lambda _, call: self.variable(tuple(fn(*call.items[0].items))))
        names = inspect.signature(speculate_subgraph).parameters
        options: dict[str, Any] = {name: True for name in names if name.startswith("supports_")}
        options.update(set_subgraph_inputs="manual", enable_grad=grad_mode)
        if torch.__version__ < "2.13":  # It names the subgraph after an operator, so needs one.
            options["source_target"] = torch.ops.higher_order.wrap
        _, graph, captured = speculate_subgraph(self._tx, body, inputs, {}, "transform", **options)
        module = GraphModule(dict(self._output.nn_modules), graph)
        name = self._output.install_subgraph("function", module)
        return module, [make_attr(self._tx, name), *captured]

    def call(self, fn: Variable, args: Sequence[Any], kwargs: dict[str, Any]) -> Variable:
        named = {name: self.variable(value) for name, value in kwargs.items()}
        return fn.call_function(self._tx, list(map(self.variable, args)), named)

    @property
    def traced_code(self) -> list[CodeType]:
        """The code of each function that was traced so far, in order."""
        return list(self._output.tracing_context.traced_code)

    @property
    def python_draws(self) -> int:
        """Count the calls of `random` so far. Each is made once, before the graph runs."""
        return len(self._output.random_calls)


@functools.cache
def _function_class() -> Any:
    from torch._dynamo.variables import VariableTracker

    class FunctionInGraph(VariableTracker):
        def __init__(self, call: Any) -> None:
            super().__init__()
            self.call = call

        def python_type(self) -> type:
            return functools.partial

        def call_function(self, tx: Any, args: Any, kwargs: Any) -> Any:
            dynamo = Dynamo(tx)
            return self.call(dynamo, dynamo.variable((tuple(args), kwargs)))

    return FunctionInGraph
