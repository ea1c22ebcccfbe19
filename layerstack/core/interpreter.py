"""One layer of the stack: a tag, a level, metadata, and the handlers that its tag picks."""

from __future__ import annotations

import copy
import enum
import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeVar

from torch import Tensor

from layerstack import private
from layerstack.core import keys
from layerstack.core.keys import SavedKeys
from layerstack.core.mode_stack import swap_mode
from layerstack.core.ops import Args, Kwargs, Op, op_of
from layerstack.errors import TransformError
from layerstack.private import DispatchKeySet, OpOverload

if TYPE_CHECKING:
    from layerstack.interpreters.ties import Ties

T = TypeVar("T")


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
    # How many transforms of torch.func were running then, if any.
    functorch_level: int | None = None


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


@dataclass(frozen=True, slots=True, kw_only=True)
class Traits:
    """What other code may ask about a layer. Nothing outside a layer tests its tag."""

    # Its tensors hold many examples, and its state is a `VmapState`.
    has_lanes: bool = False
    # Torch's autograd records on its wrappers, and its state is an `AutogradState`.
    has_graph: bool = False
    # It takes derivatives in reverse mode, or in forward mode.
    reverse_mode: bool = False
    forward_mode: bool = False
    # It differentiates through `detach` and `no_grad`. See NOTE [Cuts].
    ignores_cuts: bool = False
    # Only the transpose of its backward pass will be used, as in `linearize`.
    is_transposed: bool = False
    # It turns writes into new values, and its state is a `FunctionalizeState`.
    defers_writes: bool = False
    # It must see each op of the program, and its wrappers may carry what autograd would drop.
    follows_ops: bool = False
    # It must get each Function as a call, since the ops of `forward` are not enough.
    needs_calls: bool = False
    # It records ops to run them again, and so cannot follow a read of a tensor's memory.
    traces: bool = False
    # It changes no layout, and can be seated again to recompute a checkpointed region.
    repeatable: bool = False

    @property
    def differentiates(self) -> bool:
        return self.reverse_mode or self.forward_mode

    @property
    def uses_forward_ad(self) -> bool:
        """Whether its tangents are those of `torch.autograd.forward_ad`."""
        return self.has_graph and self.forward_mode


@dataclass(frozen=True, slots=True, kw_only=True)
class Handlers:
    """The whole contract of a layer. `layerstack.layers` has the row of each tag."""

    # Ops. These two are called with no layer's mode active.
    process: OpHandler
    send_to_next: OpHandler

    # Wrapping. The two unwrap handlers run as user code on the layer below; `Wrapper.like` wraps.
    # What a tensor is to the layer below.
    unwrap: Callable[[Interpreter, Tensor], Tensor]
    # The same when Python reads the tensor's memory, if that needs more.
    unwrap_for_read: Callable[[Interpreter, Tensor], Tensor] | None = None
    # Called from user code, just before Python reads a tensor's memory.
    before_read: Callable[[Tensor], None] | None = None
    # Called from user code for a read that keeps the memory, as NumPy's. It gets the tensor, its
    # unwrapped value and the method's name, and returns what the layer below is to lend.
    lend: Callable[[Interpreter, Tensor, Tensor, str], Tensor] | None = None

    # Functions and control flow, called as user code with the layer on top.
    # See NOTE [A call goes down the stack].
    process_call: Callable[[Interpreter, Any, Args], Any]
    # See NOTE [A construct goes down the stack].
    process_construct: Callable[[Interpreter, Any, Args], Any]
    # Runs an op from `torch.library` as a Function, or returns NotImplemented. Called as `process`.
    process_custom_op: OpHandler | None = None
    # Another way to make a Python-level call whose lanes disagreed, or NotImplemented.
    retry_diverged: Callable[[Any, Args, Kwargs], Any] | None = None

    # Recording. Whether the layer is writing the program down, and how to tell it that it cannot.
    is_recording: Callable[[Interpreter], bool] = lambda layer: False
    stop_recording: Callable[[Interpreter, str], None] = lambda layer, reason: None

    traits: Traits = Traits()
    # The dispatch keys that `process` may switch back on.
    own_keys: DispatchKeySet = field(default_factory=lambda: keys.NONE)
    # Makes what the layer remembers between ops.
    new_state: Callable[[], Any] = lambda: None
    # Set once `process` also keeps tied copies up to date. See NOTE [Ties].
    ties: Ties | None = None
    # Set in handlers that report to a watcher: the same ones, without the reports.
    unwatched: Handlers | None = None


HANDLERS: dict[TransformType, Handlers] = {}


@private.uncompiled
def install() -> None:
    """Get ready for a transform. Until the first one, nothing in torch is changed."""
    private.check_torch()
    _layers().install()


@functools.cache
def _layers() -> Any:
    # The one upward import. It takes in most of the package, too much for `import layerstack`.
    return importlib.import_module("layerstack.layers")


def handlers_for(key: TransformType, **changes: Any) -> Handlers:
    """Return the row of a tag, with some handlers replaced."""
    if key not in HANDLERS:
        install()
    return replace(HANDLERS[key], **changes) if changes else HANDLERS[key]


class Token:
    """The identity of a layer, which outlasts any one seating. Its tensors refer to it."""

    __slots__ = ("name", "seats", "state")

    def __init__(self, name: str, state: Any = None) -> None:
        # Only the layer itself reads `state`. It offers others a typed function, like `vmap_state`.
        self.name, self.state = name, state
        self.seats: set[Interpreter] = set()


class WrapperBase(Tensor):
    """As much of `Wrapper` as the modules that it is built on need to know."""

    __slots__ = ("token", "value")
    token: Token
    value: Tensor

    def shallow_copy(self) -> Tensor:
        raise NotImplementedError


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
    def _of(key: TransformType, meta: Meta, **changes: Any) -> Interpreter:
        handlers = handlers_for(key, **changes)
        name = meta.name if isinstance(meta, CustomInterpreterMeta) else key.value
        return Interpreter(key, meta, Token(name, handlers.new_state()), handlers)

    @staticmethod
    def torch(tracer: object | None = None) -> Interpreter:
        meta = TorchInterpreterMeta(tracer, private.functorch_level())
        return Interpreter._of(TransformType.TORCH, meta)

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
    def custom(meta: CustomInterpreterMeta, **handlers: Any) -> Interpreter:
        """Make a layer that has these handlers, and passes on whatever they leave out."""
        return Interpreter._of(TransformType.CUSTOM, meta, **handlers)

    @property
    def name(self) -> str:
        return self.token.name

    @property
    def traits(self) -> Traits:
        return self.handlers.traits

    @property
    def own_handlers(self) -> Handlers:
        """The handlers without a watcher's reports, which belong to one seating."""
        return self.handlers.unwatched or self.handlers

    @property
    def records(self) -> bool:
        """False for a Grad layer in its own backward pass."""
        return not isinstance(self.meta, GradInterpreterMeta) or self.meta.records

    @property
    def outer_grad_modes(self) -> tuple[bool, bool]:
        """Whether the layers below may use reverse and forward AD: not if it was off outside."""
        match meta := self.meta:
            case JvpInterpreterMeta():
                return meta.prev_grad_mode, meta.prev_fwd_grad_mode
            case GradInterpreterMeta() | CustomInterpreterMeta():
                return meta.prev_grad_mode, True
        return True, True

    def unwrap_for_read(self, tensor: Tensor) -> Tensor:
        """As code under the layer below, give the tensor whose memory Python is to read."""
        return (self.handlers.unwrap_for_read or self.handlers.unwrap)(self, tensor)

    def process(self, op: OpOverload, args: Args, kwargs: Kwargs | None = None) -> Any:
        """Interpret one op at this level and all those below."""
        return self.run_as_handler(self.handlers.process, self, op_of(op), args, kwargs or {})

    def send_to_next(self, op: OpOverload, args: Args, kwargs: Kwargs | None = None) -> Any:
        """Unwrap the arguments, have the layer below process the op, and wrap its results."""
        return self.run_as_handler(self.handlers.send_to_next, self, op_of(op), args, kwargs or {})

    def run_as_handler(self, fn: Callable[..., T], /, *args: Any) -> T:
        """From anywhere, run `fn` as handlers run: with no layer's mode active."""
        quiet = self.get_saved_keys().handler
        with private.no_torch_function():
            return swap_mode(None, lambda: quiet, lambda: fn(*args))

    def change_handlers(self, **changes: Any) -> None:
        """Replace some of the layer's own handlers. A watcher goes on hearing it."""
        handlers = replace(self.own_handlers, **changes)
        watch = self.below.watch if self.level else None
        self.handlers = handlers if watch is None else watch(handlers)

    def with_handlers(self, **changes: Any) -> Interpreter:
        """Return the same layer, in the same place, with some handlers replaced."""
        twin = copy.copy(self)
        twin.change_handlers(**changes)
        return twin

    def unseated(self, meta: Meta | None = None) -> Interpreter:
        """Return a copy of the layer that is on no stack, with other metadata if any is given."""
        return Interpreter(self.key, meta or self.meta, self.token, self.handlers)

    def on(self, below: Interpreter) -> Interpreter:
        """Return this layer as it would sit on top of `below`."""
        order = below.order + self.traits.differentiates
        handlers, watch = self.own_handlers, below.watch
        if watch is not None:
            handlers = watch(handlers)
        layer = Interpreter(
            self.key, self.meta, self.token, handlers, below.level + 1, order, watch
        )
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
                f"This {self.name} interpreter cannot be used.",
                "It is not seated: its transform has ended, or has not begun.",
                "Take interpreters from current_stack() while the transform runs.",
            ) from None

    def clear_saved_keys(self) -> None:
        del self.saved_keys
