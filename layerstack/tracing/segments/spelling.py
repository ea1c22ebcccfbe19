"""Spelling requests and replies as *codes*, which can be hashed, and built into values again.

A code holds no tensor and no object of the user's. It is one of:

- a string, which names a tensor or a closure: "i3" came from outside, and a step made "t5";
- an int, None, a dtype or another constant that equals only itself;
- a tuple whose first item, a class or one of the tags below, says what the rest means.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn

from layerstack import private
from layerstack.core.placeholder import Placeholder, real_tensor
from layerstack.core.ragged import Ragged
from layerstack.core.requests import NO_OPTIONS, Closure
from layerstack.core.sameness import is_array
from layerstack.core.wrapper import without_dead_wrappers
from layerstack.graphs.tensors import is_followed
from layerstack.interpreters.autodiff.dual_level import floor_has_tangents
from layerstack.transforms import trees

Code = Any
Speller = Callable[[Any], Code]
# A tensor from outside, met for the first time: its name, then all that is known but its values.
INPUT = "input"
# A number that is left out of the key: its position in the request, and its class.
NUMBER = "number"
# What a transform only hands on: its position, then its class or the code of its contents.
OBJECT, CONTAINER = "object", "container"
# A container of any other class: its kind, its context, and its children.
TREE = "tree"

NO_KWARGS = dict, ()
_CONSTANTS = frozenset(
    (int, type, type(None), type(...), torch.dtype, torch.device, torch.layout, torch.memory_format)
)
_ONLY_STRINGS = {str}
_PLAIN_TENSORS = frozenset((Tensor, nn.Parameter))
# The dispatch keys of plain tensors, each with whether such a tensor counts its writes.
_DENSE: dict[int, bool] = {}


# A string that is made once knows its hash, and is compared by its address.
_input_name = functools.cache("i{}".format)


class Break(Exception):
    """A request cannot be replayed. The message says why, as a clause."""


class Names:
    """Spells the requests of one segment, and gathers the tensors that come from outside."""

    def __init__(self) -> None:
        # By the id of each tensor and closure that the segment knows.
        self.ids: dict[int, str] = {}
        self.inputs: dict[str, Tensor] = {}
        # How often each input had been written when it was met.
        self._versions: dict[str, int] = {}
        # Making a tangent is a break, so one can only date from before the segment.
        self._may_have_tangents = private.dual_level() >= 0
        # The numbers that were left out of the latest key.
        self.numbers: list[Any] = []

    def spell(self, x: Any) -> Code:
        """Spell a value that the library may act on."""
        name = self.ids.get(id(x))
        if name is not None:
            return name
        kind = type(x)
        if kind in _CONSTANTS:
            return x
        if kind in _PLAIN_TENSORS:
            with private.no_torch_function():
                return self._add_input(x)
        if kind is tuple or kind is list:
            if x is NO_OPTIONS:
                return tuple, (tuple,), NO_KWARGS
            codes = [*map(self.ids.get, map(id, x))]  # Often a list of known tensors.
            return kind, *(codes if all(codes) else map(self.spell, x))
        if kind is dict and not x:
            return NO_KWARGS
        if kind is slice:
            return kind, self.spell(x.start), self.spell(x.stop), self.spell(x.step)
        if isinstance(x, Tensor):
            return (kind, self.spell(x.parts)) if type(x) is Ragged else self._spell_subclass(x)
        code = spell_constant(x) or spell_container(x, self.spell)
        if code is None:
            raise Break(f"it passes a {kind.__name__} to torch or to a transform")
        return code

    def leave_out(self, x: Any) -> Code:
        """Spell an operand, leaving out its value if it is a number."""
        # Equal floats must be the same, which 0.0 and -0.0 are not.
        if type(x) is int or (isinstance(x, float) and x != 0.0):
            self.numbers.append(x)
            return NUMBER, len(self.numbers) - 1, int if type(x) is int else float
        return self.spell(x)

    def _spell_subclass(self, x: Tensor) -> Code:
        real = real_tensor(x) if type(x) is Placeholder else without_dead_wrappers(x)
        if real is x:
            raise Break(f"it uses a {type(x).__name__}")
        return self.spell(real)

    def _add_input(self, x: Tensor) -> Code:
        # The keys tell sparse tensors, inference tensors, conjugate views and the like apart.
        keys = private.dispatch_keys(x).raw_repr()
        if keys not in _DENSE:
            if not is_followed(x):
                raise Break("it uses a block-sparse or a nested tensor, or one of torch.func's")
            _DENSE[keys] = not x.is_inference()
        if self._may_have_tangents and floor_has_tangents(x):
            raise Break("it uses a tensor with a tangent of torch.autograd.forward_ad")
        name = self.ids[id(x)] = _input_name(len(self.inputs))
        self.inputs[name] = x
        if _DENSE[keys]:
            self._versions[name] = private.count_writes(x)
        history = x.requires_grad and 1 + x.is_leaf
        if x.layout is not torch.strided:
            return INPUT, name, x.shape, (), x.dtype, x.device, history, keys, x.layout
        is_lent = not x.untyped_storage().resizable()
        return INPUT, name, x.shape, x.stride(), x.dtype, x.device, history, keys, is_lent

    def copy(self, input_count: int) -> Names:
        """Return names that know only the first inputs."""
        names = Names()
        names.inputs = dict(list(self.inputs.items())[:input_count])
        names.ids = {id(x): name for name, x in names.inputs.items()}
        names._versions = {name: n for name, n in self._versions.items() if name in names.inputs}
        names._may_have_tangents = self._may_have_tangents
        return names

    def has_any_input_grad(self) -> bool:
        with private.no_torch_function():
            holders = (x for x in self.inputs.values() if x.is_leaf or x.retains_grad)
            return any(x.grad is not None for x in holders)

    def is_any_input_written(self) -> bool:
        with private.no_torch_function():
            now = map(private.count_writes, map(self.inputs.__getitem__, self._versions))
            return [*now] != [*self._versions.values()]


# What follows the name in the code of an input.
INPUT_FIELDS = "shape", "strides", "dtype", "device", "requires_grad", "kind", "owner of the memory"


class Passengers:
    """The user's own objects in one call of a transform. Each comes back as the very object."""

    names: Names

    def __init__(self) -> None:
        self.objects: list[Any] = []
        self.positions: dict[int, int] = {}

    def spell(self, x: Any, by_value: bool = False) -> Code:
        """With `by_value`, numbers and strings are part of the code, as chunks compare them."""
        name = self.names.ids.get(id(x))
        if name is not None:
            return name
        if x is None or isinstance(x, Tensor):
            return self.names.spell(x)
        if by_value and (code := x if type(x) in _CONSTANTS else spell_constant(x)) is not None:
            return code
        position = self.positions.setdefault(id(x), len(self.objects))
        if position == len(self.objects):
            self.objects.append(x)
        contents = spell_container(x, self.spell_result if by_value else self.spell)
        return (OBJECT, position, type(x)) if contents is None else (CONTAINER, position, contents)

    def spell_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Code:
        """These two containers are the library's, and need not come back."""
        named = (dict, tuple(kwargs), *map(self.spell, kwargs.values())) if kwargs else NO_KWARGS
        return tuple, (tuple, *map(self.spell, args)), named

    def spell_result(self, x: Any) -> Code:
        return self.spell(x, True)

    def in_results(self) -> dict[int, int]:
        """Leave out the constants. One in a result may be the same object by chance."""
        constants = {
            i for i, x in enumerate(self.objects) if type(x) in _CONSTANTS or spell_constant(x)
        }
        return {key: i for key, i in self.positions.items() if i not in constants}


def spell_constant(x: Any) -> Code:
    """Return None for anything else. Numbers go by their spelling, so -0.0 is not 0.0."""
    kind = type(x)
    if kind is bool or kind is str or kind is torch.Size or kind is torch.Generator:
        return kind, x
    if isinstance(x, enum.Enum | type | CodeType):
        return type, x, kind  # Members of two `IntEnum`s may be equal.
    if kind is float or (isinstance(x, float) and is_array(x)):
        return float, float.__repr__(x), kind
    return (complex, repr(x), kind) if kind is complex else None


def spell_container(x: Any, spell: Speller) -> Code:
    """Return None if `x` is a leaf to the transforms."""
    kind = type(x)
    if kind is tuple or kind is list:
        return kind, *map(spell, x)
    if kind is dict and (not x or set(map(type, x)) == _ONLY_STRINGS):
        return kind, tuple(x), *map(spell, x.values())
    opened = trees.open_container(x)
    if opened is None:
        return None
    kind, context, children = opened
    if kind is trees.Record:  # Its settings are the user's objects, and so count as children.
        names = *context.names, *(name for name, _ in context.settings)
        count, settings = len(context.names), [value for _, value in context.settings]
        children = [*children[:count], *settings, *children[count:]]
        context = context.cls, names, (), context.mirrors
    return TREE, kind, Names().spell(context), *map(spell, children)


def spell_reply(x: Any, name_of: Callable[[Any], str], positions: dict[int, int]) -> Code:
    """`name_of` names each tensor and closure, and `positions` has the ids of the passengers."""
    if type(x) is Ragged:
        return Ragged, spell_reply(x.parts, name_of, {})
    if isinstance(x, Tensor | Closure):
        return name_of(x)
    if id(x) in positions:
        return OBJECT, positions[id(x)], None
    if type(x) in _CONSTANTS:
        return x
    code = spell_constant(x) or spell_container(x, lambda y: spell_reply(y, name_of, positions))
    if code is None:
        raise Break(f"it gets a {type(x).__name__} from torch")
    return code


def build(code: Code, values: Any, resolve: Any) -> Any:
    """Make the value that a code spells.

    `values[name]` is a tensor or a closure, and `resolve(code)` a number or a passenger.
    """
    if type(code) is str:
        return values[code]
    if type(code) is not tuple:
        return code
    tag = code[0]
    if tag is tuple or tag is list or tag is slice:
        items = [values[c] if type(c) is str else build(c, values, resolve) for c in code[1:]]
        return items if tag is list else tuple(items) if tag is tuple else slice(*items)
    if tag is dict:
        if len(code) == 2:
            return {}
        items = [values[c] if type(c) is str else build(c, values, resolve) for c in code[2:]]
        return dict(zip(code[1], items, strict=True))
    if tag is INPUT:
        return values[code[1]]
    if tag is Ragged:
        return Ragged(*build(code[1], values, resolve))
    if tag is TREE:
        context, *children = (build(c, values, resolve) for c in code[2:])
        context = trees.Record(*context) if code[1] is trees.Record else context
        return trees.close_container(code[1], context, children)
    if type(tag) is str:
        return resolve(code)
    return code[2](code[1]) if tag is float or tag is complex else code[1]


# Where the parts begin, in each kind of code that has any.
FIRST_PART = {tuple: 1, list: 1, slice: 1, Ragged: 1, dict: 2, CONTAINER: 2, TREE: 2}


def tensor_codes(code: Code) -> Iterator[Code]:
    """Yield the names in a code, and the codes of the inputs that it brings in."""
    if type(code) is str or (type(code) is tuple and code and code[0] is INPUT):
        yield code
    elif type(code) is tuple and code:
        for part in code[FIRST_PART.get(code[0], len(code)) :]:
            yield from tensor_codes(part)


def names_in(key: Code) -> list[str]:
    """List the tensors and closures that a request refers to."""
    return [c if type(c) is str else c[1] for c in tensor_codes((tuple, *key[2:]))]


def inputs_in(key: Code) -> dict[str, Code]:
    """Give the shape and strides of each input that a request brings in."""
    return {c[1]: c[2:4] for c in tensor_codes((tuple, *key[2:])) if type(c) is tuple}
