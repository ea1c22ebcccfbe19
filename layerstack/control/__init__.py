"""Structured control flow: `cond`, `while_loop` and `scan`.

`api` checks the arguments and flattens them. `eager` then runs the construct as Python control
flow, with each lane of a vmap going its own way.
"""
