"""Fused layers. The decompositions by which vmap batches them have every derivative."""

from __future__ import annotations

import torch

from layerstack.rules.derivatives.registry import ANY, decomposition, register_derivation
from layerstack.rules.nn import embedding, recurrent, transformer
from layerstack.rules.registry import Rule, available

aten = torch.ops.aten

_DECOMPOSITIONS: dict[str, Rule] = {
    "_transformer_encoder_layer_fwd": transformer.encoder_layer,
    "_native_multi_head_attention": transformer.multi_head_attention,
    "_transform_bias_rescale_qkv": transformer.split_projections,
    "_masked_softmax": transformer.masked_softmax,
    "_masked_softmax_backward": transformer.masked_softmax_backward,
    "_embedding_bag_backward": embedding.embedding_bag_backward,
    "_embedding_bag_per_sample_weights_backward": embedding.embedding_bag_scales_backward,
    "mkldnn_rnn_layer_backward": recurrent.mkldnn_layer_backward,
}
for _name, _function in _DECOMPOSITIONS.items():
    decomposition(*available(_name))(_function)

decomposition(*available("mkldnn_rnn_layer"), reverse=1)(recurrent.mkldnn_layer)

# Torch picks this kernel when the innermost level does not differentiate; a lower one may.
decomposition(aten._embedding_bag_forward_only)(aten._embedding_bag.default)

# Torch computes an op before it finds the forward formula missing. Naming one saves that run.
register_derivation(
    None,
    *available("grid_sampler_2d", "grid_sampler_3d", "cudnn_grid_sampler", "_embedding_bag"),
    *available("_thnn_fused_lstm_cell", "_thnn_fused_gru_cell"),
    reverse=ANY,
)
