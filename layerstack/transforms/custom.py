"""`Transform`: a user's own layer, defined op by op."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

from layerstack import private
from layerstack.core.interpreter import Interpreter
from layerstack.core.ops import Op
from layerstack.core.requests import REVISION
from layerstack.core.spelling import describe
from layerstack.core.stack import run_on
from layerstack.core.subclasses import look_of, with_look
from layerstack.core.wrapper import without_dead_wrappers
from layerstack.errors import ArgumentError, ArgumentTypeError
from layerstack.rules.registry import each_op
from layerstack.transforms import trees
from layerstack.transforms.arguments import Function, named_after
from layerstack.transforms.custom_layer import Definition, Handler, Paired, paired, wrap
from layerstack.transforms.functionalize import functionalize

H = TypeVar("H", bound=Handler)


class Transform:
    """A function transform that is defined by what it does with each op.

    For each call it tries the op's handler, the op's decomposition, the fallback, and then a stock
    decomposition, until one returns something other than `NotImplemented`.

    Args:
        name: What errors, `repr` and `explain` call the layer.
        payloads: Whether tensors carry something of the transform's, as `Paired` values. If so, it
            sees just the ops with a `Paired` operand, and no writes. If not, it sees every op that
            is not a view, and sends on those that it was not told about.
        differentiates: Whether it takes derivatives. The layers above it then compute theirs with
            ops that can be differentiated again, fused kernels are opened, and `detach` and
            `no_grad` drop a payload.
    """

    def __init__(self, name: str, *, payloads: bool = False, differentiates: bool = False) -> None:
        self._definition = Definition(name, payloads, differentiates)

    def __repr__(self) -> str:
        return f"Transform({self._definition.name!r})"

    def handler(self, *ops: Any) -> Callable[[H], H]:
        """Decorate `handler(op, *args, **kwargs)`, which computes any of `ops` for this layer.

        The ops that it calls go to the layers below, so `op(...)` sends the op on.
        """
        return self._registrar(self._definition.handlers, ops)

    def decomposition(self, *ops: Any) -> Callable[[H], H]:
        """Decorate `decomposition(op, *args, **kwargs)`, which writes any of `ops` with others.

        It gets tensors as the transformed function has them, and this layer sees its ops.
        """
        return self._registrar(self._definition.decompositions, ops)

    def fallback(self, handler: H) -> H:
        """Decorate the handler for every op that has none."""
        self._definition.fallback = handler
        REVISION[0] += 1
        return handler

    def __call__(self, func: Function) -> Function:
        """Return `func`, run under this layer.

        It takes a `Paired` in place of any tensor, and returns one for each result with a payload.
        """
        definition = self._definition

        @named_after(func)
        def transformed(*args: Any, **kwargs: Any) -> Any:
            if not definition.has_payloads:
                return definition.run(lambda layer: func(*args, **kwargs))

            def body(layer: Interpreter) -> Any:
                with private.no_torch_function():
                    inputs = [_with_wrappers(layer, arg) for arg in args]
                    options = {name: _with_wrappers(layer, arg) for name, arg in kwargs.items()}
                # See NOTE [What a handler never sees]. The arguments count as captured.
                result = functionalize(lambda: func(*inputs, **options))()
                return trees.map_tensors(lambda t: _as_result(layer, t), result)

            return definition.run(body)

        return transformed

    def _registrar(self, table: dict[Op, Handler], ops: tuple[Any, ...]) -> Callable[[H], H]:
        seen = [each for op in ops for each in self._seen_overloads(op)]

        def register(handler: H) -> H:
            table.update(dict.fromkeys(seen, handler))
            REVISION[0] += 1
            return handler

        return register

    def _seen_overloads(self, op: Any) -> list[Op]:
        """Refuse an op for which the handler would silently never be called."""
        seen = [each for each in each_op(op) if self._why_unseen(each) is None]
        if not seen:
            cause = next(map(self._why_unseen, each_op(op)), None) or "It involves no tensor."
            remedy = "Handle the ops that arrive in its place. layerstack.explain lists them."
            raise ArgumentError(f"{self._definition.name} would never see {op}.", cause, remedy)
        return seen

    def _why_unseen(self, op: Op) -> str | None:
        if self._definition.has_payloads:
            if op.writes and not op.updates_statistics:
                return "It writes a tensor, and a transform with payloads gets pure ops instead."
        elif op.has_composite_kernel:
            return "It is a composite op, which reaches a transform as the ops that it is made of."
        elif op.is_view or op.is_inplace_view:
            return "It makes a view, and a transform with no payloads sends those straight on."
        return None


def _as_result(layer: Interpreter, tensor: Tensor) -> Paired | Tensor:
    """Only the wrapper is of the user's subclass, so the value takes that over."""
    pair = paired(layer.token, tensor)
    if isinstance(pair, Paired) and (look := look_of(tensor)):
        pair.value = run_on(layer.below, lambda: with_look(look, pair.value))
    return pair


def _with_wrappers(layer: Interpreter, argument: Any) -> Any:
    """Wrap each `Paired`. An argument with none reaches the function as the very same object."""
    leaves, structure = trees.flatten(argument)
    if not any(isinstance(leaf, Paired) for leaf in leaves):
        return argument
    for i, leaf in enumerate(leaves):
        if isinstance(leaf, Paired):
            if not isinstance(leaf.value, Tensor):
                raise ArgumentTypeError(
                    f"{layer.name} cannot use one of its arguments.",
                    f"The value of a Paired is {describe(leaf.value)}.",
                    "Pair each tensor on its own; extend.map_leaves goes through containers.",
                )
            value = without_dead_wrappers(leaf.value)
            leaves[i] = with_look(look_of(value), wrap(layer.token, Paired(value, leaf.payload)))
    return trees.unflatten(structure, leaves)
