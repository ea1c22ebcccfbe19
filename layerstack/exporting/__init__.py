"""Saving a transformed function as a `.pt2` file, loading one, and looking into one."""
