"""The public transforms: argument checks, containers, chunking and modules."""
