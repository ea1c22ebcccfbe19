"""What each kind of layer does with an op. Importing a module here enters its handlers."""

import importlib
import pkgutil

from layerstack.core.stack import ON_START
from layerstack.rules import load_rules

ON_START.append(load_rules)

for _module in pkgutil.walk_packages(__path__, prefix=f"{__name__}."):
    importlib.import_module(_module.name)
