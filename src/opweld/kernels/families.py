"""The kernel families, most specialised first."""

from opweld.kernels.attention import plan_attention
from opweld.kernels.convolution import plan_convolution
from opweld.kernels.general import plan_general
from opweld.kernels.matmul import plan_matmul
from opweld.kernels.movement import plan_concat, plan_views
from opweld.kernels.region import Region, Steps
from opweld.kernels.serial import plan_serial
from opweld.kernels.transposed import plan_transposed

# Each returns False for ops that are not its business, and raises `Declined` if it cannot run them.
FAMILIES = (
    plan_views,
    plan_concat,
    plan_attention,
    plan_convolution,
    plan_transposed,
    plan_matmul,
    plan_serial,
    plan_general,
)


def plan_region(region: Region, steps: Steps) -> None:
    """Add kernels that compute the region's outputs, or raise `Declined` and add none."""
    with steps.attempt():
        any(family(region, steps) for family in FAMILIES)
