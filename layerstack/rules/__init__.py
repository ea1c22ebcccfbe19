"""Batching rules, by family, and the decompositions that higher derivatives need.

Rules are pure functions of tensors. They know nothing of modes, keys or wrappers.
"""

import functools
import importlib
import pkgutil


@functools.cache
def load_rules() -> None:
    """Import every family, which registers its rules. That is too slow for `import layerstack`."""
    for module in pkgutil.walk_packages(__path__, prefix=f"{__name__}."):
        importlib.import_module(module.name)
