"""The one ordered list of the passes that run before partitioning."""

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
from opweld.passes.recompose_ops import recompose_ops
from opweld.passes.simplify_views import simplify_views
from opweld.passes.sink_broadcasts import sink_broadcasts

PASSES = (
    expand,
    fold_constants,
    simplify_views,
    cse,  # before patterns, which take one name to mean one value
    sink_broadcasts,
    recompose_ops,
    canonicalize_rope,
    fold_nan_guards,
    fold_attention_scale,  # before they would be lifted into the projections
    fold_pads,
    fold_batch_norms,
    fold_constants,  # the scaled weights
    eliminate_qdq,
    hoist_pointwise,
    simplify_views,  # the views that lifting has brought together
    duplicate_dequantize,  # last, or `cse` would undo it
)
