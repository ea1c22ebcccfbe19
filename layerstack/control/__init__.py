"""Structured control flow: `cond`, `while_loop` and `scan`.

`api` checks the arguments and flattens them. Normally `eager` then runs the construct as Python
control flow, with each lane of a vmap going its own way. Under jit or export it is *staged*
instead, so that the trace holds every path: see NOTE [A construct goes down the stack] in `staged`.
`attempts` gives that module tensors only, `staging` writes each function down as a tape, and
`mapped`, `reverse`, `forward` and `floor` hold the rule of each kind of layer.
"""
