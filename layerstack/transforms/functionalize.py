"""`functionalize`: the same results, with no in-place op sent to the layers below."""

from __future__ import annotations

import functools
from typing import Any

from layerstack import private
from layerstack.core.interpreter import Interpreter
from layerstack.core.ops import each_tensor
from layerstack.core.requests import replayable
from layerstack.core.stack import seat
from layerstack.core.wrapper import unwrapped_result
from layerstack.interpreters.functionalize.layer import functionalize_state, unwrap
from layerstack.interpreters.ties import settle_loans
from layerstack.transforms import trees
from layerstack.transforms.arguments import Function, check_choice


@replayable
def functionalize(func: Function, *, remove: str = "mutations") -> Function:
    """Return a version of `func` that runs pure ops in place of its in-place ones.

    Arguments that `func` writes get one `copy_` each when it returns. With
    `remove="mutations_and_views"`, view ops become their `*_copy` twins as well.
    """
    check_choice("functionalize", "remove", remove, ("mutations", "mutations_and_views"))

    def pure(*args: Any, **kwargs: Any) -> Any:
        layer = Interpreter.functionalize(add_back_views=remove == "mutations")
        arguments = functionalize_state(layer)
        leaves, structure = trees.flatten((args, kwargs), plain=True)

        def body(layer: Interpreter) -> Any:
            with private.no_torch_function():
                wrapped = each_tensor(lambda t: arguments.wrap(layer, t), leaves)
            inputs, options = trees.unflatten(structure, wrapped)
            result = func(*inputs, **options)
            settle_loans(layer)
            take_off = functools.partial(unwrap, layer)
            result = trees.map_tensors(lambda t: unwrapped_result(take_off, t), result)
            arguments.write_back(layer)
            return result

        try:
            return seat(layer, body)
        finally:
            arguments.clear()

    return pure
