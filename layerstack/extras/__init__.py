"""Transforms that are written with nothing but the public API, as a user's would be."""
