"""The Functionalize layer: writes become pure ops, by PyTorch's Functionalize key.

Tensors from outside the function stay unwrapped, and a write to one really happens. Arguments are
written back at the end, or sooner if the function reaches their memory some other way.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from layerstack import private
from layerstack.core.interpreter import Interpreter
from layerstack.core.modes import under
from layerstack.core.ops import Args, Kwargs, Op, map_tensors, op_of, overloads_of, tensors_in
from layerstack.core.stack import run_on, with_grad_modes
from layerstack.core.wrapper import (
    is_recorded,
    memory_of,
    owns,
    value_in,
    whole_storage,
    wrap_views,
)
from layerstack.errors import UnsupportedError
from layerstack.interpreters.autodiff.grad_mode import may_have_tangent
from layerstack.interpreters.functionalize.functional_tensor import (
    Detachment,
    FunctionalTensor,
    Memory,
    keeps_views,
    make_functional,
    natively,
    wrap_native,
)
from layerstack.interpreters.functionalize.layouts import Layout, plain_layouts
from layerstack.interpreters.ties import reshape_keeping_views, ties_of
from layerstack.interpreters.vmap.queries import is_mapped
from layerstack.rules.derivatives.strided import copied
from layerstack.rules.plans import plan_for

aten = torch.ops.aten
_CLONE, _COPY = op_of(aten.clone.default), op_of(aten.copy_.default)
_TRUTH = op_of(aten.is_nonzero.default)


class FunctionalizeState:
    """The function's wrapped arguments, by the memory that they have in the caller."""

    def __init__(self) -> None:
        self.by_memory: dict[int, Memory] = {}
        self.wrappers: dict[int, FunctionalTensor] = {}
        # For each of those, the caller's tensor and the memory that it came with.
        self.sources: dict[int, tuple[Tensor, Memory]] = {}
        # Calls such as `x.t_()`, to repeat on the caller's tensors.
        self.repeats: list[Callable[[], Any]] = []

    def wrap(self, layer: Interpreter, tensor: Tensor) -> Tensor:
        """Wrap an argument. One that shares memory with an earlier one counts as captured."""
        key = memory_of(tensor)
        if tensor.layout is torch.strided and key not in self.by_memory:
            wrapper = self.wrappers[id(tensor)] = make_functional(tensor, layer.token, True)
            self.by_memory[key] = wrapper.memory
            self.sources[id(wrapper)] = tensor, wrapper.memory
        return self.wrappers.get(id(tensor), tensor)

    def source_of(self, tensor: Tensor) -> Tensor | None:
        """Return the caller's tensor, if this is the wrapper of an argument."""
        found = self.sources.get(id(tensor))
        return None if found is None else found[0]

    def arguments_behind(self, outside: list[Tensor]) -> list[Memory]:
        """List the arguments whose memory these tensors from outside show too."""
        keys = set(map(memory_of, outside))
        if any(map(is_mapped, outside)):  # A vmap may have promoted an argument since the start.
            return [memory for source, memory in self.sources.values() if memory_of(source) in keys]
        return [self.by_memory[key] for key in keys if key in self.by_memory]

    def write_back(self, layer: Interpreter) -> None:
        for memory in self.by_memory.values():
            _write_back(layer, memory)
        for repeat in self.repeats:
            run_on(layer.below, repeat)
        for wrapper in self.wrappers.values():
            source, memory = self.sources[id(wrapper)]
            if wrapper.memory is not memory:  # It has grown, or was given other data.
                run_on(layer.below, lambda: _fill(source, wrapper.value))  # noqa: B023

    def clear(self) -> None:
        """Let go of the wrappers, which refer back to the layer."""
        self.by_memory, self.wrappers, self.sources, self.repeats = {}, {}, {}, []


def _fill(source: Tensor, value: Tensor) -> None:
    if source.requires_grad:
        source.data.copy_(value.detach())
    else:
        source.copy_(value)


def process(layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Any:
    if not op.is_pure:
        return _process_impure(layer, op, args, kwargs)
    _write_back_reached(layer, (args, kwargs))
    return send_to_next(layer, op, args, kwargs)


def _process_impure(layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Run an op that is composite, takes a view or writes."""
    # `is_nonzero` decomposes to `item()`, on which lanes must agree exactly. Kept whole, they need
    # agree only on true or false.
    if op.is_composite and op is not _TRUTH:
        return under(layer, op.run_composite, *args, **kwargs)
    if op.writes and op.name.startswith("_foreach_") and _has_overlap(op, args, kwargs):
        entry_by_entry = plan_for(op)[0].fn
        return under(layer, entry_by_entry, op.overload, *args, **kwargs)
    aliased = _write_back_reached(layer, (args, kwargs))
    if op.is_inplace_view and owns(layer, args[0]):
        return _reshape(layer, op, args, kwargs)
    if op.is_view and owns(layer, args[0]):
        return _view(layer, op, args, kwargs)
    if not op.writes:
        return send_to_next(layer, op, args, kwargs)
    results = _write(layer, op, args, kwargs)
    if not all(owns(layer, target) for target in op.written(args, kwargs)):
        for memory in aliased:
            _replace(layer, memory, memory.source)
    return op.hand_back(args, kwargs, results)


def send_to_next(layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Any:
    values, options = map_tensors(lambda t: unwrap(layer, t), (args, kwargs))
    results = layer.below.handlers.process(layer.below, op, values, options)
    if op.is_view or any(op.returned_parameters):
        return results
    is_moved = any(_has_other_strides(layer, t) for t in tensors_in((args, kwargs)))
    layouts = iter(plain_layouts(op, args, kwargs) if is_moved else ())
    return map_tensors(lambda value: _wrap_new(layer, value, next(layouts, None)), results)


def unwrap(layer: Interpreter, tensor: Tensor) -> Tensor:
    if isinstance(tensor, FunctionalTensor) and tensor.detached and tensor.detached.lost_derivative:
        raise UnsupportedError(
            "functionalize cannot use this tensor here.",
            "It comes from detach() or .data, and a differentiated value was written into it. It "
            "would have a derivative that its source lacks, which no pure op can express.",
            "Clone it before the write, or write a detached value.",
        )
    return value_in(layer.token, tensor)


def unwrap_for_read(layer: Interpreter, tensor: Tensor) -> Tensor:
    _write_back_reached(layer, tensor)
    return unwrap(layer, tensor)


def lend(layer: Interpreter, tensor: Tensor, value: Tensor, method: str) -> Tensor:
    """Lend a tied copy. A write replaces the value, so the value's own memory would go stale."""
    if not owns(layer, tensor):
        return value
    if "storage" in method:  # That is all of the memory, not only what this view shows.
        tensor = whole_storage(tensor.detach())
        value = run_on(layer.below, lambda: unwrap(layer, tensor))
    return ties_of(layer).lend(layer, tensor, value)


def functionalize_state(layer: Interpreter) -> FunctionalizeState:
    assert isinstance(layer.token.state, FunctionalizeState)
    return layer.token.state


def _has_overlap(op: Op, args: Args, kwargs: Kwargs) -> bool:
    """Whether one entry of a call on lists may write what another one uses."""
    uses = Counter(memory_of(t) for t in tensors_in((args, kwargs)))
    return any(uses[memory_of(t)] > 1 for t in op.written(args, kwargs))


def _wrap_new(layer: Interpreter, value: Tensor, layout: Layout | None = None) -> Tensor:
    if value.layout is not torch.strided:
        return value
    # A meta kernel may guess the shape of a workspace wrong.
    fits = layout is not None and layout.shape == value.shape
    return make_functional(value, layer.token, layout=layout if fits else None)


def _has_other_strides(layer: Interpreter, tensor: Any) -> bool:
    """Whether the wrapper shows another layout than its value has."""
    return owns(layer, tensor) and Layout.of(tensor).differs_from(tensor.value)


def _call_natively(layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Any:
    def native(tensor: Any) -> Any:
        """Return the native tensor, after a read of the value has brought it up to date."""
        if tensor is args[0]:  # It may be viewed or written, even if it has lost a derivative.
            value_in(layer.token, tensor)
        else:
            unwrap(layer, tensor)
        return tensor.native if owns(layer, tensor) else tensor

    natives, options = map_tensors(native, (args, kwargs))
    return natively(layer, lambda: op.call(*natives, **options))


def _view(layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Any:
    source = args[0]
    detached = Detachment() if op.name == "detach" else source.detached
    source.memory.has_views = True
    is_moved = not keeps_views(layer) or _has_other_strides(layer, source)
    layouts = iter(plain_layouts(op, args, kwargs) if is_moved else ())
    if op.name == "as_strided":
        views = _window(layer, op, *op.unbind(op.bind(args, kwargs))[0])
    else:
        views = _call_natively(layer, op, args, kwargs)

    def wrap(view: Tensor) -> Tensor:
        return wrap_native(view, layer.token, source.memory, detached, next(layouts, None))

    return wrap_views(source, wrap, views, Tensor)


def _window(
    layer: Interpreter, op: Op, source: FunctionalTensor, size: Any, stride: Any, offset: Any
) -> Any:
    """`as_strided` addresses the memory of the base, of which a view's value may hold a copy."""
    memory = source.memory
    base, plain = memory.base, memory.layout
    if source.dtype is not base.dtype or source.is_complex() or source.is_neg():
        # A view in between may change what the memory means.
        if source.native is not base and _has_other_strides(layer, source):
            raise UnsupportedError(
                f"functionalize cannot run {op} here.",
                "It reads the memory behind a complex or reinterpreted view, which is a copy now.",
                'Call it on the base, or pass remove="mutations".',
            )
        if source.native is not base:
            return _call_natively(layer, op, (source, size, stride, offset), {})
    value = _base_value(layer, memory)
    if plain._replace(offset=value.storage_offset()).differs_from(value):
        value = under(
            layer.below, lambda: copied(value.new_empty_strided(plain.shape, plain.strides), value)
        )
        _replace(layer, memory, value)
    start = source.storage_offset() if offset is None else offset
    start += value.storage_offset() - plain.offset
    # Torch can write through `as_strided` only if it is the first view of a chain.
    window = natively(layer, lambda: op.call(base, size, stride, start))
    return natively(layer, window.detach) if source.detached else window


def _reshape(layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Tensor:
    target, arguments = args[0], functionalize_state(layer)
    if op.name == "detach_" and target.memory.source is None and not target.memory.has_views:
        # It starts a history of its own. `torch.tensor` ends with this call.
        value = layer.below.process(aten.detach.default, (target.value,))
        target.become(_wrap_new(layer, value, Layout.of(target)))
        return cast(Tensor, target)
    if (source := arguments.source_of(target)) is not None:
        rest = map_tensors(lambda t: unwrap(layer, t), args[1:])
        arguments.repeats.append(functools.partial(op.call, source, *rest, **kwargs))
    return reshape_keeping_views(layer, op, args, kwargs, process)


def _write(layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Any:
    written = op.written(args, kwargs)
    targets = [t for t in written if isinstance(t, FunctionalTensor) and owns(layer, t)]
    if not targets:
        return send_to_next(layer, op, args, kwargs)
    if len(targets) < len(written) or op.updates_statistics or not _has_pure_form(op):
        return _write_to_copies(layer, op, args, kwargs, targets)
    keepers = [_keeper_of_history(layer, target) for target in targets]
    for memory in {target.memory for target in targets}:
        if memory.source is not None and not memory.is_ahead and _may_be_saved(args):
            # Autograd may save the op's input, and the argument will be overwritten.
            _replace(layer, memory, layer.below.process(_CLONE.overload, (memory.source,)))
    results = _call_natively(layer, op, args, kwargs)
    for target in targets:
        target.memory.writes += 1
        target.memory.is_ahead = True
        target.sync()
    for target, keeper in zip(targets, keepers, strict=True):
        if keeper is not None:
            _store(layer, target.memory, keeper, target.detached is not None)
        if target.detached and _brings_derivative(target, (args, kwargs)):
            target.detached.lost_derivative = True
            if keeper is None:  # The base has no history, and must not get one.
                value = _base_value(layer, target.memory)
                _replace(layer, target.memory, layer.below.process(aten.detach.default, (value,)))
    if all(op.returned_parameters):
        return None
    return map_tensors(lambda t: _wrap_new(layer, private.from_functional(t)), results)


@functools.cache
def _has_pure_form(op: Op) -> bool:
    # Torch would try these on meta tensors first. It cannot read the scalars from one, and it
    # prints one while it picks an overload of `lerp`, which fails an assertion under forward AD.
    if "scalars" in op.parameters and str(op.overload).endswith(".Tensor"):
        return False
    if op.overload is aten.lerp_.Tensor:
        return False
    if len(op.writes) > 1 and op.functional:  # Most fused optimisers have no meta kernel.
        return False
    return op.is_builtin and private.has_kernel(op.overload, "Functionalize")


def _reordered_twin(op: Op) -> Op | None:
    """Find the pure form of an op like `polygamma_`, which takes its arguments in another order."""
    packet = getattr(aten, op.name.removesuffix("_"), None) if op.is_builtin else None
    twins = (twin for twin in map(op_of, overloads_of(packet)) if twin.is_pure)
    return next((twin for twin in twins if set(twin.parameters) == set(op.parameters)), None)


def _write_to_copies(
    layer: Interpreter, op: Op, args: Args, kwargs: Kwargs, targets: list[FunctionalTensor]
) -> Any:
    """Do a write that torch cannot functionalize, by way of tensors that nothing else can see."""
    twin = op.functional or _reordered_twin(op)
    if twin and op.is_builtin and len(op.writes) > 1:  # Its twin returns all that it writes.
        results = process(layer, twin, args, kwargs)
        for target, result in zip(op.written(args, kwargs), tensors_in(results), strict=True):
            _write(layer, _COPY, (target, result), {})
        return None
    if twin and op.returned_parameters == op.writes == op.parameters[:1]:
        if twin is not op.functional:
            result = process(layer, twin, *twin.unbind(op.bind(args, kwargs)))
        else:
            result = process(layer, twin, args, kwargs)
        return _write(layer, _COPY, (args[0], result), {})
    copies = {id(t): layer.below.process(_CLONE.overload, (t.value,)) for t in targets}
    results = send_to_next(layer, op, *map_tensors(lambda t: copies.get(id(t), t), (args, kwargs)))
    for target in targets:
        _write(layer, _COPY, (target, copies[id(target)]), {})
    return results


def _keeper_of_history(layer: Interpreter, target: FunctionalTensor) -> Tensor | None:
    """Return the tensor that must take a write which is hidden from autograd, if this is one.

    Such a write changes a value and keeps its derivative, which no pure op does. So it goes to
    the caller's own argument, or to a copy that nothing else can see.
    """
    if torch.is_grad_enabled() and not target.detached:
        return None
    memory = target.memory
    base = with_grad_modes(True, True, lambda: _base_value(layer, memory))
    has_tangent = may_have_tangent(base) or (target.detached and private.dual_level() >= 0)
    if not is_recorded(base) and not has_tangent:
        return None
    if memory.source is not None and not memory.is_ahead:
        return memory.source
    return with_grad_modes(True, True, lambda: under(layer.below, torch.clone, base))


def _base_value(layer: Interpreter, memory: Memory) -> Any:
    natively(layer, lambda: private.sync_functional(memory.base))
    return private.from_functional(memory.base)


def _brings_derivative(target: Tensor, operands: Any) -> bool:
    sources = [t for t in tensors_in(operands) if t is not target]
    return _may_be_saved(sources) or (bool(sources) and private.dual_level() >= 0)


def _may_be_saved(args: Args) -> bool:
    return torch.is_grad_enabled() and any(map(is_recorded, tensors_in(args)))


def _write_back_reached(layer: Interpreter, operands: Any) -> list[Memory]:
    """Update and return the arguments whose memory a captured operand shows too."""
    outside = [t for t in tensors_in(operands) if not owns(layer, t)]
    reached = functionalize_state(layer).arguments_behind(outside) if outside else []
    for memory in reached:
        _write_back(layer, memory)
    return reached


def _write_back(layer: Interpreter, memory: Memory) -> None:
    if memory.source is not None and memory.is_ahead:
        _store(layer, memory, memory.source)


def _store(layer: Interpreter, memory: Memory, home: Tensor, detached: bool = False) -> None:
    """Copy a base's value into `home`, which is its value from then on."""
    value = _base_value(layer, memory)
    if detached:
        run_on(layer.below, lambda: home.detach().copy_(value.detach()))
    else:
        run_on(layer.below, lambda: home.copy_(value))
    memory.is_ahead = home is not memory.source
    _replace(layer, memory, home)


def _replace(layer: Interpreter, memory: Memory, value: Any) -> None:
    """Give a base another value, with no op."""

    def replace() -> None:
        private.replace_functional(memory.base, value)
        private.commit_functional(memory.base)
        private.sync_functional(memory.base)

    with_grad_modes(True, True, lambda: natively(layer, replace))
    memory.writes += 1
