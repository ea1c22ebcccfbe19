"""The base of the tensors that layers hand to user code.

A wrapper has the shape, strides and dtype that the user should see, but no memory. Sharing the
value's memory would turn each raw read into a wrong answer; this way `read` gets to decide.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor
from typing_extensions import Self

from layerstack import private
from layerstack.core.interpreter import Interpreter, Token
from layerstack.core.modes import REWRITES
from layerstack.core.ops import (
    Args,
    Kwargs,
    leaves_in,
    map_leaves,
    map_tensors,
    tensors_in,
)
from layerstack.core.stack import run_on, top
from layerstack.errors import DivergenceError, EscapedTensorError, UnsupportedError, warn
from layerstack.private import (
    DISABLED_TORCH_FUNCTION,
    OpOverload,
    forbid_pointer,
    make_wrapper,
)

T = TypeVar("T")
W = TypeVar("W", bound="Wrapper")
_STRIDED = torch.strided
# Each is told of a wrapper, and of the copy that user code gets in its place with no op.
ON_SHALLOW_COPY: list[Callable[[Tensor, Tensor], None]] = []


class Wrapper(Tensor):
    """A tensor of one layer. `value` is what it stands for in the layer below."""

    __slots__ = ("token", "value")
    token: Token
    value: Tensor
    # Whether, once its layer has left, it can go on as its value.
    outlives_layer: ClassVar[bool] = True
    # The seats of a vmap that has given each lane its own copy of it. See NOTE [Promotion].
    vmap_seats: set[Interpreter] | None = None

    def like(self, value: Tensor) -> Self:
        """Wrap another value of the same shape in the same way."""
        raise NotImplementedError

    def describe(self) -> str:
        """Name the wrapper, for `repr`."""
        return self.token.key.value

    def shallow_copy(self) -> Self:
        return self.like(self.value)

    def become(self, other: Self) -> None:
        """Take over the value and the shape of another wrapper."""
        private.copy_metadata(self, other)
        self.value = other.value

    @property
    def __torch_function__(self) -> Any:
        # Torch looks this up on the instance, so only escaped wrappers pay for a hook.
        if self.vmap_seats is not None and not self.vmap_seats:
            return refuse_promoted
        if self.token.seats:
            return DISABLED_TORCH_FUNCTION
        return _call_on_values if self.outlives_layer else _refuse_raw_reads

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: OpOverload, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        """Check that no live wrapper reaches the floor: only unclaimed ones get here."""
        if func is torch.ops.prim.layout.default:
            return args[0].value.layout
        args, kwargs = map_leaves(Wrapper, lambda t: _last_value(func, t), (args, kwargs or {}))
        return func(*args, **(kwargs or {}))

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"{self.describe()}({self.value!r})"

    def __format__(self, spec: str) -> str:
        return formatted(self, spec)

    @property
    def data(self) -> Tensor:
        # Torch's own takes the path of a shallow copy, which detaches from this level only.
        detached = self.detach()
        if not isinstance(detached, Wrapper) or detached.requires_grad:  # A transposed backward.
            return detached
        alias = detached.shallow_copy()
        vars(alias).update(vars(detached))  # What is noted on a view holds for this one too.
        for note in ON_SHALLOW_COPY:
            note(detached, alias)
        return alias

    @data.setter
    def data(self, other: Tensor) -> None:
        assign = getattr(Tensor, "data").__set__  # noqa: B009
        REWRITES[assign](assign, self, other)

    def set_(self, *args: Any, **kwargs: Any) -> Any:
        return REWRITES[Tensor.set_](Tensor.set_, self, *args, **kwargs)  # No mode sees this call.

    def as_subclass(self, cls: Any) -> Any:
        """Torch calls this on the result of each op that has an operand of a subclass."""
        own = (vars(each) for each in cls.__mro__ if each not in Tensor.__mro__)
        changed = [name for names in own for name in names if _changes_behaviour(cls, name)]
        if changed:
            raise UnsupportedError(
                f"{self.token.key.value} cannot make a {cls.__name__} of this tensor.",
                f"Its tensors have a class of their own, so `{changed[0]}` would be lost.",
                "Use tensor.as_subclass(torch.Tensor) inside, and convert the transform's results.",
            )
        return torch.ops.aten.alias.default(self)

    def __copy__(self) -> Tensor:
        return self.detach().requires_grad_(self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return deep_copy(self, memo)


def _changes_behaviour(cls: type, name: str) -> bool:
    """Whether a subclass's attribute makes it compute otherwise than a plain tensor does."""
    if name in ("__new__", "__init__", "__repr__", "__deepcopy__", "__reduce_ex__"):
        return False
    method = getattr(cls, name, None)
    return hasattr(Tensor, name) and callable(method) and method is not DISABLED_TORCH_FUNCTION


def _is_being_tracked(tensor: Any) -> bool:
    records = torch.is_grad_enabled() and not private.in_backward()
    return records and bool(tensor.token.seats) and is_recorded(tensor)


def _read_method(name: str) -> Callable[..., Any]:
    def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        if name in ("numpy", "__array__") and not kwargs.get("force") and _is_being_tracked(self):
            warn(
                "A tensor that requires grad is read by NumPy, so what is computed from the array "
                "has no derivative. Detach it if that is meant, or use an autograd.Function."
            )
        return read(self, name, lambda plain: getattr(plain, name)(*args, **kwargs))

    return method


# The methods that reach a tensor's memory with no op.
RAW_READS = (
    "tolist",
    "numpy",
    "__array__",
    "data_ptr",
    "untyped_storage",
    "storage",
    "__dlpack__",
    "__reduce_ex__",
)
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
        return new_wrapper(cls, token, value, value.shape, value.stride())
    wrapper: W = make_wrapper(
        cls,
        value.shape if shape is None else shape,
        dtype=value.dtype,
        device=value.device,
        layout=value.layout,
        dispatch_layout=True,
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


def innermost(tensor: Tensor) -> Tensor:
    """Strip every wrapper."""
    while isinstance(tensor, Wrapper):
        tensor = tensor.value
    return tensor


def is_recorded(tensor: Tensor) -> bool:
    """Whether a tensor requires grad in any layer's graph."""
    with private.no_torch_function():
        while isinstance(tensor, Wrapper) and not tensor.requires_grad:
            tensor = tensor.value
        return tensor.requires_grad


def without_dead_wrappers(tensor: Tensor) -> Tensor:
    """Strip the wrappers of layers that have left."""
    while isinstance(tensor, Wrapper) and tensor.outlives_layer and not tensor.token.seats:
        tensor = tensor.value
    return tensor


def read(tensor: Tensor, what: str, reader: Callable[[Tensor], T]) -> T:
    """Call `reader`, outside all layers, on the plain tensor that `tensor` stands for."""
    tensor = without_dead_wrappers(tensor)
    layer = top()
    if layer is not None:
        has_no_address = isinstance(tensor, Wrapper) and not tensor.outlives_layer
        if what == "data_ptr" and has_no_address and owns(layer, tensor):
            raise DivergenceError(
                f"{layer.key.value} cannot give this tensor's data_ptr.",
                "Each example has its own address.",
                "Call the native code from an autograd.Function or a custom op, which get plain "
                "tensors.",
            )
        if layer.handlers.before_read is not None:
            layer.handlers.before_read(tensor)
        reveal = layer.handlers.reveal
        return run_on(layer.below, lambda: read(reveal(layer, tensor), what, reader))
    if isinstance(tensor, Wrapper):
        raise escape_error(what, tensor)
    return reader(tensor)


def formatted(tensor: Tensor, spec: str) -> str:
    """Apply a format spec to a tensor's number. With no spec, or no one number, use its repr."""
    if not spec or tensor.ndim:
        return format(repr(tensor), spec)
    try:
        return format(tensor.item(), spec)
    except DivergenceError:
        return repr(tensor)


def deep_copy(tensor: Tensor, memo: dict[int, Any]) -> Tensor:
    """Copy a tensor as `copy.deepcopy` does, but with ops: the copy is a new leaf."""
    if id(tensor) not in memo:
        memo[id(tensor)] = tensor.detach().clone().requires_grad_(tensor.requires_grad)
    copy: Tensor = memo[id(tensor)]
    return copy


def escape_error(op: object, tensor: Wrapper) -> EscapedTensorError:
    name = tensor.token.key.value
    if tensor.token.seats:
        return EscapedTensorError(
            f"{op} cannot use this tensor here.",
            f"It belongs to a {name} that is running, but not around this code: "
            "it was handed to another thread, or to code that runs outside the transform.",
            "Do the work in the transform's own thread, and pass the tensor as an argument.",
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
    """Ops are refused at the floor, and the shape can still be asked for."""
    if getattr(func, "__name__", None) in RAW_READS + RAW_WRITES:
        raise escape_error(func.__name__, next(leaves_in(Wrapper, (args, kwargs))))
    return DISABLED_TORCH_FUNCTION(func, types, args, kwargs or {})
