"""The one ordered list of the passes that run before partitioning."""

from opweld.passes.expand import expand
from opweld.passes.fold_batch_norms import fold_batch_norms
from opweld.passes.fold_constants import fold_constants
from opweld.passes.fold_nan_guards import fold_nan_guards
from opweld.passes.fold_pads import fold_pads
from opweld.passes.fold_rotations import fold_rotations
from opweld.passes.keep_codes import keep_codes
from opweld.passes.lift_pointwise import lift_pointwise
from opweld.passes.move_scales import move_scales
from opweld.passes.private_decoding import private_decoding
from opweld.passes.recognize import recognize
from opweld.passes.share import share
from opweld.passes.simplify_views import simplify_views
from opweld.passes.sink_broadcasts import sink_broadcasts

PASSES = (
    expand,
    fold_constants,
    simplify_views,
    share,  # before patterns, which take one name to mean one value
    sink_broadcasts,
    recognize,
    fold_rotations,
    fold_nan_guards,
    move_scales,  # before they would be lifted into the projections
    fold_pads,
    fold_batch_norms,
    fold_constants,  # the scaled weights
    keep_codes,
    lift_pointwise,
    simplify_views,  # the views that lifting has brought together
    private_decoding,  # last, or `share` would undo it
)
