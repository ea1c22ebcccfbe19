"""One layer of the stack: a tag, a level, metadata, and the handlers that its tag picks."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from layerstack import private
from layerstack.core import keys
from layerstack.core.keys import SavedKeys
from layerstack.core.mode_stack import swap_mode
from layerstack.core.ops import Args, Kwargs, Op, op_of
from layerstack.errors import TransformError
from layerstack.private import DispatchKeySet, OpOverload


class TransformType(enum.Enum):
    """What a layer does. `TORCH` is the floor, which runs the kernel."""

    TORCH = "torch"
    VMAP = "vmap"
    GRAD = "grad"
    JVP = "jvp"
    FUNCTIONALIZE = "functionalize"
    CUSTOM = "custom"


class RandomnessType(enum.Enum):
    """Whether the lanes of a vmap may draw random numbers, and if they share them."""

    ERROR = "error"
    SAME = "same"
    DIFFERENT = "different"


@dataclass(frozen=True, slots=True)
class TorchInterpreterMeta:
    # The `make_fx` that was running when the stack began, and so may see its ops.
    tracer: object | None


@dataclass(frozen=True, slots=True)
class VmapInterpreterMeta:
    batch_size: int
    randomness: RandomnessType


@dataclass(frozen=True, slots=True)
class GradInterpreterMeta:
    prev_grad_mode: bool
    prev_inference_mode: bool = False
    # False in the layer's own backward pass, which only the layers below can differentiate.
    records: bool = True


@dataclass(frozen=True, slots=True)
class JvpInterpreterMeta:
    prev_fwd_grad_mode: bool
    prev_inference_mode: bool = False
    prev_grad_mode: bool = True


@dataclass(frozen=True, slots=True)
class FunctionalizeInterpreterMeta:
    add_back_views: bool


@dataclass(frozen=True, slots=True)
class CustomInterpreterMeta:
    name: str
    # Whether the layer takes derivatives, so that those above must keep theirs differentiable.
    differentiates: bool = False
    # Whether it records ops to run them again, and so cannot follow a read of a tensor's memory.
    traces: bool = False
    # False if grad mode was off outside, and the layer has switched it on for its own sake.
    prev_grad_mode: bool = True


Meta = (
    TorchInterpreterMeta
    | VmapInterpreterMeta
    | GradInterpreterMeta
    | JvpInterpreterMeta
    | FunctionalizeInterpreterMeta
    | CustomInterpreterMeta
)
OpHandler = Callable[["Interpreter", Op, Args, Kwargs], Any]


@dataclass(frozen=True, slots=True)
class Handlers:
    """What one kind of layer does. The first two are called with no layer's mode active."""

    process: OpHandler
    send_to_next: OpHandler
    # Gives the tensor that the layer below should read when Python reads this one's memory.
    # It runs as code under the layer below.
    reveal: Callable[[Interpreter, Tensor], Tensor]
    # Called from user code when Python keeps the memory that it reads, as NumPy does. It gets the
    # tensor, what `reveal` gave and the method's name, and returns what the layer below is to lend.
    lend: Callable[[Interpreter, Tensor, Tensor, str], Tensor] = field(
        default=lambda layer, tensor, value, method: value, kw_only=True
    )
    # The dispatch keys that `process` may switch back on.
    own_keys: DispatchKeySet = field(default_factory=lambda: keys.NONE)
    # Makes what the layer remembers between ops.
    new_state: Callable[[], Any] = lambda: None
    # Set in handlers that report to a watcher: the same ones, without the reports.
    unwatched: Handlers | None = None
    # Hears of each tensor whose memory Python reads. `reveal` also serves code that only unwraps.
    before_read: Callable[[Tensor], None] | None = None


HANDLERS: dict[TransformType, Handlers] = {}


class Token:
    """The identity of a layer, which outlasts any one seating. Its tensors refer to it."""

    __slots__ = ("key", "seats", "state")

    def __init__(self, key: TransformType, state: Any) -> None:
        self.key, self.state = key, state
        self.seats: set[Interpreter] = set()


@dataclass(slots=True, eq=False)
class Interpreter:
    """A layer. The factories make an unseated one; each seating is a copy with the same token."""

    key: TransformType
    meta: Meta
    token: Token = field(repr=False)
    handlers: Handlers = field(repr=False)
    level: int = 0
    # The floor has nothing below it; every seated layer has.
    below: Interpreter = field(init=False, repr=False)
    # How many layers, from this one down, take derivatives.
    order: int = field(default=0, repr=False)
    # Makes the handlers of each layer that is seated above this one report what they do.
    watch: Callable[[Handlers], Handlers] | None = field(default=None, repr=False)
    saved_keys: SavedKeys = field(init=False, repr=False)

    @staticmethod
    def _of(key: TransformType, meta: Meta, handlers: Handlers | None = None) -> Interpreter:
        handlers = handlers or HANDLERS[key]
        return Interpreter(key, meta, Token(key, handlers.new_state()), handlers)

    @staticmethod
    def torch(tracer: object | None = None) -> Interpreter:
        return Interpreter._of(TransformType.TORCH, TorchInterpreterMeta(tracer))

    @staticmethod
    def vmap(batch_size: int, randomness: RandomnessType | str = "error") -> Interpreter:
        meta = VmapInterpreterMeta(batch_size, RandomnessType(randomness))
        return Interpreter._of(TransformType.VMAP, meta)

    @staticmethod
    def grad(prev_grad_mode: bool, prev_inference_mode: bool = False) -> Interpreter:
        meta = GradInterpreterMeta(prev_grad_mode, prev_inference_mode)
        return Interpreter._of(TransformType.GRAD, meta)

    @staticmethod
    def jvp(
        prev_fwd_grad_mode: bool, prev_inference_mode: bool = False, prev_grad_mode: bool = True
    ) -> Interpreter:
        meta = JvpInterpreterMeta(prev_fwd_grad_mode, prev_inference_mode, prev_grad_mode)
        return Interpreter._of(TransformType.JVP, meta)

    @staticmethod
    def functionalize(add_back_views: bool) -> Interpreter:
        meta = FunctionalizeInterpreterMeta(add_back_views)
        return Interpreter._of(TransformType.FUNCTIONALIZE, meta)

    @staticmethod
    def custom(meta: CustomInterpreterMeta, handlers: Handlers) -> Interpreter:
        return Interpreter._of(TransformType.CUSTOM, meta, handlers)

    def process(self, op: OpOverload, args: Args, kwargs: Kwargs | None = None) -> Any:
        """Interpret one op at this level and all those below."""
        return self._as_handler(self.handlers.process, op, args, kwargs)

    def send_to_next(self, op: OpOverload, args: Args, kwargs: Kwargs | None = None) -> Any:
        """Unwrap the arguments, have the layer below process the op, and wrap its results."""
        return self._as_handler(self.handlers.send_to_next, op, args, kwargs)

    def _as_handler(self, handler: OpHandler, op: OpOverload, args: Args, kwargs: Any) -> Any:
        """Handlers run with no layer's mode active, but user code may call these methods too."""
        facts, quiet = op_of(op), self.get_saved_keys().handler
        with private.no_torch_function():
            return swap_mode(None, lambda: quiet, lambda: handler(self, facts, args, kwargs or {}))

    def with_meta(self, meta: Meta) -> Interpreter:
        """Return the same layer, unseated, with other metadata."""
        return Interpreter(self.key, meta, self.token, self.handlers)

    def on(self, below: Interpreter) -> Interpreter:
        """Return this layer as it would sit on top of `below`."""
        meta = self.meta
        differentiates = self.key in (TransformType.GRAD, TransformType.JVP) or (
            isinstance(meta, CustomInterpreterMeta) and meta.differentiates
        )
        order = below.order + differentiates
        handlers, watch = self.handlers.unwatched or self.handlers, below.watch
        if watch is not None:
            handlers = watch(handlers)
        layer = Interpreter(self.key, meta, self.token, handlers, below.level + 1, order, watch)
        layer.below = below
        layer.save_keys(below.get_saved_keys().owning(self.handlers.own_keys))
        return layer

    def save_keys(self, saved: SavedKeys) -> None:
        self.saved_keys = saved

    def get_saved_keys(self) -> SavedKeys:
        try:
            return self.saved_keys
        except AttributeError:
            raise TransformError(
                f"This {self.key.value} interpreter cannot be used.",
                "It is not seated: its transform has ended, or has not begun.",
                "Take interpreters from current_stack() while the transform runs.",
            ) from None

    def clear_saved_keys(self) -> None:
        del self.saved_keys
