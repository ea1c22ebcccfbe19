"""What the conformance tests let pass, and why. No other result may be wrong, refused or looped."""

from layerstack import RandomnessError

_FLOOR = "autograd_autograd_grad"

# For each operator, a pattern for the checks that may raise, and what they may raise.
REFUSED = {
    # They are random ops even for the samples that happen to draw nothing.
    "nn.functional.rrelu": ("vmap", RandomnessError),
    "nn.functional.alpha_dropout": ("vmap", RandomnessError),
    "nn.functional.feature_alpha_dropout.with_train": ("vmap", RandomnessError),
    # PyTorch has no sparse tangents, and no derivative of a sparse lane or of a sparse backward.
    "to_sparse": ("jvp|vjp_vmap|grad_grad|" + _FLOOR, RuntimeError),
    # Here it is plain autograd, outside the transform, that fails to differentiate twice.
    "nn.functional.embedding_bag": (_FLOOR, NotImplementedError),
    "nn.functional.conv_transpose1d": (_FLOOR, RuntimeError),
    "nn.functional.conv_transpose2d": (_FLOOR, RuntimeError),
    "nn.functional.conv_transpose3d": (_FLOOR, RuntimeError),
}

# The default jit cannot tell whether the object that these are given has changed.
NOT_RERUN = {
    "nn.functional.linear_cross_entropy.chunked",
    "nn.functional.linear_cross_entropy.chunked_none",
    "nn.functional.triplet_margin_with_distance_loss",
    "to_sparse",  # It is a break under vmap and vjp together.
}
# These may run as plain Python under jit.
NOT_REPLAYED = {
    # For a sample that draws nothing, jit cannot tell an unchanged generator from a reseeded one.
    "nn.functional.rrelu",
    "nn.functional.alpha_dropout",
}

LOOPED = {
    "to_sparse",  # The number of stored elements differs between lanes.
    # Called directly, CUDA's attention kernels may take ragged batches, which do not fold.
    "torch.ops.aten._efficient_attention_forward",
    "torch.ops.aten._flash_attention_forward",
}

# For each operator, a pattern for the checks whose oracle is at fault.
NO_ORACLE = {
    # Its backward swaps the window for the rest, and reads each lane's cotangent from lane 0.
    "as_strided_scatter": "vjp",
    # The chunked kernel's gradient is a constant to autograd. Finite differences check these.
    "nn.functional.linear_cross_entropy.chunked": "vmap_jvp",
    "nn.functional.linear_cross_entropy.chunked_none": "vmap_jvp",
    # Plain autograd, outside the transform, gives NaN for its second derivative at -inf.
    "masked.logaddexp": _FLOOR,
    # Autocast reaches a product inside its kernel. Under a transform the result stays float32.
    "linalg.pinv": "autocast",
    "linalg.pinv.hermitian": "autocast",
    # At the tip of a cone, central differences cancel.
    "linalg.norm.subgradients_at_zero": "grad|jvp",
}
