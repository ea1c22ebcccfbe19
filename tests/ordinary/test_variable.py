"""Old code that wraps tensors in `torch.autograd.Variable`."""

import torch
from torch.autograd import Variable

from tests.nestings import MAPPED, REVERSE, program


@program(MAPPED + REVERSE)
def test_a_variable_is_a_new_leaf(x):
    z = Variable(x.data, requires_grad=True)
    w = Variable(torch.ones(4, dtype=x.dtype), requires_grad=True)
    (z * w).sin().sum().backward()
    return x * z.grad.data * w.grad * Variable(x)
