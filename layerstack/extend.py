"""Writing a transform of your own, and watching the built-in ones."""

from layerstack.errors import SourceLine
from layerstack.interpreters.custom import Paired
from layerstack.interpreters.watch import Step
from layerstack.transforms.custom import Transform
from layerstack.transforms.debug import find_lane, lane_dims
from layerstack.transforms.trees import map_leaves
from layerstack.transforms.watch import watch

__all__ = [
    "Paired",
    "SourceLine",
    "Step",
    "Transform",
    "find_lane",
    "lane_dims",
    "map_leaves",
    "watch",
]
