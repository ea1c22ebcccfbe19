"""What each kind of layer does with an op. Importing a module here enters its handlers."""

import functools
import importlib
import pkgutil

from layerstack.core.stack import ON_START
from layerstack.rules import load_rules


@functools.cache
def load_interpreters() -> None:
    """Import every module here, and the rules. That is too slow for `import layerstack`."""
    load_rules()
    for part in ("interpreters", "functions", "ordinary"):
        package = importlib.import_module(f"layerstack.{part}")
        for module in pkgutil.walk_packages(package.__path__, prefix=f"{package.__name__}."):
            importlib.import_module(module.name)


ON_START.append(load_interpreters)
