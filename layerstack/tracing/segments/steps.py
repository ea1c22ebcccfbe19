"""The tree of steps, and the bounds on its size."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Generator, Tensor
from torch.fx import Node

from layerstack import passes, private
from layerstack.core.placeholder import new_placeholder
from layerstack.core.requests import Closure
from layerstack.core.shape_dtype import TensorMeta
from layerstack.errors import SourceLine, user_line
from layerstack.graphs.graph import bodies_of, meta_of
from layerstack.graphs.symbols import Formula
from layerstack.passes.exact import tune_exactly
from layerstack.passes.ordering import peak_bytes
from layerstack.tracing import stats
from layerstack.tracing.executable import MAX_BYTES, Executable, Lowering, size_of
from layerstack.tracing.segments.recording import Cut, Recording
from layerstack.tracing.segments.settings import Expected, Settings, current
from layerstack.tracing.segments.spelling import Code, Names
from layerstack.tracing.segments.state import Switches

MAX_ENDINGS = 256
# For one step: the graphs that may end there, the sets of results of each, and its known breaks.
MAX_VARIANTS = 4
MAX_BREAKS = 64
_STEP_BYTES = 2048
# A size, or a need of memory, up to this many times another counts as no larger.
SLACK = 1.25

# A request: the function, the state from `glance`, and the codes of the arguments.
Key = tuple[Any, ...]
# Stands in a key for the function, where the request is the return from a callback.
RETURN = "return"


class Callback(NamedTuple):
    """The reply that asks for a call of one of the user's functions."""

    # The length of the path to the request that has given the function, and its place there.
    maker: int
    position: int
    arguments: Code
    switches: Switches
    needs_dual_level: bool


class Pattern(NamedTuple):
    """The sizes that a general step takes, and its conditions. See NOTE [General steps]."""

    # Those of the request.
    given: list[Formula]
    before: list[str]
    # Those that its duty finds in the data.
    measured: list[Formula]
    after: list[str]


class Compiled(NamedTuple):
    """A cut that is ready to run, and the names of the values that it takes."""

    executable: Executable
    sources: list[str]
    # What the back end has assumed of symbolic sizes.
    conditions: list[str]
    # The most memory that it takes. It is 0, for unknown, unless it was rehearsed with no symbols.
    peak: int

    @staticmethod
    def of(cut: Cut, differentiable: bool, lower: Lowering) -> Compiled:
        lower = tune_exactly if cut.is_exact else lower
        executable = Executable(graph := cut.graph(), differentiable, lower, cut.is_predicted)
        if cut.symbols:
            return Compiled(executable, cut.sources(), cut.symbols.conditions(), 0)
        return Compiled(executable, cut.sources(), [], peak_bytes(graph) if cut.is_predicted else 0)


class Duty:
    """What a step must compute at once.

    Its outputs are the tensor that is read, or else its draws and then the tensors to measure.
    """

    def __init__(self, cut: Cut, draws: list[str], generators: list[Generator]) -> None:
        self._cut: Cut | Compiled = cut
        self.draws, self.generators = draws, generators

    def compiled(self, lower: Lowering) -> Compiled:
        if isinstance(self._cut, Cut):
            # Only a `cond` or a loop is worth the function's own back end.
            is_long = any(map(bodies_of, self._cut.nodes))
            # Its conditions are among those of its step.
            made = Compiled.of(self._cut, False, lower if is_long else passes.tune_for_replay)
            self._cut = made._replace(conditions=[])
        return self._cut


class Step:
    """A request, the conditions that its key leaves out, and its reply."""

    def __init__(self, parent: Step | None, key: Key, line: SourceLine | None = None) -> None:
        self.parent, self.key, self.line = parent, key, line
        self.length: int = parent.length + 1 if parent else 0
        # Counts only the requests between transforms, and each transform as many.
        self.outer_length: int = parent.outer_length if parent else 0
        # Whether a layer has held writes back so far, as functionalize does.
        self.defers_writes: bool = parent is not None and parent.defers_writes
        self.reply: Code | Callback = None
        # What the reply names for the first time. None stands for a closure.
        self.made: dict[str, TensorMeta | None] = {}
        # Those of them that have no value outside their vmap.
        self.mapped: dict[str, None] = {}
        # How many inputs the segment has, and how many callbacks are running, after it.
        self.input_count = self.depth = 0
        self.warnings: list[Any] = []

        self.switches: Switches
        self.settings: Settings
        # The settings that it may heed, and for a first step those that its graphs run under.
        self.expected: Expected | None = None
        self.for_graphs: Expected
        # The numbers that its key leaves out, with a name for each that is the graph's input.
        self.numbers: list[Any] = []
        # The inputs that it reads, and whose memory NumPy may write.
        self.lent: Sequence[str] = ()
        # Whether it reads `.grad`, which is None for as long as no input has one.
        self.needs_no_grads = False
        self.duty: Duty | None = None
        # What the guards of its duty saw: values, and the sizes that came from data.
        self.outcomes: tuple[str, ...] = ()
        self.measured: tuple[int, ...] = ()
        self.pattern: Pattern | None = None
        # The outline and the sizes of its key, once they have been asked for.
        self.parts: tuple[Key, list[int]] | None = None
        # Whether its reply is what its function makes of the duty's output.
        self.is_read = False
        # False if equal numbers are all that it takes.
        self.has_conditions = False

        self.after: dict[Key, Step] = {}
        # The next step with the same parent and key.
        self.other: Step | None = None
        # The outlines of the requests that end the segment here.
        self.breaks: Collection[Key] = ()
        self.endings: Sequence[Ending] = ()
        # Whether the last call of the transform that begins here could not be replayed.
        self.has_missed = False
        # The placeholders that it answers with, by name and the reverse. They are used again and
        # again, until user code keeps one.
        self.spares: dict[str, Any] | None = None
        self.spare_names: dict[int, str] = {}

    @staticmethod
    def requested(parent: Step, key: Key, names: Names) -> Step:
        """Describe the request that is being made, as a step with no reply."""
        step = Step(parent, key, user_line())
        step.switches, step.settings = Switches.here(), current()
        # They rarely change, and a long segment has thousands of steps.
        if parent.length and step.switches == parent.switches:
            step.switches = parent.switches
        if parent.length and step.settings == parent.settings:
            step.settings = parent.settings
        step.numbers, step.input_count = names.numbers, len(names.inputs)
        return step

    def copy(self, parent: Step, key: Key) -> Step:
        """Return a step with the same reply, after which nothing is known."""
        step = object.__new__(Step)
        vars(step).update(vars(self))
        step.parent, step.key, step.parts, step.other = parent, key, None, None
        step.after, step.endings, step.spares = {}, (), None
        return step

    def path(self) -> list[Step]:
        """List the steps from the start of the segment to this one."""
        steps, step = [], self
        while step.parent is not None:
            steps.append(step)
            step = step.parent
        return steps[::-1]

    def variants(self, key: Key) -> Iterator[Step]:
        step = self.after.get(key)
        while step is not None:
            yield step
            step = step.other

    def add_break(self, outline: Key) -> None:
        self.breaks = {*list(self.breaks)[1 - MAX_BREAKS :], outline}

    def make_spares(self) -> dict[str, Any]:
        with private.no_torch_function():
            spares = {name: _spare(like) for name, like in self.made.items()}
        self.spare_names = {id(spare): name for name, spare in spares.items()}
        self.spares = spares
        return spares

    def is_twin(self, other: Step) -> bool:
        """Whether a step with the same key applies exactly when this one does."""
        return self._identity() == other._identity()

    def _identity(self) -> tuple[Any, ...]:
        expected, sizes = self.expected and self.expected.values, self.pattern or self.measured
        return expected, self.numbers, self.outcomes, sizes, self.made


def _spare(like: TensorMeta | None) -> Tensor | Closure:
    return Closure(None) if like is None else new_placeholder(*like[:5], like.is_sparse)


class Ending:
    """A segment that has ended at `step`, with the node of each tensor that was still in use."""

    def __init__(self, step: Step, recording: Recording, nodes: dict[str, Node | None]) -> None:
        """A tensor with no node has no value outside its vmap."""
        self.step, self.path, self._recording, self.nodes = step, step.path(), recording, nodes
        self._plans: dict[tuple[str, ...], tuple[tuple[str, ...], list[Step]]] = {}
        self._compiled: dict[tuple[tuple[str, ...], Lowering], Compiled] = {}
        self._own_bytes = size_of(recording.graph) + _STEP_BYTES * step.length

    @property
    def nbytes(self) -> int:
        return self._own_bytes + sum(each.executable.nbytes for each in self._compiled.values())

    def saves_memory(self) -> bool:
        """Whether the layers would take much more than its graphs, or that is not known."""
        peak = max((each.peak for each in self._compiled.values()), default=0)
        kept = filter(None, self.nodes.values())
        return not peak or peak_bytes(self._recording.graph, kept) > SLACK * peak

    def plan(self, held: tuple[str, ...]) -> tuple[tuple[str, ...], list[Step]] | None:
        """Return which of some placeholders have a value, and the step that made each."""
        if held not in self._plans:
            makers = {name: step for step in self.path for name in step.made}
            if not all(name in self.nodes or name in makers[name].mapped for name in held):
                return None
            names = tuple(name for name in held if self.nodes.get(name) is not None)
            self._plans = _with_latest(self._plans, held, (names, [makers[name] for name in held]))
        return self._plans[held]

    def compiled(self, names: tuple[str, ...], lower: Lowering, tree: Tree) -> Compiled:
        """Return the graph that gives the tensors with these names."""
        if (key := (names, lower)) not in self._compiled:
            outputs = [node for name in names if (node := self.nodes[name]) is not None]
            differentiable = any(meta_of(node).requires_grad for node in outputs)
            made = Compiled.of(self._recording.cut(outputs), differentiable, lower)
            stats.count("compiles")
            self._compiled = _with_latest(self._compiled, key, made)
            tree.trim()
        return self._compiled[key]


def _with_latest(table: dict[Any, Any], key: Any, value: Any) -> dict[Any, Any]:
    return dict([*table.items(), (key, value)][-MAX_VARIANTS:])


class Tree:
    """All the steps that are known. One call of a jitted function uses it at a time."""

    def __init__(self, revision: int, is_exact: bool) -> None:
        self.root, self.revision, self.is_exact = Step(None, ()), revision, is_exact
        self.general_root = Step(None, ())
        # The least recently used come first.
        self.endings: OrderedDict[Ending, None] = OrderedDict()

    def add(self, steps: Sequence[Step]) -> Step:
        """Add a path from its root, keeping the steps that are there. Return its last."""
        at = self.general_root if steps and steps[0].pattern else self.root
        for step in steps:
            twin = next(filter(step.is_twin, at.variants(step.key)), None)
            if twin is None:
                step.parent, step.other = at, at.after.get(step.key)
                at.after[step.key] = twin = step
            at = twin
        return at

    def add_ending(self, ending: Ending) -> None:
        ending.step.endings = ending, *ending.step.endings
        self.endings[ending] = None
        for old in ending.step.endings[MAX_VARIANTS:]:
            self.remove(old)
        self.trim()

    def trim(self) -> None:
        total = sum(ending.nbytes for ending in self.endings)
        while len(self.endings) > MAX_ENDINGS or (total > MAX_BYTES and len(self.endings) > 1):
            oldest = next(iter(self.endings))
            total -= oldest.nbytes
            self.remove(oldest)

    def remove(self, ending: Ending) -> None:
        """Forget an ending, and the steps that lead to no other."""
        del self.endings[ending]
        step = ending.step
        step.endings = [each for each in step.endings if each is not ending]
        while step.parent is not None and not step.after and not step.endings:
            others = [each for each in step.parent.variants(step.key) if each is not step]
            for each, following in zip(others, [*others[1:], None], strict=False):
                each.other = following
            if others:
                step.parent.after[step.key] = others[0]
            else:
                del step.parent.after[step.key]
            step = step.parent
