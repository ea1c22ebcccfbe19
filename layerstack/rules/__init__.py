"""Batching rules, by family, and the decompositions that higher derivatives need.

Rules are pure functions of tensors. They know nothing of modes, keys or wrappers.
"""

import importlib
import pkgutil

# Importing a family registers its rules.
for _module in pkgutil.walk_packages(__path__, prefix=f"{__name__}."):
    importlib.import_module(_module.name)
