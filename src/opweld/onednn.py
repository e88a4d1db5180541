"""oneDNN Graph's programming model: logical tensors, partitions and opaque layouts.

The graph itself is `opweld.Graph`.
"""

from opweld.frontends.onednn.dump import set_dump_mode
from opweld.frontends.onednn.execution.compiled import (
    CompiledPartition,
    compiled_cache,
    constant_cache,
)
from opweld.frontends.onednn.operation import Operation
from opweld.frontends.onednn.partitions import Partition
from opweld.tensor.layout_ids import backend_of, layout_id, layout_of
from opweld.tensor.logical import LogicalTensor

__all__ = [
    "CompiledPartition",
    "LogicalTensor",
    "Operation",
    "Partition",
    "backend_of",
    "compiled_cache",
    "constant_cache",
    "layout_id",
    "layout_of",
    "set_dump_mode",
]
