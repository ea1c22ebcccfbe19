"""The top of a call: the user's own methods."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

from torch import Tensor
from torch.autograd import Function

from layerstack import private
from layerstack.core.ops import Args, Kwargs, each_tensor, is_differentiable, leaves_in, map_tensors
from layerstack.core.shape_dtype import ShapeDtype
from layerstack.core.subclasses import Look, looks_of, with_looks
from layerstack.core.wrapper import without_dead_wrappers
from layerstack.errors import TransformError
from layerstack.functions.context import (
    CallTensors,
    Context,
    TensorRef,
    filled,
    fingerprint,
    loose_values,
    requiring_grad,
    showing_as_differentiated,
)
from layerstack.functions.cuts import run_rule, will_be_differentiated
from layerstack.functions.opaque import sealed
from layerstack.functions.origins import Origin, given_to, origin_of
from layerstack.functions.protocol import CallResult, Direction, FunctionCall, backward_of, listed
from layerstack.functions.strays import Dependents, with_strays_followed
from layerstack.functions.transposing import LinearStandIn, is_being_transposed, transpose
from layerstack.private import is_once_differentiable

_ONCE = "It is marked @once_differentiable."


def _shape_dtypes(leaves: Args) -> tuple[ShapeDtype | None, ...]:
    return tuple(ShapeDtype.of(x) if isinstance(x, Tensor) else None for x in leaves)


@dataclass(frozen=True)
class UserRules:
    function: Any
    name: str
    attributes: Kwargs
    inputs: tuple[ShapeDtype | None, ...]
    outputs: tuple[ShapeDtype | None, ...]
    differentiable: frozenset[int]
    # Set if the ctx has values that may depend on the inputs. See NOTE [Intermediates].
    origin: Origin | None
    # Set if two levels differentiate the call. See NOTE [Strays].
    dependents: Dependents | None
    # The subclass of each call tensor, as the user's methods had it. See NOTE [Subclasses].
    looks: Sequence[Look | None]

    def run(self, direction: Direction, tensors: Args, seeds: Args) -> list[Any]:
        if direction == "backward" and is_being_transposed():
            needs = zip(self.inputs, self.attributes["needs_input_grad"].container, strict=True)
            likes = [x if need else None for x, need in needs]
            return LinearStandIn(self.name, self._linearized, len(tensors), likes).results(
                tensors, seeds
            )
        return self._run(direction, direction == "jvp" and self._has_jvp(), tensors, seeds)

    def _has_jvp(self) -> bool:
        return self.function.jvp is not Function.jvp

    def _linearized(self, tensors: Args, tangents: Args) -> list[Any]:
        """Push tangents forward with only the tensors that a backward is given."""
        saved = leaves_in(TensorRef, self.attributes.get("saved_for_forward"))
        by_jvp = self._has_jvp() and all(tensors[x.position] is not None for x in saved)
        return self._run("jvp", by_jvp, tensors, tangents)

    def _run(self, direction: Direction, by_jvp: bool, tensors: Args, seeds: Args) -> list[Any]:
        rule = self._backward if direction == "backward" else self._transposed
        if not by_jvp and is_once_differentiable(backward_of(self.function)):
            return sealed(f"{self.name}.backward", _ONCE, rule, tensors, seeds)
        method = f"{self.name}.{'jvp' if by_jvp else 'backward'}"
        rule = self._jvp if by_jvp else rule
        # A transposition follows the cuts of the backward by itself.
        first = functools.partial(run_rule, method, rule) if by_jvp or direction != "jvp" else rule
        if not (self.origin or self.dependents) or not will_be_differentiated((tensors, seeds)):
            return first(tensors, seeds)
        tensors, one = self.origin.restored(tensors) if self.origin else (tensors, None)
        if self.dependents is None:
            results = first(tensors, seeds)
        else:
            results = with_strays_followed(self.name, self.dependents, first, rule, tensors, seeds)
        return results if one is None else map_tensors(lambda y: y * one.to(y), results)

    def fingerprint(self) -> Hashable:
        return fingerprint(self.attributes), self.differentiable

    def _context(self, tensors: Args, saved: str) -> Context:
        ctx = Context()
        tensors = with_looks(self.looks, tensors)
        vars(ctx).update({name: filled(value, tensors) for name, value in self.attributes.items()})
        ctx.saved_tensors = getattr(ctx, saved)
        return ctx

    def _backward(self, tensors: Args, cotangents: Args) -> list[Any]:
        ctx = self._context(tensors, "to_save")
        grads = _dense(cotangents, self.outputs) if ctx.materialize_grads else list(cotangents)
        given = [grads] if getattr(self.function, "boxed_grads_call", False) else grads
        needs = ctx.needs_input_grad
        flags = [*needs, *(i in self.differentiable for i in range(len(self.outputs)))]
        result = showing_as_differentiated(
            list(compress(tensors, flags)), lambda: backward_of(self.function)(ctx, *given)
        )
        results = self._checked("backward", result, len(self.inputs))
        for i, (grad, like) in enumerate(zip(results, self.inputs, strict=True)):
            if grad is not None and (like is None or not isinstance(grad, Tensor)):
                raise self._bad_result("backward", f"Result {i} or its input is not a tensor.")
            if grad is not None and like is not None:
                results[i] = self._fitted(grad, like, i) if needs[i] else None
        return results

    def _fitted(self, grad: Tensor, like: ShapeDtype, index: int) -> Tensor:
        """Undo broadcasting here, where shapes are still those of one example."""
        if grad.shape == like.shape:
            return grad
        try:
            return grad.sum_to_size(like.shape)
        except RuntimeError:
            cause = f"Result {index} has shape {tuple(grad.shape)}, not {tuple(like.shape)}."
            raise self._bad_result("backward", cause) from None

    def _jvp(self, tensors: Args, tangents: Args) -> list[Any]:
        ctx = self._context(tensors, "saved_for_forward")
        if ctx.materialize_grads:
            tangents = _dense(tangents, [x if is_differentiable(x) else None for x in self.inputs])
        return self._checked("jvp", self.function.jvp(ctx, *tangents), len(self.outputs))

    def _transposed(self, tensors: Args, tangents: Args) -> list[Any]:
        likes = [x if i in self.differentiable else None for i, x in enumerate(self.outputs)]
        return transpose(self.name, self._backward, tensors, likes, tangents)

    def _checked(self, method: str, result: Any, count: int) -> list[Any]:
        results = listed(result)
        if len(results) < count or any(extra is not None for extra in results[count:]):
            cause = f"It gave an incorrect number of gradients: {len(results)}, not {count}."
            raise self._bad_result(method, cause)
        return results[:count]

    def _bad_result(self, method: str, cause: str) -> TransformError:
        each = "input" if method == "backward" else "output"
        return TransformError(
            f"The result of {self.name}.{method} cannot be used.",
            cause,
            f"Return, for each {each} of forward, a tensor of its shape or None.",
        )


def _dense(seeds: Args, likes: Sequence[ShapeDtype | None]) -> list[Any]:
    return [x.zeros() if g is None and x else g for g, x in zip(seeds, likes, strict=True)]


@dataclass(frozen=True)
class UserCall(FunctionCall):
    function: Any
    name: str
    # None if `forward` takes the ctx itself.
    setup_context: Callable[..., Any] | None
    keywords: Kwargs
    # What a vmap rule has computed in place of `forward`, in a tuple.
    given: tuple[Any, ...] = ()
    is_differentiated_twice: bool = False
    # The subclass of each input, which the layers take off with their wrappers.
    looks: Sequence[Look | None] = ()

    def forward(self, inputs: Args, needs: Sequence[bool]) -> CallResult:
        shown, dependents = self.shown(inputs, needs), None
        if self.is_differentiated_twice:
            dependents = Dependents()
            dependents.add([x for x, need in zip(shown, needs, strict=True) if need])
            ctx, result = dependents.observe(lambda: self.run_methods(shown, needs))
        else:
            ctx, result = self.run_methods(shown, needs)
        with private.no_torch_function():
            return self._outcome(ctx, inputs, shown, result, dependents)

    def shown(self, inputs: Args, needs: Sequence[bool]) -> Args:
        """Return the inputs as the user's methods are to see them."""
        pairs = zip(inputs, needs, strict=True)
        flagged = [requiring_grad(x) if need and not self.given else x for x, need in pairs]
        return tuple(with_looks(self.looks, flagged))

    def run_methods(self, shown: Args, needs: Sequence[bool]) -> tuple[Context, Any]:
        """Return the filled ctx and the result."""
        ctx = Context()
        ctx.needs_input_grad = tuple(needs)
        if self.given:
            result = self.given[0]
        elif self.setup_context is None:
            result = self.function.forward(ctx, *shown, **self.keywords)
        else:
            result = self.function.forward(*shown, **self.keywords)
        if self.setup_context is not None:
            self.setup_context(ctx, shown, result)
        return ctx, result

    def has_derivative(self) -> bool:
        has_backward = backward_of(self.function) is not Function.backward
        return has_backward or self.function.jvp is not Function.jvp

    def vmap_rule(self, fills_context: bool = False) -> Callable[..., Any] | None:
        if self.function.vmap is Function.vmap:
            return None
        if self.function.generate_vmap_rule:
            raise TransformError(
                f"vmap cannot run {self.name}.",
                "It has both generate_vmap_rule=True and a vmap staticmethod.",
                "Remove one of them.",
            )
        # An old-style forward is all that can fill the ctx.
        rule: Callable[..., Any] = self.function.vmap
        return rule if self.setup_context or not fills_context else None

    def giving(self, result: Any) -> FunctionCall:
        return replace(self, given=(result,))

    def differentiated_twice(self) -> FunctionCall:
        return replace(self, is_differentiated_twice=True)

    def _outcome(
        self, ctx: Context, inputs: Args, shown: Args, result: Any, dependents: Dependents | None
    ) -> CallResult:
        outputs = listed(result)
        as_input = {id(x): i for i, x in enumerate(shown) if isinstance(x, Tensor)}
        as_output = {id(y): i for i, y in enumerate(outputs) if isinstance(y, Tensor)}
        if not all(id(x) in as_input and id(x) in as_output for x in ctx.dirty_tensors):
            raise TransformError(
                f"{self.name} cannot mark this tensor as dirty.",
                "Only an input that is also returned as an output can be.",
                "Return each input that forward writes.",
            )
        dirty = {as_output[id(x)]: as_input[id(x)] for x in ctx.dirty_tensors}
        constant = {id(y) for y in ctx.non_differentiable}
        varying = [
            i for i, y in enumerate(outputs) if is_differentiable(y) and id(y) not in constant
        ]

        first_output = len(inputs)
        # A constant that is handed on as an output gets its derivative from this call.
        handed_on = {
            i
            for i in varying
            if i not in dirty
            and id(outputs[i]) in as_input
            and any(ctx.needs_input_grad)
            and not ctx.needs_input_grad[as_input[id(outputs[i])]]
        }
        positions = {key: first_output + i for key, i in as_output.items()} | as_input
        positions |= {id(outputs[i]): first_output + i for i in (*dirty, *handed_on)}
        tensors = CallTensors(positions, first_output + len(outputs))
        ctx.dirty_tensors = ctx.non_differentiable = ()
        attributes = {name: tensors.mark(name, value) for name, value in vars(ctx).items()}
        origin = None
        if any(ctx.needs_input_grad):
            loose = list(loose_values(list(attributes.values()), given_to(self, inputs)))
            origin = origin_of(
                self, inputs, result, attributes, tensors, varying, loose, bool(dirty)
            )
            if dependents is not None:
                dependents.finish(positions, [*outputs, *tensors.kept], loose)
        saved = tensors.used.pop("to_save", set())
        tensors.used.pop("saved_for_forward", None)
        held = set[int]().union(*tensors.used.values())
        if is_once_differentiable(backward_of(self.function)):
            # So that a second derivative reaches the backward and raises, whatever was saved.
            held |= {i for i, need in enumerate(ctx.needs_input_grad) if need}
        elif origin is not None:
            held |= {i for i, x in enumerate(inputs) if isinstance(x, Tensor)}
        elif dependents is not None:
            held |= {i for i, need in enumerate(ctx.needs_input_grad) if need} - {*dirty.values()}

        is_single = not isinstance(result, tuple)
        likes = _shape_dtypes(inputs), _shape_dtypes(outputs)
        looks = looks_of([*shown, *outputs, *tensors.kept])
        described = self.function, self.name, attributes, *likes
        rules = UserRules(*described, frozenset(varying), origin, dependents, looks)
        outputs = each_tensor(
            lambda y: inputs[as_input[id(y)]] if id(y) in as_input else without_dead_wrappers(y),
            outputs,
        )
        for i in handed_on & {position - first_output for position in saved | held}:
            outputs[i] = outputs[i].detach()  # Autograd would save the input in its place.
        tables = frozenset(saved), frozenset(held - saved), dirty, frozenset(varying)
        return CallResult(
            outputs, rules, tensors.kept, *tables, is_single, grad_dtypes=ctx.output_grad_dtypes
        )
