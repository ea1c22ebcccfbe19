"""Structured control flow: `cond`, `while_loop` and `scan`.

`api` checks the arguments and flattens them. Normally `eager` then runs the construct as Python
control flow, with each lane of a vmap going its own way. Under jit or export it is *staged*
instead, so that the trace holds every path: see NOTE [A construct goes down the stack] in
`constructs`. `python_leaves` turns Python numbers into tensors for that, `staging` records each
function as a graph, and `vmap_rule`, `grad_rule`, `jvp_rule` and `floor` hold the layers' rules.
"""
