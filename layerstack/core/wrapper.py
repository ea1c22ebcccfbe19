"""The base of the tensors that layers hand to user code.

A wrapper has the shape, strides and dtype that the user should see, but no memory. Sharing the
value's memory would turn each raw read into a wrong answer; this way `read` gets to decide.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor
from typing_extensions import Self

from layerstack import private
from layerstack.core.aliases import NO_NOTES, UNCOUNTED, Notes, notes_of
from layerstack.core.entries import Entries
from layerstack.core.interpreter import Interpreter, Token, WrapperBase
from layerstack.core.mimics import UNMIMICKED, Mimic, class_for
from layerstack.core.modes import REWRITES
from layerstack.core.ops import Args, Kwargs, leaves_in, map_leaves, map_tensors, tensors_in
from layerstack.core.placeholder import Placeholder, real_tensor, with_real_tensors
from layerstack.core.ragged import Ragged
from layerstack.core.stack import run_on, top
from layerstack.core.subclasses import as_class, attributes_of, look_of, set_attributes, with_look
from layerstack.errors import (
    DivergenceError,
    EscapedTensorError,
    TransformError,
    UnsupportedError,
    is_called_by_user,
)
from layerstack.private import DISABLED_TORCH_FUNCTION, OpOverload, forbid_pointer, make_wrapper

T = TypeVar("T")
W = TypeVar("W", bound="Wrapper")
_STRIDED = torch.strided
# The ops by which torch asks a nested tensor for its shape.
_SIZE_QUERIES = ("aten::sym_", "aten::dim", "aten::numel", "aten::is_contiguous")


class Wrapper(WrapperBase):
    """A tensor of one layer. `value` is what it stands for in the layer below."""

    __slots__ = ()
    # Whether it acts as its value after its transform has ended. If not, any use raises.
    outlives_layer: ClassVar[bool] = True
    # Whether a write to it is a write to its value.
    writes_value: ClassVar[bool] = True
    layerstack_notes: Notes = NO_NOTES

    def __init_subclass__(cls) -> None:
        if not isinstance(cls, Mimic):
            UNMIMICKED.add(cls)

    def like(self, value: Tensor) -> Self:
        """Wrap another value of the same shape in the same way."""
        raise NotImplementedError

    def describe(self) -> str:
        """Name the wrapper, for `repr`."""
        return self.token.name

    def show(self, name: str, attribute: Any) -> Any:
        """Give an attribute of the value, which is of a wrapper subclass, as this layer has it."""
        return attribute

    def shallow_copy(self) -> Self:
        return self.like(self.value)

    def rewrapper(self) -> Callable[[Tensor], Tensor]:
        """Return `like`, without keeping this wrapper's value alive."""
        blank = self.shallow_copy()
        del blank.value
        return blank.like

    def room(self) -> int:
        """Count the elements that its storage has from its first one on."""
        return room_of(self.value)

    def memory_id(self) -> int:
        return memory_of(self.value)

    def become(self, other: Self) -> None:
        """Take over the value and the shape of another wrapper."""
        private.copy_metadata(self, other)
        self.value = other.value

    @property
    def __torch_function__(self) -> Any:
        # Torch reads this for every operand. A live wrapper needs no hook; one whose transform has
        # ended is unwrapped or refused.
        stand_in = self.layerstack_notes.stand_in
        if stand_in is not None and not stand_in.token.seats:
            return refuse_promoted
        if self.token.seats:
            return DISABLED_TORCH_FUNCTION
        return _call_on_values if self.outlives_layer else _refuse_raw_reads

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: OpOverload, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        """Reached only if no layer unwrapped the tensor: it is used outside its transform."""
        if func is torch.ops.prim.layout.default:
            return args[0].value.layout
        if func.name().startswith(_SIZE_QUERIES) and args[0].is_nested:
            return func(args[0].value, *args[1:])
        args, kwargs = map_leaves(Wrapper, lambda t: _last_value(func, t), (args, kwargs or {}))
        return func(*args, **(kwargs or {}))

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"{self.describe()}({self.value!r})"

    def __format__(self, spec: str) -> str:
        return formatted(self, spec)

    @property
    def data(self) -> Tensor:
        # Torch's `.data` would detach from this layer only, and not from those below.
        return data_of(self)

    @data.setter
    def data(self, other: Tensor) -> None:
        assign = getattr(Tensor, "data").__set__  # noqa: B009
        REWRITES[assign](assign, self, other)

    def set_(self, *args: Any, **kwargs: Any) -> Any:
        values, options = with_real_tensors((args, kwargs))  # No mode sees this call.
        return REWRITES[Tensor.set_](Tensor.set_, self, *values, **options)

    def as_subclass(self, cls: Any) -> Any:
        return as_class(self, cls)

    def __copy__(self) -> Tensor:
        return copy_of(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return REWRITES[Tensor.__deepcopy__](Tensor.__deepcopy__, self, memo)


def _read_method(name: str) -> Callable[..., Any]:
    def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        return REWRITES[getattr(Tensor, name)](getattr(Tensor, name), self, *args, **kwargs)

    return method


# The methods whose result shares a tensor's memory.
LENDING_READS = ("numpy", "__array__", "__dlpack__", "untyped_storage", "storage")
# All the methods that reach a tensor's memory with no op.
RAW_READS = (*LENDING_READS, "tolist", "data_ptr", "__reduce_ex__")
# And those that also write it, calling Python for each element.
RAW_WRITES = ("apply_", "map_", "map2_")
for _name in RAW_READS:
    setattr(Wrapper, _name, _read_method(_name))


def new_wrapper(
    cls: type[W],
    token: Token,
    value: Tensor,
    shape: Sequence[int],
    strides: Sequence[int],
    offset: int | None = None,
) -> W:
    """Make a wrapper of the given geometry that mirrors the rest of a strided value's metadata."""
    if type(value) not in UNMIMICKED:
        cls = class_for(cls, value)
    dtype = value.dtype
    start = value.storage_offset() if offset is None else offset
    wrapper: W = make_wrapper(cls, shape, strides, start, None, dtype, _STRIDED, value.device)
    forbid_pointer(wrapper)  # Native code would otherwise get a null one, and crash.
    if dtype.is_complex and value.is_conj():
        private.set_conj(wrapper, True)
    if value.is_neg():
        private.set_neg(wrapper, True)
    wrapper.token, wrapper.value = token, value
    return wrapper


def mirror(cls: type[W], token: Token, value: Tensor, shape: Sequence[int] | None = None) -> W:
    """Make a wrapper that looks just like its value, or like a sparse one of another `shape`."""
    if value.layout is _STRIDED:
        try:
            sizes = value.shape
        except RuntimeError:
            raise UnsupportedError(
                f"{token.name} cannot take a nested tensor of the strided layout.",
                "It has no shape for a transform's tensor to show.",
                "Make it with layout=torch.jagged.",
            ) from None
        return new_wrapper(cls, token, value, sizes, value.stride())
    wrapper: W = make_wrapper(
        class_for(cls, value),
        value.shape if shape is None else shape,
        dtype=value.dtype,
        device=value.device,
        layout=value.layout,
        dispatch_layout=True,
        **(private.nested_options(value) if value.is_nested else {}),
    )
    wrapper.token, wrapper.value = token, value
    return wrapper


def wrap_views(source: Tensor, wrap: Callable[[Any], Tensor], results: Any, kind: Any) -> Any:
    """Wrap the results of a view op. Views of an ordinary tensor are never inference tensors."""
    if torch.is_inference_mode_enabled() and not any(t.is_inference() for t in tensors_in(source)):
        with private.inference_mode(False):
            return map_leaves(kind, wrap, results)
    return map_leaves(kind, wrap, results)


def owns(layer: Interpreter, tensor: Any) -> bool:
    return isinstance(tensor, Wrapper) and tensor.token is layer.token


def value_in(token: Token, leaf: T) -> T | Tensor:
    """Take one layer's wrapper off a tensor, if it has one."""
    return leaf.value if isinstance(leaf, Wrapper) and leaf.token is token else leaf


def unwrap(layer: Interpreter, tensor: Tensor) -> Tensor:
    """The `unwrap` handler of a layer whose wrappers hold nothing but their value."""
    return value_in(layer.token, tensor)


def unwrapped_result(unwrap: Callable[[Tensor], T], tensor: Tensor) -> T:
    """From user code, have `unwrap` take the top layer off a result, which keeps its subclass."""
    value, look = unwrap(tensor), look_of(tensor)
    if look is None or (layer := top()) is None:
        return value
    return run_on(layer.below, lambda: with_look(look, value))


def innermost(tensor: Tensor) -> Tensor:
    """Strip every wrapper."""
    while isinstance(tensor, Wrapper):
        tensor = tensor.value
    return tensor


def levels_of(tensor: Tensor, opens: Callable[[Wrapper], bool]) -> Iterator[Tensor]:
    """Yield a tensor, its value, and so on down, for as long as `opens` holds of the wrapper."""
    yield tensor
    while isinstance(tensor, Wrapper) and opens(tensor):
        yield (tensor := tensor.value)


def memory_of(tensor: Tensor) -> int:
    """Return a number that two tensors share exactly when a write to one may reach the other.

    It changes when a vmap promotes the tensor, so compare only numbers that were taken together.
    """
    if (stand_in := notes_of(tensor).stand_in) is not None and stand_in.token.seats:
        tensor = stand_in
    if isinstance(tensor, Wrapper):
        return tensor.memory_id()
    with private.no_torch_function():
        return private.storage_id(tensor)


def room_of(tensor: Tensor) -> int:
    """Count the elements that a tensor can be resized to without new memory."""
    if isinstance(tensor, Wrapper):
        return tensor.room()
    with private.no_torch_function():
        return private.storage_beneath(tensor).nbytes() // tensor.itemsize - int(
            tensor.storage_offset()
        )


def storage_of(tensor: Tensor) -> object | None:
    """Return the storage of the plain tensor beneath all wrappers, unless that is sparse."""
    with private.no_torch_function():
        plain = innermost(tensor)
        is_dense = private.has_storage(plain) or private.is_functorch_wrapper(plain)
        return private.storage_beneath(plain) if is_dense else None


def whole_storage(tensor: Tensor) -> Tensor:
    """From user code, view all of a tensor's memory as a vector."""
    return tensor.as_strided([int(tensor.storage_offset()) + room_of(tensor)], [1], 0)


def watch_writes(operands: Args) -> Callable[[], list[Tensor]]:
    """Return a function that lists the operands which have been written since this call."""

    def state(tensor: Tensor) -> tuple[Tensor, int]:
        with private.no_torch_function():
            plain = innermost(tensor)  # Under functionalize, a write replaces it.
            return plain, private.version_of(plain)

    def is_written(tensor: Tensor, plain: Tensor, version: int) -> bool:
        now = state(tensor)
        return now[0] is not plain or now[1] != version

    before = [(x, *state(x)) for x in tensors_in(operands)]
    return lambda: [entry[0] for entry in before if is_written(*entry)]


def is_recorded(tensor: Tensor) -> bool:
    """Whether a tensor requires grad in any layer's graph."""
    with private.no_torch_function():
        while isinstance(tensor, Wrapper) and not tensor.requires_grad:
            tensor = tensor.value
        return tensor.requires_grad


def without_dead_wrappers(tensor: Tensor) -> Tensor:
    """Strip the wrappers of layers that have left, and give a placeholder of `jit` its value.

    No layer takes a ragged tensor, so its lanes diverge.
    """
    if type(tensor) is Ragged:
        tensor = tensor.dense()
    if type(tensor) is Placeholder:
        tensor = real_tensor(tensor)
    if type(tensor) is Entries:
        tensor = tensor.build()
    look = None
    while isinstance(tensor, Wrapper) and tensor.outlives_layer and not tensor.token.seats:
        if look is None and isinstance(type(tensor), Mimic):
            look = look_of(tensor)
        tensor = tensor.value
    return tensor if look is None else with_look(look, tensor)


def copy_of(tensor: Tensor) -> Tensor:
    """Give what `copy.copy` gives: a new leaf with the same memory and attributes."""
    leaf = tensor.detach().requires_grad_(tensor.requires_grad)
    set_attributes(leaf, attributes_of(tensor))
    return leaf


def data_of(tensor: Tensor) -> Tensor:
    """Give what `.data` gives: a detached alias, whose writes no level's autograd counts."""
    detached = tensor.detach()
    with private.no_torch_function():
        old, new = (levels_of(x, lambda each: each.writes_value) for x in (tensor, detached))
        sources = set(map(id, old))
        levels = [level for level in new if id(level) not in sources]
        # Inside a backward a layer may ignore `detach`, and give a view. See NOTE [Cuts].
        if all(private.base_of(level) is None for level in levels):
            for level in levels:
                twin = level.shallow_copy() if isinstance(level, Wrapper) else None
                private.give_own_version(level, twin)
                if twin is None and level.layout is _STRIDED and private.has_storage(level):
                    UNCOUNTED.add(level.untyped_storage())
    return detached


def raw_read(name: str, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Call one of `RAW_READS`."""
    makes_array = name in ("numpy", "__array__", "__dlpack__") and not kwargs.get("force")
    if makes_array and _is_being_differentiated(tensor):
        if (layer := top()) is not None and layer.handlers.before_read is not None:
            layer.handlers.before_read(tensor)  # `attempt` may rerun on plain tensors.
        raise TransformError(
            f"{name} cannot read a tensor that requires grad.",
            "What is computed from the array would have no derivative.",
            "Call tensor.detach() first if it is meant as a constant, or give the derivative in a "
            "torch.autograd.Function.",
        )
    return read(tensor, name, lambda plain: getattr(plain, name)(*args, **kwargs))


def _is_being_differentiated(tensor: Tensor) -> bool:
    if top() is None or not torch.is_grad_enabled() or private.in_backward():
        return False
    tensor = without_dead_wrappers(tensor)
    with private.with_torch_function():
        return is_recorded(tensor) or tensor.requires_grad


def read(tensor: Tensor, what: str, reader: Callable[[Tensor], T]) -> T:
    """Call `reader`, outside all layers, on the plain tensor that `tensor` stands for."""
    tensor = without_dead_wrappers(tensor)
    layer = top()
    if layer is not None:
        has_no_address = isinstance(tensor, Wrapper) and not tensor.outlives_layer
        if what == "data_ptr" and has_no_address and owns(layer, tensor):
            raise DivergenceError(
                f"{layer.name} cannot give this tensor's data_ptr.",
                "It stands for many tensors, or for one yet to be computed, so it has no address.",
                "Call the native code from an autograd.Function or a custom op, which get plain "
                "tensors.",
            )
        handlers = layer.handlers
        if handlers.before_read is not None:
            handlers.before_read(tensor)
        value = run_on(layer.below, lambda: layer.unwrap_for_read(tensor))
        if what in LENDING_READS and handlers.lend is not None:
            value = handlers.lend(layer, tensor, value, what)
        return run_on(layer.below, lambda: read(value, what, reader))
    if isinstance(tensor, Wrapper):
        raise escape_error(what, tensor)
    return reader(tensor)


def formatted(tensor: Tensor, spec: str) -> str:
    """Format a 0-d tensor as its number, as PyTorch does, and any other as its repr."""
    if tensor.ndim or tensor.is_meta:
        return format(repr(tensor), spec)
    try:
        return format(tensor.detach().item(), spec)
    except DivergenceError as error:
        if not is_called_by_user():  # Torch formats a tensor only for an error message.
            return repr(tensor)
        # The text may become a key or a file name, so it cannot stand for several values.
        error.args = (f'{error} To print all the examples, write f"{{x!r}}" or print(x).',)
        raise


def escape_error(op: object, tensor: Wrapper) -> EscapedTensorError:
    name = tensor.token.name
    if tensor.token.seats:
        return EscapedTensorError(
            f"{op} cannot use this tensor here.",
            f"It belongs to a {name} that is running, but not around this code: "
            "it was handed to another thread, to code that runs outside the transform, or to the "
            "constructor of a subclass with a __torch_dispatch__.",
            "Do the work in the transform's own thread, and pass the tensor or the subclass as an "
            "argument.",
        )
    return EscapedTensorError(
        f"{op} cannot use this tensor.",
        f"It escaped from a {name} that has ended, and has no single value outside it.",
        "Return it from the transformed function instead of storing it.",
    )


def refuse_promoted(func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
    raise EscapedTensorError(
        f"{getattr(func, '__name__', func)} cannot use this tensor.",
        "It was made inside a vmap that has ended, and each example wrote its own values into it.",
        "Return it from the mapped function instead of storing it.",
    )


def _last_value(op: object, tensor: Wrapper) -> Tensor:
    if tensor.token.seats or not tensor.outlives_layer:
        raise escape_error(op, tensor)
    return tensor.value


def _call_on_values(func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
    args, kwargs = map_tensors(without_dead_wrappers, (args, kwargs or {}))
    return func(*args, **(kwargs or {}))


def _refuse_raw_reads(func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
    """Refuse raw reads and writes of an escaped tensor. `__torch_dispatch__` refuses its ops."""
    if getattr(func, "__name__", None) in RAW_READS + RAW_WRITES:
        raise escape_error(func.__name__, next(leaves_in(Wrapper, (args, kwargs))))
    return DISABLED_TORCH_FUNCTION(func, types, args, kwargs or {})
