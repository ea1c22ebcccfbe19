"""The private names of torch that control flow and collectives use."""

from __future__ import annotations

from layerstack.core.private import _find

below_autograd = _find("_C._AutoDispatchBelowAutograd")
