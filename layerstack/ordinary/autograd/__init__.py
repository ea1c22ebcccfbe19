"""`requires_grad_`, `backward`, `torch.autograd.grad` and hooks, inside a transform.

NOTE [Whose graph]
A Grad or Jvp layer has a graph on its own wrappers, and plain autograd under it uses that one. A
tensor from outside takes part as the leaf that the layer lifted it to, and gradients that reach
the leaf are passed on. Every other layer keeps no graph, so each call goes to its wrappers' values,
one layer down. Lanes are independent, so the physical gradient of a batched tensor holds each
lane's own.
"""
