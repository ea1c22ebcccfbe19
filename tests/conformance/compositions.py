"""Compositions of transforms, checked against Python loops, plain autograd and differences.

A check takes a program and a random generator. It raises if the oracle has no answer, and
otherwise returns a function that runs layerstack and asserts.
"""

from dataclasses import replace
from functools import partial

import torch
from torch.autograd import forward_ad

import layerstack
from tests.conformance.database import DRAWS, require, substitute
from tests.conformance.differences import (
    along_curve,
    assert_mixed_derivative,
    mixed_difference,
    zeros,
)
from tests.oracles import OpLog
from tests.tracing.counting import (
    fingerprint,
    forget_steps,
    misses_of,
    rehearsing,
    replaying_at_once,
    segment_jit,
)

TOLERANCE = {torch.float64: 1e-7, torch.float32: 1e-4}


def assert_same(actual, expected, slack=1.0):
    assert len(actual) == len(expected)
    for got, want in zip(actual, expected, strict=True):
        rtol = atol = 0.0
        if want.numel() and (want.is_floating_point() or want.is_complex()):
            rtol = slack * TOLERANCE.get(want.dtype.to_real(), 1e-2)
            if want.dtype.to_real() in TOLERANCE:  # Huge elements leave errors in the small ones.
                atol = rtol * want.abs().nan_to_num(posinf=0).max().item() / 1000
        torch.testing.assert_close(got, want, rtol=rtol, atol=max(rtol, atol), equal_nan=True)


def _pull_back(outputs, inputs, cotangents):
    live = [i for i, y in enumerate(outputs) if y.requires_grad]
    if not live:
        return tuple(map(torch.zeros_like, inputs))
    ends, seeds = [outputs[i] for i in live], [cotangents[i] for i in live]
    return torch.autograd.grad(ends, inputs, seeds, create_graph=True, materialize_grads=True)


class Oracle:
    """What the transforms mean, for functions of flat tuples. Its jvp is a double backward."""

    makes_dense = True

    def vmap(self, fn, in_dims):
        def loop(*args):
            pairs = list(zip(args, in_dims, strict=True))
            size = next(x.shape[d] for x, d in pairs if d is not None)
            lanes = [[x if d is None else x.select(d, i) for x, d in pairs] for i in range(size)]
            return tuple(map(torch.stack, zip(*(fn(*lane) for lane in lanes), strict=True)))

        return loop

    def vjp(self, fn, *primals):
        inputs = [(x.clone() if self.makes_dense else x[...]).requires_grad_() for x in primals]
        outputs = fn(*inputs)
        return outputs, partial(_pull_back, outputs, inputs)

    def jvp(self, fn, primals, tangents):
        outputs, pull = self.vjp(fn, *primals)
        cotangents = [torch.ones_like(y, requires_grad=True) for y in outputs]
        return outputs, _pull_back(pull(cotangents), cotangents, tangents)

    def functionalize(self, fn, remove):
        return fn

    def jit(self, fn, pure=False):
        return fn


class ForwardOracle(Oracle):
    """A second opinion on jvp, by plain forward AD."""

    def jvp(self, fn, primals, tangents):
        with forward_ad.dual_level():
            duals = fn(*map(forward_ad.make_dual, primals, tangents))
            pairs = [forward_ad.unpack_dual(dual) for dual in duals]
        slopes = tuple(torch.zeros_like(y) if t is None else t for y, t in pairs)
        return tuple(y for y, _ in pairs), slopes


class StridedOracle(Oracle):
    """Leaves each lane as it lies in memory. What it cannot run, vmap need not."""

    makes_dense = False


def _answer(program):
    """The oracles' result. They disagree at kinks and on ill-conditioned samples."""
    if program.batched:
        program(StridedOracle())
    answers = []
    for oracle in (Oracle(), ForwardOracle(), Oracle()):
        try:
            answers.append([x.detach() for x in program(oracle)])
        except RuntimeError:
            continue
        if len(answers) == 2:
            assert_same(*answers, slack=0.1)
            break
    require(answers, "the oracles fail")
    return answers[0]


def vmap_over(program, chosen, dims, size):
    in_dims = tuple(dims[i] if i in chosen else None for i in range(len(program.draws)))
    draws = [
        v if d is None else tuple(torch.stack((v * size)[k : k + size], d) for k in range(DRAWS))
        for v, d in zip(program.draws, in_dims, strict=True)
    ]

    def fn(lib, *args):
        return tuple(lib.vmap(partial(program.fn, lib), in_dims=in_dims)(*args))

    return replace(program, fn=fn, draws=draws, batched=tuple(sorted(chosen)))


def _choose_lanes(program, rng):
    """Pick arguments to batch, other than an inner vmap's where there are any, and their dims."""
    everything = range(len(program.draws))
    require(everything, "no tensor arguments")
    free = [i for i in everything if i not in program.batched] or list(everything)
    chosen = {*program.written, *rng.sample(free, rng.randint(1, len(free)))}
    return chosen, [rng.randint(0, values[0].ndim) for values in program.draws]


def vmap(program, rng):
    return vmap_over(program, *_choose_lanes(program, rng), size=2 if program.batched else 3)


def over_vectors(program, rng):
    """Map the (co)tangents and share the primals, as a Jacobian does."""
    dims = [0] * len(program.draws)
    return vmap_over(program, {*program.written, *program.vectors}, dims, size=3)


def autocast(program, rng):
    def fn(lib, *args):
        with torch.autocast(torch.get_default_device().type, torch.bfloat16):
            return program.fn(lib, *args)

    return replace(program, fn=fn)


def _differentiable_outputs(program):
    wrt = program.differentiable
    require(wrt, "no differentiable arguments")
    probe = [x.requires_grad_(i in wrt) for i, x in enumerate(program.arguments)]
    kept = {i: y for i, y in enumerate(program.fn(Oracle(), *probe)) if y.requires_grad}
    require(kept, "no differentiable outputs")
    return kept


def _derivative(mode, program, rng):
    """Append (co)tangents to the arguments, and the vjp or jvp to the outputs."""
    count, wrt = len(program.draws), program.differentiable
    kept = _differentiable_outputs(program)
    like = kept.values() if mode == "vjp" else [program.draws[i][0] for i in wrt]
    vectors = [tuple(torch.randn(x.shape, dtype=x.dtype) for _ in range(DRAWS)) for x in like]

    def fn(lib, *args):
        def restricted(*primals):
            results = program.fn(lib, *substitute(args[:count], wrt, primals))
            return tuple(results[i] for i in kept)

        primals = tuple(args[i] for i in wrt)
        if mode == "vjp":
            values, pull = lib.vjp(restricted, *primals)
            return (*values, *pull(args[count:]))
        values, tangents = lib.jvp(restricted, primals, args[count:])
        return (*values, *tangents)

    added, draws = tuple(range(count, count + len(vectors))), program.draws + vectors
    return replace(program, fn=fn, draws=draws, differentiable=wrt + added, vectors=added)


vjp, jvp = partial(_derivative, "vjp"), partial(_derivative, "jvp")


def on_view(program, rng):
    """Write through a view of a copy of the first argument, and return the view's base too."""

    def fn(lib, x, *rest):
        base = torch.stack((x, x))
        return (*program.fn(lib, base[1], *rest), base)

    return replace(program, fn=fn)


def transposed(program, rng):
    """Reverse the order that each argument's dims have in memory."""

    def fn(lib, *args):
        orders = [tuple(reversed(range(x.ndim))) for x in args]
        pairs = zip(args, orders, strict=True)
        return program.fn(lib, *(x.permute(dims).contiguous().permute(dims) for x, dims in pairs))

    strided = replace(program, fn=fn)
    assert_same(strided(StridedOracle()), program(Oracle()))
    return strided


def functionalize(program, rng, remove="mutations"):
    def fn(lib, *args):
        return tuple(lib.functionalize(partial(program.fn, lib), remove=remove)(*args))

    return replace(program, fn=fn)


without_views = partial(functionalize, remove="mutations_and_views")


class NotReplayed(AssertionError):
    """The results came from the function itself, so they say nothing about the trace."""


def _on_other_values(jitted, program):
    try:
        jitted(*(values[1].clone() for values in program.draws))
    except layerstack.TransformError as error:
        # Another mask may select more or fewer elements than the cotangent was drawn for.
        if not str(error).startswith("vjp cannot use cotangents"):
            raise


def jit(program, rng):
    """Trace on other values, then replay."""

    def fn(lib, *args):
        runs = []

        def counted(*args):
            runs.append(None)
            return program.fn(lib, *args)

        jitted = lib.jit(counted, pure=True)
        _on_other_values(jitted, program)
        for _ in range(2):  # If the op reads values, these need a trace of their own.
            before, results = len(runs), tuple(jitted(*args))
            if len(runs) == before or lib is not layerstack:
                return results
        raise NotReplayed("jit ran the function on every call")

    return replace(program, fn=fn)


def rerun(program, rng):
    """The same with the default `jit`, which runs the function's Python on placeholders."""

    def fn(lib, *args):
        if lib is not layerstack:
            return program.fn(lib, *args)
        jitted = segment_jit(partial(program.fn, lib))
        _on_other_values(jitted, program)
        for _ in range(3):
            results, misses = misses_of(lambda: tuple(jitted(*args)))
            if not misses:
                return results
        raise NotReplayed(str(layerstack.replay_stats()))

    return replace(program, fn=fn)


def rehearsed(program, rng):
    """The first call of a large problem, whose graph is recorded on hollow tensors."""

    def fn(lib, *args):
        if lib is not layerstack:
            return program.fn(lib, *args)
        with rehearsing():
            return tuple(segment_jit(partial(program.fn, lib))(*args))

    return replace(program, fn=fn)


def resized(program, rng):
    """Map over batches of several sizes, so that the last is served by symbolic ones."""

    def fn(lib, *args):
        if lib is not layerstack:
            return program.fn(lib, *args)
        forget_steps()
        jitted = lib.jit(lib.vmap(partial(program.fn, lib)))
        for size in (4, 3, 2, 7):
            results = jitted(*(torch.stack([x] * size) for x in args))
        return tuple(y[-1] for y in results)

    return replace(program, fn=fn)


def unnoticed(*steps):
    """Make the check that a plain call gives the same bits, whether or not it is replayed."""

    def check(program, rng):
        for step in steps:
            program = step(program, rng)
        _answer(program)

        def fn(*args):  # One transform around the whole, so that it is a single segment.
            inner = partial(program.fn, layerstack, *args)
            return layerstack.vmap(lambda _: inner(), out_dims=None)(torch.ones(1))

        def run():
            with layerstack.set_replay(False):
                wanted, again = fn(*program.arguments), fn(*program.arguments)
            if fingerprint(wanted) == fingerprint(again):  # Some kernels vary from call to call.
                with replaying_at_once():
                    for _ in range(3):
                        assert fingerprint(fn(*program.arguments)) == fingerprint(wanted)

        return run

    return check


def composed(*steps, slack=1.0):
    """Make the check of `steps`, which are listed from the inside out."""

    def check(program, rng):
        for step in steps:
            program = step(program, rng)
        expected = _answer(program)
        return lambda: assert_same(program(layerstack), expected, slack)

    return check


def smoke(*steps):
    """Like `composed`, where too few digits are left to compare more than shapes and dtypes."""

    def outline(results):
        return [(x.shape, x.dtype) for x in results]

    def check(program, rng):
        for step in steps:
            program = step(program, rng)
        program(StridedOracle())
        expected = outline(program(Oracle()))

        def run():
            actual = outline(program(layerstack))
            assert actual == expected, f"{actual} is not {expected}"

        return run

    return check


def smooth_part(program):
    """Return the function from the differentiable inputs to such outputs, and its arguments."""
    wrt, arguments = program.differentiable, program.arguments
    kept, primals = _differentiable_outputs(program), [arguments[i] for i in wrt]
    require(all(x.numel() for x in kept.values()), "empty")
    precise = (x.dtype.to_real() is torch.float64 for x in (*primals, *kept.values()))
    require(all(precise), "too few digits")

    def restricted(*moved):
        results = program.fn(Oracle(), *substitute(arguments, wrt, moved))
        return [results[i] for i in kept]

    return restricted, primals


def differenced(*modes):
    """Make the check of one mixed derivative, whose `modes` go from the outside in."""

    def check(program, rng):
        fn = along_curve(*smooth_part(program), len(modes))
        # Some gradients are by design not those of the values, as at an embedding's padding.
        assert_mixed_derivative(lambda s: fn(s, *zeros(len(modes) - 1)), ["autograd"])
        return partial(assert_mixed_derivative, fn, modes, mixed_difference(fn, len(modes)))

    return check


def op_count(program, rng):
    """The number of kernels that a vmap runs does not grow with the batch."""
    lanes = _choose_lanes(program, rng)
    small, large = (vmap_over(program, *lanes, size) for size in (DRAWS, 3 * DRAWS))
    small(StridedOracle())

    def count(batched):
        arguments = batched.arguments
        with OpLog() as log:
            batched.fn(layerstack, *arguments)
        return len(log.ops)

    def run():
        assert count(large) <= count(small)

    return run


def _allows_view(x, shape):
    try:
        x.view(shape)
    except RuntimeError:
        return False
    return True


def views(program, rng):
    """Neighbouring dims that `.view` can merge in a loop's result, it can merge under vmap."""
    chosen, _ = _choose_lanes(program, rng)
    program = replace(program, draws=[[x.contiguous() for x in v] for v in program.draws])
    allowed = [
        (i, shape)
        for i, y in enumerate(program(Oracle()))
        for d in range(y.ndim - 1)
        if _allows_view(y, shape := y.flatten(d, d + 1).shape)
    ]
    require(allowed, "nothing to merge")

    def merged(lib, *args):
        outputs = program.fn(lib, *args)
        return tuple(outputs[i].view(shape) for i, shape in allowed)

    batched = vmap_over(
        replace(program, fn=merged, draws=[*map(tuple, program.draws)]),
        chosen,
        [0] * len(program.draws),
        3,
    )
    return composed()(batched, rng)
