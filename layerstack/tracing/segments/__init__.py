"""The default `jit`, which runs the user's Python on every call and skips only the library's work.

NOTE [Requests and replies]
User code makes *requests*: it calls a torch function or a transform, or returns from a callback.
The library *replies*, with results or by calling back one of the user's functions. A reply depends
only on the requests so far, so a tree of `Step`s can keep them. A *segment* is one path through
that tree. It begins at a transform, and ends when the jitted function returns or makes a request
that a graph cannot hold, which is a *break*.

- While requests are found in the tree, a `Replay` answers them with placeholders. As the segment
  ends, one graph computes those that anything still refers to.
- Otherwise a `Live` run answers with the real layers, and adds its steps and their graph.
- If a replay meets a new request, `catch_up` repeats the steps so far in a live run, which goes on
  from there. No user code runs twice.

A segment writes no tensor from outside, so its steps can be repeated at any time before it ends.
What cannot wait for the end, such as a draw or the check of an index, is a step's *duty*.
"""
