"""Values whose size differs between the examples of a vmap, such as `x[mask]`.

NOTE [Ragged tensors]
A `Ragged` is a padded tensor, with a mapped vector for each uneven dim that marks the padding. It
lives above all the layers. The front mode hands each op on one to `handler.py`, where a rule
respells it as ops on the padded tensor. So the layers see a dense program, and batch, differentiate
and record it like any other. No derivative formula can depend on a padded size, since the program
itself does not.

Padding may hold anything, NaN too, and so may its cotangent. Each rule keeps two promises:

- No real element of a result depends on padding. So an operand is *filled* with a neutral value
  before it is summed, multiplied or scattered.
- No real element's cotangent depends on that of padding. So whatever is copied into padding, by
  broadcasting or gathering, is filled there too. Filling selects, which unlike a product with zero
  stops a NaN in both directions.

A `Ragged` has no sizes for native code to take. Asking for one is an op, which sends a composite
kernel to the loop, and makes the lanes diverge if it comes from the user.
"""
