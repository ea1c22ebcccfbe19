"""Every private name of torch that layerstack uses.

Only the names of ops appear elsewhere. If a name that `find` looks up has moved, the import still
succeeds: `check_torch` reports it when the first transform starts.
"""

from layerstack.private.autograd import *  # noqa: F403
from layerstack.private.compilers import *  # noqa: F403
from layerstack.private.dispatch import *  # noqa: F403
from layerstack.private.distributed import *  # noqa: F403
from layerstack.private.dynamo import *  # noqa: F403
from layerstack.private.functorch import *  # noqa: F403
from layerstack.private.lookup import *  # noqa: F403
from layerstack.private.messages import *  # noqa: F403
from layerstack.private.modules import *  # noqa: F403
from layerstack.private.settings import *  # noqa: F403
from layerstack.private.symbols import *  # noqa: F403
from layerstack.private.tensors import *  # noqa: F403
from layerstack.private.tracing import *  # noqa: F403
