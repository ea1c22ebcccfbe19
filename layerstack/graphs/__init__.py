"""The graph format, and the layer that records a function in it."""
