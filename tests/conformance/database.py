"""PyTorch's operator database, as functions of flat tensors with several values for each."""

import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass

import hypothesis
import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from tests.oracles import OpLog

# Importing the database freezes the backend flags and loads torch's own Hypothesis profile.
_profile = hypothesis.settings.get_current_profile_name()
with torch.backends.__allow_nonbracketed_mutation():
    from torch.testing._internal import common_methods_invocations as opinfos
hypothesis.settings.load_profile(_profile)
# It also hides randomness, by reseeding around each call.
opinfos.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)

DRAWS = 4  # Sets of values for each sample, from which the lanes are filled.
MOST_SAMPLES, MOST_ELEMENTS = 150, 50_000
DTYPES = (torch.float64, torch.float32, torch.int64, torch.bool, torch.complex128)

UNINITIALISED = {"empty", "empty_like", "empty_permuted", "empty_strided"}
UNINITIALISED |= {"new_empty", "new_empty_strided"}
# Their vectors are defined up to a sign or phase, which the samples know how to remove.
UP_TO_PHASE = {"svd", "linalg.svd", "linalg.eig", "linalg.eigh"}
# They address memory, not values, and so get a dense copy of their input.
READS_STORAGE = {"as_strided", "as_strided_copy", "as_strided_scatter", "resize_", "resize_as_"}

OPERATORS = {
    op.full_name: op
    for op in opinfos.op_db
    # The jiterator launches its kernels on raw memory, with no op for a layer to see.
    if op.name not in UNINITIALISED and not op.name.startswith("jiterator")
}


class NoAnswer(Exception):
    """The check does not apply to this sample."""


def require(condition, reason):
    if not condition:
        raise NoAnswer(reason)


def tensors_in(tree):
    return tuple(leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor))


def substitute(values, positions, new):
    changes = dict(zip(positions, new, strict=True))
    return [changes.get(i, value) for i, value in enumerate(values)]


@dataclass(frozen=True)
class Program:
    """A function `fn(lib, *tensors)`, where `lib` has the transforms, and values for its inputs."""

    fn: Callable
    draws: list  # `DRAWS` values for each argument.
    differentiable: tuple = ()
    written: tuple = ()  # Every vmap must batch these.
    batched: tuple = ()  # An inner vmap has batched these.
    vectors: tuple = ()  # The tangents or cotangents of the outermost derivative.

    @property
    def arguments(self):
        return [values[0].clone() for values in self.draws]

    def __call__(self, lib):
        return self.fn(lib, *self.arguments)


def samples_of(op, device, seed, dtypes=DTYPES, draws=DRAWS):
    """List an operator's samples, each in several versions that differ only in their values."""
    dtype = next((each for each in dtypes if op.supports_dtype(each, device)), None)
    if dtype is None:
        return []
    grad = op.supports_autograd and dtype in op.supported_backward_dtypes(device)
    versions = []
    for k in range(draws):
        random.seed(seed)  # These two choose shapes and options, which must agree.
        np.random.seed(seed)
        torch.manual_seed(seed * DRAWS + k)
        made = op.sample_inputs_func(op, device, dtype, grad)
        versions.append(list(itertools.islice(made, MOST_SAMPLES)))
    return list(zip(*versions, strict=False))


def _flatten(trees):
    """Return a way to put tensors back into the first tree, and each tensor's values."""
    leaves, spec = tree_flatten(trees[0])
    slots = [i for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
    found = [tensors_in(tree) for tree in trees]
    require(all(x.layout is torch.strided for x in found[0]), "sparse input")
    require(all(x.numel() <= MOST_ELEMENTS for x in found[0]), "too large")
    kinds = [[(x.shape, x.dtype) for x in tensors] for tensors in found]
    found = [
        each if kind == kinds[0] else found[0] for each, kind in zip(found, kinds, strict=True)
    ]

    def varied(x, first, k):
        # Shrinking a hard-coded value keeps its signs, order and definiteness.
        return x * (1 - k / 16) if x.is_floating_point() and torch.equal(x, first) else x

    draws = [
        tuple(varied(x, values[0], k).detach() for k, x in enumerate(values))
        for values in zip(*found, strict=True)
    ]
    return lambda tensors: tree_unflatten(substitute(leaves, slots, tensors), spec), draws


def _draws_numbers(run, device):
    def states():  # A sample for any device may ask for its result on the CPU.
        modules = (torch,) if device == "cpu" else (torch, torch.get_device_module(device))
        return torch.cat([module.get_rng_state() for module in modules])

    before = states()
    with OpLog() as recorder:
        outputs = run()
    if all(x.numel() for x in outputs):
        return not torch.equal(before, states())
    return any(torch.Tag.nondeterministic_seeded in each.tags for each in recorder.ops)


def program_of(op, versions, form, device):
    """Call the operator as it is ("plain"), its differentiable part ("smooth"), or "inplace"."""
    sample, inplace = versions[0], form == "inplace"
    trees = [(each.input, each.args, each.kwargs) for each in versions]
    rebuild, draws = _flatten(trees)
    if inplace:
        require(op.inplace_variant and isinstance(sample.input, Tensor), "no in-place variant")
        require(not sample.broadcasts_input, "the input is broadcast")

    def call(*tensors):
        first, args, kwargs = rebuild(tensors)
        if op.name in READS_STORAGE:
            first = first.clone(memory_format=torch.contiguous_format)
        if form == "smooth":  # The wrapper keeps, say, a symmetric input symmetric.
            result = op.gradcheck_wrapper(op.op, first, *args, **kwargs)
        else:
            result = (op.inplace_variant if inplace else op.op)(first, *args, **kwargs)
        if form == "smooth" or op.name in UP_TO_PHASE:
            result = sample.output_process_fn_grad(result)
        outputs = tensors_in(result)
        require(outputs and all(x.layout is torch.strided for x in outputs), "no dense output")
        return outputs

    probe = [values[0].clone() for values in draws]
    require(not _draws_numbers(lambda: call(*probe), device), "random")
    # Arguments that the operator updates, such as running statistics, become outputs.
    state = [
        i
        for i, (x, values) in enumerate(zip(probe, draws, strict=True))
        if not (inplace and i == 0)
        and (x._version or not torch.equal(x.nan_to_num(), values[0].nan_to_num()))
    ]

    def fn(lib, *tensors):
        if getattr(lib, "makes_dense", False):  # Some kernels ignore the strides of a lane.
            tensors = (*tensors[:inplace], *(x.contiguous() for x in tensors[inplace:]))
        copies = [tensors[i].clone() for i in state]
        return (*call(*substitute(tensors, state, copies)), *copies)

    inputs = enumerate(tensors_in(trees[0]))
    differentiable = tuple(i for i, x in inputs if x.requires_grad and i not in state)
    return Program(fn, draws, differentiable, (0, *state) if inplace else tuple(state))
