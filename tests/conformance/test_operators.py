"""Every operator of PyTorch's database, under every composition of transforms.

By default every operator runs in low precision, and a seeded slice runs the other checks.
These variables change that:

    CONFORMANCE_OPS      "all", or a regular expression for the operators' names
    CONFORMANCE_CHECKS   a regular expression for the checks' names
    CONFORMANCE_SAMPLES  samples for each operator and check (1)
    CONFORMANCE_SEED     picks the samples, their values and the batch dims (0)
    CONFORMANCE_SLICE    any text, which picks the slice; CI gives the commit
"""

import functools
import os
import random
import re
import warnings

import pytest
import torch

import layerstack
from tests.conformance.compositions import (
    NotReplayed,
    autocast,
    composed,
    differenced,
    functionalize,
    jit,
    jvp,
    on_view,
    op_count,
    over_vectors,
    rehearsed,
    rerun,
    resized,
    smoke,
    transposed,
    unnoticed,
    views,
    vjp,
    vmap,
    without_views,
)
from tests.conformance.database import (
    DRAWS,
    DTYPES,
    OPERATORS,
    program_of,
    samples_of,
    tensors_in,
)
from tests.conformance.exceptions import LOOPED, NO_ORACLE, NOT_REPLAYED, NOT_RERUN, REFUSED
from tests.conformance.structured import curvature, implicit, sparse, taylor

SEED = int(os.environ.get("CONFORMANCE_SEED", "0"))
SAMPLES = int(os.environ.get("CONFORMANCE_SAMPLES", "1"))
SLICE = 130
TRIES = 6  # Samples offered to the oracle for each one wanted.
COMPLEX, SINGLE, HALF = (torch.complex128,), (torch.float32,), (torch.bfloat16,)


def _orders(*spellings, dtypes=DTYPES):
    suffix = " complex" if dtypes is COMPLEX else ""
    return {
        spelling + suffix: ("smooth", dtypes, differenced(*spelling.split("_")))
        for spelling in spellings
    }


# The form of the operator, the dtypes to prefer, and the check. Names go from the outside in.
CHECKS = {
    "vmap": ("plain", DTYPES, composed(vmap)),
    "vmap_vmap": ("plain", DTYPES, composed(vmap, vmap)),
    "vmap in place": ("inplace", DTYPES, composed(on_view, vmap)),
    "vmap op count": ("plain", DTYPES, op_count),
    "vmap views": ("plain", DTYPES, views),
    "functionalize in place": ("inplace", DTYPES, composed(on_view, functionalize)),
    "vmap_vjp": ("smooth", DTYPES, composed(vjp, vmap)),
    "vmap_jvp": ("smooth", DTYPES, composed(jvp, vmap)),
    "vjp_vmap": ("smooth", DTYPES, composed(vmap, vjp)),
    "jvp in place": ("inplace", DTYPES, composed(on_view, jvp)),
    "jit": ("plain", DTYPES, composed(jit)),
    "jit in place": ("inplace", DTYPES, composed(on_view, jit)),
    "jit_vmap_vjp": ("smooth", DTYPES, composed(vjp, vmap, jit)),
    "rerun": ("plain", DTYPES, composed(rerun)),
    "rerun_vmap_vjp": ("smooth", DTYPES, composed(vjp, vmap, rerun)),
    "jit rehearsed": ("plain", DTYPES, composed(rehearsed)),
    "jit_vmap_vjp rehearsed": ("smooth", DTYPES, composed(vjp, vmap, rehearsed)),
    "jit_vmap_vjp resized": ("smooth", DTYPES, composed(vjp, resized)),
    "vmap unnoticed": ("plain", SINGLE, unnoticed(vmap)),
    "vmap_vjp unnoticed": ("smooth", SINGLE, unnoticed(vjp, vmap)),
    "vmap_jvp transposed unnoticed": ("smooth", DTYPES, unnoticed(transposed, jvp, vmap)),
    "jit_jvp transposed": ("smooth", DTYPES, composed(transposed, jvp, jit)),
    "functionalize_vjp transposed": ("smooth", DTYPES, composed(transposed, vjp, without_views)),
    "vjp_functionalize transposed": ("smooth", DTYPES, composed(transposed, without_views, vjp)),
    "vjp_functionalize complex": ("smooth", COMPLEX, composed(without_views, vjp)),
    "vjp_functionalize in place": ("inplace", DTYPES, composed(on_view, functionalize, vjp)),
    "jvp_functionalize in place": ("inplace", COMPLEX, composed(on_view, without_views, jvp)),
    **_orders("jvp", "idle", "linearize", "jvp_jvp", "grad_jvp", "jvp_grad"),
    **_orders("jvp_jvp_jvp", "grad_grad_grad", "jvp_grad_grad", "autograd_autograd_grad"),
    **_orders("jvp", "jvp_jvp", "grad_jvp_grad", dtypes=COMPLEX),
}
# An ill-conditioned sample loses several of float32's digits.
roughly = functools.partial(composed, slack=50)
# Below float64 many operators have other kernels, such as oneDNN's, with demands of their own.
LOW_PRECISION = {
    "vmap float32": ("plain", SINGLE, roughly(vmap)),
    "vmap_vjp float32": ("smooth", SINGLE, roughly(vjp, vmap)),
    "vmap_vjp shared float32": ("smooth", SINGLE, roughly(vjp, over_vectors)),
    "vmap_jvp shared float32": ("smooth", SINGLE, roughly(jvp, over_vectors)),
    "vmap_jvp_vjp shared float32": ("smooth", SINGLE, roughly(vjp, jvp, over_vectors)),
    "vmap_vjp bfloat16": ("smooth", HALF, smoke(vjp, vmap)),
    "vmap_jvp shared bfloat16": ("smooth", HALF, smoke(jvp, over_vectors)),
    "vmap_vjp autocast": ("smooth", SINGLE, smoke(autocast, vjp, vmap)),
    "vmap_jvp shared autocast": ("smooth", SINGLE, smoke(autocast, jvp, over_vectors)),
}
# These cost more, so only a part of the slice runs them. The exceptions match what follows "as".
STRUCTURED = {
    "jet, as jvp": ("smooth", DTYPES, taylor),
    "custom_root, as jvp_grad": ("smooth", DTYPES, implicit),
    "laplacian, as jvp_jvp": ("smooth", DTYPES, curvature),
    "sparse_jacobian, as jvp": ("smooth", DTYPES, sparse(1)),
    "sparse_hessian, as jvp_grad": ("smooth", DTYPES, sparse(2)),
}
CHECKS |= LOW_PRECISION | STRUCTURED


def chosen_checks():
    """Give the checks of each operator that is to run."""
    pattern = os.environ.get("CONFORMANCE_OPS")
    checks = [each for each in CHECKS if re.search(os.environ.get("CONFORMANCE_CHECKS", ""), each)]
    if pattern is not None:
        return {name: checks for name in OPERATORS if pattern == "all" or re.search(pattern, name)}
    in_slice = random.Random(os.environ.get("CONFORMANCE_SLICE", "")).sample(
        sorted(OPERATORS), SLICE
    )
    quick = [each for each in checks if each in LOW_PRECISION]
    usual = [each for each in checks if each not in STRUCTURED]
    chosen = {name: usual if name in in_slice else quick for name in OPERATORS}
    return chosen | dict.fromkeys(in_slice[: SLICE // 6], checks)


CHOSEN = chosen_checks()


def one_for_each_option(samples):
    """Pick the largest sample for each choice of string options, such as GELU's `approximate`.

    Such a choice picks a kernel, and a sample with one element often takes a special path.
    """
    chosen = {}
    for index in sorted(range(len(samples)), key=lambda i: _size_of(samples[i][0])):
        sample = samples[index][0]
        options = (*sample.args, *sample.kwargs.values())
        chosen[tuple(each for each in options if isinstance(each, str))] = index
    return list(chosen.values())[:4]


def _size_of(sample):
    return min(sum(x.numel() for x in tensors_in(sample.input)), 100)


def trials(name, check, samples, device):
    """Yield the runs of a check, for samples on which the oracle has an answer."""
    form, _, prepare = CHECKS[check]
    rng, found = random.Random(f"{SEED} {name} {check}"), 0
    first = one_for_each_option(samples) if check == "vmap_vjp shared float32" else []
    for index in first + rng.sample(range(len(samples)), min(len(samples), SAMPLES * TRIES)):
        torch.manual_seed(rng.getrandbits(32))
        try:
            run = prepare(program_of(OPERATORS[name], samples[index], form, device), rng)
        except Exception:  # Nothing of layerstack has run yet.
            continue
        yield index, run
        found += 1
        if found == SAMPLES + len(first):
            return


def fault(name, check, run):
    """Run a trial, and say what is wrong, if anything."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore" if name in LOOPED else "error", layerstack.LoopWarning)
        try:
            run()
        except NotReplayed as error:
            is_known = name in NOT_REPLAYED or (name in NOT_RERUN and check.startswith("rerun"))
            return None if is_known else str(error)
        except Exception as error:
            checks, allowed = REFUSED.get(name, ("", ()))
            if not (re.search(checks, check) and isinstance(error, allowed)):
                return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    return None


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", CHOSEN)
def test_operator_agrees_with_loops_autograd_and_differences(name):
    device = torch.get_default_device().type

    @functools.cache
    def samples(dtypes):
        return samples_of(OPERATORS[name], device, SEED, dtypes, 1 if dtypes is COMPLEX else DRAWS)

    outcomes = [
        (check, index, fault(name, check, run))
        for check in CHOSEN[name]
        if name not in NO_ORACLE or not re.search(NO_ORACLE[name], check)
        if name not in LOOPED or check != "vmap op count"
        for index, run in trials(name, check, samples(CHECKS[check][1]), device)
    ]
    if not outcomes:
        pytest.skip("it is random, or takes no dense tensor")
    faults = [f"{name}, {check}, sample {i}: {text}" for check, i, text in outcomes if text]
    if faults:
        pytest.fail("\n".join(faults), pytrace=False)
