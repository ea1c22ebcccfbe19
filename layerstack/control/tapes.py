"""The names by which `vmap_rule` knows `bodies`."""

from layerstack.control.bodies import DRAWS, spread
from layerstack.control.bodies import Body as Tape

__all__ = ["DRAWS", "Tape", "spread"]
