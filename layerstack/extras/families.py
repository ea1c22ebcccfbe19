"""Families of ops that the transforms here treat alike, beyond those of `layerstack.extend`.

An op that is missing from a family is only treated with more work.
"""

from __future__ import annotations

from typing import Any


class Family(frozenset[str]):
    """Ops by their names, each with all its overloads."""

    def __new__(cls, *names: str) -> Family:
        return super().__new__(cls, " ".join(names).split())

    def has(self, op: Any) -> bool:
        return name_of(op) in self


def name_of(op: Any) -> str:
    """`op` may also be a custom op or the call of a Function, which are in no family."""
    return str(op.overloadpacket.__name__) if getattr(op, "namespace", None) == "aten" else ""


# On real operands these are linear but for kinks and jumps, so each has only a first derivative.
PIECEWISE_LINEAR = Family(
    "relu leaky_relu hardtanh threshold hardshrink softshrink abs maximum minimum fmax fmin",
    "clamp clamp_min clamp_max copysign remainder fmod frac nan_to_num floor ceil round trunc sign",
    "sgn threshold_backward leaky_relu_backward hardtanh_backward",
    "amax amin max min sort topk kthvalue median cummax cummin",
    "max_pool2d_with_indices max_pool3d_with_indices max_pool2d_with_indices_backward",
)
# Linear over the reals, in all their floating-point operands together. They are not among the
# `linear_ops`, since they are not linear over the complex numbers, or depend on strides.
REAL_LINEAR = Family(
    "_conj view_as_real view_as_complex complex _fft_r2c _fft_c2r",
    "as_strided as_strided_scatter new_empty_strided",
)
# The stock decompositions of these have the op's own derivatives. Others may not: that of
# `log_sigmoid` has a kink at 0.
SAFE_TO_OPEN = Family(
    "addmm addmv addbmm baddbmm addr _trilinear silu mse_loss mse_loss_backward",
    "_softmax _log_softmax _safe_softmax _softmax_backward_data _log_softmax_backward_data",
    "tanh_backward sigmoid_backward gelu_backward softplus_backward",
    "upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d",
)
