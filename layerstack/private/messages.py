"""The errors that torch tells apart only by their text. A test provokes each of them."""

from __future__ import annotations

import enum


class TorchMessage(enum.Enum):
    NO_FORWARD_FORMULA = "forward AD"
    NO_BACKWARD_FORMULA = "derivative for"
    # A backward pass starts or ends at a tensor that autograd has not recorded.
    NOT_RECORDED = "require grad"
    # Native code asks for the memory of a wrapper.
    NO_POINTER = "Cannot access data pointer"

    def is_in(self, error: BaseException) -> bool:
        return self.value in str(error)
