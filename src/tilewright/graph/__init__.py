"""oneDNN's Graph API: it translates ops into the public operations, and the compiler does the rest.

`kinds/` has a translation for each op kind. It may import `ops/`, `api/` and the layers below, and no other front end.
"""

from tilewright import compile as _  # noqa: F401  (first, so that the compiler loads where no fork can cut in)
from tilewright.graph.graph import Graph, load
from tilewright.graph.op import Op
from tilewright.graph.partition import Partition
from tilewright.graph.tensor import LogicalTensor

__all__ = ["Graph", "LogicalTensor", "Op", "Partition", "load"]
