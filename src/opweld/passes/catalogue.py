"""Every built-in rewrite, in the order in which they run. Each goes by its function's name."""

from opweld.passes.canonicalize_rope import canonicalize_rope
from opweld.passes.cse import cse
from opweld.passes.duplicate_dequantize import duplicate_dequantize
from opweld.passes.eliminate_qdq import eliminate_qdq
from opweld.passes.expand import expand
from opweld.passes.fold_attention_scale import fold_attention_scale
from opweld.passes.fold_batch_norms import fold_batch_norms
from opweld.passes.fold_constants import fold_constants
from opweld.passes.fold_nan_guards import fold_nan_guards
from opweld.passes.fold_pads import fold_pads
from opweld.passes.hoist_pointwise import hoist_pointwise
from opweld.passes.hoist_slices import hoist_slices
from opweld.passes.recompose_ops import recompose_ops
from opweld.passes.simplify_views import simplify_views
from opweld.passes.sink_broadcasts import sink_broadcasts
from opweld.passes.transpose_by_columns import transpose_by_columns

PASSES = (
    expand,
    fold_constants,
    simplify_views,
    cse,  # before any pattern is matched, since patterns compare values by identity
    sink_broadcasts,
    recompose_ops,
    canonicalize_rope,
    fold_nan_guards,
    fold_attention_scale,  # before `hoist_pointwise` moves the scales into the projections
    fold_pads,
    transpose_by_columns,
    fold_batch_norms,
    fold_constants,  # again, for the weights that `fold_batch_norms` scales
    eliminate_qdq,
    hoist_pointwise,
    simplify_views,  # again, for the views that hoisting has made adjacent
    duplicate_dequantize,  # after `cse`, which would undo it
    hoist_slices,
)
# From here on they run after padding is skipped, which needs attention to have all its queries.
LATE = PASSES[PASSES.index(hoist_slices) :]

# The passes that cannot be turned off, each with the reason.
REQUIRED = {"expand": "the ops that it replaces have no kernels"}
# The names of the others, which `fusion.disable` and `fusion.select` accept.
OPTIONAL = tuple(dict.fromkeys(p.__name__ for p in PASSES if p.__name__ not in REQUIRED))
