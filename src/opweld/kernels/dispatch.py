"""Hand a region to the planner of its kernel family."""

from opweld.kernels.attention.plan import plan_attention
from opweld.kernels.borders import plan_borders
from opweld.kernels.context import PlanContext
from opweld.kernels.conv.backward_weights import plan_backward_weights
from opweld.kernels.conv.forward import plan_convolution
from opweld.kernels.conv.transposed import plan_transposed
from opweld.kernels.fft.plan import plan_fft
from opweld.kernels.gemm.matmul import plan_in_panels, plan_matmul
from opweld.kernels.generic import plan_generic
from opweld.kernels.region import Region
from opweld.kernels.sequential.binary_search import plan_binary_search
from opweld.kernels.sequential.cache import plan_cache_write
from opweld.kernels.sequential.coupling import plan_coupling
from opweld.kernels.sequential.cumulative import plan_cumulative
from opweld.kernels.sequential.determinant import plan_determinant
from opweld.kernels.sequential.merge_sort import plan_merge_sort
from opweld.kernels.sequential.nonzero import plan_nonzero
from opweld.kernels.sequential.rnn import plan_rnn
from opweld.kernels.sequential.roi_align import plan_roi_align
from opweld.kernels.sequential.scatter import plan_scatter
from opweld.kernels.sequential.suppression import plan_suppression
from opweld.kernels.sequential.top_k import plan_top_k
from opweld.kernels.sequential.trees import plan_trees
from opweld.kernels.views import plan_bit_cast, plan_concat, plan_views
from opweld.runtime.kernel import Kernel

# The most specialised come first. Each returns None for ops that are not its business, and raises
# `Declined` for its own ops in a form that it cannot run.
PLANNERS = (
    plan_views,
    plan_concat,
    plan_bit_cast,
    plan_borders,
    plan_attention,
    plan_convolution,
    plan_transposed,
    plan_backward_weights,
    plan_matmul,
    plan_in_panels,
    plan_cache_write,
    plan_scatter,
    plan_cumulative,
    plan_rnn,
    plan_top_k,
    plan_roi_align,
    plan_determinant,
    plan_nonzero,
    plan_binary_search,
    plan_merge_sort,
    plan_suppression,
    plan_trees,
    plan_coupling,
    plan_fft,
)


def plan_region(region: Region, context: PlanContext) -> list[Kernel]:
    """The kernels that compute the region's outputs."""
    for planner in PLANNERS:
        if (kernels := planner(region, context)) is not None:
            return kernels
    return plan_generic(region, context)
