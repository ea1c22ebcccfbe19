"""Writing a transform of your own, and watching the built-in ones."""

from layerstack.core.requests import replayable
from layerstack.debugging.unwrapping import find_lane, lane_dims
from layerstack.debugging.watch import watch
from layerstack.errors import SourceLine
from layerstack.interpreters.watch import Step
from layerstack.rules.op_algebra import is_copy, is_elementwise, linear_ops
from layerstack.transforms.custom import Transform
from layerstack.transforms.custom_layer import Paired
from layerstack.transforms.precomputing import constant, read_all_lanes, sparse_result, unseen
from layerstack.transforms.primals import Linearization, Primals
from layerstack.transforms.trees import map_leaves

__all__ = [
    "Linearization",
    "Paired",
    "Primals",
    "SourceLine",
    "Step",
    "Transform",
    "constant",
    "find_lane",
    "is_copy",
    "is_elementwise",
    "lane_dims",
    "linear_ops",
    "map_leaves",
    "read_all_lanes",
    "replayable",
    "sparse_result",
    "unseen",
    "watch",
]
